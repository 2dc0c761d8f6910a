"""Deploys each model as a Ray Serve application of its own, so that one model's trouble never stops another."""

import hashlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve

from baton.config import Config
from baton.errors import StartError
from baton.models.family import Family
from baton.stages.client import StageClient
from baton.stages.messages import EngineFacts
from baton.stages.placement import Machine, Placement, environment, place
from baton.stages.replica import Replica

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class DeployedModel:
    name: str
    family: Family
    stages: Mapping[str, StageClient]
    replicas: Mapping[str, int]
    engine: EngineFacts
    adapters: Sequence[str]


def deploy(config: Config, families: Sequence[Family], on_ready: Callable[[Placement], None]) -> list[DeployedModel]:
    """Returns once every replica works."""
    placements = place(config, families, Machine.here(gpus=int(ray.cluster_resources().get("GPU", 0))))
    names = [model.served_name for model in config.models]
    by_model = [[placement for placement in placements if placement.spec.model == name] for name in names]
    serve.start(proxy_location="Disabled", logging_config={"log_level": "INFO" if config.verbose else "WARNING"})
    targets = [
        serve.RunTarget(_application(stages), _application_name(name), route_prefix=None)
        for name, stages in zip(names, by_model, strict=True)
    ]
    serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
    _await_replicas(placements, on_ready)
    return [_connect(*model) for model in zip(names, families, by_model, strict=True)]


def withdraw(config: Config) -> None:
    """Takes the models off a cluster that outlives this process."""
    for model in config.models:
        serve.delete(_application_name(model.served_name))


def _application_name(model: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', model).strip('-')[-40:]}-{hashlib.sha256(model.encode()).hexdigest()[:6]}"


def _application(stages: Sequence[Placement]) -> Any:
    """A later stage calls the earlier ones."""
    bound: dict[str, Any] = {}
    for placement in stages:
        deployment = serve.deployment(
            Replica,
            name=placement.spec.stage,
            num_replicas=placement.replicas,
            ray_actor_options={"num_cpus": 0, "num_gpus": placement.gpus},
            max_ongoing_requests=1024,  # each stage has its own queue
            max_constructor_retry_count=1,
            health_check_period_s=5,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config={"enable_access_log": False},
        )
        bound[placement.spec.stage] = deployment.bind(placement.spec, environment(placement.spec), **bound)
    return bound[stages[-1].spec.stage]


def _await_replicas(placements: Sequence[Placement], on_ready: Callable[[Placement], None]) -> None:
    pending = list(placements)
    while pending:
        time.sleep(POLL_SECONDS)
        applications = serve.status().applications
        for placement in list(pending):
            spec = placement.spec
            status = applications[_application_name(spec.model)].deployments.get(spec.stage)
            if status is None:
                continue
            if status.status == "DEPLOY_FAILED":
                # Serve passes a constructor's error on only as the text of its traceback.
                reason = " ".join(status.message.rpartition(f"{StartError.__name__}: ")[2].split())
                raise StartError(f"{spec.model}: the {spec.stage} stage could not start. {reason}")
            if status.status == "HEALTHY":
                pending.remove(placement)
                on_ready(placement)


def _connect(name: str, family: Family, stages: Sequence[Placement]) -> DeployedModel:
    replicas = {placement.spec.stage: placement.replicas for placement in stages}
    handles = {stage: serve.get_deployment_handle(stage, _application_name(name)) for stage in replicas}
    facts = handles["ar"].call.remote("facts").result()
    clients = {stage: StageClient(stage, handle) for stage, handle in handles.items()}
    return DeployedModel(name, family, clients, replicas, facts, tuple(stages[0].spec.config.ar.adapters))
