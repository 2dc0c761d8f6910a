"""Runs the benchmarks that were asked for, and prints their rows."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial

from rich.console import Console
from rich.table import Table

from baton.bench.compute import measure_compute, workloads
from baton.bench.decode import STREAMS, measure_decoding
from baton.bench.requests import measure_requests, request_rows
from baton.bench.rows import Row
from baton.bench.speech import SPEECH_ROWS, measure_speech
from baton.errors import StartError


def run_benchmarks(names: Sequence[str], as_json: bool, models: Sequence[str] = ()) -> None:
    suites: dict[Callable[[Sequence[str]], Iterator[Row]], list[str]] = {
        measure_decoding: list(STREAMS),
        measure_compute: list(workloads()),
        partial(measure_requests, models=models): request_rows(),
        partial(measure_speech, models=models): SPEECH_ROWS,
    }
    known = [name for suite in suites.values() for name in suite]
    if unknown := [name for name in names if name not in known]:
        raise StartError(f"There is no benchmark called {unknown[0]}. Choose from: {', '.join(known)}")
    rows: list[Row] = []
    for measure, suite in suites.items():
        if chosen := [name for name in suite if name in (names or known)]:
            print(f"Measuring {', '.join(chosen)}", file=sys.stderr)
            rows += measure(chosen)
    if as_json:
        print(json.dumps([asdict(row) for row in rows], indent=2))
    else:
        Console().print(_table(rows))


def _table(rows: Sequence[Row]) -> Table:
    table = Table("name", "ours", "baseline", "unit", "ratio", "spread", box=None)
    for row in rows:
        table.add_row(
            row.name, f"{row.ours:.1f}", f"{row.baseline:.1f}", row.unit, f"{row.ratio:.2f}", f"{row.spread:.2f}"
        )
    return table
