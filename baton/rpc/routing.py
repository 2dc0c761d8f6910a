"""Sends calls with the same key to the same `ar` replica, which has their prefix cached, unless it is overworked."""

import hashlib
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from baton.rpc.attempts import note_attempt
from baton.stages.messages import ExportOrder

SLACK = 4  # calls; so many more than a quarter above the least busy replica's still go to the one with the prefix


class PrefixRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """In ranks; Serve takes the least busy of the first rank that answers."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        if not (key := pending_request.metadata.session_id):
            return [candidate_replicas]
        chosen = choose(key, loads := self._loads(candidate_replicas))
        if chosen != choose(key, dict.fromkeys(loads, 0)):
            # A cached load includes other callers' calls, and stays after they have ended.
            await self._probe_queue_lens(candidate_replicas, 0)
            chosen = choose(key, self._loads(candidate_replicas))
        return [[one for one in candidate_replicas if one.replica_id.unique_id == chosen], candidate_replicas]

    def _loads(self, replicas: list[RunningReplica]) -> dict[str, int]:
        return {one.replica_id.unique_id: self.replica_queue_len_cache.get(one.replica_id) or 0 for one in replicas}

    async def _choose_replica_for_request(self, pending_request: PendingRequest, **options: Any) -> RunningReplica:
        """Serve's public hooks tell only of the attempt that was accepted."""
        replica = await super()._choose_replica_for_request(pending_request, **options)
        for order in pending_request.args:
            if isinstance(order, ExportOrder):
                note_attempt(order.id, replica.actor_id.hex())
        return replica


def choose(key: str, loads: dict[str, int]) -> str:
    """By rendezvous hashing: every caller agrees, and a replica that comes or goes moves only its own keys."""
    bound = 1.25 * min(loads.values()) + SLACK
    able = (name for name, load in loads.items() if load <= bound)
    return max(able, key=lambda name: hashlib.sha256(f"{key} {name}".encode()).digest())
