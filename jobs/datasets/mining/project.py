"""A project in git: which files are its tests and its source, and what its tests run in."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from repairgym.common import data_files
from repairgym.jobs.datasets.mining.packages import shared_setup
from repairgym.sandbox.grading.protection import TEST_FOLDERS
from repairgym.tasks import CommandTests, Git, Limits, PytestTests, Repository
from repairgym.tasks.languages import is_test_path, main_language
from repairgym.tasks.patches.patch import is_text
from repairgym.tasks.projects.dependencies import build_requirements, declared_requirements, has_extensions
from repairgym.tasks.projects.runners import command_variables, is_command_module, is_pytest_module, within_testpaths
from repairgym.tasks.readers.trees import tree_tasks

_NOT_SOURCE = ("doc", "docs", "example", "examples", "benchmarks", "setup.py", "noxfile.py")
_COMPILED = (".c", ".h", ".cc", ".cpp", ".hpp", ".pyx", ".pxd")
_GENERATED = re.compile(r"^(dist|bench|build)/|(^|/)\.|\.min\.js$")
_REBUILD = "test -f setup.py || echo 'import setuptools; setuptools.setup()' >setup.py; python3 setup.py build_ext -if"
_BUILD_LIMITS = Limits(cpu_seconds=300, memory_mb=4096, disk_mb=1024, processes=1024)


@dataclass(frozen=True)
class Project:
    """A git repository, with the user's options for setting up and running its tests."""

    git: Git
    setup: str | None = None
    venv: Path | None = None
    pytest_options: tuple[str, ...] = ()
    command: str | None = None
    """A test command in place of pytest, which writes `report`."""
    report: str | None = None

    @property
    def name(self) -> str:
        top = self.git.path.name.removesuffix(".git") or self.git.path.parent.name
        return "-".join([top, *PurePosixPath(self.git.folder).parts])

    def task_id(self, commit: str) -> str:
        return f"{self.name}-{commit[:10]}"

    def repository(self, commit: str, files: Mapping[str, str]) -> Repository:
        """Describes a commit. Unless the user gave an environment, it has the packages that `files` declare."""
        venv = os.path.abspath(self.venv.expanduser()) if self.venv else None
        given = {"path": str(self.git.path), "folder": self.git.folder or None, "setup": self.setup, "venv": venv}
        if self.command is not None and not (self.setup or self.venv):
            given |= shared_setup(files, self.command)
        if given["setup"] or self.venv:
            return Repository.model_validate(given | {"commit": commit})
        needed, tools = declared_requirements(files), build_requirements(files)
        requirements = tuple(sorted({*needed, *tools, "pytest"})) if tools else needed
        declared = {"commit": commit, "requirements": requirements, "install": bool(tools)}
        return Repository.model_validate(given | declared)

    def tests(self, tree: Mapping[str, str], modules: Sequence[str], **changes: Any) -> dict[str, Any]:
        """A task's `tests` and `limits`, for the commit with this `tree`, which changes these test modules."""
        if self.command is not None:
            tests = CommandTests(**changes, command=self.command, report=self.report, env=command_variables(modules))
            return {"tests": tests, "limits": _BUILD_LIMITS}
        if not has_extensions(tree):
            return {"tests": PytestTests(**changes, options=self.pytest_options)}
        return {"tests": PytestTests(**changes, options=self.pytest_options, build=_REBUILD), "limits": _BUILD_LIMITS}

    def is_test_module(self, path: str) -> bool:
        return is_pytest_module(path) if self.command is None else is_command_module(path)

    def suite(self, files: Mapping[str, str]) -> list[str]:
        """The test modules that the project's own runner would load."""
        modules = [path for path in files if self.is_test_module(path) and is_text(files[path])]
        return within_testpaths(modules, files) if self.command is None else modules

    def belongs_to_tests(self, path: str) -> bool:
        return belongs_to_tests(path) or (self.command is not None and is_test_path(path) and path.isprintable())

    def is_source(self, path: str, files: Mapping[str, str]) -> bool:
        if is_source(path):
            return True
        if self.belongs_to_tests(path) or not path.isprintable() or path.partition("/")[0] in _NOT_SOURCE:
            return False
        if self.command is None:
            return path.endswith(_COMPILED) and has_extensions(files)
        return main_language([path]) not in (None, "bash") and not _GENERATED.search(path)


def is_project(folder: Path) -> bool:
    """Whether the folder is a Python project, rather than a folder of tasks or a benchmark's checkout."""
    if (folder / "HEAD").is_file() and (folder / "objects").is_dir():
        return True
    if not folder.is_dir() or not any(is_pytest_module(path.name) for path in folder.rglob("*.py")):
        return False
    try:
        return ((folder / ".git").exists() or not data_files(folder)) and not tree_tasks(folder)
    except ValueError:  # An incomplete benchmark, which reading it reports.
        return False


def belongs_to_tests(path: str) -> bool:
    *folders, name = PurePosixPath(path).parts
    is_nearby = name == "conftest.py" or any(folder in TEST_FOLDERS for folder in folders)
    return is_pytest_module(name) or (is_nearby and path.isprintable())


@lru_cache(maxsize=4096)
def is_source(path: str) -> bool:
    is_python = path.endswith(".py") and path.isprintable()
    return is_python and not belongs_to_tests(path) and path.partition("/")[0] not in _NOT_SOURCE
