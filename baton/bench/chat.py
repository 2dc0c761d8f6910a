"""Greedy chat with a small model over HTTP, against other servers of the same weights."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import httpx

from baton.bench.device import default_device
from baton.bench.load import Load, run_load
from baton.bench.peers import TRANSFORMERS_MODES, llama_server, transformers_server
from baton.bench.rows import Row, compare
from baton.bench.server import serving
from baton.errors import StartError
from baton.models.hub import fetch_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_ROWS, LLAMA_ROWS = ["chat-1", "chat-16"], ["llama-1", "llama-16"]


def measure_chat(names: Sequence[str], models: Sequence[str]) -> Iterator[Row]:
    folder, (device, dtype) = fetch_checkpoint(MODEL).folder, default_device()
    kind = str(dtype).removeprefix("torch.")
    with serving(str(folder), "--dtype", kind) as ours:
        for rows in (CHAT_ROWS, LLAMA_ROWS):
            if not (chosen := [name for name in rows if name in names]):
                continue
            with ExitStack() as stack:
                modes = [transformers_server(folder, device.type, kind, mode) for mode in TRANSFORMERS_MODES]
                peers = [stack.enter_context(peer) for peer in (modes if rows is CHAT_ROWS else [llama_server(folder)])]
                for name in chosen:
                    rate = partial(_rate, str(folder), int(name.partition("-")[2]))
                    best = _fastest(peers, str(folder), int(name.partition("-")[2]))
                    rate(ours)
                    yield compare(name, "tokens/s", partial(rate, ours), partial(rate, best))


def _fastest(peers: Sequence[httpx.Client], model: str, streams: int) -> httpx.Client:
    """Each gets a first request to compile on. A mode that does not work on this machine is passed over."""
    rates = {}
    for index, peer in enumerate(peers):
        try:
            _rate(model, 1, peer)
            rates[peer] = _rate(model, streams, peer)
            print(f"  baseline {index + 1}, {streams} at once: {rates[peer]:.1f} tokens/s", file=sys.stderr)
        except StartError as error:
            print(f"  baseline {index + 1} failed: {error}", file=sys.stderr)
    if not rates:
        raise StartError("No baseline server answered")
    return max(rates, key=rates.__getitem__)


def _rate(model: str, streams: int, client: httpx.Client) -> float:
    return run_load(client, Load("chat", streams, max(2, streams), {"model": model})).output_tokens_per_second
