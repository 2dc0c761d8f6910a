"""The segments that BAGEL's prompts are made of. Nothing stands between them: no role, newline or separator."""

import numpy as np
from PIL.Image import Image
from tokenizers import Tokenizer

from baton.errors import StartError
from baton.models.checkpoint import Checkpoint
from baton.models.prompt import Item, Prompt

VAE, VIT = "vae", "vit"


def image_item(kind: str, pixels: np.ndarray, stride: int) -> Item:
    """The item of an image [height, width, 3]: a token for each square of `stride` pixels, between two markers."""
    height, width, _ = pixels.shape
    return Item.of(kind, pixels, length=(height // stride) * (width // stride) + 2, markers=1)


class Segments:
    """Makes the segment of a text or an image, with the checkpoint's tokenizer."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder / "tokenizer.json"
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise StartError(f"Cannot read {path}: {error}") from None
        self._tokenizer.add_special_tokens(self._control_tokens())
        self._tokenizer.encode_special_tokens = True  # encodes them as the plain text that spells them
        self.bos, self.eos = self._id("im_start"), self._id("im_end")
        self.markers = self._id("vision_start"), self._id("vision_end")

    def text(self, text: str) -> Prompt:
        """The segment of a text. A special token that the text spells stays plain text."""
        # The batch call releases the interpreter lock.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return self.tokens(*encoding.ids)

    def tokens(self, *token_ids: int) -> Prompt:
        """The segment of these tokens, between a start and an end token."""
        return Prompt.of_text(self.bos, *token_ids, self.eos)

    def image(self, kind: str, image: Image, stride: int) -> Prompt:
        """The segment of an image, whose tokens share one position. The ids between the markers are never embedded."""
        item = image_item(kind, np.asarray(image), stride)
        opening, closing = self.markers
        return Prompt((opening,) * (item.length - 1) + (closing,), (item,), rope=1)

    def _control_tokens(self) -> list[str]:
        """The tokens that steer the model. Its tokenizer calls only some of them special."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        return [token.content for token in added if token.content.startswith(("<|", "<tool_call", "</tool_call"))]

    def _id(self, name: str) -> int:
        token_id = self._tokenizer.token_to_id(f"<|{name}|>")
        if token_id is None:
            raise StartError(f"This BAGEL checkpoint's tokenizer lacks <|{name}|>")
        return token_id
