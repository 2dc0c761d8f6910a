"""How much one client's flood of long requests slows another's short ones."""

import asyncio
import json
import os
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

import httpx

from baton.bench.load import ROUTES
from baton.bench.models import choose_model
from baton.bench.rows import Row, compare
from baton.launch.process import ServerProcess

KEYS = ("flood", "light")
FLOOD = {"chat": 200, "draw": 40}
PAIRS, SETTLE_SECONDS = 10, 4
_numbers = count()


def measure_fairness(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    source, _ = choose_model(models, names[0], lambda family: family.painter is not None and family.chats)
    with ServerProcess(source, env=os.environ | {"BATON_API_KEYS": json.dumps(KEYS)}) as server:

        def beside(load: dict[str, int]) -> float:
            return asyncio.run(_short_beside_long(server.url, load))

        yield compare(names[0], "ms", partial(beside, FLOOD), partial(beside, dict.fromkeys(FLOOD, 1)), warm=True)


async def _short_beside_long(url: str, load: dict[str, int]) -> float:
    """The median milliseconds of a short chat and a small drawing, while so many long ones are kept under way."""
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=3600, limits=limits, trust_env=False) as client:

        async def send(task: str, is_long: bool) -> None:
            headers = {"authorization": f"Bearer {KEYS[0] if is_long else KEYS[1]}"}
            (await client.post(ROUTES[task], json=_body(task, is_long), headers=headers)).raise_for_status()

        async def keep_sending(task: str) -> None:
            while True:
                await send(task, is_long=True)

        async with asyncio.TaskGroup() as group:
            flood = [group.create_task(keep_sending(task)) for task, clients in load.items() for _ in range(clients)]
            await asyncio.sleep(SETTLE_SECONDS)
            times = []
            for _ in range(PAIRS):
                began = perf_counter()
                for task in load:
                    await send(task, is_long=False)
                times.append(perf_counter() - began)
            for sender in flood:
                sender.cancel()
    return 1e3 * statistics.median(times)


def _body(task: str, is_long: bool) -> dict[str, Any]:
    words = f"{next(_numbers)} red foxes"
    if task == "draw":
        return (
            {"prompt": words, "num_inference_steps": 200}
            if is_long
            else {"prompt": words, "size": "16x16", "num_inference_steps": 8}
        )
    return {"messages": [{"role": "user", "content": words}], "max_tokens": 2000 if is_long else 16, "ignore_eos": True}
