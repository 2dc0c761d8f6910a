"""Sends calls with the same key to the same replica, which has their prefix cached, unless it is overworked."""

import hashlib

from ray.serve.request_router import PendingRequest, RunningReplica

from baton.rpc.messages import Call
from baton.rpc.ray_private import RouterWithHooks

SLACK = 4  # calls; so many more than a quarter above the least busy replica's still go to the one with the prefix


class PrefixRouter(RouterWithHooks):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ranks the replicas. Serve takes the least busy one of the first rank that answers."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        if not (key := pending_request.metadata.session_id):
            return [candidate_replicas]
        loads = self._loads(candidate_replicas)
        chosen = choose(key, loads)
        if chosen != choose(key, dict.fromkeys(loads, 0)):
            # A cached load includes other callers' calls, and stays after they have ended.
            await self.refresh_loads(candidate_replicas)
            chosen = choose(key, self._loads(candidate_replicas))
        return [[one for one in candidate_replicas if one.replica_id.unique_id == chosen], candidate_replicas]

    def on_attempt(self, request: PendingRequest, replica: RunningReplica) -> None:
        """Tells the caller where its call goes, so that it can guard its memory against a late write.

        Serve silently sends a call to another replica if the first did not acknowledge it, though it may have begun.
        """
        for call in request.args:
            if isinstance(call, Call):
                call.sent_to.append(replica.actor_id.hex())

    def _loads(self, replicas: list[RunningReplica]) -> dict[str, int]:
        return {one.replica_id.unique_id: self.replica_queue_len_cache.get(one.replica_id) or 0 for one in replicas}


def choose(key: str, loads: dict[str, int]) -> str:
    """The key's replica, by rendezvous hashing: all callers agree, and one that comes or goes moves only its keys."""
    bound = 1.25 * min(loads.values()) + SLACK
    able = (name for name, load in loads.items() if load <= bound)
    return max(able, key=lambda name: hashlib.sha256(f"{key} {name}".encode()).digest())
