"""What tasks need of the sandbox, checked before any of them runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec

from repairgym.common import InfrastructureError
from repairgym.sandbox.containers.command import Command
from repairgym.sandbox.containers.container import ContainerSpec
from repairgym.sandbox.containers.slot import Slot
from repairgym.sandbox.environments.prepared import host_mounts, resolve_commit
from repairgym.sandbox.grading.languages import toolchain
from repairgym.sandbox.log_parsers import OWN_PARSERS
from repairgym.tasks import CommandTests, JunitTests, PytestTests, Repository, Task

_PACKAGES = {"java": "default-jdk-headless", "javac": "default-jdk-headless", "node": "nodejs"}
_JUNIT_JARS = ("junit4.jar", "hamcrest-core.jar")
_LIST_MISSING = """
for need; do
  case $need in
    pytest) python3 -c 'import importlib.util as u; exit(not u.find_spec("pytest"))' ;;
    /*) test -e "$need" ;;
    *) command -v "$need" >/dev/null ;;
  esac || echo "$need"
done
"""


@dataclass(frozen=True)
class Requirements:
    """The tools, repositories and optional packages that a set of tasks needs."""

    tools: frozenset[str] | None = frozenset()
    """Programs and files of the default container; None if no task uses that container."""
    repositories: frozenset[Repository] = frozenset()
    needs_docker: bool = False
    needs_swebench: bool = False

    @classmethod
    def of(cls, tasks: Iterable[Task], *, with_repositories: bool = True) -> "Requirements":
        """Collects the tasks' needs, except what their own image or set-up provides, which cannot be known yet.

        Work that drops the tasks which cannot be prepared has no need to check their repositories first.
        """
        tasks = list(tasks)
        without_image = [task for task in tasks if not (task.image or (task.repository and task.repository.dockerfile))]
        tools = frozenset(tool for task in without_image for tool in _tools(task)) if without_image else None
        local = frozenset(task.repository for task in tasks if task.repository and task.repository.path)
        parsers = {task.tests.log_parser for task in tasks if isinstance(task.tests, CommandTests)}
        needs_docker, needs_swebench = len(without_image) < len(tasks), not parsers <= {None, *OWN_PARSERS}
        return cls(tools, local if with_repositories else frozenset(), needs_docker, needs_swebench)


def check_requirements(requirements: Requirements, slot: Slot) -> None:
    for repository in requirements.repositories:
        resolve_commit(repository)
        host_mounts(ContainerSpec(), repository)
    if requirements.needs_swebench and find_spec("swebench") is None:
        raise InfrastructureError("these tasks need the `swebench` extra: pip install '.[swebench]'")
    if requirements.needs_docker:
        from repairgym.sandbox.containers.docker_engine import engine

        with engine() as client:
            client.ping()
    if requirements.tools is None:
        return
    probe = Command(argv=("sh", "-c", _LIST_MISSING, "sh", *sorted(requirements.tools)), keep_stdout=True)
    if missing := slot.run(probe, ContainerSpec()).stdout.split():
        names = ("junit4" if tool.endswith(_JUNIT_JARS) else _PACKAGES.get(tool, tool) for tool in missing)
        packages = " ".join(dict.fromkeys(names))
        place = f"in the image {slot.config.image}" if slot.config.backend == "docker" else "under /usr"
        raise InfrastructureError(f"the sandbox has no {', '.join(missing)}; install {packages} {place}")


def _tools(task: Task) -> list[str]:
    tests, repository = task.tests, task.repository
    has_own_environment = repository and (repository.setup or repository.venv or repository.requirements)
    if isinstance(tests, CommandTests) or has_own_environment:
        return []
    if isinstance(tests, PytestTests):
        return ["pytest"]
    jars = [jar for jar in tests.classpath if jar.startswith("/usr/")] if isinstance(tests, JunitTests) else []
    return [*toolchain(task.language).TOOLS, *jars]
