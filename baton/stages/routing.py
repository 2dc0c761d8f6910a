"""Sends calls with the same key to the same `ar` replica, which has their prefix cached, unless it is overworked."""

import hashlib

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from baton.stages.unreached import note_unreached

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
        loads = {
            one.replica_id.unique_id: self.replica_queue_len_cache.get(one.replica_id) or 0
            for one in candidate_replicas
        }
        chosen = choose(key, loads)
        return [[one for one in candidate_replicas if one.replica_id.unique_id == chosen], candidate_replicas]

    def on_replica_actor_unavailable(self, replica_id: ReplicaID) -> None:
        if replica := self.curr_replicas.get(replica_id):
            note_unreached(replica.actor_id.hex())
        super().on_replica_actor_unavailable(replica_id)


def choose(key: str, loads: dict[str, int]) -> str:
    """By rendezvous hashing: every caller agrees, and a replica that comes or goes moves only its own keys."""
    bound = 1.25 * min(loads.values()) + SLACK
    able = (name for name, load in loads.items() if load <= bound)
    return max(able, key=lambda name: hashlib.sha256(f"{key} {name}".encode()).digest())
