"""What it costs to serve a model in stages, against the same computation in one process."""

import base64
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from pkgutil import resolve_name

import httpx
import numpy as np
from PIL import Image

from baton.bench.device import best_bandwidth, default_device
from baton.bench.load import Load, run_load
from baton.bench.models import MINIATURES, choose_model, has_voices
from baton.bench.process_proxy import ProcessProxy
from baton.bench.rows import Row, compare, seconds
from baton.bench.server import serving
from baton.bench.suites.compute import best_product_rate
from baton.config import Config, ModelConfig
from baton.models.checkpoint import Checkpoint
from baton.models.family import Family
from baton.models.registry import open_family
from baton.models.speech import SpeechRequest
from baton.placement.devices import place
from baton.placement.machine import Machine
from baton.stages.kinds import kinds_of
from baton.stages.runtime.environment import ON_CPU, environment

EDIT = {"num_inference_steps": 5}
INSTRUCTION, TEXT = "Make it night.", "{}. The ferry leaves at nine."
EDIT_SIDE, PREFILL_SIDE = 512, 1024
CLIENTS, FRAMES, TRIES = 16, 15, 5
WEIGHT_BYTES = 2  # also in float32, since weights that fit in 16 bits are kept so


def measure_edit(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    with (
        _at_published_width(models, names[0], lambda family: family.edits) as family,
        _inline(family) as inline,
        serving(str(family.checkpoint.folder), shares_gpu=True) as client,
    ):
        pictures = map(partial(_noise, EDIT_SIDE), count())  # no two alike, so that nothing is cached

        def ours() -> float:
            url = f"data:image/png;base64,{base64.b64encode(next(pictures)).decode()}"
            body = {"prompt": INSTRUCTION, "images": [url], **EDIT}
            return seconds(lambda: client.post("/v1/images/edits", json=body).raise_for_status())

        yield compare(
            names[0], "s", ours, lambda: inline("timed", "draw", [next(pictures), INSTRUCTION], EDIT), warm=True
        )


def measure_prefill(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    with (
        _at_published_width(models, names[0], lambda family: family.workloads.prefill_flops is not None) as family,
        _inline(family) as inline,
    ):
        pictures = map(partial(_noise, PREFILL_SIDE), count())
        best = partial(best_product_rate, *default_device())
        yield compare(
            names[0], "GFLOP/s", lambda: inline("prefill_rate", [next(pictures), INSTRUCTION]), best, warm=True
        )


def measure_image_load(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    source, family = choose_model(models, names[0], lambda family: family.workloads.unbatch is not None)
    with _inline(family, is_plain=True) as inline, serving(source, shares_gpu=True) as client:
        numbers = count()

        def baseline() -> float:
            return TRIES / sum(inline("timed", "draw", [f"{next(numbers)} red foxes"], {}) for _ in range(TRIES))

        load = Load("draw", CLIENTS, 3 * CLIENTS, {"stream": False})
        yield compare(names[0], "images/s", lambda: run_load(client, load).requests_per_second, baseline, warm=True)


def measure_frames(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    return (_measure_frames(name, models) for name in names)


def _measure_frames(name: str, models: Sequence[str]) -> Row:
    with (
        _at_published_width(models, name, lambda family: name in family.workloads.frames) as family,
        _inline(family) as inline,
    ):
        requests = _speech_requests(family, FRAMES)
        read = WEIGHT_BYTES * resolve_name(family.workloads.frames[name])(family)

        def memory_rate() -> float:
            return best_bandwidth(default_device()[0], False) / read

        return compare(name, "frames/s", lambda: inline("frame_rate", next(requests)), memory_rate, warm=True)


def measure_first_audio(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    with (
        _at_published_width(
            models, names[0], lambda family: bool(family.workloads.frames) and has_voices(family)
        ) as family,
        _inline(family) as inline,
        serving(str(family.checkpoint.folder), shares_gpu=True) as client,
    ):
        requests = _speech_requests(family, 1)

        def first() -> float:
            return 1e3 * statistics.median(_first_audio(client, next(requests)) for _ in range(TRIES))

        def first_inline() -> float:
            return 1e3 * statistics.median(inline("timed", "first_sound", next(requests)) for _ in range(TRIES))

        yield compare(names[0], "ms", first, first_inline, warm=True)


def _speech_requests(family: Family, frames: int) -> Iterator[SpeechRequest]:
    assert family.speaker is not None
    voice = family.speaker.voices[0]
    return (SpeechRequest(TEXT.format(number), voice, 0, frames, {}) for number in count(100))


@contextmanager
def _at_published_width(models: Sequence[str], row: str, suits: Callable[[Family], bool]) -> Iterator[Family]:
    """The row's miniature, widened. A model that the user named is taken as it is."""
    _, family = choose_model(models, row, suits)
    with tempfile.TemporaryDirectory() as folder:
        if family.checkpoint.folder.is_relative_to(MINIATURES.resolve()):
            with ProcessProxy(ON_CPU, "baton.bench.wide:write_wide", family.checkpoint.folder, Path(folder)):
                family = open_family(Checkpoint(Path(folder)))
        yield family


def _inline(family: Family, is_plain: bool = False) -> ProcessProxy:
    """The baseline, in a process of its own. On a GPU, it takes no more memory than it needs."""
    machine = Machine.here()
    ar, second = place(Config(), ModelConfig(source="model"), family, dict.fromkeys(kinds_of(family), machine))
    options = ar.memory.options_on_gpu(0, machine.gpus[0].memory, is_alone=False) if machine.gpus else {}
    engine = replace(ar.spec, memory_options=options)
    return ProcessProxy(environment(engine), "baton.bench.inline:Inline", engine, second.spec, is_plain)


def _first_audio(client: httpx.Client, request: SpeechRequest) -> float:
    """The seconds until the first audio of a request. More frames follow, and take their share of the machine."""
    body = {"input": request.text, "voice": request.voice, "seed": 0, "response_format": "pcm", "max_new_tokens": 3}
    began = time.perf_counter()
    with client.stream("POST", "/v1/audio/speech", json=body) as reply:
        return min(time.perf_counter() - began for _ in reply.raise_for_status().iter_bytes())


def _noise(side: int, seed: int) -> bytes:
    pixels, file = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()
