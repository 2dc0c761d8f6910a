"""Greedy decoding of a small chat model: over HTTP through Baton, against transformers' `generate` in this process."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.bench.device import default_device
from baton.bench.rows import Row, compare, seconds
from baton.bench.server import ServerProcess
from baton.models.hub import fetch_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS = {"decode-1": 1, "decode-16": 16}
TOKENS = 48


def measure_decoding(names: Sequence[str]) -> Iterator[Row]:
    folder, (device, dtype) = str(fetch_checkpoint(MODEL).folder), default_device()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    serving = ServerProcess(folder, "--dtype", str(dtype).removeprefix("torch."))
    with serving as server, httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client:
        asked = iter(range(10**6))

        def question() -> list[dict[str, str]]:
            """A new one each time, so that the prefix cache serves nothing but the system prompt."""
            return [{"role": "user", "content": f"{next(asked)}. Tell me a long story about the sea."}]

        def ours(streams: int) -> float:
            with ThreadPoolExecutor(streams) as pool:
                questions = [question() for _ in range(streams)]
                return streams * TOKENS / seconds(lambda: list(pool.map(partial(_stream, client), questions)))

        def baseline(streams: int) -> float:
            return streams * TOKENS / seconds(lambda: [_generate(model, tokenizer, question()) for _ in range(streams)])

        baseline(1)
        for name in names:
            ours(STREAMS[name])
            yield compare(name, "tokens/s", partial(ours, STREAMS[name]), partial(baseline, STREAMS[name]))


def _stream(client: httpx.Client, messages: list[dict[str, str]]) -> None:
    body = {"messages": messages, "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    response = client.post("/v1/chat/completions", json=body).raise_for_status()
    if '"finish_reason":"length"' not in response.text:
        raise RuntimeError(f"A stream ended early: {response.text[-300:]}")


def _generate(model: Any, tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    return model.generate(**prompt, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)[0].tolist()
