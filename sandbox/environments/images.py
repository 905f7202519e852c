"""Pulls, builds and removes Docker images. Credentials are Docker's own, from `docker login` on each node."""

import contextlib
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import docker
from docker.auth import resolve_repository_name
from docker.errors import APIError, BuildError
from docker.models.images import Image
from docker.utils import parse_repository_tag
from tenacity import RetryCallState, Retrying, retry_if_result, wait_random_exponential

from repairgym.common import InfrastructureError, InputError
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.container import ContainerError
from repairgym.sandbox.containers.docker_engine import LABEL, engine, local_image
from repairgym.sandbox.environments.disk_cache import Contents, DiskCache, Lease, remove_folder
from repairgym.sandbox.environments.preparation import identify
from repairgym.sandbox.environments.rate_limits import RateLimits

_RATE_LIMITED = re.compile(r"toomanyrequests|too many requests|status:? 429", re.IGNORECASE)
_QUOTA_SPENT = re.compile(r"pull rate limit|data limit exceeded", re.IGNORECASE)
"""How Docker Hub and Amazon's public registry refuse for hours or more, and not only during a burst."""
_MISSING = re.compile(r"not found|manifest unknown|name unknown|does not exist|invalid reference", re.IGNORECASE)
_REFUSED = re.compile(r"unauthorized|denied|no basic auth|authentication required", re.IGNORECASE)
_PASSING_FAULT = re.compile(
    r"(status|code)\D{0,30}\b(408|5\d\d)\b|service unavailable|bad gateway|internal server error|timeout|timed out"
    r"|deadline exceeded|connection (reset|refused)|\bEOF\b|temporary failure|server misbehaving",
    re.IGNORECASE,
)
_LONGEST_PAUSE_SECONDS, _FAULT_SECONDS = 60, 40


def lease_image(name: str, config: SandboxConfig, cache: DiskCache, limits: RateLimits) -> Lease:
    """Pulls the image unless the engine has it. One that was there already is the user's, and is never evicted."""
    return _lease(cache, "image", name, lambda client: local_image(client, name) or _pull(client, name, config, limits))


def lease_built(
    cache: DiskCache, limits: RateLimits, *, dockerfile: Path | None = None, base: str = "", script: str = ""
) -> Lease:
    """Builds an image from a Dockerfile, or else by running a script in the image `base`."""
    if dockerfile is None:
        text = f"FROM {base}\nUSER root\nRUN {json.dumps(['bash', '-ec', script])}\n"
        digest, source = hashlib.sha256(f"{identify(base)}{text}".encode()), {"fileobj": io.BytesIO(text.encode())}
    else:
        digest, source = hashlib.sha256(), {"path": str(dockerfile.parent), "dockerfile": dockerfile.name}  # type: ignore[dict-item]
        for path in sorted(filter(Path.is_file, [dockerfile, *dockerfile.parent.rglob("*")])):
            digest.update(repr((path.relative_to(dockerfile.parent), path.stat().st_size)).encode() + path.read_bytes())
    name = f"repairgym-built:{digest.hexdigest()[:24]}"

    def build(client: docker.DockerClient) -> Image:
        try:
            return client.images.build(tag=name, rm=True, forcerm=True, timeout=3600, **source)[0]  # type: ignore[arg-type]
        except BuildError as error:
            if "toomanyrequests" in error.msg:
                raise limits.reached("a base image's registry", error.msg) from None
            output = "".join(str(each.get("stream", "")) for each in error.build_log)
            raise InfrastructureError(f"the image cannot be built: {error.msg}\n{output[-1000:]}".strip()) from None

    return _lease(cache, "built", name, build)


def _lease(cache: DiskCache, kind: str, name: str, fetch: Callable[[docker.DockerClient], Image]) -> Lease:
    identity = ("image", _engine_name(), name)
    with engine() as client:
        known, is_there = cache.peek(identity), local_image(client, name) is not None
    if known.token and not is_there:  # Someone has removed it.
        remove_folder(cache.folder_of(identity))
    owner = _engine_name() if kind == "built" or known.engine or not is_there else None

    def fill(_: Path) -> Contents:
        with engine() as client:
            image = fetch(client)
            return Contents(kind, _layers(image) if owner else {}, name, owner, image_id=image.id)

    return cache.acquire(identity, fill, Contents(kind, image=name, engine=owner))


