"""`/metrics`: what the gateways have counted of requests, and what the replicas say of themselves when asked."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, product
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from ray.exceptions import RayError

from baton.cluster.deployed import DeployedModel
from baton.rpc.deployment import ANSWER_SECONDS
from baton.server.errors import code_of
from baton.server.pipelines.context import RequestContext

SECONDS = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
GAUGES = {
    "running": "Requests that a replica is working on",
    "queued": "Requests that wait in a replica",
    "held_blocks": "Blocks and pages that a replica holds for hand-overs",
}
# The errors that alerts watch. Their series begin at 0, since `rate` does not see a series' first value.
WATCHED_ERRORS = {
    429: ("overloaded", "rate_limit_exceeded"),
    500: ("internal_server_error", "out_of_memory", "speech_too_long", "transfer_refused"),
    503: (
        "service_unavailable",
        "model_starting",
        "stage_unavailable",
        "stage_unreachable",
        "transfer_failed",
        "disk_full",
        "shutting_down",
    ),
    504: ("deadline_exceeded",),
}
USAGE = {  # by the key of a request's `usage`: the counter, its help, and what one of those is in its unit
    "input_tokens": ("key_input_tokens", "Tokens that were read for a key", 1),
    "output_tokens": ("key_output_tokens", "Tokens and frames that were made for a key", 1),
    "images": ("key_images", "Images that were drawn for a key", 1),
    "speech_milliseconds": ("key_speech_seconds", "Speech that was made for a key", 0.001),
    "recording_milliseconds": ("key_recording_seconds", "Recordings that were transcribed for a key", 0.001),
}

disable_created_metrics()

Peers = Callable[[], Awaitable[list[list[Metric]]]]


class Metrics:
    """A gateway's counters. Each series names its gateway or replica, so that the end of one resets no other's."""

    def __init__(self, gateway: str = "", peers: Peers | None = None) -> None:
        """`peers` gives `own` of every gateway, this one's too."""
        self._gateway, self._peers, self._registry = gateway, peers, CollectorRegistry()
        self.work_routes: Sequence[str] = ()  # on which a model is asked for work
        self._begun: set[str] = set()  # the models whose series are there

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", text, ["gateway", "model", *labels], registry=self._registry)

        def histogram(name: str, text: str, label: str) -> Histogram:
            labels = ["gateway", "model", label]
            return Histogram(f"baton_{name}_seconds", text, labels, registry=self._registry, buckets=SECONDS)

        self._requests = counter("requests", "Requests, by how they ended", "route", "status")
        self._errors = counter("errors", "Requests that failed, also within a stream", "route", "status", "code")
        self._retries = counter("retries", "Calls that were made again after a replica was lost", "route")
        self._by_key = counter("key_requests", "Requests of a key, by how they ended", "key", "status")
        self._usage = {unit: counter(name, text, "key") for unit, (name, text, _) in USAGE.items()}
        self._latency = histogram("request", "Until the end of a good answer", "route")
        self._first = histogram("first_output", "Until the first token, preview or audio", "kind")
        self._phases = histogram("phase", "Of a good answer, in each phase", "phase")

    def count(self, request: RequestContext, route: str, status: int, seconds: float) -> None:
        own = self._gateway, request.model_name
        self._requests.labels(*own, route, status).inc()
        self._retries.labels(*own, route).inc(request.retries)
        self._by_key.labels(*own, request.key_name, status).inc()
        for unit, amount in request.usage.items():
            self._usage[unit].labels(*own, request.key_name).inc(amount * USAGE[unit][2])
        for kind, waited in request.firsts.items():
            self._first.labels(*own, kind).observe(waited)
        if request.failure:
            self._errors.labels(*own, route, status, code_of(request.failure)).inc()
        elif status < 400:
            self._latency.labels(*own, route).observe(seconds)
            for phase, spent in request.phases.items():
                self._phases.labels(*own, phase).observe(spent)

    def own(self, models: Sequence[DeployedModel]) -> list[Metric]:
        """What this gateway has counted."""
        for model in {"", *(model.name for model in models)} - self._begun:
            self._begun.add(model)
            for route, (status, codes) in product(self.work_routes, WATCHED_ERRORS.items()):
                self._requests.labels(self._gateway, model, route, status)
                for code in codes:
                    self._errors.labels(self._gateway, model, route, status, code)
        return list(self._registry.collect())

    async def render(self, models: Sequence[DeployedModel]) -> bytes:
        stages = (_of_stage(model, stage) for model in models for stage in model.kinds)
        merged: dict[str, Metric] = {}
        for family in chain(*await asyncio.gather(self._of_gateways(models), *stages)):
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += family.samples
        return generate_latest(SimpleNamespace(collect=merged.values))

    async def _of_gateways(self, models: Sequence[DeployedModel]) -> list[Metric]:
        answers = await self._peers() if self._peers else []
        answers = answers or [self.own(models)]
        return [_gauge("gateways", "Gateways that answer", {}, len(answers)), *chain(*answers)]


async def _of_stage(model: DeployedModel, stage: str) -> list[Metric]:
    labels, section, client = {"model": model.name, "stage": stage}, model.sections[stage], model.clients.get(stage)
    working = await client.deployment.statuses() if client else []
    families = [
        _gauge("replicas", "Replicas that work", labels, len(working)),
        _gauge("min_replicas", "Replicas that a stage should always have", labels, section.replicas),
        _gauge("max_replicas", "Replicas that a stage may grow to", labels, section.most_replicas),
    ]
    for replica in working:
        own, load = labels | {"replica": str(replica.id)[:8]}, replica.load
        families += [_gauge(name, text, own, getattr(load, name)) for name, text in GAUGES.items()]
        for counter, (name, text) in model.kinds[stage].metrics.items():
            families.append(_counter(name, text, own, load.counters.get(counter, 0)))
    if client:
        with suppress(TimeoutError, RayError):  # the head, which keeps the register, may be gone
            lost = await asyncio.wait_for(client.deployment.count_lost(), ANSWER_SECONDS)
            families.append(_counter("restarts", "Replicas that died or froze", labels, lost))
    return families


def _sample(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, text: str, labels: dict[str, str], value: float
) -> Metric:
    family = kind(f"baton_{name}", text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


_gauge, _counter = partial(_sample, GaugeMetricFamily), partial(_sample, CounterMetricFamily)
