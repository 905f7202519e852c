"""The Docker backend."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any

import docker
from docker.errors import DockerException, ImageNotFound, NotFound
from docker.models.images import Image
from docker.types import LogConfig

from repairgym.common import InputError
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.bubblewrap import RUNNER_CAPABILITIES
from repairgym.sandbox.containers.command import ROOT
from repairgym.sandbox.containers.container import (
    ENVIRONMENT,
    ContainerError,
    ContainerSpec,
    RunnerContainer,
    guest_source,
)

LABEL = "repairgym.owner"
_STDOUT = 1


@contextlib.contextmanager
def docker_errors() -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        raise ContainerError(f"Docker failed: {error}; see `repairgym doctor`") from None


@contextlib.contextmanager
def engine(timeout: int = 120) -> Iterator[docker.DockerClient]:
    """A client of the engine that DOCKER_HOST names."""
    with docker_errors(), contextlib.closing(docker.from_env(timeout=timeout)) as client:
        yield client


def owner_label() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def local_image(client: docker.DockerClient, name: str) -> Image | None:
    try:
        return client.images.get(name)
    except ImageNotFound:
        return None


def find_image(client: docker.DockerClient, name: str) -> Image:
    try:
        return local_image(client, name) or client.images.pull(name)
    except NotFound as error:
        raise InputError(f"there is no Docker image {name}: {error.explanation}") from None


def start_attached(api: docker.APIClient, image: str, host_config: dict[str, Any], **settings: Any) -> tuple[str, Any]:
    """Starts a container for a repair to run in, and returns its id and its streams.

    It has no network, and ends with its input.
    """
    isolation = api.create_host_config(
        network_mode="none",
        cap_drop=["ALL"],
        security_opt=["no-new-privileges"],
        init=False,
        auto_remove=True,
        log_config=LogConfig(type="none"),
        **host_config,
    )
    settings |= {"user": "0:0", "stdin_open": True, "use_config_proxy": False, "labels": {LABEL: owner_label()}}
    name, stream = api.create_container(image, host_config=isolation, **settings)["Id"], None
    try:
        stream = api.attach_socket(name, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
        api.start(name)
    except BaseException:
        end_attached(name, stream)
        raise
    return name, stream


def end_attached(name: str, stream: Any) -> None:
    with contextlib.suppress(ContainerError), engine() as client:  # It may be removing itself.
        client.api.remove_container(name, force=True, v=True)
    close_stream(stream)


def close_stream(stream: Any) -> None:
    """Closes one of the client's raw streams, which hides its socket and its response."""
    for part in (getattr(stream, "_response", None), getattr(stream, "_sock", None), stream):
        with contextlib.suppress(OSError, ValueError):
            if part is not None:
                part.close()


def docker_variables(image: Image, environment: ContainerSpec) -> dict[str, str]:
    image_variables = dict(entry.split("=", 1) for entry in (image.attrs.get("Config") or {}).get("Env") or ())
    path = [*environment.bin_folders, image_variables.get("PATH", "/usr/local/bin:/usr/bin:/bin")]
    return {**ENVIRONMENT, **dict(environment.variables), "PATH": ":".join(path)}


class DockerContainer(RunnerContainer):
    """A container in Docker. It is removed when our connection to it closes, even if this process is killed."""

    def __init__(self, config: SandboxConfig, environment: ContainerSpec) -> None:
        scratch = f"rw,exec,nosuid,nodev,mode=1777,size={config.scratch_mb}m"
        tmpfs = dict.fromkeys((ROOT, "/tmp", "/dev/shm"), scratch)
        if any(mount.target.startswith("/root/") for mount in environment.mounts):
            tmpfs["/root"] = "mode=755,size=1m"  # A candidate could not enter the image's own /root.
        self._stderr_tail = b""
        with engine() as client:
            image = find_image(client, environment.image or config.image)
            binds = [f"{mount.source}:{mount.target}:ro" for mount in environment.mounts]
            self.id, self._attachment = start_attached(
                client.api,
                image.id or "",
                {"read_only": True, "tmpfs": tmpfs, "binds": binds, "cap_add": RUNNER_CAPABILITIES, "pids_limit": 2048},
                entrypoint=["python3", "-s", "-c", guest_source("bootstrap.py")],
                working_dir="/",
                hostname="sandbox",
                environment=docker_variables(image, environment),
            )
        self._output = self._socket = getattr(self._attachment, "_sock", self._attachment)
        self._bootstrap(config.start_seconds, environment.private_tree)

    def close(self) -> None:
        end_attached(self.id, self._attachment)

    def _send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def _receive(self) -> bytes:
        stream, size = struct.unpack(">BxxxI", self._read(8))
        data = self._read(size)
        if stream == _STDOUT:
            return data
        self._stderr_tail = (self._stderr_tail + data)[-1000:]
        return b""

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise EOFError(self._stderr_tail.decode(errors="replace").strip() or "it was killed")
            data += more
        return data
