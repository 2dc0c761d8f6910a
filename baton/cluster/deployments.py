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

from baton.cluster.start import QUIET, group_resource
from baton.config import Config, StageConfig
from baton.placement.devices import Placement
from baton.rpc.routing import PrefixRouter
from baton.stages.runtime.replica import Replica

LONGEST_LOOK_BACK = 30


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
    """By stage. A later one calls the earlier ones. `tries` is for the first start: a replacement has no limit."""
    bound: dict[str, Any] = {}
    for placement in stages:
        spec, seats, needs = placement.spec, placement.seats, {}
        options = common_options(config) | _scaling(spec.config.of(spec.stage), config)
        if spec.origin:  # on a cluster, which others may use too, Ray chooses the node and the GPUs
            share = _gpu_share(placement)
            spec = spec.on(min(seats, key=lambda seat: seat.share)) if seats else spec
            spec, seats, needs = replace(spec, gpu_share=share), (), _needs(placement, share, config)
            if placement.most_per_node and share < 1:  # or its replicas could take the room that another stage needs
                options["max_replicas_per_node"] = placement.most_per_node
        if spec.stage == "ar":
            options["request_router_config"] = RequestRouterConfig(request_router_class=PrefixRouter)
        deployment = serve.deployment(
            Replica,
            name=prefix + spec.stage,
            ray_actor_options={"num_cpus": 0, **needs},
            max_constructor_retry_count=tries,
            **options,
        )
        bound[spec.stage] = deployment.bind(spec, seats, **bound)
    return bound


def _gpu_share(placement: Placement) -> float:
    if not placement.seats or placement.workers > 1:
        return 1
    return max(0.01, math.floor(100 * min(seat.share for seat in placement.seats) + 1e-6) / 100)


def _needs(placement: Placement, gpu_share: float, config: Config) -> dict[str, Any]:
    needs: dict[str, Any] = {"runtime_env": {"env_vars": QUIET | (_hub_settings() if config.address else {})}}
    if placement.group:
        needs["resources"] = {group_resource(placement.group): 0.001}
    if placement.seats:
        needs["num_gpus"] = gpu_share * placement.workers
    elif placement.group and config.check:  # which makes the autoscaler add a node
        needs["memory"] = placement.workers * placement.budget.total
    return needs


def _hub_settings() -> dict[str, str]:
    """The nodes download with the token, the endpoint and the cache of whoever started the server."""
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
