"""Starts a Ray cluster that nothing outside this machine hears of, or joins one that the user named."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from baton.errors import ClusterLost, StartError
from baton.stages.runtime.environment import ENGINE_ON_LOOPBACK, QUIET

LOOPBACK_ONLY = ENGINE_ON_LOOPBACK | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this is what binds Ray to loopback
    "UCX_NET_DEVICES": "lo",
}
TUNING = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a call after the shutdown would start a cluster with Ray's own defaults
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",  # at the default 0.1, the controller keeps an idle server busy
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "5",  # on a node that leaves
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "RAY_kill_worker_timeout_milliseconds": "500",  # for a frozen worker to end itself
    "RAY_DEDUP_LOGS": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# A starting head node asks the cloud metadata addresses who hosts it, even with usage statistics off, unless its home
# has this file.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
OBJECT_STORE_BYTES = 1 << 30  # tensors go through NIXL. By default, Ray would take 30% of the memory


def prepare_environment(address: str | None) -> None:
    """Sets the variables that keep Ray quiet and quick. Call it before importing Ray, which reads them then."""
    os.environ.update(QUIET if address else QUIET | LOOPBACK_ONLY | {"RAY_AUTH_MODE": "token"})
    for name, value in TUNING.items():
        os.environ.setdefault(name, value)


def group_resource(group: str) -> str:
    return f"baton-{group}"


@contextmanager
def ray_cluster(address: str | None, verbose: bool, folder: str) -> Iterator[None]:
    """Starts or joins a cluster for the length of the block. `prepare_environment` must have run."""
    import ray

    from baton.rpc.ray_private import start_local_cluster

    options: dict[str, Any] = {"log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.CRITICAL}
    try:
        if address:
            join(address, options)
        else:
            with _private_home(Path(folder)) as home:
                options |= {"runtime_env": {"env_vars": {"HOME": home, "TMPDIR": folder}}, "include_dashboard": False}
                # Ray opens its folder to all users, so it lies in a closed one.
                start_local_cluster(str(Path(folder, "ray")), object_store_memory=OBJECT_STORE_BYTES, **options)
        yield
    finally:
        if not isinstance(sys.exception(), ClusterLost):  # or Ray would wait for its head
            ray.shutdown()


def join(address: str, options: Mapping[str, Any]) -> None:
    import ray

    try:
        ray.init(address, runtime_env={"env_vars": QUIET}, **options)
    except Exception as error:  # Ray raises many kinds, for an address, a token or a version
        raise StartError(f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from None


@contextmanager
def _private_home(folder: Path) -> Iterator[str]:
    """Gives Ray another home, and a token for each replica's one port on all interfaces. Yields the real home."""
    home = str(Path.home())
    (folder / BOOTSTRAP_FILE).write_text("{}")
    (folder / "token").touch(mode=0o600)
    (folder / "token").write_text(secrets.token_hex())
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(HOME=str(folder), RAY_AUTH_TOKEN_PATH=str(folder / "token"))
    try:
        yield home
    finally:
        os.environ["HOME"] = home
