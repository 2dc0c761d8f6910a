"""A model's stages as Ray Serve deployments: what each replica asks of its node, and how their number changes."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from huggingface_hub import get_token
from ray import serve
from ray.serve.config import AutoscalingConfig, RequestRouterConfig

from baton.cluster.start import group_resource
from baton.config import Config
from baton.placement.devices import Placement
from baton.rpc.routing import PrefixRouter
from baton.stages.kind import StageConfig
from baton.stages.runtime.environment import QUIET
from baton.stages.runtime.replica import Replica

LONGEST_LOOK_BACK = 30
NOMINAL = 0.001  # of a resource, which is asked for only to land on a node that has it


def common_options(config: Config) -> dict[str, Any]:
    return {
        "max_ongoing_requests": 100_000,  # the gateway bounds them, and each stage has its own queue
        "health_check_period_s": 2,
        "health_check_timeout_s": 3,  # three in a row make a replica frozen
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": config.drain_seconds,
        "logging_config": {"enable_access_log": False},
    }


def bind_stages(stages: Sequence[Placement], config: Config, prefix: str = "", tries: int = 1) -> dict[str, Any]:
    """A model's deployments by stage; the last holds all. Only the first start is limited to `tries`."""
    bound: dict[str, Any] = {}
    for placement in stages:
        spec, slots = placement.spec, placement.slots
        options = common_options(config) | _scaling(spec.section, config)
        options |= {"ray_actor_options": {"num_cpus": 0}, "max_constructor_retry_count": tries}
        if spec.origin:  # on a cluster, which others may use too, Ray chooses the node and the GPUs
            share = _gpu_share(placement)
            if slots:
                spec = spec.in_slot(min(slots, key=lambda slot: slot.share))
            spec, slots = replace(spec, gpu_share=share), ()
            options["ray_actor_options"] |= _needs(placement, share, config)
            if placement.most_per_node and share < 1:  # or its replicas could take the room that another stage needs
                options["max_replicas_per_node"] = placement.most_per_node
        if spec.kind.routes_by_key:
            options["request_router_config"] = RequestRouterConfig(request_router_class=PrefixRouter)
        bound[spec.stage] = serve.deployment(Replica, name=prefix + spec.stage, **options).bind(spec, slots, **bound)
    return bound


def _gpu_share(placement: Placement) -> float:
    if not placement.slots or placement.workers > 1:
        return 1
    return max(0.01, math.floor(100 * min(slot.share for slot in placement.slots) + 1e-6) / 100)


def _needs(placement: Placement, gpu_share: float, config: Config) -> dict[str, Any]:
    needs: dict[str, Any] = {"runtime_env": {"env_vars": QUIET | (_hub_settings() if config.address else {})}}
    if placement.group:
        needs["resources"] = {group_resource(placement.group): NOMINAL}
    if placement.slots:
        needs["num_gpus"] = gpu_share * placement.workers
    elif placement.group and config.check:  # which makes the autoscaler add a node
        needs["memory"] = placement.workers * placement.budget.total
    return needs


def _hub_settings() -> dict[str, str]:
    """The variables that have the nodes download with the token, endpoint and cache of whoever started the server."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    return settings | ({"HF_TOKEN": token} if (token := get_token()) else {})


def _scaling(stage: StageConfig, config: Config) -> dict[str, Any]:
    if stage.most_replicas == stage.replicas:
        return {"num_replicas": stage.replicas}
    look_back = min(LONGEST_LOOK_BACK, max(1, stage.grow_seconds))
    with warnings.catch_warnings(category=DeprecationWarning, action="ignore"):  # what is to replace it does nothing
        scaling = AutoscalingConfig(
            min_replicas=stage.replicas,
            max_replicas=stage.most_replicas,
            target_ongoing_requests=stage.target_load,
            upscale_delay_s=stage.grow_seconds,
            downscale_delay_s=stage.shrink_seconds,
            look_back_period_s=look_back,
            metrics_interval_s=look_back / 3,
        )
    drain = max(config.drain_seconds, config.limits.silence_seconds)  # there is no hurry to shrink
    return {"autoscaling_config": scaling, "graceful_shutdown_timeout_s": drain}
