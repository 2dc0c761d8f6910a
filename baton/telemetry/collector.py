"""Which collector gets the spans, and by which protocol."""

import os
from dataclasses import dataclass
from typing import Any

from baton.config import HTTP, TracesConfig

GRPC_PORT = ":4317"


@dataclass(frozen=True)
class Collector:
    address: str
    takes_grpc: bool

    def open_exporter(self) -> Any:
        """An exporter of spans. Its headers and certificates follow OpenTelemetry's own variables."""
        if self.takes_grpc:
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter(self.address)
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(self.address)


def find_collector(config: TracesConfig) -> Collector | None:
    """The collector that the configuration names, or else the one in OpenTelemetry's variables, if there is one."""
    for_traces = None if config.endpoint else _variable("TRACES_ENDPOINT")
    address = for_traces or config.endpoint or _variable("ENDPOINT")
    if not address:
        return None
    protocol = config.protocol or _variable("TRACES_PROTOCOL") or _variable("PROTOCOL")
    looks_like_grpc = address.rstrip("/").endswith(GRPC_PORT) or not address.startswith(HTTP)
    takes_grpc = protocol == "grpc" if protocol else looks_like_grpc
    is_complete = takes_grpc or for_traces
    return Collector(address if is_complete else f"{address.rstrip('/')}/v1/traces", takes_grpc)


def _variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
