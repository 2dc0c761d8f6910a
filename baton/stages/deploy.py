"""Deploys each model as a Ray Serve application of its own, so that one model's trouble never stops another."""

import hashlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from baton.config import ModelConfig
from baton.errors import StartError
from baton.models.family import Family
from baton.stages.client import StageClient
from baton.stages.cluster import TUNING
from baton.stages.machine import Machine
from baton.stages.messages import EngineFacts
from baton.stages.placement import Placement, environment
from baton.stages.replica import Replica
from baton.stages.routing import PrefixRouter


@dataclass(frozen=True)
class DeployedModel:
    name: str
    config: ModelConfig
    family: Family
    stages: Mapping[str, StageClient] = field(default_factory=dict)  # none while it is starting
    engine: EngineFacts = field(default_factory=EngineFacts)

    @property
    def replicas(self) -> dict[str, int]:
        return {stage: getattr(self.config.stages, stage).replicas for stage in self.family.stages}


def start_serve(verbose: bool) -> None:
    controller = {"runtime_env": {"env_vars": {name: os.environ[name] for name in TUNING if "SERVE" in name}}}
    serve.start(
        proxy_location="Disabled",
        controller_options=controller,
        logging_config={"log_level": "INFO" if verbose else "WARNING"},
    )


def cluster_machine() -> Machine:
    """A running cluster as one machine, with all its GPUs taken to be like one of them."""
    resources = ray.cluster_resources()
    count = int(resources.get("GPU", 0))
    node = ray.get(ray.remote(num_cpus=0, num_gpus=0.001 * bool(count))(_machine_there).remote())
    gpus = tuple(replace(node.gpus[0], id=str(index), taken=0) for index in range(count))
    return replace(node, gpus=gpus, is_own=False, memory=node.memory * sum(one["Alive"] for one in ray.nodes()))


def _machine_there() -> Machine:
    return Machine.here()


def deploy(stages: Sequence[Placement], is_private: bool) -> None:
    """Returns at once. A later stage calls the earlier ones."""
    bound: dict[str, Any] = {}
    for placement in stages:
        spec, seats, gpus = placement.spec, placement.seats, 0.0
        if seats and not is_private:  # others may use this cluster too, so Ray chooses the GPUs
            share = 1 if placement.workers > 1 else max(0.01, math.floor(100 * min(one.share for one in seats)) / 100)
            spec, seats, gpus = replace(spec, gpu_share=share), (), share * placement.workers
        deployment = serve.deployment(
            Replica,
            name=spec.stage,
            num_replicas=placement.replicas,
            ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
            max_ongoing_requests=100_000,  # the gateway bounds them, and each stage has its own queue
            **(
                {"request_router_config": RequestRouterConfig(request_router_class=PrefixRouter)}
                if spec.stage == "ar"
                else {}
            ),
            max_constructor_retry_count=1,
            health_check_period_s=2,
            health_check_timeout_s=3,  # three in a row make a replica frozen
            graceful_shutdown_wait_loop_s=0.1,
            logging_config={"enable_access_log": False},
        )
        bound[spec.stage] = deployment.bind(spec, environment(spec), seats, **bound)
    target = serve.RunTarget(bound[spec.stage], _application_name(spec.model), route_prefix=None)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def applications() -> Mapping[str, Any]:
    """Dear to ask for: one answer serves all models."""
    return serve.status().applications


def working_stages(model: str, known: Mapping[str, Any]) -> set[str]:
    """Those whose replicas all work, by an answer of `applications`. Raises if one could not start."""
    stages = getattr(known.get(_application_name(model)), "deployments", {})
    for stage, status in stages.items():
        if status.status == "DEPLOY_FAILED":
            # Serve passes a constructor's error on only as the text of its traceback.
            reason = " ".join(status.message.rpartition(f"{StartError.__name__}: ")[2].split())
            raise StartError(f"the {stage} stage could not start. {reason}")
    return {stage for stage, status in stages.items() if status.status == "HEALTHY"}


def waits_for_room(model: str, known: Mapping[str, Any]) -> bool:
    """Serve says so after half a minute."""
    stages = getattr(known.get(_application_name(model)), "deployments", {})
    return any("to be scheduled" in status.message for status in stages.values())


def connect(config: ModelConfig, family: Family) -> DeployedModel:
    name = config.served_name
    handles = {stage: serve.get_deployment_handle(stage, _application_name(name)) for stage in family.stages}
    facts = handles["ar"].call.remote("facts").result() if "ar" in handles else EngineFacts()
    return DeployedModel(
        name, config, family, {stage: StageClient(stage, one) for stage, one in handles.items()}, facts
    )


def withdraw(model: str) -> None:
    serve.delete(_application_name(model))


def _application_name(model: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', model).strip('-')[-40:]}-{hashlib.sha256(model.encode()).hexdigest()[:6]}"
