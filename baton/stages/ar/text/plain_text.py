"""Keeps what a chat's messages spell from becoming control tokens, which only the template may write.

A template joins its own text and the messages' into one string, and the tokenizer finds control tokens anywhere in it.
So if the messages spell one, a `BREAK` goes into each spelling before the template sees them. A copy of the tokenizer
removes the breaks after it has looked for control tokens, and encodes the rest as the plain text that it was.
"""

import asyncio
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from baton.errors import BadRequest

BREAK = "\ufdd0"  # one of the code points that Unicode keeps for a program's own use
MEDIA_URL = re.compile(r"data:(video|audio)/\w+;base64,[\w+/=,]*|file://[\w/%.~-]+\.video")
LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c]|tool|think|image|video|audio|slice")
OWN_ROLES = ("system", "developer", "assistant")  # which may show or repeat the model's tags, such as <think>


class ControlTokens:
    """One tokenizer's control tokens: its special tokens, and the tags, such as <tool_call>, that it has added."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.spellings = {
            token_id: token.content
            for token_id, token in added.items()
            if len(token.content) > 1 and (token.special or _is_tag(token.content, template))
        }
        tags = [token.content for token_id, token in added.items() if token_id in self.spellings and not token.special]
        openers = _any_of({spelling[0] for spelling in self.spellings.values()})
        self._spelled = re.compile(_any_of(self.spellings.values()))
        self._opener, self._opener_of_no_tag = re.compile(openers), re.compile(f"(?!{_any_of(tags)})(?:{openers})")
        self._special = re.compile(_any_of({*self.spellings.values()} - {*tags}))

    def are_spelled(self, texts: Sequence[str], allows_tags: bool) -> bool:
        """Whether the texts spell one, even once a template trims and joins them or the tokenizer normalises them."""
        joined = "".join(text.strip() for text in texts)
        pattern = self._special if allows_tags else self._spelled
        return bool(pattern.search(joined) or pattern.search(unicodedata.normalize("NFKC", joined)))

    def broken(self, text: str, allows_tags: bool) -> str:
        """Inserts a break after each character with which a control token can begin."""
        return (self._opener_of_no_tag if allows_tags else self._opener).sub(rf"\g<0>{BREAK}", text)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        [encoding] = self._break_removing_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    @cached_property
    def _break_removing_tokenizer(self) -> Tokenizer:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise _cannot_be_text()
        described = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in described["added_tokens"]:
            if token["id"] in self.spellings:
                token["normalized"] = False  # or it would be looked for again, without its break
        remover = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        normalizer = {"type": "Sequence", "normalizers": [remover, *filter(None, [described["normalizer"]])]}
        described |= {"normalizer": normalizer, "truncation": None, "padding": None}
        return Tokenizer.from_str(json.dumps(described))


class PlainTextRenderer:
    """Stands for vLLM's renderer, and differs only for a chat that spells a control token."""

    def __init__(self, renderer: Any, template: str, trusted_options: Mapping[str, Any]) -> None:
        """`trusted_options` are the template's variables that the server's configuration sets."""
        self._renderer, self._trusted_options = renderer, trusted_options
        self._controls = ControlTokens(renderer.tokenizer, template)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._renderer, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes for the renderer's own class, since vLLM asks what kind it has."""
        return type(self._renderer)

    async def render_chat_async(self, conversations: Sequence[Any], params: Any, tokenizing: Any, **more: Any) -> Any:
        [messages] = conversations
        variables = params.chat_template_kwargs
        options = {name: value for name, value in variables.items() if value != self._trusted_options.get(name)}
        if not await asyncio.to_thread(self._spell_controls, messages, options):
            return await self._renderer.render_chat_async(conversations, params, tokenizing, **more)
        messages, options = await asyncio.to_thread(self._with_breaks, messages, options)
        params = replace(params, chat_template_kwargs=variables | options | {"tokenize": False})
        renderer = _BreakRemovingRenderer(self._renderer, self._controls, tokenizing.add_special_tokens)
        rendered = await type(self._renderer).render_chat_async(renderer, [messages], params, tokenizing, **more)
        renderer.check(rendered[1][0])
        return rendered

    def _spell_controls(self, messages: Sequence[Any], options: Mapping[str, Any]) -> bool:
        own = [message for message in messages if message["role"] in OWN_ROLES]
        others = [options, *(message for message in messages if message["role"] not in OWN_ROLES)]
        return self._controls.are_spelled(_texts(own), True) or self._controls.are_spelled(_texts(others), False)

    def _with_breaks(self, messages: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        def broken(value: Any, allows_tags: bool) -> Any:
            return _map_message_texts(value, lambda text: self._controls.broken(text, allows_tags))

        return [broken(message, message["role"] in OWN_ROLES) for message in messages], broken(options, False)


class _BreakRemovingRenderer:
    """Wraps vLLM's renderer for one chat whose messages have breaks in them, and removes those as it encodes."""

    def __init__(self, renderer: Any, controls: ControlTokens, add_special_tokens: bool) -> None:
        self._renderer, self._controls, self._add_special_tokens = renderer, controls, add_special_tokens
        self._ids: list[int] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._renderer, name)

    async def render_messages_async(self, messages: Sequence[Any], params: Any) -> tuple[Any, Any]:
        conversation, prompt = await self._renderer.render_messages_async(messages, params)
        if "prompt" not in prompt:
            raise _cannot_be_text()
        self._ids = await asyncio.to_thread(self._controls.encode, prompt["prompt"], self._add_special_tokens)
        encoded = {"prompt": _without_breaks(prompt["prompt"]), "prompt_token_ids": list(self._ids)}
        return _map_texts(conversation, _without_breaks), prompt | encoded

    def check(self, rendered: Any) -> None:
        """Raises if control tokens have appeared: to place media, a processor may decode and re-encode the prompt."""
        ids = list(rendered["prompt_token_ids"])
        for place in (place for some in rendered.get("mm_placeholders", {}).values() for place in some):
            ids[place.offset : place.offset + place.length] = [-1] * place.length
        if (Counter(ids) - Counter(self._ids)).keys() & self._controls.spellings.keys():
            raise _cannot_be_text()


