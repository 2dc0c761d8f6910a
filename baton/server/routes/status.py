"""The routes that describe the server: its models, its health and its replicas."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter

from baton.cluster.deployed import DeployedModel
from baton.errors import Unavailable
from baton.server.pipelines.catalog import TASKS, Catalog, Served, naming_no_model
from baton.server.pipelines.context import ThisVisit
from baton.stages.messages import ReplicaStatus
from baton.tasks import gather

router = APIRouter(tags=["server"])


@router.get("/v1/models")
async def list_models(catalog: Served) -> dict[str, Any]:
    return {"object": "list", "data": [_entry(catalog, name) for name in catalog.names]}


@router.get("/v1/models/{name:path}")
async def describe_model(name: str, catalog: Served) -> dict[str, Any]:
    return _entry(catalog, name)


@router.get("/health/live")
async def check_gateway() -> dict[str, str]:
    """200 while the gateway answers."""
    return {"status": "ok"}


@router.get("/health")
async def check_stages(catalog: Served, visit: ThisVisit, model: str | None = None) -> dict[str, str]:
    """200 when every stage, of all models or of the one named, has a working replica; otherwise 503."""

    async def check(one: DeployedModel, stage: str) -> None:
        if not (one.stages and await one.stages[stage].is_working()):
            raise Unavailable(f"The {stage} stage of {one.name} has no working replica.")

    with naming_no_model(visit):
        models = [catalog.named(model)] if model else catalog.models
        await gather(check(one, stage) for one in models for stage in one.replicas)
    return {"status": "ok"}


@router.get("/status")
async def list_replicas(catalog: Served) -> dict[str, Any]:
    """Each replica, with its load and its counters."""
    rows = [asdict(replica) for replicas in await _replicas(catalog.models) for replica in replicas]
    return {"replicas": [row | row.pop("load") for row in rows]}


def _entry(catalog: Catalog, name: str) -> dict[str, Any]:
    model = catalog.named(name)
    return {
        "id": name,
        "object": "model",
        "created": catalog.created,
        "owned_by": "baton",
        "max_model_len": model.engine.context_limit,
        "tasks": [key for key, task in TASKS.items() if task.is_possible(model)],
    }


async def _replicas(models: Sequence[DeployedModel]) -> list[list[ReplicaStatus]]:
    """By stage, with the working replicas first."""

    async def of_stage(model: DeployedModel, stage: str) -> list[ReplicaStatus]:
        if not model.stages:
            return [ReplicaStatus(model.name, stage, "starting")] * model.replicas[stage]
        working = sorted(await model.stages[stage].statuses(), key=lambda replica: replica.pid or 0)
        return working + [ReplicaStatus(model.name, stage, "unavailable")] * (model.replicas[stage] - len(working))

    return await asyncio.gather(*(of_stage(model, stage) for model in models for stage in model.replicas))