def remove_image(contents: Contents) -> bool:
    """Removes an image of ours that nothing is using, and the idle containers that were kept warm for it."""
    if contents.engine != _engine_name():
        return False
    with contextlib.suppress(ContainerError), engine() as client:
        if (image := local_image(client, str(contents.image))) is not None and contents.image_id in (None, image.id):
            for each in client.api.containers(all=True, filters={"label": LABEL, "ancestor": str(image.id)}):
                if each["ImageID"] == image.id and len(image.tags) <= 1:
                    with contextlib.suppress(APIError):  # It may be removing itself.
                        client.api.remove_container(each["Id"], force=True, v=True)
            client.images.remove(str(contents.image))
        return True
    return False


def _pull(client: docker.DockerClient, name: str, config: SandboxConfig, limits: RateLimits) -> Image:
    source = _mirrored(name, config.mirrors)
    registry, had_source = resolve_repository_name(source)[0], local_image(client, source) is not None
    retrying = Retrying(
        retry=retry_if_result(bool),
        wait=wait_random_exponential(min=0.5, max=_LONGEST_PAUSE_SECONDS),
        stop=lambda state: state.idle_for + state.upcoming_sleep > _patience(_problem_of(state), config),
        before=lambda _: limits.check(registry),
        retry_error_callback=_problem_of,
    )
    if problem := retrying(_try_to_pull, client, source):
        if _RATE_LIMITED.search(problem):
            raise limits.reached(registry, problem)
        if _REFUSED.search(problem):
            raise InputError(f"the Docker image {source} is missing, or needs `docker login`: {problem}")
        if _MISSING.search(problem):
            raise InputError(f"there is no Docker image {source}: {problem}")
        raise InfrastructureError(f"cannot pull {source}: {problem}")
    image = client.images.get(source)
    if source != name:
        image.tag(*parse_repository_tag(name))
    if source != name and not had_source:
        client.images.remove(source)
    return image


def _problem_of(state: RetryCallState) -> str:
    return str(state.outcome and state.outcome.result())


def _patience(problem: str, config: SandboxConfig) -> float:
    """How many seconds a pull may wait in all for this problem to pass."""
    if _RATE_LIMITED.search(problem):
        return 0 if _QUOTA_SPENT.search(problem) else config.pull_seconds
    is_passing = _PASSING_FAULT.search(problem) and not (_REFUSED.search(problem) or _MISSING.search(problem))
    return min(_FAULT_SECONDS, config.pull_seconds) if is_passing else 0


def _try_to_pull(client: docker.DockerClient, name: str) -> str | None:
    """Returns what went wrong, if anything. An error after the pull has begun is only a line of its progress."""
    try:
        lines = client.api.pull(name, stream=True, decode=True)
        return next((str(line["error"]) for line in lines if "error" in line), None)
    except APIError as error:
        return str(error.explanation)


def _mirrored(name: str, mirrors: Mapping[str, str]) -> str:
    """An image that is named by its digest stays as it is, because Docker cannot give a copy that name."""
    registry, path = resolve_repository_name(name)
    if registry not in mirrors or "@" in name:
        return name
    if registry == "docker.io" and "/" not in path:
        path = f"library/{path}"
    return f"{mirrors[registry].rstrip('/')}/{path}"


def _layers(image: Image) -> dict[str, int]:
    """The size of each layer, by a name that is the same in every image that is built on it."""
    sizes = [step["Size"] for step in reversed(image.history()) if step["Size"]]
    layers = image.attrs["RootFS"].get("Layers", [])
    # A layer of no bytes cannot be told from a step that made none. Then some layers are named by those above them.
    spare = len(layers) - len(sizes)
    names = (hashlib.sha256("".join(layers[: spare + n + 1]).encode()).hexdigest()[:16] for n in range(len(sizes)))
    return dict(zip(names, sizes, strict=True))


def _engine_name() -> str:
    return os.environ.get("DOCKER_HOST") or "default"
