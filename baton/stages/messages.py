"""What passes between the gateway and the stages through Ray, beside a family's plans and a transfer's receipt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from baton.kv_transfer.messages import Destination
from baton.models.prompt import Prompt
from baton.models.size import Size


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
