"""Loads a running server with streamed requests from several clients."""

import json
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import httpx
import numpy as np

from baton.bench.server import client_of
from baton.errors import StartError

ROUTES = {"chat": "/v1/chat/completions", "draw": "/v1/images/generations", "speak": "/v1/audio/speech"}
_numbers = count(int(time.time()) % 10_000 * 100)  # no two requests are alike, so that caches serve only templates


@dataclass(frozen=True)
class Load:
    """How many requests of which task to send, and how many at a time."""

    task: str
    concurrency: int
    requests: int
    fields: Mapping[str, Any] = field(default_factory=dict)  # override those of each request's body


@dataclass(frozen=True)
class Outcome:
    """What a load measured. Times are in seconds, over the requests that were answered.

    The `first_` times are until the first output: a token, a preview or audio.
    """

    task: str
    concurrency: int
    answered: int
    errors: list[str]
    requests_per_second: float
    output_tokens_per_second: float
    latency_p50: float
    latency_p99: float
    first_p50: float
    first_p99: float


def report_load(url: str, key: str | None, load: Load, as_json: bool) -> None:
    """Runs a load against the server at `url`, and prints the outcome. A load without a task gets the model's."""
    with client_of(url.rstrip("/").removesuffix("/v1"), key) as client:
        default_task = _default_task(client, load.fields.get("model"))
        outcome = run_load(client, replace(load, task=load.task or default_task), allows_errors=True)
    if as_json:
        print(json.dumps(asdict(outcome), indent=2))
        return
    first = {"chat": "token", "draw": "preview", "speak": "audio"}[outcome.task]
    print(f"{outcome.answered} of {load.requests} requests answered, {load.concurrency} at a time")
    print(f"throughput: {outcome.requests_per_second:.2f} requests/s, {outcome.output_tokens_per_second:.1f} tokens/s")
    print(f"latency: p50 {outcome.latency_p50:.3f} s, p99 {outcome.latency_p99:.3f} s")
    print(f"first {first}: p50 {outcome.first_p50:.3f} s, p99 {outcome.first_p99:.3f} s")
    for error, times in Counter(outcome.errors).most_common(3):
        print(f"{times} failed: {error}")


def _default_task(client: httpx.Client, model: str | None) -> str:
    """The task of the named model, or of the first: drawing or speech if it can do that, and otherwise chat."""
    try:
        listed = client.get("/v1/models").raise_for_status().json()["data"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
        raise StartError(f"Cannot list the models at {client.base_url}: {str(error).splitlines()[0]}") from None
    tasks = next((entry.get("tasks", ()) for entry in listed if model in (None, entry["id"])), ())
    return next((task for task in ("draw", "speak") if task in tasks), "chat")


def run_load(client: httpx.Client, load: Load, allows_errors: bool = False) -> Outcome:
    """Sends the load and measures it. Raises if a request fails or, with `allows_errors`, only if all do."""
    began = time.perf_counter()
    with ThreadPoolExecutor(load.concurrency) as pool:
        results = list(pool.map(partial(_send, client, load), [next(_numbers) for _ in range(load.requests)]))
    wall = time.perf_counter() - began
    errors = [result for result in results if isinstance(result, str)]
    answers = [result for result in results if not isinstance(result, str)]
    if errors and not (allows_errors and answers):
        raise StartError(f"{len(errors)} of {len(results)} requests failed: {errors[0]}")
    firsts, lasts, tokens = np.array(answers).T
    return Outcome(
        task=load.task,
        concurrency=load.concurrency,
        answered=len(answers),
        errors=errors,
        requests_per_second=len(answers) / wall,
        output_tokens_per_second=float(tokens.sum()) / wall,
        latency_p50=float(np.percentile(lasts, 50)),
        latency_p99=float(np.percentile(lasts, 99)),
        first_p50=float(np.percentile(firsts, 50)),
        first_p99=float(np.percentile(firsts, 99)),
    )


def _send(client: httpx.Client, load: Load, number: int) -> tuple[float, float, int] | str:
    """Sends one request. Returns the seconds to the first output and to the end, and the tokens written.

    If the request fails, it returns what went wrong instead.
    """
    began = time.perf_counter()
    first = None
    usage: dict[str, int] = {}
    try:
        with client.stream("POST", ROUTES[load.task], json={**_body(load.task, number), **load.fields}) as reply:
            if reply.is_error:
                return f"{reply.status_code} {reply.read().decode(errors='replace')[:300]}"
            for line in (line.removeprefix("data: ") for line in reply.iter_lines()):
                event = json.loads(line) if line.startswith("{") else {}
                if "error" in event:
                    return str(event["error"])
                usage = event.get("usage") or usage
                if first is None and _has_output(event):
                    first = time.perf_counter() - began
    except httpx.HTTPError as error:
        return repr(error)
    last = time.perf_counter() - began
    return first or last, last, usage.get("completion_tokens") or usage.get("output_tokens", 0)


def _body(task: str, number: int) -> dict[str, Any]:
    if task == "draw":
        return {"prompt": f"{number} red foxes", "seed": number, "stream": True, "partial_images": 1}
    if task == "speak":
        text = f"{number}. The ferry leaves at nine, and the rain had stopped before dawn."
        return {"input": text, "voice": "alloy", "seed": number, "response_format": "pcm", "stream_format": "sse"}
    messages = [{"role": "user", "content": f"{number}. Tell me a long story about the sea."}]
    return {
        "messages": messages,
        "temperature": 0,
        "max_tokens": 64,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _has_output(event: Mapping[str, Any]) -> bool:
    deltas = [choice.get("delta", {}) for choice in event.get("choices", ())]
    has_text = any(delta.get("content") or delta.get("reasoning") for delta in deltas)
    return has_text or "b64_json" in event or "audio" in event
