"""Runs the containers that prepare an environment. Unlike a test's, they have the network and write to the cache."""

import contextlib
import glob
import os
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path, PurePosixPath
from subprocess import DEVNULL, STDOUT
from threading import Event
from typing import Any

from repairgym.common import InfrastructureError, InputError
from repairgym.sandbox.containers.archives import open_archive, read_file
from repairgym.sandbox.containers.bubblewrap import PYTHON, bwrap_command, bwrap_variables
from repairgym.sandbox.containers.command import ROOT
from repairgym.sandbox.containers.container import ContainerSpec
from repairgym.tasks import MAX_PATCH_BYTES, run_git

ENV = "/opt/env"
SETUP_SECONDS = 3600
_NETWORK_FILES = ("resolv.conf", "hosts", "nsswitch.conf", "ssl", "ca-certificates", "pki")
_NETWORK_VARIABLES = (
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "NPM_CONFIG_REGISTRY",
)
_INSTALLED = {"node_modules", ".venv", "target", "__pycache__"}
_USER_SETTINGS = (".npmrc", ".m2/settings.xml")
"""These tell npm and Maven where their registries are."""
_CERTIFICATE_VARIABLES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


def identify(image: str | None) -> str:
    """Identifies the Python or image that a set-up would run in, for the cache key of its result."""
    if image is None:
        return str(PYTHON)
    from repairgym.sandbox.containers.docker_engine import engine, find_image

    with engine() as client:
        return str(find_image(client, image).id)


def run(script: str, image: str | None, environment: ContainerSpec, folders: dict[str, Path], stop: Event) -> None:
    """Runs a set-up script that may write to these folders, in Docker if there is an image and else in bubblewrap.

    Once `stop` is set, the script is ended, and this raises CancelledError.
    """
    if image is None:
        status, output = _in_bubblewrap(script, environment, folders, stop)
    else:
        status, output = _in_docker(script, image, environment, folders, stop)
    if status != 0:
        raise InfrastructureError(f"the set-up command exited with status {status}: {output[-1500:].strip()}")


