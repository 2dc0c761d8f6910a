"""Notices that Ray has gone from under this process. Ray itself would leave it waiting, or abort it a minute later."""

import threading
from contextlib import suppress

import psutil

from baton.errors import ClusterLost

VITAL = ("gcs_server", "raylet")
ASK_SECONDS = 2
MOST_SILENT_CHECKS = 9


def vital_processes() -> dict[str, psutil.Process]:
    """Those of Ray's processes without which nothing works, if they are children of this one."""
    found = {}
    for process in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found[process.name()] = process
    return {name: found[name] for name in VITAL if name in found}


def check_running(vital: dict[str, psutil.Process]) -> None:
    for name, process in vital.items():
        with suppress(OSError):  # as for want of a file to open
            if not process.is_running():
                raise ClusterLost(f"Ray's {name} has stopped, so no model can answer")


class ClusterWatch:
    """Watches the cluster that this process has started or joined. It counts checks, so a paused machine is no loss."""

    def __init__(self) -> None:
        self._vital, self._silent_checks, self._is_alive = vital_processes(), 0, True
        self._is_closed = threading.Event()
        threading.Thread(target=self._ask, name="cluster", daemon=True).start()

    def check(self) -> None:
        """Raises if the cluster is lost. Call it every few seconds, after reaping the children that have died."""
        check_running(self._vital)
        if not self._is_alive:
            raise ClusterLost("Ray has given up the node that this server runs on, so no model can answer")
        self._silent_checks += 1
        if self._silent_checks > MOST_SILENT_CHECKS:
            raise ClusterLost("Ray's head does not answer, so the models cannot be kept running")

    def close(self) -> None:
        self._is_closed.set()

    def _ask(self) -> None:
        import ray

        own = ray.get_runtime_context().get_node_id()
        while not self._is_closed.wait(ASK_SECONDS):
            with suppress(Exception):  # Ray raises many kinds for a head that is gone
                self._is_alive = any(node["Alive"] for node in ray.nodes() if node["NodeID"] == own)
                self._silent_checks = 0
