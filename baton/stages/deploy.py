"""Deploys each model as a Ray Serve application of its own, so that one model's trouble never stops another."""

import asyncio
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from baton.config import Config, ModelConfig
from baton.errors import StartError
from baton.models.family import Family
from baton.stages.client import StageClient
from baton.stages.cluster import TUNING
from baton.stages.deployments import bind_stages
from baton.stages.machine import Machine
from baton.stages.messages import EngineFacts
from baton.stages.placement import Placement


@dataclass(frozen=True)
class DeployedModel:
    name: str
    config: ModelConfig
    family: Family
    stages: Mapping[str, StageClient] = field(default_factory=dict)  # none while it is starting
    engine: EngineFacts = field(default_factory=EngineFacts)

    @property
    def replicas(self) -> dict[str, int]:
        """The fewest."""
        return {stage: getattr(self.config.stages, stage).replicas for stage in self.family.stages}

    def size_of(self, stage: str) -> int:
        """Its replicas, with those that it has grown by."""
        own = getattr(self.config.stages, stage)
        return max(own.replicas, self.stages[stage].count_working() if own.most_replicas > own.replicas else 0)

    async def connected(self, handles: Mapping[str, DeploymentHandle]) -> "DeployedModel":
        stages = {stage: StageClient(stage, handle) for stage, handle in handles.items()}
        return replace(self, stages=stages, engine=await stages["ar"].call("facts") if "ar" in stages else self.engine)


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


def deploy(stages: Sequence[Placement], config: Config) -> None:
    """Returns at once."""
    *_, last = bind_stages(stages, config).values()
    target = serve.RunTarget(last, short_name(stages[0].spec.model), route_prefix=None)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def applications() -> Mapping[str, Any]:
    """Dear to ask for: one answer serves all models."""
    return serve.status().applications


def working_stages(model: str, known: Mapping[str, Any]) -> set[str]:
    """Those whose replicas all work, by an answer of `applications`. Raises if one could not start."""
    stages = getattr(known.get(short_name(model)), "deployments", {})
    for stage, status in stages.items():
        if status.status == "DEPLOY_FAILED":
            # Serve passes a constructor's error on only as the text of its traceback.
            reason = " ".join(status.message.rpartition(f"{StartError.__name__}: ")[2].split())
            raise StartError(f"the {stage} stage could not start. {reason}")
    return {stage for stage, status in stages.items() if status.status == "HEALTHY"}


def waits_for_room(model: str, known: Mapping[str, Any]) -> bool:
    """Serve says so after half a minute."""
    stages = getattr(known.get(short_name(model)), "deployments", {})
    return any("to be scheduled" in status.message for status in stages.values())


def connect(config: ModelConfig, family: Family) -> DeployedModel:
    handles = {stage: serve.get_deployment_handle(stage, short_name(config.served_name)) for stage in family.stages}
    return asyncio.run(DeployedModel(config.served_name, config, family).connected(handles))


def withdraw(model: str) -> None:
    serve.delete(short_name(model))


def short_name(model: str) -> str:
    """Of the characters that Serve allows."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', model).strip('-')[-40:]}-{hashlib.sha256(model.encode()).hexdigest()[:6]}"
