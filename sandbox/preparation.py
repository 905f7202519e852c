"""Runs the containers that prepare an environment. Unlike a test's, they have the network and write to the cache."""

import os
import subprocess
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from subprocess import DEVNULL, PIPE, STDOUT

from repairgym.common import InfrastructureError
from repairgym.sandbox.bubblewrap import PYTHON, bwrap_command, bwrap_variables
from repairgym.sandbox.command import ROOT
from repairgym.sandbox.container import ContainerSpec

ENV = "/opt/env"
SETUP_SECONDS = 3600
_NETWORK_FILES = ("resolv.conf", "hosts", "nsswitch.conf", "ssl", "ca-certificates", "pki")
_NETWORK_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
_CERTIFICATE_VARIABLES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


def identify(image: str | None) -> str:
    """Identifies the Python or image that a set-up would run in, for the cache key of its result."""
    if image is None:
        return str(PYTHON)
    from repairgym.sandbox.docker_engine import engine, find_image

    with engine() as client:
        return str(find_image(client, image).id)


def run(script: str, image: str | None, environment: ContainerSpec, tree: Path, env_folder: Path) -> None:
    """Runs a set-up script that may write to both folders, in Docker if there is an image and else in bubblewrap."""
    folders = {ROOT: tree, ENV: env_folder}
    if image is None:
        status, output = _run_in_bubblewrap(script, environment, folders)
    else:
        status, output = _run_in_docker(script, image, environment, folders)
    if status != 0:
        raise InfrastructureError(f"the set-up command exited with status {status}: {output[-1500:].strip()}")


def copy_from_image(image: str, tree: Path) -> None:
    """Copies the image's /testbed, without `.git`, into `tree`. The container is never started."""
    from repairgym.sandbox.docker_engine import engine, find_image

    def inside_root(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        parts = PurePosixPath(member.name).parts[1:]
        if not parts or parts[0] == ".git" or member.isdev():
            return None
        link = member.linkname.partition("/")[2] if member.islnk() else member.linkname
        kept = tarfile.tar_filter(member.replace(name="/".join(parts), linkname=link), folder)
        return kept.replace(uid=os.getuid(), gid=os.getgid(), uname="", gname="")

    with engine() as client, tempfile.TemporaryFile(dir=tree.parent) as archive:
        container = client.containers.create(find_image(client, image), entrypoint=["true"])
        try:
            archive.writelines(container.get_archive(ROOT)[0])
        finally:
            container.remove(force=True, v=True)
        archive.seek(0)
        with tarfile.open(fileobj=archive) as files:
            files.extractall(tree, filter=inside_root)


def _host_variables(names: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.upper() in names}


def _run_in_bubblewrap(script: str, environment: ContainerSpec, folders: dict[str, Path]) -> tuple[int, str]:
    start, *rest = bwrap_command(environment)
    command = [start, "--tmpfs", "/tmp", *rest, "--cap-drop", "ALL", "--chdir", ROOT]
    certificates = _host_variables(_CERTIFICATE_VARIABLES)
    for path in (*(f"/etc/{name}" for name in _NETWORK_FILES), *certificates.values()):
        command += ["--ro-bind-try", path, path]
    for target, source in folders.items():
        command += ["--bind", str(source), target]
    env = bwrap_variables(environment) | _host_variables(_NETWORK_VARIABLES) | certificates
    command += ["sh", "-ec", script]
    try:
        result = subprocess.run(command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, timeout=SETUP_SECONDS)
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"the set-up command did not finish within {SETUP_SECONDS} s") from None
    return result.returncode, result.stdout.decode(errors="replace")


def _run_in_docker(script: str, name: str, environment: ContainerSpec, folders: dict[str, Path]) -> tuple[int, str]:
    from repairgym.sandbox.docker_engine import docker_variables, engine, find_image

    volumes = [f"{source}:{target}" for target, source in folders.items()]
    volumes += [f"{mount.source}:{mount.target}:ro" for mount in environment.mounts]
    with engine() as client:
        image = find_image(client, name)
        container = client.containers.create(
            image,
            entrypoint=["timeout", str(SETUP_SECONDS), "sh", "-ec", script],
            user=f"{os.getuid()}:{os.getgid()}",
            working_dir=ROOT,
            environment=docker_variables(image, environment) | _host_variables(_NETWORK_VARIABLES),
            volumes=volumes,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
        )
        try:
            container.start()
            status = container.wait(timeout=SETUP_SECONDS + 60)["StatusCode"]
            return status, container.logs(tail=50).decode(errors="replace")
        finally:
            container.remove(force=True, v=True)
