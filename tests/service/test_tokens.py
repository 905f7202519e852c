"""A cluster's token goes to no other server, and a cluster that dies is not reported as up."""

import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from network import network

from support import COMMAND, wait_for

pytestmark = pytest.mark.service
SMALL = ["--", f"--object-store-memory={100 << 20}"]


@pytest.fixture
def host():
    """A machine with no way out, whose token is the one that `cluster up` makes."""
    with network(1) as [_, machine]:
        del machine.env["RAY_AUTH_TOKEN"]
        yield machine


@pytest.fixture
def stranger(host):
    """Starts servers in the machine's namespace. `received` has the Authorization header of each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start.received.append(self.headers["Authorization"])
            self.send_error(403)

    def start(port):
        with host.entered():
            servers.append(HTTPServer(("127.0.0.1", port), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,)).start()
        return f"http://127.0.0.1:{port}"

    servers, start.received = [], []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def is_free(host, port):
    with host.entered(), socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_the_token_goes_only_to_the_cluster_that_it_was_made_for(host, stranger):
    other = stranger(8265)
    stranger(52365)  # Ray's usual port for the agent that runs jobs.
    assert "no cluster was named" in host.repairgym(
        "submit", "ppo-micro", status=3, env=host.env | {"RAY_AUTH_TOKEN": "a"}
    )
    host.repairgym("cluster", "up", "--dashboard-port", 8300, *SMALL)
    assert "no job or service" in host.repairgym(
        "scale", "executors", 1, status=2, env=host.env | {"http_proxy": other}
    )
    assert "was not sent" in host.repairgym("jobs", "list", "--address", other, status=2)
    grading = ["grade", "builtin:micro:1", "--reference", "--out", "out.jsonl", "--address"]
    assert "was not sent" in host.repairgym(*grading, "127.0.0.1:8265", status=3)
    host.repairgym(*grading, "auto")
    for_another = host.env | {"RAY_AUTH_TOKEN": "another"}
    assert "another token" in host.repairgym("jobs", "list", status=2, env=for_another)
    host.repairgym(*grading, "auto", status=3, env=for_another)

    host.pull_the_plug()
    wait_for(lambda: is_free(host, 8300))
    stranger(8300)
    for command in (["submit", "ppo-micro"], ["cluster", "status"], ["jobs", "list", "--address", "localhost:8300"]):
        assert "is not running" in host.repairgym(*command, status=3)
    assert stranger.received == []
    host.repairgym("jobs", "list", "--address", other, status=3, env=for_another)
    assert set(stranger.received) == {"Bearer another"}


def test_a_cluster_that_dies_as_it_starts_is_not_reported_as_up(host):
    starting = host.start(*COMMAND, "cluster", "up", *SMALL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    wait_for(lambda: any("Ray runtime started" in log.read_text() for log in host.home.glob("cache/nodes/*.log")), 180)
    next(each for each in host.find("raylet") if each.name() == "raylet").kill()
    stdout, stderr = starting.communicate()
    assert (starting.returncode, stdout) == (3, "") and "Ray started, but" in stderr
    assert not host.pids() and not list(host.home.glob("cache/nodes/*"))
