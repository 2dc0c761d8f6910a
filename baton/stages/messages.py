"""Everything that passes between the gateway and the stages, through Ray."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from baton.config import LogsConfig, StagesConfig
from baton.kv_transfer.messages import Destination
from baton.models.checkpoint import Checkpoint
from baton.models.family import Family
from baton.models.prompt import Prompt
from baton.models.registry import open_family
from baton.models.size import Size

USABLE = 0.92  # of a GPU; the rest is lost to fragments and the driver


@dataclass(frozen=True)
class Origin:
    """Where any node finds one and the same checkpoint."""

    source: str
    commit: str | None


@dataclass(frozen=True)
class ReplicaSpec:
    """All that a replica needs to start."""

    model: str
    stage: str
    folder: Path
    config: StagesConfig
    device: str
    dtype: str
    threads: int  # the most that it can use
    options: Mapping[str, Any] = field(default_factory=dict)  # the family's
    gpu_share: float = 1  # of what is usable of each GPU that it is given
    in_fp8: bool = False
    patience: float = 600  # seconds, after which a step that keeps its device busy is taken to hang
    origin: Origin | None = None  # on a cluster, where each replica finds its own `folder`
    logs: LogsConfig = field(default_factory=LogsConfig)
    trace_endpoint: str | None = None

    def open_family(self) -> Family:
        return open_family(Checkpoint(self.folder), self.options)


@dataclass(frozen=True)
class Seat:
    """A replica's place on the GPUs."""

    gpus: tuple[str, ...]
    share: float


@dataclass(frozen=True)
class EngineFacts:
    """The defaults stand for an engine that has not started yet, or for none."""

    context_limit: int | None = None
    reads_media: bool = True


@dataclass(frozen=True)
class Load:
    running: int = 0
    queued: int = 0
    held_blocks: int = 0
    counters: Mapping[str, int] = field(default_factory=dict)  # since the replica started


@dataclass(frozen=True)
class ReplicaStatus:
    model: str
    stage: str
    state: str  # "starting", "ready" or "unavailable"
    node: str | None = None
    pid: int | None = None
    load: Load = Load()
    id: str | None = None  # Ray's, of the actor


@dataclass(frozen=True)
class ChatOrder:
    """An OpenAI chat request. With a `prompt`, its messages are not read."""

    body: Mapping[str, Any]
    prompt: Prompt | None = None


@dataclass(frozen=True)
class Tokens:
    """What `generate` wrote since its last message, without the token that stopped it."""

    ids: tuple[int, ...]
    text: str


@dataclass(frozen=True)
class ExportOrder:
    id: str
    prompts: tuple[Prompt, ...]
    image_shape: Size
    destination: Destination


@dataclass(frozen=True)
class DrawOrder:
    """One image for each seed, against the contexts beside it. What the images share crosses once."""

    contexts: tuple[tuple[Prompt, ...], ...]
    size: Size
    settings: Any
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


@dataclass(frozen=True)
class Frames:
    codes: np.ndarray  # [frames, codes]
    finish_reason: str | None  # "stop" or "length" in an utterance's last message, which may have no frames


@dataclass(frozen=True)
class Sound:
    pcm: bytes  # 16-bit mono
    finish_reason: str | None  # as in `Frames`
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase, since the last sound
    codes: np.ndarray | None = None  # its frames, from which an utterance can go on after a replica's death