def copy_from_image(image: str, folder: str, tree: Path, *, only_sources: bool) -> list[str] | None:
    """Copies a folder of the image, without `.git`, into `tree`. The container is never started.

    `only_sources` is for a tree that is only read, and never run. It leaves out large files and installed packages.
    Returns the paths that git tracks there, if the folder is a checkout.
    """
    from docker.errors import NotFound

    tracked: set[str] = set()

    def inside_root(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo | None:
        parts = PurePosixPath(member.name).parts[1:]
        if not parts or parts[0] == ".git" or member.isdev():
            return None
        is_installed = _INSTALLED.intersection(parts) and "/".join(parts) not in tracked
        if only_sources and (member.size > MAX_PATCH_BYTES or member.islnk() or is_installed):
            return None
        link = member.linkname.partition("/")[2] if member.islnk() else member.linkname
        kept = tarfile.tar_filter(member.replace(name="/".join(parts), linkname=link), target)
        return kept.replace(uid=os.getuid(), gid=os.getgid(), uname="", gname="")

    with _container(image, ["true"]) as container:
        try:
            with contextlib.suppress(NotFound):
                tracked.update(_indexed_paths(read_file(container, f"{folder}/.git/index") or b""))
            with open_archive(container, folder) as files:
                files.extractall(tree, filter=inside_root)
            return sorted(tracked) or None
        except NotFound:
            raise InputError(f"the image {image} has no folder {folder}") from None
        except tarfile.TarError as error:
            raise InfrastructureError(f"cannot copy {folder} from {image}: {error}") from None


def list_image(image: str, endings: tuple[str, ...]) -> list[str]:
    """The paths of the image's regular files that end so. Without `find`, the whole image is read for that."""
    from docker.errors import APIError

    tests = [word for ending in endings for word in ("-o", "-path", f"*{glob.escape(ending)}")][1:]
    with _container(image, ["find", "/", "-xdev", "-type", "f", "(", *tests, ")", "-print0"]) as container:
        with contextlib.suppress(APIError), contextlib.closing(container.attach(stderr=False, stream=True)) as output:
            container.start()
            if found := os.fsdecode(b"".join(output)).split("\0")[:-1]:
                return found
        with open_archive(container, "/") as files:
            names = (each.name for each in files if each.isfile() or each.islnk())
            return [str(PurePosixPath("/", name)) for name in names if name.endswith(endings)]


def read_from_image(image: str, paths: Iterable[str]) -> dict[str, bytes]:
    with _container(image, ["true"]) as container:
        return {path: data for path in paths if (data := read_file(container, path)) is not None}


@contextlib.contextmanager
def _container(image: str, entrypoint: list[str]) -> Iterator[Any]:
    """A container that has not been started, through which to read an image."""
    from repairgym.sandbox.containers.docker_engine import LABEL, engine, find_image, owner_label

    with engine(600) as client:
        settings = {"user": "0:0", "network_mode": "none", "read_only": True, "labels": {LABEL: owner_label()}}
        container = client.containers.create(find_image(client, image), entrypoint=entrypoint, **settings)  # type: ignore[arg-type]
        try:
            yield container
        finally:
            container.remove(force=True, v=True)


def _indexed_paths(index: bytes) -> list[str]:
    """The paths in git's index."""
    with tempfile.TemporaryDirectory() as folder:
        run_git(Path(folder), ["init", "--quiet", "--template="])
        Path(folder, ".git/index").write_bytes(index)
        return os.fsdecode(run_git(Path(folder), ["ls-files", "-z"]).stdout).split("\0")[:-1]


def _host_variables(names: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.upper() in names}


def _wait_until(has_ended: Callable[[], bool], stop: Event) -> None:
    deadline = time.monotonic() + SETUP_SECONDS
    while not has_ended():
        if stop.wait(0.05):
            raise CancelledError("the sandbox was closed")
        if time.monotonic() > deadline:
            raise InfrastructureError(f"the set-up command did not finish within {SETUP_SECONDS} s")


def _in_bubblewrap(script: str, spec: ContainerSpec, folders: dict[str, Path], stop: Event) -> tuple[int, str]:
    start, *rest = bwrap_command(spec)
    command = [start, "--tmpfs", "/tmp", *rest, "--cap-drop", "ALL", "--chdir", ROOT]
    certificates = _host_variables(_CERTIFICATE_VARIABLES)
    for path in (*(f"/etc/{name}" for name in _NETWORK_FILES), *certificates.values()):
        command += ["--ro-bind-try", path, path]
    for name in _USER_SETTINGS:
        command += ["--ro-bind-try", str(Path.home() / name), f"/tmp/{name}"]
    for target, source in folders.items():
        command += ["--bind", str(source), target]
    env = bwrap_variables(spec) | _host_variables(_NETWORK_VARIABLES) | certificates
    command += ["sh", "-ec", script]
    with (
        tempfile.TemporaryFile("a+b") as output,
        subprocess.Popen(command, env=env, stdin=DEVNULL, stdout=output, stderr=STDOUT) as process,
    ):
        try:
            _wait_until(lambda: process.poll() is not None, stop)
        finally:
            process.kill()
        output.seek(0)
        return process.returncode, output.read().decode(errors="replace")


def _in_docker(script: str, name: str, spec: ContainerSpec, folders: dict[str, Path], stop: Event) -> tuple[int, str]:
    from repairgym.sandbox.containers.docker_engine import docker_variables, engine, find_image

    volumes = [f"{source}:{target}" for target, source in folders.items()]
    volumes += [f"{mount.source}:{mount.target}:ro" for mount in spec.mounts]
    with engine() as client:
        image = find_image(client, name)
        container = client.containers.create(
            image,
            entrypoint=["timeout", str(SETUP_SECONDS), "sh", "-ec", script],
            user=f"{os.getuid()}:{os.getgid()}",
            working_dir=ROOT,
            environment=docker_variables(image, spec) | _host_variables(_NETWORK_VARIABLES),
            volumes=volumes,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
        )
        try:
            container.start()
            _wait_until(lambda: not client.api.inspect_container(str(container.id))["State"]["Running"], stop)
            return container.wait()["StatusCode"], container.logs(tail=50).decode(errors="replace")
        finally:
            container.remove(force=True, v=True)
