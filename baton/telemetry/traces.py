"""Carries a request's id, its lane and its current span from task to task, and from process to process.

The context variable and the tracer are our own: OpenTelemetry's global ones belong to Ray and vLLM, and its context
cannot be left in another task than it was entered in, as an asynchronous generator does.
"""

import asyncio
import contextvars
import time
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.fairness import Share
from baton.telemetry.collector import Collector

W3C = TraceContextTextMapPropagator()
FLUSH_MILLISECONDS = 2000

Result = TypeVar("Result")


@dataclass(frozen=True)
class RequestTrace:
    """The request that a call belongs to. A call without one, such as a health check, has no log line and no span."""

    request_id: str = ""
    parent: Mapping[str, str] = field(default_factory=dict)  # the W3C headers of the span that it is in
    share: Share = field(default_factory=Share)


NO_TRACE = RequestTrace()
_current = contextvars.ContextVar("request_trace", default=NO_TRACE)
_provider: Any = None
_detached: set[asyncio.Task[Any]] = set()  # since the event loop holds its tasks only weakly


def start_tracing(collector: Collector | None, service: str) -> None:
    """Sends spans to a collector. Sampling, headers and batching follow OpenTelemetry's own environment variables."""
    global _provider
    if collector:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        _provider = TracerProvider(resource=Resource.create({"service.name": service}), shutdown_on_exit=False)
        _provider.add_span_processor(BatchSpanProcessor(collector.open_exporter()))


def flush_traces() -> None:
    if _provider:
        _provider.force_flush(FLUSH_MILLISECONDS)


def current_trace() -> RequestTrace:
    return _current.get()


def set_share(share: Share) -> None:
    """Puts this task's further work, and the calls and tasks that it starts, into a lane."""
    _current.set(replace(current_trace(), share=share))


def start_detached(work: Coroutine[None, None, Result]) -> asyncio.Task[Result]:
    """Starts a task in the current request's trace, but outside the context in which Serve would cancel its calls."""
    context = contextvars.Context()
    context.run(_current.set, current_trace())
    task = asyncio.create_task(work, context=context)
    _detached.add(task)
    task.add_done_callback(_detached.discard)
    return task


@contextmanager
def traced(request: RequestTrace, name: str) -> Iterator[trace.Span]:
    """Opens a span, under which the block's calls and log lines fall."""
    before, span = current_trace(), _start(request, name)
    headers: dict[str, str] = {}
    if _provider:
        W3C.inject(headers, trace.set_span_in_context(span))
    _current.set(replace(request, parent=headers))
    try:
        yield span
    finally:
        _current.set(before)
        span.end()


def add_span(name: str, seconds: float, attributes: Mapping[str, int]) -> None:
    """Records a span for something that has just ended, and took so many seconds."""
    span = _start(current_trace(), name, start_time=time.time_ns() - int(1e9 * seconds))
    span.set_attributes(attributes)
    span.end()


def _start(request: RequestTrace, name: str, start_time: int | None = None) -> trace.Span:
    if not (_provider and request.request_id):
        return trace.INVALID_SPAN
    return _provider.get_tracer("baton").start_span(
        name, W3C.extract(request.parent), attributes={"request_id": request.request_id}, start_time=start_time
    )
