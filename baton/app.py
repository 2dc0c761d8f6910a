"""The whole server as one Ray Serve application, for `serve run` and KubeRay: the import path `baton.app:build`."""

import hashlib
import logging
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray import serve

from baton.cluster.applications import cluster_machine, short_name
from baton.cluster.deployments import NOMINAL, bind_stages, common_options
from baton.cluster.start import group_resource, join
from baton.config import GATEWAY, Config
from baton.errors import StartError
from baton.launch.gateway import Gateway, Listing
from baton.launch.keys import new_key
from baton.launch.models import find_models
from baton.launch.settings import load_config
from baton.placement.plan import PlannedModel, on_cluster
from baton.rpc.ray_private import HEAD_RESOURCE
from baton.stages.runtime.environment import QUIET

logger = logging.getLogger(__name__)

TRIES = 3  # nobody is at a terminal, to start again after a download has failed


def build(arguments: dict[str, Any]) -> serve.Application:
    """Builds the application. `arguments` is the content of a configuration file, or names one as `config`."""
    values = Path(arguments["config"]) if arguments.keys() == {"config"} else arguments
    config = load_config(values, [], [], {})
    if not ray.is_initialized():  # or `serve run` might start a cluster of its own, with Ray's defaults
        join(config.address or "auto", {"namespace": "serve"})
    with tempfile.TemporaryDirectory() as scratch:
        models = on_cluster(find_models(config, Path(scratch), logger.warning), config, cluster_machine, logger.warning)
    if not models:
        raise StartError("No model could be started")
    listings = [
        Listing(model.config, model.origin, bind_stages(model.stages, config, _prefix(model), TRIES))
        for model in models
    ]
    gateway = serve.deployment(
        Gateway,
        name=GATEWAY,
        num_replicas=config.cluster.gateways,
        ray_actor_options={"num_cpus": 0, "resources": _home_of_gateways(config), "runtime_env": {"env_vars": QUIET}},
        max_constructor_retry_count=TRIES,
        **common_options(config) | {"health_check_timeout_s": 30},  # a large body may hold up its loop
    )
    return gateway.bind(config, listings, new_key())


def _prefix(model: PlannedModel) -> str:
    """The start of a model's deployment names. Serve updates them one by one, so unlike stages must get new names."""
    settings = [(one.spec.dtype, one.spec.quantization, one.spec.section.computing_options()) for one in model.stages]
    version = repr((model.origin, model.config.options, settings))
    return f"{short_name(model.name)}-{hashlib.sha256(version.encode()).hexdigest()[:6]}-"


def _home_of_gateways(config: Config) -> dict[str, float]:
    """The resource that leads gateways to their nodes. Among the stages, one would keep an idle GPU node in use."""
    if group := config.cluster.group_of(GATEWAY):
        return {group_resource(group): NOMINAL}
    return {HEAD_RESOURCE: NOMINAL} if config.cluster.groups else {}
