"""Greedy chat with a small model over HTTP, against other servers of the same weights."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import httpx

from baton.bench.device import default_device
from baton.bench.load import Load, run_load
from baton.bench.peers import LLAMA_TYPES, TRANSFORMERS_MODES, llama_server, transformers_server
from baton.bench.rows import Row, compare
from baton.bench.server import serving
from baton.errors import StartError
from baton.models.hub.source import fetch_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure_chat(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    folder = fetch_checkpoint(MODEL).folder
    device, dtype = default_device()
    dtype_name = str(dtype).removeprefix("torch.")
    with serving(str(folder), "--dtype", dtype_name, shares_gpu=True) as ours:
        for prefix, servers in (
            ("chat", [transformers_server(folder, device.type, dtype_name, mode) for mode in TRANSFORMERS_MODES]),
            ("llama", [llama_server(folder, stored) for stored in LLAMA_TYPES]),
        ):
            chosen = [name for name in names if name.startswith(prefix)]
            if not chosen:
                continue
            with ExitStack() as stack:
                peers = [stack.enter_context(server) for server in servers]
                for name in chosen:
                    streams = int(name.partition("-")[2])
                    rate = partial(_rate, str(folder), streams)
                    best = _fastest(peers, str(folder), streams)
                    rate(ours)  # to warm up
                    yield compare(name, "tokens/s", partial(rate, ours), partial(rate, best))


def _fastest(peers: Sequence[httpx.Client], model: str, streams: int) -> httpx.Client:
    """The peer that writes the most tokens a second with so many streams.

    Each gets a first request to compile on. A mode that does not work on this machine is passed over.
    """
    rates = {}
    for index, peer in enumerate(peers):
        try:
            run_load(peer, Load("chat", streams, streams, {"model": model, "max_tokens": 64 if streams == 1 else 4}))
            rates[peer] = _rate(model, streams, peer)
            print(f"  baseline {index + 1}, {streams} at once: {rates[peer]:.1f} tokens/s", file=sys.stderr)
        except StartError as error:
            print(f"  baseline {index + 1} failed: {error}", file=sys.stderr)
    if not rates:
        raise StartError("No baseline server answered")
    return max(rates, key=rates.__getitem__)


def _rate(model: str, streams: int, client: httpx.Client) -> float:
    return run_load(client, Load("chat", streams, max(2, streams), {"model": model})).output_tokens_per_second
