"""Stands in for Kubernetes and KubeRay: runs a pod's own command, in namespaces that have no way out."""

import base64
import ctypes
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from baton.processes import die_with_parent
from tests.deployment.tools import run
from tests.support.servers import ENVIRONMENT

CLONE_NEWNET, IPV4 = 0x40000000, 0x0800
CONTAINER = ["unshare", "--pid", "--ipc", "--uts", "--mount-proc", "--fork", "--kill-child", "sh", "-ec"]
# Ray's sockets need a short path, and it must be each node's own.
PREPARE = """
mount -t tmpfs shm /dev/shm && mkdir /dev/shm/tmp && export TMPDIR=/dev/shm/tmp RAY_TMPDIR=/dev/shm/tmp
mkdir -p /tmp/ray && mount -t tmpfs ray /tmp/ray
echo "$0" > /proc/sys/kernel/hostname
printf '127.0.0.1 localhost\n%s %s\n' "$NODE_IP" "$0" > "$HOME/hosts" && mount --bind "$HOME/hosts" /etc/hosts
echo 'nameserver 127.0.0.1' > "$HOME/resolv.conf" && mount --bind "$HOME/resolv.conf" /etc/resolv.conf
exec "$@"
"""


class Node:
    """The first has a bridge, and the others are plugged into it."""

    def __init__(self, stack, folder, name, first=None, number=1):
        if os.geteuid():
            pytest.skip("needs root, to make network namespaces")
        if not all(map(shutil.which, ("ip", "bridge", "unshare", "nsenter"))):
            pytest.skip("needs iproute2 and util-linux")
        self.name, self.ip, self.home, self._stack = name, f"192.0.2.{number}", folder / name, stack
        self.process = None
        self.home.mkdir()
        self._holder = self._spawn(["unshare", "--net", "sh", "-c", "echo && exec sleep inf"], stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            pytest.skip("needs the right to make network namespaces")
        self._enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        if first:
            first.shell(f"ip link add name {name}0 type veth peer name eth0 netns {self._holder.pid}")
            first.shell(f"ip link set {name}0 master eth0 up")
        else:
            self.shell("ip link add name eth0 address 02:00:00:00:00:01 type bridge")
        self.shell(f"ip link set lo up && ip address add {self.ip}/24 dev eth0 && ip link set eth0 up")
        # A dead end within the namespace. It looks faster than eth0, and catches whatever is sent to the outside.
        self.shell("ip link add name decoy mtu 9000 type veth peer name end && ip link set end up")
        self.shell(f"ip address add 198.51.100.{number}/24 dev decoy && ip link set decoy arp off up")
        self.shell("ip route add default via 198.51.100.254")
        with self.visited():
            self._dead_end = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
            self._dead_end.bind(("end", IPV4))

    def shell(self, command):
        return run(*self._enter, "sh", "-c", command)

    @contextmanager
    def visited(self):
        """This thread, and those that it starts, are in the node's network."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self._holder.pid}/ns/net") as theirs:
            assert setns(theirs.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), CLONE_NEWNET) == 0

    def start(self, command, **environment):
        own = {"HOME": str(self.home), "HF_HOME": str(self.home / "cache"), "NODE_IP": self.ip}
        inherited = {name: ENVIRONMENT[name] for name in ("PYTHONPATH", "LANG") if name in ENVIRONMENT}
        path = {"PATH": f"{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
        with (self.home / "output").open("w") as output:
            self.process = self._spawn(
                [*self._enter, *CONTAINER, PREPARE, self.name, *map(str, command)],
                env=own | inherited | path | environment,
                stdout=output,
                stderr=output,
                cwd=self.home,
            )

    def start_pod(self, template, secret, **added):
        """`added` is what the operator puts in the environment."""
        [container] = template["spec"]["containers"]
        limits = container["resources"]["limits"]
        facts = {
            "status.podIP": self.ip,
            "limits.cpu": limits["cpu"],
            "limits.memory": str(int(limits["memory"].removesuffix("Gi")) << 30),
        } | {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}

        def value(entry):
            [source] = entry.get("valueFrom", {"": {}}).values()
            return entry.get("value") or facts[source.get("fieldPath") or source.get("resource") or source["key"]]

        environment = {entry["name"]: value(entry) for entry in container["env"]} | added
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": facts["auth_token"]}
        command = [re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], word) for word in container["command"]]
        self.start(command, **environment)

    @property
    def main(self):
        [process] = psutil.Process(self.process.pid).children()
        return process

    @property
    def output(self):
        return (self.home / "output").read_text()

    @property
    def logs(self):
        return [json.loads(line) for line in self.output.splitlines() if line.startswith("{")]

    def sent_outside(self):
        """The address and port of each packet since the last call. Ray's way to find an address sends none."""
        found = set()
        with suppress(BlockingIOError):
            while packet := self._dead_end.recv(64, socket.MSG_DONTWAIT):
                found.add((socket.inet_ntoa(packet[16:20]), int.from_bytes(packet[22:24], "big")))
        return found

    def received_bytes(self):
        return json.loads(self.shell("ip -json -statistics link show eth0"))[0]["stats64"]["rx"]["bytes"]

    def _spawn(self, command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, preexec_fn=die_with_parent, **options))
        self._stack.callback(process.kill)
        return process
