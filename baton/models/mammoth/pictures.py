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


@dataclass(frozen=True)
class Preprocessor:
    patch: int
    merge: int  # patches a side of one token
    frames: int
    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Preprocessor":
        file = checkpoint.read_json("preprocessor_config.json")
        try:
            numbers = [
                file[key] for key in ("patch_size", "merge_size", "temporal_patch_size", "min_pixels", "max_pixels")
            ]
            patch, merge, frames, min_pixels, max_pixels = numbers
            return cls(
                patch, merge, frames, min_pixels, max_pixels, tuple(file["image_mean"]), tuple(file["image_std"])
            )
        except KeyError as error:
            raise StartError(f"This MammothModa2 checkpoint's preprocessor_config.json lacks {error}") from None

    @property
    def stride(self) -> int:
        return self.patch * self.merge

    def item(self, image: Image.Image) -> Item:
        if max(image.size) > LARGEST_ASPECT * min(image.size):
            raise BadRequest(f"messages: an image may be at most {LARGEST_ASPECT} times as long as wide", "messages")
        return self.item_of(np.asarray(image.resize(self._fitted(*image.size), Image.Resampling.BICUBIC)))

    def item_of(self, pixels: np.ndarray) -> Item:
        return Item.of(IMAGE, pixels, length=pixels.shape[0] * pixels.shape[1] // self.stride**2)

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        columns, rows = (max(1, round(side / self.stride)) for side in (width, height))
        if (area := columns * rows * self.stride**2) > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            columns, rows = (max(1, math.floor(side / shrink / self.stride)) for side in (width, height))
        elif area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(side * grow / self.stride) for side in (width, height))
        return columns * self.stride, rows * self.stride
