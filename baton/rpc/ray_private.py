"""Every use of a private name of Ray's. A test looks each one up, so that an upgrade which drops one fails plainly."""

from abc import abstractmethod
from typing import Any

import ray
from ray._private.state import actors  # the public call needs the dashboard
from ray.experimental import internal_kv
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

HEAD_RESOURCE = "node:__internal_head__"

# The cluster's key-value store.
store_key = internal_kv._internal_kv_put
delete_key = internal_kv._internal_kv_del
list_keys = internal_kv._internal_kv_list


def start_local_cluster(folder: str, **options: Any) -> None:
    """Starts Ray on this machine, with its logs and sockets in `folder`."""
    ray.init("local", _temp_dir=folder, **options)


def is_dead(actor: str) -> bool:
    """Whether the actor has died. One that Ray no longer lists has."""
    return actors(actor).get("State", "DEAD") == "DEAD"


def proxy_host() -> str:
    """The address on which Serve's HTTP proxies listen."""
    return _get_global_client().http_config.host or ""


async def broadcast(handle: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """Calls every replica, and returns a result to await for each. Serve's public way waits for all at once."""
    return await handle.broadcast(method, *arguments)._fetch_replica_results_async()


class RouterWithHooks(RequestRouter):
    @abstractmethod
    def on_attempt(self, request: PendingRequest, replica: RunningReplica) -> None:
        """Called before each attempt to send a request. Serve's public hooks tell only of the one that was accepted."""

    async def refresh_loads(self, replicas: list[RunningReplica]) -> None:
        await self._probe_queue_lens(replicas, 0)

    async def _choose_replica_for_request(self, pending_request: PendingRequest, **options: Any) -> RunningReplica:
        replica = await super()._choose_replica_for_request(pending_request, **options)
        self.on_attempt(pending_request, replica)
        return replica
