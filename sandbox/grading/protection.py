"""Applies a repair without its changes to the tests or to how they are run, so that the task's own tests decide."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import PurePosixPath

from repairgym.common import as_input_error
from repairgym.sandbox.containers.bubblewrap import PYTEST_MODULES
from repairgym.sandbox.grading.runner_settings import SHARED_FILES, changes_the_runner, only_lists_files
from repairgym.tasks import (
    Changes,
    CommandTests,
    HarborTests,
    Patch,
    PatchError,
    PytestTests,
    SuiteTests,
    Task,
    read_whole_diff,
    reference_of,
)
from repairgym.tasks.languages import is_source_path
from repairgym.tasks.patches.patch import FileEdit

_RUNNER_SETTINGS = ("conftest.py", "*pytest.ini", "*pytest.toml", "tox.ini", "setup.cfg", "pyproject.toml")
_START_UP_HOOKS = ("sitecustomize.py", "usercustomize.py", "*.pth", "*.egg-info", "*.dist-info", "*.pyc")
_TEST_FILES = ("test_*.py", "*_test.py")
_FRAMEWORK_MODULES = (*PYTEST_MODULES, "exceptiongroup", "tomli")
_RUNNERS_IMPORTS = frozenset(
    """abc argparse ast atexit bdb bisect builtins cmd code codecs codeop collections configparser contextlib copy
    dataclasses datetime decimal difflib dis doctest email enum errno faulthandler fnmatch functools getpass gettext
    glob heapq importlib inspect io itertools json keyword linecache locale logging math numbers opcode operator os
    pathlib pdb platform pprint random re readline reprlib runpy select selectors shlex shutil signal site socket stat
    string struct subprocess tempfile textwrap threading token tokenize tomllib traceback types typing unittest urllib
    uuid warnings weakref xml zipfile""".split()  # noqa: SIM905
)
"""The standard modules that pytest and unittest load. A file of such a name would take their place."""
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".java", ".go", ".rs")
_BUILD_FILES = """[Mm]akefile GNUmakefile CMakeLists.txt noxfile.py pom.xml build.xml mvnw *.gradle* gradlew
    .npmrc .mocharc* jest.config.* vite*.config.*""".split()  # noqa: SIM905
_TEST_WORDS = frozenset({"test", "tests", "runtests", "spec"})
_CHECK_WORDS = frozenset({"run", "check", "checks", "ci", "all"})
_DEFINES_TESTS = re.compile(r"^\s*(?:(?:async\s+)?def\s+test|class\s+Test)|\bTestCase\b|\bpytest\b", re.MULTILINE)
_TESTING_MODULE = re.compile(r"(^|/)_?(testing|test_?(utils?|helpers?|tools|support)|asserts|assertions)(/|\.py$)")
_OTHER_RUNNERS = re.compile(
    r"\b(c?make|[tn]ox|hatch|pdm|poe|pixi|rye|uv|pip|npm|npx|yarn|pnpm|node|mvnw?|gradlew?|ant)\b|\.(ba)?sh\b|\s\./\w"
)
_EXPECTATION = re.compile("expect|golden|snapshot|answer", re.IGNORECASE)
_DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".xml", ".out", ".snap", ".golden")
TEST_FOLDERS = ("test", "tests", "testing", "__tests__")


def patched_files(task: Task, patch: Patch, tree: Mapping[str, str]) -> Changes:
    """Everything to write over `tree` for a run. Raises PatchError."""
    removed = {id(edit) for edit in _protected_edits(task, patch, tree)}
    allowed = replace(patch, edits=tuple(edit for edit in patch.edits if id(edit) not in removed))
    tests = {} if isinstance(task.tests, HarborTests) else test_changes(task, tree)
    return {**task.files, **allowed.apply(task.sources(tree)), **tests}


def removed_edits(task: Task, patch: Patch, tree: Mapping[str, str]) -> list[str]:
    """The files whose edits `patched_files` leaves out."""
    return sorted({path for edit in _protected_edits(task, patch, tree) for path in edit.paths})


def is_testing_module(path: str) -> bool:
    """Whether its name says that it holds the project's helpers for writing tests."""
    return _TESTING_MODULE.search(path) is not None