def _is_tag(spelling: str, template: str) -> bool:
    """Whether an added token is a control tag. Tokenizers also add words, runs of spaces and HTML, which are text."""
    return spelling[0] in "<[" and (spelling in template or LOOKS_LIKE_CONTROL.search(spelling) is not None)


def _any_of(spellings: Collection[str]) -> str:
    return "|".join(map(re.escape, spellings)) or "(?!)"


def _without_breaks(text: str) -> str:
    return text.replace(BREAK, "")


def _texts(values: Iterable[Any]) -> list[str]:
    """Lists every string in the values, with the contents of each message side by side as a template puts them."""
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    for value in values:
        _map_message_texts(value, note)
        if "role" in value and isinstance(content := value.get("content"), list):
            texts = [_text_of(part) for part in content if isinstance(part, dict)]
            found += [text for text in texts if isinstance(text, str)]
    return found


def _text_of(part: Mapping[str, Any]) -> Any:
    """What vLLM gives the template as a part's text."""
    return part.get(part["type"] if part.get("type") in ("refusal", "thinking") else "text")


def _map_message_texts(message: Any, change: Callable[[str], str]) -> Any:
    """As `_map_texts`, and also inside the JSON of its tool calls' arguments, whose escapes vLLM will undo."""
    changed = _map_texts(message, change)
    for call, changed_call in zip(message.get("tool_calls") or (), changed.get("tool_calls") or (), strict=True):
        with suppress(ValueError, TypeError, LookupError):  # then vLLM will not read them as JSON either
            arguments = _map_texts(json.loads(call["function"]["arguments"]), change)
            changed_call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return changed


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Copies a value with `change` applied to each string, keys too. Media stay as they are."""
    if isinstance(value, str):
        return value if MEDIA_URL.fullmatch(value) else change(value)
    if isinstance(value, list):
        return [_map_texts(one, change) for one in value]
    if not isinstance(value, dict):
        return value
    return {_map_texts(key, change): _map_texts(one, change) for key, one in value.items()}


def _cannot_be_text() -> BadRequest:
    message = "messages: they spell a control token, which this model's tokenizer cannot encode as plain text"
    return BadRequest(message, "messages")
