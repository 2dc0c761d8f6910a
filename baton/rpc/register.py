"""Records which replicas are ready, in Ray's key-value store, so that a gateway can tell the lost from the retired."""

from baton.rpc.ray_private import delete_key, is_dead, list_keys, store_key

NAMESPACE = b"baton"


class ReplicaRegister:
    """The ready replicas of one deployment. Each signs out when it is asked to stop. The methods block."""

    def __init__(self, application: str, deployment: str) -> None:
        self._prefix = f"{application}/{deployment}/"
        self._lost: set[str] = set()

    def sign_in(self, actor: str) -> None:
        store_key(self._prefix + actor, b"", namespace=NAMESPACE)

    def sign_out(self, actor: str) -> None:
        delete_key(self._prefix + actor, namespace=NAMESPACE)

    def count_lost(self) -> int:
        """How many replicas have died without signing out."""
        actors = {key.decode().removeprefix(self._prefix) for key in list_keys(self._prefix, namespace=NAMESPACE)}
        self._lost.update(filter(is_dead, actors - self._lost))
        return len(self._lost)
