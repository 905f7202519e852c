"""Applies a repair, less any change to the tests or to how they are run: the task's own tests decide."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from repairgym.tasks.diffs import read_whole_diff, reference_of
from repairgym.tasks.errors import InfrastructureError
from repairgym.tasks.patch import Changes, Patch, PatchError
from repairgym.tasks.task import CommandTests, SuiteTests, Task

_RUNNER_SETTINGS = ("conftest.py", "*pytest.ini", "*pytest.toml", "tox.ini", "setup.cfg", "pyproject.toml")
_START_UP_HOOKS = ("sitecustomize.py", "usercustomize.py", "*.pth", "*.egg-info", "*.dist-info", "*.pyc")
_TEST_FILES = ("test_*.py", "*_test.py")
TEST_FOLDERS = ("test", "tests", "testing", "__tests__")


def patched_files(task: Task, patch: Patch, tree: Mapping[str, str]) -> Changes:
    """Everything to write over `tree` for a run. Raises PatchError."""
    sources = ChainMap(task.files, tree)  # type: ignore[arg-type]
    if not isinstance(tests := task.tests, SuiteTests):
        return {**task.files, **patch.apply(sources)}
    try:
        test_files: Changes = {**read_whole_diff(tests.patch or "").apply(sources), **tests.files}
    except PatchError as error:
        raise InfrastructureError(f"the task's own test patch does not apply: {error}") from None
    if isinstance(tests, CommandTests) and tests.report is not None:
        test_files[tests.report] = None
    listed = {name.partition("::")[0] for name in tests.listed}
    folders = {folder for path in [*test_files, *listed] if (folder := _test_folder(path))}
    own = {path for path in task.files if not any(PurePosixPath(path).match(name) for name in _RUNNER_SETTINGS)}
    needed = (reference_of(task) or Patch()).paths | (own - listed)

    def is_protected(path: str) -> bool:
        pure = PurePosixPath(path)
        if pure.is_absolute() or ".." in pure.parts:
            return False  # Applying it is the error.
        patterns = (*_RUNNER_SETTINGS, *_START_UP_HOOKS, *_TEST_FILES)
        looks_like_it = any(fnmatchcase(part, pattern) for part in pure.parts for pattern in patterns)
        is_nearby = path in listed or any(pure.is_relative_to(folder) for folder in folders)
        return path in test_files or (path not in needed and (looks_like_it or is_nearby))

    allowed = tuple(edit for edit in patch.edits if not any(map(is_protected, edit.paths)))
    return {**task.files, **replace(patch, edits=allowed).apply(sources), **test_files}


def _test_folder(path: str) -> PurePosixPath | None:
    return next((folder for folder in PurePosixPath(path).parents if folder.name in TEST_FOLDERS), None)
