"""What `baton node` does: runs one node of a Ray cluster in the foreground, as quietly as a private one."""

import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import psutil

from baton.config import GROUP_NAME, Config
from baton.errors import StartError
from baton.launch.janitor import janitor
from baton.launch.lifetime import Stopped, on_stop_signals, stop, tend_processes
from baton.launch.plan import Say
from baton.launch.serve import launch
from baton.stages.cluster import BOOTSTRAP_FILE, group_resource, prepare_environment, scratch_folder
from baton.stages.processes import owning_descendants
from baton.telemetry.logs import relaying_logs

VITAL = ("raylet", "gcs_server")
LEAVE_SECONDS, OPEN_FILES = 5, 65536
# Tensors go through NIXL, so little is ever in Ray's object store. By default it would take 30% of the memory.
RAY_DEFAULTS = (f"--object-store-memory={1 << 30}", "--disable-usage-stats")


@dataclass(frozen=True)
class Node:
    head: str | None  # the address of the head, or None to be it
    port: int  # of this node, if it is the head
    ip: str | None
    groups: Sequence[str]
    ray_options: Sequence[str]


def run_node(node: Node, serve: Config | None, say: Say) -> None:
    """Returns after a signal to stop, and raises if Ray stops by itself."""
    ip = node.ip or _own_address()
    command, address = _command(node, ip), node.head or f"{ip}:{node.port}"
    prepare_environment(address)
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
    if not node.head:
        _keep_off_metadata_addresses()
    with suppress(Stopped), scratch_folder() as folder, owning_descendants(), janitor(folder), relaying_logs(folder):
        on_stop_signals(stop)
        vital = _start(command)

        def watch() -> None:
            if ended := [name for name, process in vital.items() if not process.is_running()]:
                raise StartError(f"Ray's {ended[0]} has stopped, as it does when the head is lost")

        say(f"This node is {ip} in the cluster at {address}")
        try:
            if serve:
                return launch(serve.model_copy(update={"address": address}), say, watch)
            for _ in tend_processes(until=threading.Event()):
                watch()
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
    own = [*role, f"--node-ip-address={ip}", f"--resources={resources}", *RAY_DEFAULTS]
    return [sys.executable, "-m", "ray.scripts.scripts", "start", *own, *node.ray_options]


def _start(command: Sequence[str]) -> dict[str, psutil.Process]:
    """Ray's processes outlive the command, and so become children of this one."""
    with tempfile.TemporaryFile("w+") as output:
        if subprocess.run(command, stdout=output, stderr=output, start_new_session=True).returncode:
            output.seek(0)
            *_, last = "", *output.read().strip().splitlines()
            raise StartError(f"Ray could not start: {last.removeprefix('Error: ')}")
    vital = {process.name(): process for process in psutil.Process().children() if process.name() in VITAL}
    if "raylet" not in vital:
        raise StartError("Ray stopped after its start. Its logs are in ray/session_latest of the temporary folder")
    return vital


def _own_address() -> str:
    """Ray's own way is to ask for the route to a public name server."""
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
