"""What the diffusion stage asks of a family's network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from baton.models.nn.forecast import Forecaster
from baton.models.nn.network import Network
from baton.models.size import Size


@dataclass(frozen=True)
class Context:
    """What the `ar` stage left of one prompt. The tensors are borrowed from the page pool: never write to them."""

    runs: tuple[Tensor, ...]  # each [layers, tokens, heads, width]; joined along tokens, they are the context
    rope: int

    def hidden_states(self, width: int) -> Tensor:
        """A context of hidden states as [tokens, width]. They arrive in the shape of a KV cache, with padding."""
        return torch.cat(self.runs, 1).transpose(0, 1).flatten(1)[:, :width]


@dataclass(eq=False, kw_only=True)
class Canvas(ABC):
    """One image in the making, by Euler steps. All of a job's state lives here, none on the painter.

    A step replaces a field's value and never writes to it, so that a copy can take a step that may fail.
    """

    latent: Tensor  # float32, in the shape that `decode` takes
    times: Sequence[float]  # from that of noise to that of the image
    embedded_times: Tensor  # [steps, ...], as the network takes them
    guided: Sequence[bool]  # for each step
    step: int = 0  # how many are done
    forecaster: Forecaster = field(default_factory=Forecaster)
    velocity: Tensor = field(init=False)  # of the last step

    @property
    def steps(self) -> int:
        return len(self.guided)

    @property
    @abstractmethod
    def branches(self) -> int:
        """How many times the next step evaluates the network."""

    @property
    @abstractmethod
    def tokens(self) -> int:
        """How many tokens the next step adds to a pass, over all branches."""

    @abstractmethod
    def combine(self, velocities: Sequence[Tensor]) -> Tensor:
        """Combines the branches' velocities into that of the next step."""

    def advance(self, velocities: Sequence[Tensor]) -> None:
        """Takes a step from its branches' velocities, and then any that are forecast and so need no pass."""
        if self.forecaster.skipped:
            self.forecaster = self.forecaster.with_pass(self.times[self.step], velocities)
        self._move(velocities)
        while self.step in self.forecaster.skipped:
            self._move(self.forecaster.velocities(self.times[self.step], self.branches))

    def _move(self, velocities: Sequence[Tensor]) -> None:
        self.velocity = self.combine(velocities).view_as(self.latent)
        self.latent = self.latent + (self.times[self.step + 1] - self.times[self.step]) * self.velocity
        self.step += 1

    def preview(self) -> Tensor:
        """The final latent, as the last step predicts it."""
        return self.latent + (self.times[-1] - self.times[self.step]) * self.velocity


CanvasType = TypeVar("CanvasType", bound=Canvas)


class Painter(Network, Generic[CanvasType]):
    row_shape: tuple[int, int, int]
    """[layers, heads, width] of one token of context."""

    @abstractmethod
    def start(self, settings: Any, contexts: Sequence[Context], size: Size, seed: int) -> CanvasType:
        """Starts an image, as a canvas of noise.

        `settings` and the order of `contexts` are those of the family's `Drawing`. Equal contexts are one object.
        """

    @abstractmethod
    def step(self, canvases: Sequence[CanvasType]) -> None:
        """Calls `advance` on each canvas, after one pass for them all, without waiting for the device."""

    @abstractmethod
    def decode(self, latent: Tensor) -> Tensor:
        """Decodes to whole floats from 0 to 255, [height, width, 3]. It may run beside `step`, in another thread."""
