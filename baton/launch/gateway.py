"""The gateway as a Ray Serve deployment, behind Serve's proxies. It can have several replicas."""

import asyncio
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import ray
from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle

from baton.cluster.deployed import DeployedModel
from baton.config import GATEWAY, Config, ModelConfig
from baton.errors import Unavailable
from baton.launch.keys import with_a_key
from baton.models.registry import locate_model, open_family
from baton.processes import keep_imports
from baton.rpc.deployment import ask_all
from baton.rpc.ray_private import proxy_host
from baton.server.app import build_app
from baton.server.media.links import LinkStore
from baton.server.metrics import Metrics
from baton.server.pipelines.catalog import Catalog
from baton.stages.runtime.spec import Origin
from baton.tasks import gather
from baton.telemetry.collector import find_collector
from baton.telemetry.logs import start_telemetry
from baton.telemetry.traces import flush_traces

logger = logging.getLogger(__name__)

POLL_SECONDS, JOIN_SECONDS = 0.5, 3


@dataclass(frozen=True)
class Listing:
    """What a gateway is told of one model."""

    config: ModelConfig
    origin: Origin
    stages: Mapping[str, DeploymentHandle]


@serve.ingress()
class Gateway:
    async def __init__(self, config: Config, listings: Sequence[Listing], spare_key: str) -> None:  # type: ignore[misc]
        """All gateways get one `spare_key`, and take it if Serve's proxies turn out to listen beyond loopback."""
        name = ray.get_runtime_context().get_actor_id()[:8]
        start_telemetry(config.logs, find_collector(config.traces), stage=GATEWAY, replica=name)
        config = with_a_key(config, proxy_host(), spare_key, logger.critical)
        self._config, self._scratch = config, tempfile.TemporaryDirectory(prefix="gateway")
        self._metrics, self._peers = Metrics(name, self._ask_peers), serve.get_deployment_handle(GATEWAY)
        self._links = LinkStore(self._find_image)
        self._catalog = Catalog(await gather(asyncio.to_thread(self._open, listing) for listing in listings))
        keep_imports()
        self._joining = [asyncio.create_task(self._join(listing)) for listing in listings]
        await asyncio.wait(self._joining, timeout=JOIN_SECONDS)  # a further gateway refuses no model that works

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self._catalog, self._config, self._metrics, self._links, is_proxied=True)

    def __del__(self) -> None:
        flush_traces()

    async def samples(self) -> list[Metric]:
        return self._metrics.own(self._catalog.models)

    async def _ask_peers(self) -> list[list[Metric]]:
        return [answer for answer in await ask_all(self._peers, "samples") if isinstance(answer, list)]

    async def image(self, name: str) -> bytes | None:
        return self._links.own(name)

    async def _find_image(self, name: str) -> bytes | None:
        return next((one for one in await ask_all(self._peers, "image", name) if isinstance(one, bytes)), None)

    def _open(self, listing: Listing) -> DeployedModel:
        source = locate_model(listing.origin.source, listing.origin.commit)
        checkpoint = source.outline_with_extras(Path(tempfile.mkdtemp(dir=self._scratch.name)))
        family = open_family(checkpoint, listing.config.options)
        return DeployedModel.starting(listing.config, family)

    async def _join(self, listing: Listing) -> None:
        """Offers a model once each of its stages has a replica."""
        while True:
            try:
                model = await self._catalog.named(listing.config.served_name).connected(listing.stages)
                if all(await gather(client.deployment.is_working() for client in model.clients.values())):
                    self._catalog.update(model)
                    return logger.info("%s is ready", model.name)
            except Unavailable as error:
                logger.info("%s is not ready: %s", listing.config.served_name, error.message)
            await asyncio.sleep(POLL_SECONDS)
