"""A Python project in git: which files are its tests and its source, and what its tests run in."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from repairgym.common import data_files
from repairgym.sandbox.protection import TEST_FOLDERS
from repairgym.tasks import Git, Repository
from repairgym.tasks.dependencies import declared_requirements
from repairgym.tasks.readers.trees import tree_tasks

_TEST_MODULE = re.compile(r"test_.*\.py|.*_test\.py|tests?\.py")
_NOT_SOURCE = ("doc", "docs", "example", "examples", "benchmarks", "setup.py", "noxfile.py")


@dataclass(frozen=True)
class Project:
    """A git repository, with the user's options for setting up and running its tests."""

    git: Git
    setup: str | None = None
    venv: Path | None = None
    pytest_options: tuple[str, ...] = ()

    def task_id(self, commit: str) -> str:
        return f"{self.git.path.name.removesuffix('.git') or self.git.path.parent.name}-{commit[:10]}"

    def repository(self, commit: str, files: Mapping[str, str]) -> Repository:
        """Describes a commit. Unless the user gave an environment, it has the packages that `files` declare."""
        return Repository(
            path=str(self.git.path),
            commit=commit,
            setup=self.setup,
            venv=os.path.abspath(self.venv.expanduser()) if self.venv else None,
            requirements=() if self.setup or self.venv else declared_requirements(files),
        )

    def installed(self) -> list[str]:
        """Lists the packages in the user's virtual environment for cache keys, since a task does not record them."""
        return sorted(path.name for path in self.venv.expanduser().glob("lib/*/*/*-info")) if self.venv else []


def is_project(folder: Path) -> bool:
    """Whether the folder is a Python project, rather than a folder of tasks or a benchmark's checkout."""
    if (folder / "HEAD").is_file() and (folder / "objects").is_dir():
        return True
    if not folder.is_dir() or not any(_TEST_MODULE.fullmatch(path.name) for path in folder.rglob("*.py")):
        return False
    try:
        return ((folder / ".git").exists() or not data_files(folder)) and not tree_tasks(folder)
    except ValueError:  # An incomplete benchmark, which reading it reports.
        return False


def is_test_module(path: str) -> bool:
    return _TEST_MODULE.fullmatch(PurePosixPath(path).name) is not None and path.isprintable()


def belongs_to_tests(path: str) -> bool:
    *folders, name = PurePosixPath(path).parts
    is_nearby = name == "conftest.py" or any(folder in TEST_FOLDERS for folder in folders)
    return is_test_module(path) or (is_nearby and path.isprintable())


def is_source(path: str) -> bool:
    is_python = path.endswith(".py") and path.isprintable()
    return is_python and not belongs_to_tests(path) and path.partition("/")[0] not in _NOT_SOURCE


def is_text(content: str | None) -> bool:
    return re.search("[\0\udc80-\udcff]", content or "") is None
