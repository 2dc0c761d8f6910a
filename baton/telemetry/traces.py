"""A request's trail, and its spans.

The trail is a context variable of our own, and so is the tracer: OpenTelemetry's global ones belong to Ray and vLLM,
and its context cannot be left in another task than it was entered in, as an asynchronous generator does.
"""

import contextvars
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

W3C = TraceContextTextMapPropagator()
FLUSH_MILLISECONDS = 2000


@dataclass(frozen=True)
class RequestTrace:
    """Goes with every call to a stage. Without a request, as for a health check, there is no log line and no span."""

    request_id: str = ""
    parent: Mapping[str, str] = field(default_factory=dict)  # the W3C headers of the span that it is in


NO_TRACE = RequestTrace()
_trail = contextvars.ContextVar("trail", default=NO_TRACE)
_provider: Any = None


def start_tracing(endpoint: str | None, service: str) -> None:
    """Sampling, headers and batching follow OpenTelemetry's own environment variables."""
    global _provider
    if endpoint:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        _provider = TracerProvider(resource=Resource.create({"service.name": service}), shutdown_on_exit=False)
        _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint.rstrip('/')}/v1/traces")))


def flush_traces() -> None:
    if _provider:
        _provider.force_flush(FLUSH_MILLISECONDS)


def current_trace() -> RequestTrace:
    return _trail.get()


def detached_context() -> contextvars.Context:
    """For a task that belongs to the request, but must not be cancelled with it."""
    context = contextvars.Context()
    context.run(_trail.set, current_trace())
    return context


@contextmanager
def following(trail: RequestTrace, name: str) -> Iterator[trace.Span]:
    """A span, under which the block's calls and log lines fall."""
    before, span = current_trace(), _start(trail, name)
    headers: dict[str, str] = {}
    if _provider:
        W3C.inject(headers, trace.set_span_in_context(span))
    _trail.set(RequestTrace(trail.request_id, headers))
    try:
        yield span
    finally:
        _trail.set(before)
        span.end()


def add_span(name: str, seconds: float, attributes: Mapping[str, int]) -> None:
    """For something that has just ended."""
    span = _start(current_trace(), name, start_time=time.time_ns() - int(1e9 * seconds))
    span.set_attributes(attributes)
    span.end()


def _start(trail: RequestTrace, name: str, start_time: int | None = None) -> trace.Span:
    if not (_provider and trail.request_id):
        return trace.INVALID_SPAN
    return _provider.get_tracer("baton").start_span(
        name, W3C.extract(trail.parent), attributes={"request_id": trail.request_id}, start_time=start_time
    )
