"""Puts the local repositories and task folders that tasks name into a job's working directory."""

import hashlib
import shutil
from collections import defaultdict
from pathlib import Path

from repairgym.common import InputError
from repairgym.jobs.console import say
from repairgym.jobs.store import digest
from repairgym.tasks import Git, HarborTests, Task, run_git
from repairgym.tasks.task import IN_JOB

_MAX_BYTES = 400 << 20
"""It leaves room for the rest of a job, within Ray's limit."""


def carry_repositories(tasks: list[Task], folder: Path) -> list[Task]:
    """Returns the tasks with paths into `folder`. A repository goes with only the commits that they use."""
    commits: dict[str, dict[str, str]] = defaultdict(dict)
    repositories = [task.repository for task in tasks if task.repository]
    for repository in repositories:
        if (path := repository.path) and repository.commit not in commits[path]:
            commits[path][repository.commit] = Git(Path(path)).resolve(repository.commit) if Path(path).exists() else ""
    places = {path: _carry_commits(path, sorted(set(own.values())), folder) for path, own in commits.items()}
    if outside := [path for each in repositories for path in (each.venv, *each.mounts) if path]:
        say(f"Virtual environments and mounts are not carried: the cluster's nodes must see {outside[0]}")

    def moved(task: Task) -> Task:
        if (repository := task.repository) is None:
            return task
        update, tests = {}, task.tests
        if repository.path and (place := places[repository.path]):
            update = {"path": place, "commit": commits[repository.path][repository.commit]}
        if repository.dockerfile:
            dockerfile = Path(repository.dockerfile)
            update["dockerfile"] = f"{_carry_folder(dockerfile.parent, folder)}/{dockerfile.name}"
        if isinstance(tests, HarborTests):
            tests = tests.model_copy(update={"folder": _carry_folder(Path(tests.folder), folder)})
        return task.model_copy(update={"repository": repository.model_copy(update=update), "tests": tests})

    return list(map(moved, tasks))


def _carry_commits(path: str, commits: list[str], folder: Path) -> str | None:
    """Makes a bare repository without history. Each commit keeps its version as a tag."""
    target, git = folder / f"carried/repository-{digest(commits)[:12]}", Git(Path(path))
    if all(commits) and not target.exists():
        target.mkdir()
        wanted = "".join(
            f"{commit}:refs/tags/v{git.version(commit)}-{number}\n" for number, commit in enumerate(commits)
        )
        for arguments in (
            ["init", "--bare", "--template="],
            ["fetch", "--depth=1", "--no-tags", "--stdin", git.path.as_uri()],
        ):
            if (result := run_git(target, arguments, stdin=wanted.encode())).returncode:
                raise InputError(f"cannot copy the commits of {path}: {result.stderr.decode(errors='replace').strip()}")
        if sum(each.stat().st_size for each in folder.rglob("*")) > _MAX_BYTES:
            shutil.rmtree(target)
    if not target.exists():
        say(f"A repository is too large to be carried, or is not here: the cluster's nodes must see {path}")
        return None
    return f"{IN_JOB}{target.relative_to(folder)}"


def _carry_folder(source: Path, folder: Path) -> str:
    name = f"carried/folder-{hashlib.sha256(bytes(source)).hexdigest()[:12]}"
    shutil.copytree(source, folder / name, dirs_exist_ok=True)
    return f"{IN_JOB}{name}"
