"""Tells the replicas that were lost from those that were retired, for any gateway of the cluster.

A replica signs into Ray's key-value store when it is ready, and out when it is asked to stop.
"""

from ray._private.state import actors  # the public call needs the dashboard
from ray.experimental import internal_kv

NAMESPACE = b"baton"


def is_dead(actor: str) -> bool:
    """Ray forgets only dead ones."""
    return actors(actor).get("State", "DEAD") == "DEAD"


class ReplicaRegister:
    """Its methods block."""

    def __init__(self, application: str, deployment: str) -> None:
        self._prefix, self._lost = f"{application}/{deployment}/", set[str]()

    def sign_in(self, actor: str) -> None:
        internal_kv._internal_kv_put(self._prefix + actor, b"", namespace=NAMESPACE)

    def sign_out(self, actor: str) -> None:
        internal_kv._internal_kv_del(self._prefix + actor, namespace=NAMESPACE)

    def count_lost(self) -> int:
        keys = internal_kv._internal_kv_list(self._prefix, namespace=NAMESPACE)
        self._lost |= set(filter(is_dead, {key.decode().removeprefix(self._prefix) for key in keys} - self._lost))
        return len(self._lost)
