"""The talker's input. Each row is the sum of a text token's embedding and those of up to 16 codes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.models.qwen.tokenizer import QwenTokenizer
from baton.models.qwen_tts.sizes import Sizes

NONE = -1  # for a code that a row lacks


@dataclass
class Script:
    """The rows of a prompt, and the text tokens that are left over, of which each frame's row takes one."""

    rows: list[list[int]] = field(default_factory=list)  # each a text token, and then its codes
    trailing: list[int] = field(default_factory=list)
    vector_row: int = NONE  # the row to which a cloned speaker's vector is added


class ScriptWriter:
    def __init__(self, sizes: Sizes, tokenizer: QwenTokenizer) -> None:
        self._sizes, self._talker, self._tokenizer = sizes, sizes.talker_config, tokenizer

    def head(self, instructions: str, language: int | None, speaker: int | None) -> Script:
        """The rows before the text. `speaker` is a voice's id, NONE for a clone, or None for no such row."""
        talker, tokenizer, script = self._talker, self._tokenizer, Script()
        if instructions:
            script.rows += map(self._row, tokenizer.closed(tokenizer.text(f"user\n{instructions}")).token_ids)
        script.rows += map(self._row, tokenizer.chat().token_ids)
        if language is None:
            codes = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
        else:
            codes = [talker.codec_think_id, talker.codec_think_bos_id, language, talker.codec_think_eos_id]
        script.rows += (self._row(self._sizes.tts_pad_token_id, code) for code in codes)
        if speaker is not None:
            script.vector_row = len(script.rows) if speaker == NONE else NONE
            script.rows.append(self._row(self._sizes.tts_pad_token_id, speaker))
        script.rows.append(self._row(self._sizes.tts_bos_token_id, talker.codec_pad_id))
        return script

    def words(self, text: str) -> list[int]:
        """A text's tokens, as they are after the role. A line break at its start joins the role's, and goes with it."""
        return list(self._tokenizer.text(f"assistant\n{text}").token_ids[2:])

    def finish(self, script: Script, words: Sequence[int], example: Sequence[Sequence[int]], is_whole: bool) -> None:
        """Adds the words, and an example's frames: after all the words if `is_whole`, or else beside them."""
        text, pad = [*words, self._sizes.tts_eos_token_id], self._sizes.tts_pad_token_id
        if is_whole:
            script.rows += (self._row(token, self._talker.codec_pad_id) for token in text)
            text = []
        for index, codes in enumerate([[self._talker.codec_bos_id], *example]):
            script.rows.append(self._row(text[index] if index < len(text) else pad, *codes))
        script.trailing = text[1 + len(example) :]

    def _row(self, token: int, *codes: int) -> list[int]:
        return [token, *codes, *[NONE] * (self._talker.num_code_groups - len(codes))]
