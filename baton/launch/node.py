"""What `baton node` does: runs one node of a Ray cluster in the foreground, as quietly as a private one."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import psutil

from baton.cluster.start import BOOTSTRAP_FILE, OBJECT_STORE_BYTES, group_resource, prepare_environment
from baton.cluster.watch import check_running, vital_processes
from baton.config import GROUP_NAME
from baton.errors import StartError
from baton.folders import private_folder, scratch_folder, short_temp_folder
from baton.launch.connections import allow_open_files
from baton.launch.janitor import janitor
from baton.launch.lifetime import Stopped, on_stop_signals, stop, tend_processes
from baton.launch.serve import Reread, launch
from baton.placement.plan import Say
from baton.processes import owning_descendants
from baton.telemetry.logs import relaying_logs

LEAVE_SECONDS = 5
RAY = (sys.executable, "-P", "-m", "ray.scripts.scripts")
RAY_DEFAULTS = (f"--object-store-memory={OBJECT_STORE_BYTES}", "--disable-usage-stats")


@dataclass(frozen=True)
class Node:
    head: str | None  # the address of the head, or None to be it
    port: int  # of this node, if it is the head
    ip: str | None
    groups: Sequence[str]
    drain_seconds: float
    ray_options: Sequence[str]


def run_node(node: Node, read_config: Reread | None, say: Say) -> None:
    """Runs a node until a signal stops it, and serves a configuration if it has one. Raises if Ray stops by itself."""
    serve = read_config() if read_config else None
    ip = node.ip or _own_address()
    command, address = _command(node, ip), node.head or f"{ip}:{node.port}"
    prepare_environment(address)
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    allow_open_files()
    if not node.head:
        _keep_off_metadata_addresses()
    with suppress(Stopped), scratch_folder() as folder, owning_descendants(), janitor(folder), relaying_logs(folder):
        on_stop_signals(stop)
        vital = _start(command)
        say(f"This node is {ip} in the cluster at {address}")
        try:
            if serve and read_config:
                here = {"address": address}
                return launch(serve.model_copy(update=here), say, lambda: read_config().model_copy(update=here))
            for _ in tend_processes(until=threading.Event()):
                check_running(vital)
        except Stopped as stopped:
            if node.head and stopped.args == (signal.SIGTERM,):
                _drain(vital["raylet"], node.head, node.drain_seconds)
        finally:
            with suppress(psutil.Error):  # so that the cluster knows at once
                vital["raylet"].terminate()
                vital["raylet"].wait(LEAVE_SECONDS)


def _command(node: Node, ip: str) -> list[str]:
    for group in node.groups:
        if not re.fullmatch(GROUP_NAME, group):
            raise StartError(f"--group {group}: a name has lower-case letters, digits and hyphens")
    role = [f"--address={node.head}"] if node.head else ["--head", f"--port={node.port}"]
    resources = json.dumps(dict.fromkeys(map(group_resource, node.groups), 1))
    own = [*role, f"--node-ip-address={ip}", f"--resources={resources}", f"--temp-dir={_ray_folder()}", *RAY_DEFAULTS]
    return [*RAY, "start", *own, *node.ray_options]


def _ray_folder() -> Path:
    """Where Ray keeps its logs and sockets. Ray opens it to all users, so it lies in a closed one."""
    return private_folder(os.environ.get("RAY_TMPDIR") or short_temp_folder()) / "ray"


def _start(command: Sequence[str]) -> dict[str, psutil.Process]:
    """Runs `ray start`, and returns Ray's vital processes. They outlive that command, and become children of this."""
    with tempfile.TemporaryFile("w+") as output:
        if subprocess.run(command, stdout=output, stderr=output, start_new_session=True).returncode:
            output.seek(0)
            last = output.read().strip().rpartition("\n")[2]
            raise StartError(f"Ray could not start: {last.removeprefix('Error: ')}")
    vital = vital_processes()
    if "raylet" not in vital:
        raise StartError(f"Ray stopped after its start. Its logs are in {_ray_folder()}/session_latest")
    return vital


def _drain(raylet: psutil.Process, head: str, seconds: float) -> None:
    """Has Serve start replicas elsewhere and let those here finish. The raylet ends once nothing runs on it."""
    with suppress(psutil.Error, subprocess.SubprocessError):
        deadline = time.monotonic() + seconds
        [node_id] = [word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--node_id=")]
        why = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=SIGTERM"]
        which = [f"--address={head}", f"--node-id={node_id}", f"--deadline-remaining-seconds={int(seconds)}"]
        subprocess.run([*RAY, "drain-node", *which, *why], capture_output=True, check=True, timeout=min(seconds, 20))
        raylet.wait(max(0, deadline - time.monotonic()))


def _own_address() -> str:
    """The address of this machine's name. Ray's own way would ask for the route to a public name server."""
    with suppress(OSError):
        if not ip_address(address := socket.gethostbyname(socket.gethostname())).is_loopback:
            return address
    raise StartError("This machine's name does not lead to an address that other nodes can reach. Give it with --ip")


def _keep_off_metadata_addresses() -> None:
    try:
        if not (file := Path.home() / BOOTSTRAP_FILE).exists():
            file.write_text("{}")
    except OSError as error:
        raise StartError(f"Without {file}, Ray would call the cloud metadata addresses: {error.strerror}") from None
