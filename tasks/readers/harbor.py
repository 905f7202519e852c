"""Reads Harbor's task folders, such as Terminal-Bench's."""

import re
import tomllib
from pathlib import Path

from pydantic import BaseModel

from repairgym.tasks.readers.row import Unusable
from repairgym.tasks.task import HarborTests, Limits, Repository, Task

SCRIPT, SOLUTION_FOLDER = "solve.sh", "/solution"
_DOWNLOADS = re.compile(rb"^[^#\n]*\b((apt|apt-get|pip3?|npm) install|uvx|uv add)\b", re.MULTILINE)


class _Phase(BaseModel):
    """The settings of the agent's work, or of the verifier."""

    timeout_sec: float = 600
    env: dict[str, str] = {}


class _Environment(BaseModel):
    """The settings of the container."""

    docker_image: str | None = None
    memory_mb: int = 2048
    storage_mb: int = 10240
    gpus: int = 0


class _Settings(BaseModel):
    """What we read of a `task.toml`."""

    agent: _Phase = _Phase()
    verifier: _Phase = _Phase()
    environment: _Environment = _Environment()


def harbor_folders(root: Path) -> list[Path]:
    """The task folders at or up to two levels below this one, other than those inside a task."""
    found = {path.parent.absolute() for depth in range(3) for path in root.glob(f"{'*/' * depth}task.toml")}
    return sorted(folder for folder in found if found.isdisjoint(folder.parents))


def harbor_task(folder: Path) -> Task:
    """Raises ValueError or OSError for a folder that is damaged, and Unusable for one that cannot run here."""
    settings = _Settings.model_validate(tomllib.loads(_read(folder / "task.toml")))
    environment, dockerfile = settings.environment, folder / "environment/Dockerfile"
    if environment.gpus or any((folder / "environment").glob("*compose.y*ml")):
        raise Unusable("they need a GPU or several containers")
    if any("${" in value for value in settings.verifier.env.values()):
        raise Unusable("their verifiers want the host's environment variables")
    for needed in [folder / "tests/test.sh", *[dockerfile] * (environment.docker_image is None)]:
        if not needed.is_file():
            raise ValueError(f"it has no {needed.relative_to(folder)}")
    solution = {str(p.relative_to(folder / "solution")): p for p in (folder / "solution").rglob("*") if p.is_file()}
    try:
        reference = {name: _read(path) for name, path in sorted(solution.items())} if SCRIPT in solution else None
    except UnicodeError:  # A repair is text, so this solution cannot be one.
        reference = None
    seconds = min(max(settings.agent.timeout_sec, settings.verifier.timeout_sec), 7200)
    sizes = {"memory_mb": environment.memory_mb, "disk_mb": environment.storage_mb}
    built = None if environment.docker_image else str(dockerfile)
    downloads = _DOWNLOADS.search((folder / "tests/test.sh").read_bytes())
    return Task(
        id=folder.resolve().name,
        language="bash",
        description=_read(folder / "instruction.md"),
        files={SCRIPT: ""},
        context={SCRIPT: ""},
        reference=reference,
        caveat="its verifier downloads packages" if downloads else None,
        image=environment.docker_image,
        repository=Repository(writable=True, folder=SOLUTION_FOLDER, dockerfile=built),
        tests=HarborTests(folder=str(folder / "tests"), env=settings.verifier.env),
        limits=Limits(cpu_seconds=seconds, wall_seconds=seconds, output_mb=64, processes=1024, **sizes),
    )


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")
