"""Machines for tests of the service: network namespaces on a bridge of their own, with no way out."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil

from support import COMMAND, wait_for

HUB = "10.77.0.100"
TOKEN = uuid.uuid4().hex
_CLONE_NEWNET = 0x40000000


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Machine:
    """It has a home and a cache of its own."""

    def __init__(self, address, folder, variables):
        self.address, self.name = address, f"repairgym-{uuid.uuid4().hex[:8]}"
        self.home = folder / address
        self.home.mkdir()
        own = {"HOME": str(self.home), "REPAIRGYM_CACHE": str(self.home / "cache"), "RAY_AUTH_TOKEN": TOKEN}
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.env = inherited | own | variables
        ip("netns", "add", self.name)
        ip("-n", self.name, "link", "set", "lo", "up")

    def start(self, *command, **options):
        options = {"env": self.env, "cwd": self.home, "text": True} | options
        return subprocess.Popen(["nsenter", f"--net=/run/netns/{self.name}", *map(str, command)], **options)

    def run(self, *command, status=0, **options):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(timeout=500)
        assert process.returncode == status, stdout + stderr
        assert "Traceback" not in stderr
        return stdout if status == 0 else stdout + stderr

    def repairgym(self, *arguments, **options):
        return self.run(*COMMAND, *arguments, **options)

    def pids(self):
        return [int(pid) for pid in ip("netns", "pids", self.name).split() if int(pid) != os.getpid()]

    def find(self, title):
        """The processes whose command line has this in it."""
        pids = self.pids()
        return [
            p for p in psutil.process_iter(["cmdline"]) if p.pid in pids and title in " ".join(p.info["cmdline"] or ())
        ]

    def pull_the_plug(self):
        def kill_all():
            for pid in (pids := self.pids()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_for(kill_all)

    @contextlib.contextmanager
    def entered(self):
        """This thread's sockets, and those of the threads that it starts, are the machine's."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as before, open(f"/run/netns/{self.name}") as inside:
            assert setns(inside.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                setns(before.fileno(), _CLONE_NEWNET)


@contextlib.contextmanager
def network(num_nodes, **variables):
    """Yields the hub, where the user sits, and the nodes."""
    machines = []
    with tempfile.TemporaryDirectory(prefix="rg") as folder:  # Short, because Ray's sockets go in it.
        variables |= {"RAY_TMPDIR": folder, "AWS_EC2_METADATA_DISABLED": "true"}
        try:
            machines.append(hub := Machine(HUB, Path(folder), variables))
            ip("-n", hub.name, "link", "add", "bridge", "type", "bridge")
            ip("-n", hub.name, "address", "add", f"{HUB}/24", "dev", "bridge")
            ip("-n", hub.name, "link", "set", "bridge", "up")
            for number in range(1, num_nodes + 1):
                machines.append(node := Machine(f"10.77.0.{number}", Path(folder), variables))
                node.env["GLOO_SOCKET_IFNAME"], port = "eth0", f"port{number}"
                ip("-n", hub.name, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", node.name)
                ip("-n", hub.name, "link", "set", port, "master", "bridge", "up")
                ip("-n", node.name, "address", "add", f"{node.address}/24", "dev", "eth0")
                ip("-n", node.name, "link", "set", "eth0", "up")
            with hub.entered():
                yield machines
        finally:
            for machine in machines:
                machine.pull_the_plug()
                ip("netns", "delete", machine.name)


def http():
    import requests

    session = requests.Session()
    session.trust_env = False
    return session


def answers(url, **options):
    with contextlib.suppress(OSError):
        return http().get(url, timeout=5, **options).ok
    return False
