"""Tokens that the `ar` stage writes for images, over HTTP, under the loads that a family describes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter

import httpx

from baton.bench.models import choose_model
from baton.bench.rows import Row, compare
from baton.bench.server import serving
from baton.models.family import Family
from baton.models.registry import families
from baton.models.workloads import RequestWorkload


def request_rows() -> list[str]:
    return [name for family in families() for name in family.workloads.requests]


def measure_requests(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    for family in families():
        if chosen := [name for name in names if name in family.workloads.requests]:
            source, _ = choose_model(models, chosen[0], partial(_is_of, family))
            with serving(source) as client:
                for name in chosen:
                    ours, baseline = (partial(_rate, client, load) for load in family.workloads.requests[name])
                    ours()  # to warm up
                    yield compare(name, "tokens/s", ours, baseline)


def _is_of(kind: type[Family], family: Family) -> bool:
    return isinstance(family, kind)


def _rate(client: httpx.Client, load: RequestWorkload) -> float:
    """The tokens a second that are written while each of the load's clients asks for one image."""

    def tokens(number: int) -> int:
        response = client.post("/v1/images/generations", json={"prompt": f"{number} red foxes", **load.fields})
        return response.raise_for_status().json()["usage"]["output_tokens"]

    began = perf_counter()
    with ThreadPoolExecutor(load.clients) as pool:
        return sum(pool.map(tokens, range(load.clients))) / (perf_counter() - began)
