"""`/metrics`: what the gateways have counted of requests, and what the replicas say of themselves when asked."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from ray.exceptions import RayError

from baton.cluster.deployed import DeployedModel
from baton.rpc.deployment import ANSWER_SECONDS
from baton.server.pipelines.catalog import Served
from baton.server.pipelines.context import RequestContext
from baton.stages.messages import ReplicaStatus

router = APIRouter(tags=["server"])

SECONDS = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
GAUGES = {
    "running": "Requests that a replica is working on",
    "queued": "Requests that wait in a replica",
    "held_blocks": "Blocks and pages that a replica holds for hand-overs",
}
# By the replica's own name for each counter.
COUNTERS = {
    **dict.fromkeys(("engine_steps", "passes"), ("passes", "Forward passes")),
    **dict.fromkeys(("sequence_steps", "steps", "chunks"), ("batched", "Sequences, images or chunks in all passes")),
    "prefilled_tokens": ("prefilled_tokens", "Tokens of prompts that were computed"),
    "cached_tokens": ("prefix_hit_tokens", "Tokens of prompts that were in the prefix cache"),
    "generated_tokens": ("generated_tokens", "Tokens and frames that were generated"),
    "preemptions": ("preemptions", "Sequences that had to give up their KV"),
    "exports": ("transfers", "Hand-overs that arrived"),
    "failed_exports": ("failed_transfers", "Hand-overs that failed"),
    "sent_bytes": ("kv_bytes", "Bytes that were handed over"),
    "images": ("images", "Images that were drawn"),
    "frames": ("frames", "Frames of speech that were decoded"),
}

Peers = Callable[[], Awaitable[list[list[Metric]]]]


class Metrics:
    """Each series carries its gateway or its replica, so that the end of one resets no other's counters."""

    def __init__(self, gateway: str = "", peers: Peers | None = None) -> None:
        """`peers` gives `own()` of every gateway, this one's too."""
        self._gateway, self._peers, self._registry = gateway, peers, CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", text, ["model", *labels], registry=self._registry)

        def histogram(name: str, text: str, label: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", text, ["model", label], registry=self._registry, buckets=SECONDS)

        self._requests = counter("requests", "Requests, by how they ended", "route", "status")
        self._errors = counter("errors", "Requests that failed, also within a stream", "route", "status", "code")
        self._retries = counter("retries", "Calls that were made again after a replica was lost", "route")
        self._latency = histogram("request", "Until the end of a good answer", "route")
        self._first = histogram("first_output", "Until the first token, preview or audio", "kind")
        self._phases = histogram("phase", "Of a good answer, in each phase", "phase")

    def count(self, visit: RequestContext, route: str, status: int, seconds: float) -> None:
        model = visit.model_name
        self._requests.labels(model, route, status).inc()
        self._retries.labels(model, route).inc(visit.retries)
        for kind, waited in visit.firsts.items():
            self._first.labels(model, kind).observe(waited)
        if visit.failure:
            self._errors.labels(model, route, status, visit.failure.code or "").inc()
        elif status < 400:
            self._latency.labels(model, route).observe(seconds)
            for phase, spent in visit.timings.seconds.items():
                self._phases.labels(model, phase).observe(spent)

    def own(self) -> list[Metric]:
        families = list(self._registry.collect())
        for family in families:
            kept = (sample for sample in family.samples if not sample.name.endswith("_created"))
            family.samples = [one._replace(labels={**one.labels, "gateway": self._gateway}) for one in kept]
        return families

    async def render(self, models: Sequence[DeployedModel]) -> bytes:
        stages = (_of_stage(model, stage) for model in models for stage in model.replicas)
        merged: dict[str, Metric] = {}
        for family in chain(*await asyncio.gather(self._of_gateways(), *stages)):
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += family.samples
        return generate_latest(SimpleNamespace(collect=merged.values))

    async def _of_gateways(self) -> list[Metric]:
        answers = (self._peers and await self._peers()) or [self.own()]
        return [_single("gateways", "Gateways that answer", "gauge", {}, len(answers)), *chain(*answers)]


@router.get("/metrics", response_class=Response)
async def report_metrics(request: Request, catalog: Served) -> Response:
    """Prometheus's text format, for all gateways and replicas."""
    text = await request.app.state.metrics.render(catalog.models)
    return Response(text, media_type="text/plain; version=0.0.4")


async def _of_stage(model: DeployedModel, stage: str) -> list[Metric]:
    labels, client = {"model": model.name, "stage": stage}, model.stages.get(stage)
    working, own = await client.statuses() if client else [], model.config.stages.of(stage)
    families = [
        _single("replicas", "Replicas that work", "gauge", labels, len(working)),
        _single("min_replicas", "Replicas that a stage should always have", "gauge", labels, own.replicas),
        _single("max_replicas", "Replicas that a stage may grow to", "gauge", labels, own.most_replicas),
        *(family for replica in working for family in _of_replica(replica)),
    ]
    if client:
        with suppress(TimeoutError, RayError):  # the head, which keeps the roll, may be gone
            lost = await asyncio.wait_for(client.count_lost(), ANSWER_SECONDS)
            families.append(_single("restarts", "Replicas that died or froze", "counter", labels, lost))
    return families


def _of_replica(replica: ReplicaStatus) -> Iterator[Metric]:
    labels = {"model": replica.model, "stage": replica.stage, "replica": str(replica.id)[:8]}
    for name, text in GAUGES.items():
        yield _single(name, text, "gauge", labels, getattr(replica.load, name))
    for name, value in replica.load.counters.items():
        if name in COUNTERS:
            yield _single(*COUNTERS[name], "counter", labels, value)


def _single(name: str, text: str, kind: str, labels: dict[str, str], value: float) -> Metric:
    family = Metric(f"baton_{name}", text, kind)
    family.add_sample(family.name + "_total" * (kind == "counter"), labels, value)
    return family
