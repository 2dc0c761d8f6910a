"""A model that Baton serves in stages, against its pipeline in diffusers, in one process."""

import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from baton.bench.device import default_device
from baton.bench.load import Load, run_load
from baton.bench.process_proxy import ProcessProxy
from baton.bench.rows import Row, compare, seconds
from baton.bench.server import serving
from baton.models.checkpoint import Checkpoint
from baton.models.family import DrawRequest, Turn
from baton.models.registry import families, open_family
from baton.models.size import SizeWish

PROMPT = "{}. A red fox crosses a frozen lake at dawn."
WIDE_SIDE, SMALL_SIDE, CLIENTS, TRIES = 512, 64, 16, 10
UNDER_LOAD = "-load"  # ends the name of a row on the miniature


def _writers() -> Mapping[str, str]:
    return {name: path for family in families() for name, path in family.workloads.pipelines.items()}


def pipeline_rows() -> list[str]:
    return [name + ending for name in _writers() for ending in ("", UNDER_LOAD)]


def measure_pipelines(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    return map(_measure, names)


def _measure(name: str) -> Row:
    is_wide, prompts = not name.endswith(UNDER_LOAD), map(PROMPT.format, count(100))
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessProxy(
            {}, f"{__name__}:Baseline", _writers()[name.removesuffix(UNDER_LOAD)], Path(folder), is_wide
        ) as theirs,
        serving(folder, shares_gpu=True) as client,
    ):

        def one_image() -> float:
            body = {"prompt": next(prompts), "size": f"{WIDE_SIDE}x{WIDE_SIDE}"}
            return 60 / seconds(lambda: client.post("/v1/images/generations", json=body).raise_for_status())

        def in_a_loop() -> float:
            return TRIES / sum(theirs("timed", next(prompts), SMALL_SIDE) for _ in range(TRIES))

        if is_wide:
            return compare(
                name, "images/min", one_image, lambda: 60 / theirs("timed", next(prompts), WIDE_SIDE), warm=True
            )
        load = Load("draw", CLIENTS, 3 * CLIENTS, {"stream": False, "size": f"{SMALL_SIDE}x{SMALL_SIDE}"})
        return compare(name, "images/s", lambda: run_load(client, load).requests_per_second, in_a_loop, warm=True)


class Baseline:
    """Writes the checkpoint, and runs its pipeline in the server's number type, with the server's defaults."""

    def __init__(self, writer: str, folder: Path, is_wide: bool) -> None:
        for library in ("diffusers", "transformers"):
            import_module(f"{library}.utils.logging").disable_progress_bar()
        resolve_name(writer)(folder, is_wide)
        device, dtype = default_device()
        self._pipeline: Any = (
            resolve_name("diffusers:DiffusionPipeline").from_pretrained(folder, dtype=dtype).to(device)
        )
        self._pipeline.set_progress_bar_config(disable=True)
        plan = open_family(Checkpoint(folder)).plan_drawing(DrawRequest([Turn("user", ["a"])], SizeWish(), [0], {}))
        self._defaults = {"num_inference_steps": plan.steps, "guidance_scale": plan.settings.scale}

    def timed(self, prompt: str, side: int) -> float:
        def draw() -> None:
            [image] = self._pipeline(prompt, height=side, width=side, **self._defaults).images
            image.save(io.BytesIO(), "png", compress_level=1)

        return seconds(draw)
