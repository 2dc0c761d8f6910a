"""The calls that `replica.DiffusionStage` and `whole.PipelineStage` answer, and their messages."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field

import numpy as np

from baton.models.prompt import Prompt
from baton.models.size import Size
from baton.rpc.messages import Call
from baton.stages.kind import StageClient


@dataclass(frozen=True)
class DrawOrder:
    """One image for each seed, against the contexts beside it. What the images share crosses once."""

    contexts: tuple[tuple[Prompt, ...], ...]
    size: Size
    settings: object  # for the family's painter
    seeds: tuple[int, ...]
    key: str  # leads to the `ar` replica that may have the contexts cached
    previews: int = 0
    stride: int = 1  # the network runs for about one step in so many, and the others are forecast


@dataclass(frozen=True)
class Picture:
    index: int  # of its seed
    is_preview: bool
    step: int  # how many were done
    pixels: np.ndarray  # [height, width, 3], 8-bit
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase, for a final picture
    transfer_bytes: int = 0


class DiffusionClient(StageClient):
    facts: object = None  # for the family's planning

    def draw(self, order: DrawOrder) -> AsyncGenerator[Picture, None]:
        """Yields the previews and the images, as they are decoded."""
        return self.deployment.stream(Call("draw", (order,)))


class PipelineClient(DiffusionClient):
    async def connect(self) -> None:
        self.facts = await self.deployment.call(Call("facts", ()))