def test_changes(task: Task, tree: Mapping[str, str]) -> Changes:
    """What the task's own tests write over its files."""
    if not isinstance(tests := task.tests, SuiteTests):
        return {}
    with as_input_error("the task's own test patch does not apply", PatchError):
        changes = read_whole_diff(tests.patch or "").apply(task.sources(tree))
    changes.update(tests.files)
    if isinstance(tests, CommandTests) and tests.report is not None:
        changes[tests.report] = None
    return changes


def _protected_edits(task: Task, patch: Patch, tree: Mapping[str, str]) -> list[FileEdit]:
    if not patch.edits or not isinstance(task.tests, SuiteTests) or isinstance(task.tests, HarborTests):
        return []
    rules = _Rules(task, task.tests, patch, tree)
    return [edit for edit in patch.edits if any(map(rules.protects, edit.paths))]


class _Rules:
    """Decides which of one repair's files belong to the tests. A name alone decides only where nothing else can."""

    def __init__(self, task: Task, tests: SuiteTests, patch: Patch, tree: Mapping[str, str]) -> None:
        self._task, self._tests, self._patch = task, tests, patch
        self._sources, self._test_files = task.sources(tree), test_changes(task, tree)
        self._listed = {name.partition("::")[0] for name in tests.listed}
        self._folders = {folder for path in [*self._test_files, *self._listed] if (folder := _test_folder(path))}
        if not (self._folders or tests.files or tests.patch):  # The tests are the repository's own.
            self._folders = set(map(PurePosixPath, ("test", "tests", "__tests__")))
        self._repaired = (reference_of(task) or Patch()).paths
        self._own = {path for path in task.files if not _is_named(path, _RUNNER_SETTINGS)} - self._listed

    def protects(self, path: str) -> bool:
        pure = PurePosixPath(path)
        if pure.is_absolute() or ".." in pure.parts:
            return False  # Keep the edit, so that applying it raises the error.
        if path in self._test_files:
            return True
        if path in self._repaired:
            return False
        if path not in self._own and self._belongs_to_tests(path):
            return True
        if path not in self._sources and self._shadows(pure):
            return True
        return self._runs_the_tests(pure) or self._holds_expectations(pure)

    def _belongs_to_tests(self, path: str) -> bool:
        if path in self._listed or any(PurePosixPath(path).is_relative_to(folder) for folder in self._folders):
            return True
        if _is_named(path, _RUNNER_SETTINGS):
            return self._changes_the_runner(path)
        if _is_named(path, _TEST_FILES):
            if path in self._sources:
                return _DEFINES_TESTS.search(self._sources[path]) is not None
            return not self._is_imported(path)
        return _is_named(path, _START_UP_HOOKS)

    def _changes_the_runner(self, path: str) -> bool:
        name, after = PurePosixPath(path).name, self._patch.text_after(path, self._sources)
        if name not in SHARED_FILES or after is None or (path not in self._sources and path != name):
            return True  # Even an empty one in a new place can move pytest's root.
        return changes_the_runner(name, self._sources.get(path, ""), after, is_pytest=_is_only_pytest(self._tests))

    def _shadows(self, path: PurePosixPath) -> bool:
        """Whether a new file would be loaded in place of a test, of the framework or of a standard module."""
        if "node_modules" in path.parts:
            return True
        module = path.parent if path.name == "__init__.py" else path.with_suffix("") if path.suffix == ".py" else None
        if module is None or self._task.language != "python":
            return False
        if f"{module}.py" in self._test_files or f"{module}.py" in self._listed:
            return True
        if module.parent not in (PurePosixPath(), PurePosixPath("src")):
            return False
        if module.name in _FRAMEWORK_MODULES or module.name.startswith("repairgym_"):
            return True
        if module.name not in sys.stdlib_module_names:
            return False
        is_free = module.name not in _RUNNERS_IMPORTS and not _imports(self._test_text, module.name)
        return not (is_free and self._is_imported(str(path)))

    def _runs_the_tests(self, path: PurePosixPath) -> bool:
        """Whether it is a build file, a report, or a script that the test command names."""
        tests = self._tests
        is_build_file = bool(tests.build) and path.name == "setup.py"
        if isinstance(tests, CommandTests):
            if tests.report is not None and fnmatchcase(str(path), tests.report.replace("**/", "*")):
                return True
            if path.name == "package.json":
                return self._changes_the_runner(str(path))
            is_build_file |= _is_named(path.name, _BUILD_FILES) and not _is_only_pytest(tests)
            if not is_build_file and path in map(PurePosixPath, re.findall(r"[\w./-]+", " ".join(tests.argv))):
                return self._is_test_script(path)
        if not is_build_file:
            return False
        new = {PurePosixPath(each).stem for each in self._patch.paths if each not in self._sources}
        after = self._patch.text_after(str(path), self._sources)
        return not only_lists_files(self._sources.get(str(path), ""), after or "", new)

    def _is_test_script(self, path: PurePosixPath) -> bool:
        """Whether a file that the command names drives the tests, and is not the program that they test."""
        if self._task.repository is None and set(self._task.files) == {str(path)}:
            return False
        words = re.split(r"[\W_]+", path.stem.lower())
        if _TEST_WORDS.intersection(words) or _CHECK_WORDS.issuperset(words):
            return True
        if path.suffix in (".sh", ".bash", ".mk") and self._task.language not in ("bash", "sh", "shell"):
            return True
        is_checker = words[0] in _CHECK_WORDS or "assert" in self._sources.get(str(path), "")
        return is_checker and not {"check", "checks"}.isdisjoint(words) and path.suffix not in _COMPILED

    def _holds_expectations(self, path: PurePosixPath) -> bool:
        """Whether it is data that the tests name, and that is not the program's own."""
        if path.suffix not in _DATA_SUFFIXES or not re.search(rf"[\"'/]{re.escape(path.name)}[\"']", self._test_text):
            return False
        is_expected = _EXPECTATION.search(str(path)) is not None
        if not is_expected and not (self._repaired and str(path) in self._sources):
            return False  # With no reference, the bug may be in it.
        code = [each for each in self._sources if is_source_path(each, self._task.language)]
        code = [each for each in code if each not in self._test_files]
        folders = {each.rpartition("/")[0] for each in code}
        if not is_expected and any(str(folder) in folders for folder in path.parents[:-1]):
            return False
        return not any(path.name in self._sources[each] for each in code)

    @cached_property
    def _test_text(self) -> str:
        return "\n".join(filter(None, self._test_files.values()))

    def _is_imported(self, path: str) -> bool:
        """Whether the rest of the repair's own code uses this new module."""
        pure = PurePosixPath(path)
        name = pure.parent.name if pure.name == "__init__.py" else pure.stem
        others = (each for each in self._patch.paths - {path} if is_source_path(each, "python"))
        return any(_imports(self._patch.text_after(each, self._sources) or "", name) for each in others)


def _is_only_pytest(tests: SuiteTests) -> bool:
    """Whether pytest is started directly, so that no other runner's settings, and no build file, can matter."""
    if not isinstance(tests, CommandTests):
        return isinstance(tests, PytestTests)
    line = " ".join(tests.argv)
    return not tests.build and re.search(r"\bpytest\b", line) is not None and not _OTHER_RUNNERS.search(line)


def _imports(source: str, module: str) -> bool:
    """Whether an import statement, which may go on over several lines, or a call of `import_module` names it."""
    name = re.escape(module)
    statement = rf"^\s*(?:from|import)\s(?:[^\n(]*|[^\n(]*\([^)]*)\b{name}\b"
    return re.search(rf"{statement}|import_module\([^)]*\b{name}\b", source, re.MULTILINE) is not None


def _is_named(path: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(part, pattern) for part in path.split("/") for pattern in patterns)


def _test_folder(path: str) -> PurePosixPath | None:
    return next((folder for folder in PurePosixPath(path).parents if folder.name in TEST_FOLDERS), None)
