"""What the diffusion stage asks of a family's network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor

from baton.models.network import Network
from baton.models.size import Size


@dataclass(frozen=True)
class Context:
    """What the `ar` stage left of one prompt. The tensors are borrowed from the page pool: never write to them."""

    runs: tuple[Tensor, ...]  # each [layers, tokens, heads, width]; joined along tokens, they are the context
    rope: int


@dataclass(eq=False, kw_only=True)
class Canvas(ABC):
    """One image in the making, by Euler steps. All of a job's state lives here, none on the painter."""

    latent: Tensor  # float32 [rows, columns, values]; a step replaces this tensor and does not write to it
    times: Sequence[float]  # from that of noise to that of the image
    embedded_times: Tensor  # [steps, width]
    guided: Sequence[bool]  # for each step
    step: int = 0  # how many are done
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

    def advance(self, velocity: Tensor) -> None:
        self.velocity = velocity.view_as(self.latent)
        self.latent = self.latent + (self.times[self.step + 1] - self.times[self.step]) * self.velocity
        self.step += 1

    def forecast(self) -> Tensor:
        """The final latent, as the last step predicts it."""
        return self.latent + (self.times[-1] - self.times[self.step]) * self.velocity


CanvasType = TypeVar("CanvasType", bound=Canvas)


class Painter(Network, Generic[CanvasType]):
    row_shape: tuple[int, int, int]
    """[layers, heads, width] of one token of context."""

    @abstractmethod
    def start(self, settings: Any, contexts: Sequence[Context], size: Size, seed: int) -> CanvasType:
        """A canvas of noise.

        `settings` and the order of `contexts` are those of the family's `Drawing`. Equal contexts are one object.
        """

    @abstractmethod
    def step(self, canvases: Sequence[CanvasType]) -> None:
        """Advances each canvas by one step, all in one pass, without waiting for the device."""

    @abstractmethod
    def decode(self, latent: Tensor) -> Tensor:
        """Whole numbers from 0 to 255, [height, width, 3], as floats. May run beside `step`, in another thread."""
