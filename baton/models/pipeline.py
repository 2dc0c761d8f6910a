"""What the diffusion stage asks of a model that draws by itself, in a loop of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from baton.models.checkpoint import Checkpoint
from baton.models.size import Size


class Pipeline(ABC):
    facts: object
    """What the family can plan with only once the model is loaded. It gets them in each `DrawRequest`."""

    @abstractmethod
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        quantization: str | None,
        adapt: Callable[[Any], None],
    ) -> None:
        """Loads the model. `adapt` merges the user's adapters into a pipeline of diffusers'."""

    @classmethod
    @abstractmethod
    def problems(cls, checkpoint: Checkpoint) -> list[str]:
        """What would keep the checkpoint from loading. It reads no weights."""

    @abstractmethod
    def draw(self, settings: Any, size: Size, seed: int, before_pass: Callable[[], None]) -> np.ndarray:
        """Draws [height, width, 3] between 0 and 1. It lets through what `before_pass` raises, to cancel it."""
