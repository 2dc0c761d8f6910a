"""Qwen2.5-VL's resizing of an input image."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from baton.errors import BadRequest, StartError
from baton.models.checkpoint import Checkpoint
from baton.models.prompt import Item

IMAGE = "image"
LARGEST_ASPECT = 200  # as in the authors' code


def check_aspect(image: Image.Image) -> None:
    if max(image.size) > LARGEST_ASPECT * min(image.size):
        raise BadRequest(f"messages: an image may be at most {LARGEST_ASPECT} times as long as wide", "messages")


@dataclass(frozen=True)
class Preprocessor:
    """Turns an input image into a prompt's item, as the checkpoint's `preprocessor_config.json` says."""

    patch: int
    merge: int  # patches a side of one token
    frames: int  # in one patch of a video; an image is repeated as often
    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Preprocessor":
        if checkpoint.has("processor_config.json") and not checkpoint.has("preprocessor_config.json"):
            # That is how transformers 5 saves it.
            file = checkpoint.read_json("processor_config.json").get("image_processor", {})
        else:
            file = checkpoint.read_json("preprocessor_config.json")
        try:
            return cls(
                patch=file["patch_size"],
                merge=file["merge_size"],
                frames=file["temporal_patch_size"],
                min_pixels=file.get("min_pixels") or file["size"]["shortest_edge"],
                max_pixels=file.get("max_pixels") or file["size"]["longest_edge"],
                mean=tuple(file["image_mean"]),
                deviation=tuple(file["image_std"]),
            )
        except KeyError as error:
            raise StartError(f"{checkpoint.folder / 'preprocessor_config.json'} lacks {error}") from None

    @property
    def stride(self) -> int:
        """The side of one token, in pixels."""
        return self.patch * self.merge

    def item(self, image: Image.Image) -> Item:
        """Resizes an image and makes its item."""
        check_aspect(image)
        return self.item_of(np.asarray(image.resize(self.fitted_size(*image.size), Image.Resampling.BICUBIC)))

    def item_of(self, pixels: np.ndarray) -> Item:
        """The item of [height, width, 3], whose sides are already multiples of `stride`."""
        return Item.of(IMAGE, pixels, length=pixels.shape[0] * pixels.shape[1] // self.stride**2)

    def fitted_size(self, width: int, height: int) -> tuple[int, int]:
        """The nearest width and height in whole tokens, scaled if their area is outside the limits."""
        columns, rows = (max(1, round(side / self.stride)) for side in (width, height))
        area = columns * rows * self.stride**2
        if area > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            columns, rows = (max(1, math.floor(side / shrink / self.stride)) for side in (width, height))
        elif area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(side * grow / self.stride) for side in (width, height))
        return columns * self.stride, rows * self.stride
