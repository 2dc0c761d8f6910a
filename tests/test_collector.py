from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from baton.config import TracesConfig
from baton.telemetry.collector import Collector, find_collector


@pytest.mark.parametrize(
    ("variables", "config", "found"),
    [
        ({"ENDPOINT": ""}, {}, None),
        ({"ENDPOINT": "http://a:4318/"}, {}, Collector("http://a:4318/v1/traces", False)),
        ({"ENDPOINT": "http://a:4317"}, {}, Collector("http://a:4317", True)),
        ({"ENDPOINT": "a:5000"}, {}, Collector("a:5000", True)),
        ({"ENDPOINT": "https://a", "PROTOCOL": "grpc"}, {}, Collector("https://a", True)),
        ({"ENDPOINT": "http://a", "TRACES_ENDPOINT": "http://b/spans"}, {}, Collector("http://b/spans", False)),
        (
            {"ENDPOINT": "http://a", "PROTOCOL": "grpc", "TRACES_PROTOCOL": "http/protobuf"},
            {},
            Collector("http://a/v1/traces", False),
        ),
        ({"TRACES_ENDPOINT": "http://b"}, {"endpoint": "http://c", "protocol": "grpc"}, Collector("http://c", True)),
    ],
)
def test_the_collector_follows_the_configuration_and_then_opentelemetrys_variables(
    monkeypatch, variables, config, found
):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    assert find_collector(TracesConfig(**config)) == found


def test_a_span_arrives_over_grpc():
    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            names.append(request.resource_spans[0].scope_spans[0].spans[0].name)
            return trace_service_pb2.ExportTraceServiceResponse()

    names, server, provider = [], grpc.server(ThreadPoolExecutor(1)), TracerProvider(shutdown_on_exit=False)
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    collector = Collector(f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", takes_grpc=True)
    server.start()
    provider.add_span_processor(SimpleSpanProcessor(collector.open_exporter()))
    provider.get_tracer("test").start_span("draw").end()
    provider.shutdown()
    server.stop(None).wait()
    assert names == ["draw"]
