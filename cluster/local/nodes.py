"""Starts Ray on this machine, as a head or as a node that joins one, and stops what it started."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from repairgym.cluster.errors import ClusterError, Refused
from repairgym.cluster.local import fork_client
from repairgym.cluster.local.limits import node_cores
from repairgym.cluster.local.processes import MARK, last_words, marked_processes, running_names, stop_processes
from repairgym.cluster.network import check_listenable, check_reachable, node_variables
from repairgym.cluster.plan import SANDBOX
from repairgym.cluster.tokens import check_recipient, ensure_token, ray_at, read_token

_START_SECONDS = 180
_STOP_SECONDS = 4
"""A node ends in less. But once a head has run a job, its processes wait for each other for as long as they are let."""
_SETTLE_SECONDS = 5
"""Ray says that it has started before it has looked at its processes, which it then does once a second."""
_WITH_FORKS = f"""
import ray.scripts.scripts
ray._private.ray_constants.SETUP_WORKER_FILENAME = {fork_client.__file__!r}
ray.scripts.scripts.main()
"""
"""Ray's command line, for the head. Jobs' drivers run there, so its workers can be forks of them."""


@dataclass(frozen=True)
class NodeConfig:
    """The options of `repairgym cluster up`."""

    join: str | None = None
    host: str | None = None
    port: int = 6379
    dashboard_port: int = 8265
    cpus: int | None = None
    gpus: int | None = None
    sandbox: int = 0
    storage: str | None = None
    ray_options: Sequence[str] = ()


@dataclass(frozen=True)
class Node:
    """The record of a node that we started, by which its processes are found again."""

    mark: str
    address: str
    """The head's address."""
    dashboard: str | None
    """The dashboard's URL, if this node is the head."""

    def processes(self) -> list[psutil.Process]:
        return marked_processes(self.mark)

    def holds_its_dashboard(self) -> bool:
        """Whether its own dashboard is what listens at that address. After it has died, another program may."""
        return self.dashboard is not None and ray_at(self.dashboard) in self.processes()


def started_nodes(records: Path) -> list[Node]:
    return [Node(**json.loads(path.read_text())) for path in sorted(records.glob("*.json"))]


def start_node(config: NodeConfig, records: Path) -> Node:
    """Starts a node that outlives this process. Without `host`, a head is on loopback, and no node can join it."""
    host, mark = config.host or "127.0.0.1", uuid.uuid4().hex
    variables = {"RAY_USAGE_STATS_ENABLED": "0", **os.environ, **node_variables(), MARK: mark}
    variables.pop("RAY_ADDRESS", None)
    if config.storage is not None:
        variables["REPAIRGYM_STORAGE"] = config.storage
    if config.join is None:
        check_listenable(host, config.port, "--port")
        check_listenable(host, config.dashboard_port, "--dashboard-port")
        ensure_token()
        variables[fork_client.SERVER] = ""
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(host != "127.0.0.1"))
        node = Node(mark, f"{host}:{config.port}", f"http://{host}:{config.dashboard_port}")
    else:
        _prepare_to_join(config.join)
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        node = Node(mark, config.join, None)
    records.mkdir(parents=True, exist_ok=True)
    (records / f"{mark}.json").write_text(json.dumps(asdict(node)))
    try:
        log = records / f"{mark}.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(_command(config, host), env=variables, start_new_session=True, **streams)  # type: ignore[call-overload]
        deadline = time.monotonic() + _START_SECONDS
        while "Ray runtime started" not in (logged := log.read_text(errors="replace")):
            if process.poll() is not None:
                raise ClusterError(f"Ray did not start. Its last words:\n{last_words_of(node, records)}")
            if time.monotonic() > deadline:
                raise ClusterError(f"Ray did not start within {_START_SECONDS} s. It said:\n{last_words(logged)}")
            time.sleep(0.2)
        if problem := _watch(node, process, config):
            raise ClusterError(f"Ray started, but {problem}. Its last words:\n{last_words_of(node, records)}")
    except BaseException:
        stop_node(node, records)
        raise
    return node


def last_words_of(node: Node, records: Path) -> str:
    log = records / f"{node.mark}.log"
    return last_words(log.read_text(errors="replace")) if log.exists() else ""


def _watch(node: Node, process: subprocess.Popen[bytes], config: NodeConfig) -> str | None:
    """Waits for a node that has just started to fail, and says how it did, if it did."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return f"it ended at once, with status {process.wait(_SETTLE_SECONDS)}"
    names = running_names(node.processes())
    if missing := next((n for n in (("raylet",) if config.join else ("raylet", "gcs_server")) if n not in names), None):
        return f"its {missing} has ended"
    is_as_recorded = not any(
        each.startswith(("--include-dashboard", "--dashboard-port")) for each in config.ray_options
    )
    if node.dashboard and is_as_recorded and not node.holds_its_dashboard():
        return f"its dashboard does not listen at {node.dashboard}"
    return None


def stop_node(node: Node, records: Path) -> None:
    stop_processes(node.mark, _STOP_SECONDS)
    for path in records.glob(f"{node.mark}.*"):
        path.unlink()


def _command(config: NodeConfig, host: str) -> list[str]:
    cpus = max(node_cores() - config.sandbox, 0) if config.cpus is None else config.cpus
    options = {"node-ip-address": config.host, "num-cpus": cpus, "num-gpus": config.gpus}
    options["dashboard-agent-listen-port"] = 0  # If another Ray had the usual one, no job could be submitted.
    options["resources"] = json.dumps({SANDBOX: config.sandbox}) if config.sandbox else None
    if config.join is None:
        options |= {"port": config.port, "dashboard-host": host, "dashboard-port": config.dashboard_port}
        start = ["-c", _WITH_FORKS, "start", "--head"]
    else:
        start = ["-m", "ray.scripts.scripts", "start", f"--address={config.join}"]
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return [sys.executable, "-u", *start, "--block", *given, *config.ray_options]


def _prepare_to_join(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()):
        raise Refused(f"--join takes the head's HOST:PORT, such as 10.0.0.1:6379, not {address}")
    if host in ("127.0.0.1", "localhost"):
        raise Refused("no node can join a head on 127.0.0.1; start the head with --host ADDRESS")
    if read_token() is None and os.environ.get("RAY_AUTH_MODE") != "disabled":
        raise Refused("set RAY_AUTH_TOKEN to the head's token, which is in ~/.ray/auth_token there")
    check_recipient(address)
    try:
        check_reachable(address)
    except OSError as error:
        raise ClusterError(f"cannot reach the head at {address}: {error}") from None
