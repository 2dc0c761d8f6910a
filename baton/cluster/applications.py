"""Deploys each model as a Ray Serve application of its own, so that one model's trouble never stops another."""

import asyncio
import hashlib
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.cluster.deployed import DeployedModel
from baton.cluster.deployments import bind_stages
from baton.cluster.start import TUNING
from baton.config import Config, ModelConfig
from baton.errors import StartError
from baton.models.family import Family
from baton.placement.devices import Placement
from baton.placement.machine import Machine

WITHDRAW_TRIES = 15


def start_serve(verbose: bool) -> None:
    controller = {"runtime_env": {"env_vars": {name: os.environ[name] for name in TUNING if "SERVE" in name}}}
    serve.start(
        proxy_location="Disabled",
        controller_options=controller,
        logging_config={"log_level": "INFO" if verbose else "WARNING"},
    )


def cluster_machine() -> Machine:
    """A running cluster as one machine, with all its GPUs taken to be like one of them."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    count = int(sum(node["Resources"].get("GPU", 0) for node in nodes))
    best = max(nodes, key=lambda node: [node["Resources"].get(kind, 0) for kind in ("GPU", "CPU")])
    # It asks for no GPU, since all may be in use.
    there = NodeAffinitySchedulingStrategy(best["NodeID"], soft=False)
    node = ray.get(ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=there)(_machine_there).remote())
    return replace(node.holding(node.gpus[:1] * count), is_own=False, memory=node.memory * len(nodes))


def _machine_there() -> Machine:
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return Machine.here()


def deploy(stages: Sequence[Placement], config: Config) -> None:
    """Hands a model's stages to Serve, and does not wait for them to start."""
    *_, last = bind_stages(stages, config).values()
    target = serve.RunTarget(last, short_name(stages[0].spec.model), route_prefix=None)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


class _Claim:
    """An actor whose name tells that a running server has a model. Ray ends it with that server."""


def claim(model: str) -> object:
    """Reserves a model's name on a cluster for as long as the result is kept. Raises if another server has it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"name": short_name(model), "namespace": "baton", "num_cpus": 0, "scheduling_strategy": here}
    try:
        return ray.remote(_Claim).options(**options, max_restarts=-1).remote()
    except ValueError:
        raise StartError(
            f"Another server on this cluster has a model called {model!r}. Stop that one, or give another NAME=MODEL"
        ) from None


def applications() -> Mapping[str, Any]:
    """The status of each application. It is dear to ask for, so one answer should serve all models."""
    return serve.status().applications


def working_stages(model: str, known: Mapping[str, Any]) -> set[str]:
    """The stages whose replicas all work, by an answer of `applications`. Raises if one could not start."""
    stages = getattr(known.get(short_name(model)), "deployments", {})
    for stage, status in stages.items():
        if status.status == "DEPLOY_FAILED":
            # Serve passes a constructor's error on only as the text of its traceback.
            reason = " ".join(status.message.rpartition(f"{StartError.__name__}: ")[2].split())
            raise StartError(f"the {stage} stage could not start. {reason}")
    return {stage for stage, status in stages.items() if status.status == "HEALTHY"}


def is_given_up(model: str, known: Mapping[str, Any]) -> bool:
    """Whether Serve has stopped replacing a stage's replicas, as a restarted controller does if the first one fails."""
    stages = getattr(known.get(short_name(model)), "deployments", {})
    return any(status.status == "DEPLOY_FAILED" for status in stages.values())


def waits_for_room(model: str, known: Mapping[str, Any]) -> bool:
    """Whether a replica is waiting for a node with room. Serve reports this only after 30 s."""
    stages = getattr(known.get(short_name(model)), "deployments", {})
    return any("to be scheduled" in status.message for status in stages.values())


def connect(config: ModelConfig, family: Family) -> DeployedModel:
    model = DeployedModel.starting(config, family)
    handles = {stage: serve.get_deployment_handle(stage, short_name(model.name)) for stage in model.kinds}
    return asyncio.run(model.connected(handles))


def withdraw(model: str) -> None:
    """Has Serve stop a model's replicas, and waits for that. It asks again while the controller restarts."""
    for _ in range(WITHDRAW_TRIES):
        with suppress(RayActorError):
            with suppress(TimeoutError):  # Serve goes on with it
                serve.delete(short_name(model))
            return
        time.sleep(1)


def short_name(model: str) -> str:
    """A name for the model's application, made of the characters that Serve allows."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", model).strip("-")[-40:]
    return f"{readable}-{hashlib.sha256(model.encode()).hexdigest()[:6]}"
