"""The routes that describe the server: its models, its health, its replicas and its metrics."""

import asyncio
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response

from baton.cluster.deployed import DeployedModel
from baton.errors import Unavailable
from baton.rpc.messages import ReplicaStatus
from baton.server.pipelines.catalog import TASKS, Catalog, engine_facts
from baton.server.routes.dependencies import Served, ThisRequest, naming_no_model
from baton.tasks import gather

router = APIRouter(tags=["server"])


@router.get("/v1/models")
async def list_models(catalog: Served) -> dict[str, Any]:
    return {"object": "list", "data": [_entry(catalog, name) for name in catalog.names]}


@router.get("/v1/models/{name:path}")
async def describe_model(name: str, catalog: Served) -> dict[str, Any]:
    return _entry(catalog, name)


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
async def check_gateway() -> dict[str, str]:
    """200 while the gateway answers."""
    return {"status": "ok"}


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def check_stages(catalog: Served, request: ThisRequest, model: str | None = None) -> dict[str, str]:
    """200 when every stage, of all models or of the one named, has a working replica; otherwise 503."""

    async def check(one: DeployedModel, stage: str) -> None:
        if not (one.clients and await one.clients[stage].deployment.is_working()):
            raise Unavailable(f"The {stage} stage of {one.name} has no working replica.")

    with naming_no_model(request):
        models = [catalog.named(model)] if model else catalog.models
        await gather(check(one, stage) for one in models for stage in one.kinds)
    return {"status": "ok"}


@router.get("/version")
async def tell_versions() -> dict[str, str]:
    """`version` is vLLM's, by which its clients tell what a server can do."""
    return {"version": version("vllm"), "baton": version("baton")}


@router.get("/status")
async def list_replicas(catalog: Served) -> dict[str, Any]:
    """Each replica, with its load and its counters."""
    by_stage = await asyncio.gather(*(_replicas(model, stage) for model in catalog.models for stage in model.kinds))
    rows = [asdict(replica) for replicas in by_stage for replica in replicas]
    for row in rows:
        row.update(row.pop("load"))
    return {"replicas": rows}


@router.get("/metrics", response_class=Response)
async def report_metrics(http: Request, catalog: Served) -> Response:
    """Prometheus's text format, for all gateways and replicas."""
    return Response(await http.app.state.metrics.render(catalog.models), media_type="text/plain; version=0.0.4")


def _entry(catalog: Catalog, name: str) -> dict[str, Any]:
    model = catalog.named(name)
    return {
        "id": name,
        "object": "model",
        "created": catalog.created,
        "owned_by": "baton",
        "max_model_len": engine_facts(model).context_limit,
        "tasks": [key for key, task in TASKS.items() if task.is_possible(model)],
    }


async def _replicas(model: DeployedModel, stage: str) -> list[ReplicaStatus]:
    """A stage's working replicas, and then an entry for each one that it lacks."""
    fewest = model.sections[stage].replicas
    if not model.clients:
        return [ReplicaStatus(model.name, stage, "starting")] * fewest
    working = sorted(await model.clients[stage].deployment.statuses(), key=lambda replica: replica.pid or 0)
    return working + [ReplicaStatus(model.name, stage, "unavailable")] * (fewest - len(working))
