"""Runs the benchmarks that were asked for, and prints their rows."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pkgutil import resolve_name

from rich.console import Console
from rich.table import Table

from baton.bench.device import default_device, describe_device
from baton.bench.peers import has_llama
from baton.bench.rows import Row
from baton.bench.suites import compute
from baton.bench.suites.pipelines import pipeline_rows
from baton.bench.suites.quantised import QUALITY_ROWS
from baton.bench.suites.requests import request_rows
from baton.bench.suites.speech import SPEECH_ROWS
from baton.errors import StartError
from baton.kernels.quantisation import STORED
from baton.models.registry import families

COMPUTE = "compute:measure_compute"
DRAFT_ROWS = [name + kind for name in ("draft", "medium") for kind in ("", "-accuracy", "-distance")]


def suites() -> dict[str, list[str]]:
    """The names of all rows, by the "module:function" that measures them, which is imported only if it is needed."""
    return {
        "split:measure_edit": ["split-edit"],
        COMPUTE: [*compute.steps(), *compute.in_int8(), *compute.whole()],
        "split:measure_prefill": ["prefill"],
        "split:measure_image_load": ["image-load"],
        "transfer:measure_transfer": ["transfer", "transfer-tcp"],
        "chat:measure_chat": ["chat-1", "chat-16", "llama-1", "llama-16"],
        "split:measure_frames": [name for family in families() for name in family.workloads.frames],
        "split:measure_first_audio": ["first-audio"],
        "pipelines:measure_pipelines": pipeline_rows(),
        "draft:measure_drafts": DRAFT_ROWS,
        "quantised:measure_quality": QUALITY_ROWS,
        "overhead:measure_queue": ["queue-time", "queue-memory"],
        "fair:measure_fairness": ["fair"],
        "overhead:measure_start": ["start"],
        "requests:measure_requests": request_rows(),
        "speech:measure_speech": SPEECH_ROWS,
        "listening:measure_transcription": ["transcribe-1", "transcribe-8"],
        "turn:measure_turn": ["turn"],
    }


def run_benchmarks(names: Sequence[str], as_json: bool, models: Sequence[str] = ()) -> None:
    """Measures and prints the named rows, or without names all that this machine can run.

    If a suite fails, the other rows are printed before the error is raised.
    """
    known = [name for suite in suites().values() for name in suite]
    if unknown := [name for name in names if name not in known]:
        raise StartError(f"There is no benchmark called {unknown[0]}. Choose from: {', '.join(known)}")
    rows: list[Row] = []
    failures: list[str] = []
    for measure, suite in suites().items():
        if names:
            chosen = [name for name in suite if name in names]
        else:
            chosen = [name for name in suite if _can_run(measure, name)]
        if not chosen:
            continue
        print(f"Measuring {', '.join(chosen)}", file=sys.stderr)
        try:
            rows += resolve_name(f"{__package__}.suites.{measure}")(chosen, models)
        except Exception as error:  # the other rows are still worth having
            failures.append(f"{', '.join(chosen)}: {error}")
    if as_json:
        print(json.dumps([asdict(row) | _setting(row) for row in rows], indent=2))
    else:
        Console(width=160).print(_table(rows))
    if failures:
        raise StartError("Not measured: " + "\n".join(failures))


def _can_run(measure: str, name: str) -> bool:
    """Whether a row is measured when none is named. The full-size compute rows need a GPU."""
    if measure == COMPUTE:
        return name not in compute.whole() or default_device()[0].type == "cuda"
    can_serve = all(map(find_spec, ("vllm", "ray", "nixl")))
    return can_serve and (has_llama() or not name.startswith("llama"))


def _setting(row: Row) -> dict[str, str]:
    """The number type of a row's own side, and the instruction sets of the CPU or the name of the GPU."""
    named = [word for word in row.name.split("-") if word in STORED]
    dtype = named[0] if named else str(default_device()[1]).removeprefix("torch.")
    return {"type": dtype, "device": describe_device()}


def _table(rows: Sequence[Row]) -> Table:
    table = Table("name", "ours", "baseline", "unit", "ratio", "spread", "type", "device", box=None)
    for row in rows:
        figures = f"{row.ours:.4g}", f"{row.baseline:.4g}", row.unit, f"{row.ratio:.2f}", f"{row.spread:.2f}"
        table.add_row(row.name, *figures, *_setting(row).values())
    return table
