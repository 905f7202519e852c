"""Reads Harbor's task folders, such as Terminal-Bench's."""

import re
import tomllib
from pathlib import Path

from pydantic import BaseModel, Field

from repairgym.common import read_text, reraise
from repairgym.tasks.patches.patch import MAX_PATCH_BYTES
from repairgym.tasks.readers.row import Unusable
from repairgym.tasks.task import HarborTests, Limits, Repository, Task

SCRIPT, SOLUTION_FOLDER = "solve.sh", "/solution"
_MAX_SETTINGS_BYTES, _MAX_DOTS = 256 << 10, 200
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
_SIZE = r"(?i)^\s*(\d{1,9}(?:\.\d+)?)\s*([KMGT])i?B?\s*$"
_DOWNLOADS = re.compile(r"^[^#\n]*\b((apt|apt-get|pip3?|npm) install|uvx|uv add)\b", re.MULTILINE)


class _Phase(BaseModel):
    """The settings of the agent's work, or of the verifier."""

    timeout_sec: float = 600
    env: dict[str, str] = {}


class _Environment(BaseModel):
    """The settings of the container."""

    docker_image: str | None = None
    memory_mb: int = 2048
    storage_mb: int = 10240
    memory: str | None = Field(default=None, pattern=_SIZE)
    """The older form of `memory_mb`, such as `8G`."""
    storage: str | None = Field(default=None, pattern=_SIZE)
    gpus: int = 0
    workdir: str | None = None
    env: dict[str, object] = {}


class _Settings(BaseModel):
    """What we read of a `task.toml`."""

    agent: _Phase = _Phase()
    verifier: _Phase = _Phase()
    environment: _Environment = _Environment()
    steps: list[object] = []


def harbor_folders(root: Path) -> list[Path]:
    """The task folders at or up to two levels below this one, other than those inside a task."""
    found = {path.parent.absolute() for depth in range(3) for path in root.glob(f"{'*/' * depth}task.toml")}
    return sorted(folder for folder in found if found.isdisjoint(folder.parents))


def harbor_task(folder: Path) -> Task:
    """Raises ValueError or OSError for a folder that is damaged, and Unusable for one that cannot run here."""
    settings = _read_settings(folder / "task.toml")
    environment, dockerfile = settings.environment, folder / "environment/Dockerfile"
    if environment.gpus or any((folder / "environment").glob("*compose.y*ml")):
        raise Unusable("they need a GPU or several containers")
    if settings.steps:
        raise Unusable("they have several steps")
    if any("${" in value for value in settings.verifier.env.values()):
        raise Unusable("their verifiers want the host's environment variables")
    if not (folder / "tests/test.sh").is_file():
        raise ValueError("it has no tests/test.sh")
    if environment.docker_image is None and not dockerfile.is_file():
        raise ValueError("it has no environment/Dockerfile")
    seconds = min(max(settings.agent.timeout_sec, settings.verifier.timeout_sec), 7200)
    sizes = {"memory_mb": _megabytes(environment.memory) or environment.memory_mb}
    sizes["disk_mb"] = _megabytes(environment.storage) or environment.storage_mb
    built = None if environment.docker_image else str(dockerfile)
    caveat = None
    if _DOWNLOADS.search(read_text(folder / "tests/test.sh", MAX_PATCH_BYTES, errors="replace")):
        caveat = "its verifier downloads packages"
    elif environment.workdir or environment.env:
        caveat = "its task.toml sets the container's workdir or env, which only its Dockerfile can here"
    return Task(
        id=folder.resolve().name,
        language="bash",
        description=read_text(folder / "instruction.md", MAX_PATCH_BYTES),
        files={SCRIPT: ""},
        context={SCRIPT: ""},
        reference=_reference(folder / "solution"),
        caveat=caveat,
        image=environment.docker_image,
        repository=Repository(writable=True, folder=SOLUTION_FOLDER, dockerfile=built),
        tests=HarborTests(folder=str(folder / "tests"), env=settings.verifier.env),
        limits=Limits(cpu_seconds=seconds, wall_seconds=seconds, output_mb=64, processes=1024, **sizes),
    )


def _read_settings(path: Path) -> _Settings:
    text = read_text(path, _MAX_SETTINGS_BYTES)
    if any(line.count(".") > _MAX_DOTS for line in text.split("\n")):  # A dotted key costs its length squared.
        raise ValueError(f"task.toml is nested too deeply: a line has more than {_MAX_DOTS} dots")
    with reraise(ValueError, "task.toml is not valid TOML", tomllib.TOMLDecodeError):
        return _Settings.model_validate(tomllib.loads(text))


def _reference(folder: Path) -> dict[str, str] | None:
    """A repair is text of a limited size, so not every solution can be one."""
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    if SCRIPT not in paths or sum(path.stat().st_size for path in paths.values()) > MAX_PATCH_BYTES:
        return None
    try:
        return {name: read_text(path, MAX_PATCH_BYTES) for name, path in sorted(paths.items())}
    except UnicodeError:
        return None


def _megabytes(size: str | None) -> int | None:
    found = re.match(_SIZE, size or "")
    return round(float(found[1]) * _MEGABYTES[found[2].upper()]) if found else None
