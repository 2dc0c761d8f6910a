"""MammothModa2's tokenizer and chat template, built from the checkpoint's data files. None of its code is run."""

import base64
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import tiktoken
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.errors import BadRequest, StartError
from baton.models.checkpoint import Checkpoint

RANKS_FILE = "mammothu.tiktoken"
VISION_TOKENS_FILE = "mammothu_vision_tokens.txt"
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _delimited(*names: str) -> list[str]:
    return [f"<|{name}|>" for name in names]


# These are in no file. They follow the ranks, in this order, and then come the vision file's.
TEXT_SPECIALS = [
    *_delimited("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end"),
    *_delimited("box_start", "box_end", "quad_start", "quad_end"),
    *_delimited("vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    "<tool_call>",
    "</tool_call>",
    *_delimited("fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep"),
    *_delimited(*(f"extra_{index}" for index in range(181))),
    *_delimited(*(f"extra_margin_{index}" for index in range(218))),
]
GENERATION_SPECIALS = _delimited("endofline", "endoffile", "gen_placeholder", "useless token", "beginoftext")
MAY_BE_SPECIAL = re.compile(r"(<\|[^<>|]+\|>|</?tool_call>)")
BREAK = "\ud800"  # half of a surrogate pair, which no request can hold
LONGEST_RUN = 10_000  # characters; on a very long run of white space, tiktoken overflows its stack


def as_plain_text(text: str) -> str:
    """Escapes text for a template's variable, so that `encode` finds no special token that the text spells."""
    return text.replace("<", f"<{BREAK}")


def read_ranks(checkpoint: Checkpoint) -> dict[bytes, int]:
    """Reads the byte-pair vocabulary: the id of each token's bytes."""
    try:
        lines = (line.split() for line in checkpoint.read_text(RANKS_FILE).splitlines() if line)
        return {base64.b64decode(token): int(rank) for token, rank in lines}
    except ValueError as error:
        raise StartError(f"Cannot read {checkpoint.folder / RANKS_FILE}: {error}") from None


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        ranks = read_ranks(checkpoint)
        vision = [line.strip() for line in checkpoint.read_text(VISION_TOKENS_FILE).splitlines() if line.strip()]
        names = TEXT_SPECIALS + GENERATION_SPECIALS + vision
        self.specials = {name: token_id for token_id, name in enumerate(names, start=len(ranks))}
        self._encoding = tiktoken.Encoding("mammothu", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        if not checkpoint.chat_template:
            raise StartError(f"{checkpoint.folder} has no chat template")
        try:
            self._template = environment.from_string(checkpoint.chat_template)
        except TemplateError as error:
            raise StartError(f"The chat template of {checkpoint.folder} is broken: {error}") from None

    def special(self, name: str) -> int:
        """The id of the token `<|name|>`."""
        return self.specials[f"<|{name}|>"]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """Renders the chat template, and encodes the result."""
        try:
            return self.encode(self._template.render(messages=messages, **variables))
        except TemplateError as error:
            raise BadRequest(f"messages: the chat template refused them: {error}", "messages") from None

    def encode(self, text: str) -> list[int]:
        """Encodes text in which special tokens count as such, unless `as_plain_text` has escaped them."""
        ids: list[int] = []
        plain = ""
        for part in MAY_BE_SPECIAL.split(text):
            if part in self.specials:
                ids += [*self._encode_plain(plain), self.specials[part]]
                plain = ""
            else:
                plain += part
        return ids + self._encode_plain(plain)

    def _encode_plain(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text.replace(BREAK, ""))
        if any(len(run) > LONGEST_RUN for run in re.findall(r"\s+", text)):
            raise BadRequest(f"The text has more than {LONGEST_RUN:,} white space characters in a row")
        return self._encoding.encode_ordinary(text)
