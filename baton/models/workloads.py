"""What a family gives `baton bench` to measure. Functions are named as "module:function", since they need torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RequestWorkload:
    """A load of `clients` clients at once, each asking for an image with these fields."""

    fields: Mapping[str, Any]
    clients: int


@dataclass(frozen=True)
class Workloads:
    steps: Mapping[str, str] = field(default_factory=dict)
    """For each row, a function of device and dtype that returns a step at the published width and its useful FLOPs."""

    in_int8: Mapping[str, str] = field(default_factory=dict)
    """The same, for functions that also take a quantization. Each is compared with itself in the default type."""

    whole: Mapping[str, str] = field(default_factory=dict)
    """The same for all of a second stage's work on a request, at the full published size."""

    requests: Mapping[str, tuple[RequestWorkload, RequestWorkload]] = field(default_factory=dict)
    """For each row, a load and its baseline, compared by the tokens a second that they get written."""

    widen: str | None = None
    """Rewrites the small files of a miniature's folder to the published width, with few layers."""

    unbatch: str | None = None
    """Makes a painter run one guidance branch at a time."""

    prefill_flops: str | None = None
    """Takes the family and a prompt, and returns the useful FLOPs of exporting it."""

    frames: Mapping[str, str] = field(default_factory=dict)
    """For each row, a function that takes the family, and returns how many weights a frame of speech must read."""

    pipelines: Mapping[str, str] = field(default_factory=dict)
    """For each row against diffusers, a function that writes a checkpoint into a folder, wide or as a miniature."""
