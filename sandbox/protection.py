"""Applies a repair without its changes to the tests or to how they are run, so that the task's own tests decide."""

import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from repairgym.common import as_input_error
from repairgym.sandbox.bubblewrap import PYTEST_MODULES
from repairgym.tasks import (
    Changes,
    CommandTests,
    HarborTests,
    Patch,
    PatchError,
    SuiteTests,
    Task,
    read_whole_diff,
    reference_of,
)

_RUNNER_SETTINGS = ("conftest.py", "*pytest.ini", "*pytest.toml", "tox.ini", "setup.cfg", "pyproject.toml")
_START_UP_HOOKS = ("sitecustomize.py", "usercustomize.py", "*.pth", "*.egg-info", "*.dist-info", "*.pyc")
_TEST_FILES = ("test_*.py", "*_test.py")
_FRAMEWORK_MODULES = (*PYTEST_MODULES, "exceptiongroup", "tomli")
_BUILD_FILES = """[Mm]akefile GNUmakefile CMakeLists.txt noxfile.py pom.xml build.xml mvnw *.gradle* gradlew
    package.json .npmrc .mocharc* jest.config.* vite*.config.*""".split()  # noqa: SIM905
_TEST_WORDS = frozenset({"test", "tests", "runtests", "check", "checks", "spec"})
_DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".xml", ".out", ".snap", ".golden")
TEST_FOLDERS = ("test", "tests", "testing", "__tests__")


def patched_files(task: Task, patch: Patch, tree: Mapping[str, str]) -> Changes:
    """Everything to write over `tree` for a run. Raises PatchError."""
    sources = task.sources(tree)
    if not isinstance(tests := task.tests, SuiteTests) or isinstance(tests, HarborTests):
        return {**task.files, **patch.apply(sources)}
    test_files = test_changes(task, tree)
    listed = {name.partition("::")[0] for name in tests.listed}
    folders = {folder for path in [*test_files, *listed] if (folder := _test_folder(path))}
    own = {path for path in task.files if not any(PurePosixPath(path).match(name) for name in _RUNNER_SETTINGS)}
    repaired = (reference_of(task) or Patch()).paths
    needed = repaired | (own - listed)
    test_text = "\n".join(filter(None, test_files.values()))

    def is_protected(path: str) -> bool:
        pure = PurePosixPath(path)
        if pure.is_absolute() or ".." in pure.parts:
            return False  # Keep the edit, so that applying it raises the error.
        patterns = (*_RUNNER_SETTINGS, *_START_UP_HOOKS, *_TEST_FILES)
        has_protected_name = any(fnmatchcase(part, pattern) for part in pure.parts for pattern in patterns)
        is_nearby = path in listed or any(pure.is_relative_to(folder) for folder in folders)
        if path in test_files or (path not in needed and (has_protected_name or is_nearby)):
            return True
        if path in repaired:
            return False
        if path not in sources and _shadows(pure, task, [*test_files, *listed]):
            return True
        return _runs_the_tests(pure, tests) or _holds_expectations(pure, test_text, has_reference=bool(repaired))

    allowed = tuple(edit for edit in patch.edits if not any(map(is_protected, edit.paths)))
    return {**task.files, **replace(patch, edits=allowed).apply(sources), **test_files}


def test_changes(task: Task, tree: Mapping[str, str]) -> Changes:
    """What the task's own tests write over its files."""
    if not isinstance(tests := task.tests, SuiteTests):
        return {}
    with as_input_error("the task's own test patch does not apply", PatchError):
        changes = read_whole_diff(tests.patch or "").apply(task.sources(tree))
    has_report = isinstance(tests, CommandTests) and tests.report is not None
    return {**changes, **tests.files, **({str(vars(tests)["report"]): None} if has_report else {})}


def _shadows(path: PurePosixPath, task: Task, test_files: list[str]) -> bool:
    """Whether a new file would be loaded in place of a test, of the framework or of a standard module."""
    if "node_modules" in path.parts:
        return True
    module = path.parent if path.name == "__init__.py" else path.with_suffix("") if path.suffix == ".py" else None
    if module is None or task.language != "python":
        return False
    tests = [PurePosixPath(each) for each in test_files if each.endswith(".py")]
    is_importable = module.parent in (PurePosixPath(), PurePosixPath("src"))
    is_taken = module.name in sys.stdlib_module_names or module.name in _FRAMEWORK_MODULES
    return (is_importable and is_taken) or any(module == test.with_suffix("") for test in tests)


def _runs_the_tests(path: PurePosixPath, tests: SuiteTests) -> bool:
    """Whether it is a build file, a report, or a script that the test command names."""
    if tests.build and path.name == "setup.py":
        return True
    if not isinstance(tests, CommandTests):
        return False
    if tests.report is not None and fnmatchcase(str(path), tests.report.replace("**/", "*")):
        return True
    words = re.findall(r"[\w./-]+", tests.command if isinstance(tests.command, str) else " ".join(tests.command))
    name_words = re.split(r"[\W_]+", path.stem.lower())
    is_script = path.suffix in (".sh", ".bash", ".mk") or _TEST_WORDS.intersection(name_words)
    is_named = path in map(PurePosixPath, words)
    return bool(is_script and is_named) or any(fnmatchcase(path.name, pattern) for pattern in _BUILD_FILES)


def _holds_expectations(path: PurePosixPath, test_text: str, *, has_reference: bool) -> bool:
    """Whether it is data that the tests name. With no reference the bug may be in such a file, so its name decides."""
    if path.suffix not in _DATA_SUFFIXES or path.name not in test_text:
        return False
    return has_reference or bool(re.search("expect|golden|snapshot|answer", str(path), re.IGNORECASE))


def _test_folder(path: str) -> PurePosixPath | None:
    return next((folder for folder in PurePosixPath(path).parents if folder.name in TEST_FOLDERS), None)
