"""Qwen's tokenizer, which keeps a user's text apart from the control tokens around it."""

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.prompt import Prompt

# Where Qwen cuts a text before it merges bytes.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class QwenTokenizer:
    def __init__(self, files: Checkpoint) -> None:
        self._folder = files.folder
        try:
            if files.has("tokenizer.json"):
                whole = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
                merger, added = whole.model, whole.get_added_tokens_decoder()
                self._controls = {token.content: token_id for token_id, token in added.items()}
            else:
                merger = models.BPE.from_file(str(files.folder / "vocab.json"), str(files.folder / "merges.txt"))
                listed = files.read_json("tokenizer_config.json")["added_tokens_decoder"]
                self._controls = {token["content"]: int(token_id) for token_id, token in listed.items()}
        except Exception as error:  # the library raises nothing narrower
            raise StartError(f"Cannot read the tokenizer in {files.folder}: {error}") from None
        self._plain = Tokenizer(merger)  # which knows no control token
        self._plain.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        self._plain.pre_tokenizer = pre_tokenizers.Sequence(steps)
        self._start, self._end = self.control("im_start"), self.control("im_end")

    def control(self, name: str) -> Prompt:
        if f"<|{name}|>" not in self._controls:
            raise StartError(f"The tokenizer in {self._folder} lacks <|{name}|>")
        return Prompt.of_text(self._controls[f"<|{name}|>"])

    def text(self, text: str) -> Prompt:
        """A control token that the text spells stays plain text."""
        [encoding] = self._plain.encode_batch_fast([text])  # the batch call releases the interpreter lock
        return Prompt.of_text(*encoding.ids)

    def chat(self, *turns: Prompt) -> Prompt:
        """A chat up to where the assistant would begin. Each turn has its role and a line break before its content."""
        return Prompt().followed_by([*map(self.closed, turns), self._start, self.text("assistant\n")])

    def closed(self, turn: Prompt) -> Prompt:
        return self._start + turn + self._end + self.text("\n")
