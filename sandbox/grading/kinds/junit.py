"""Runs JUnit 3 and 4 tests. A test is named `package.Class::method`."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from repairgym.sandbox.containers.command import HARNESS, ROOT, Command
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.controls import blank_comments_and_strings
from repairgym.sandbox.grading.languages import java
from repairgym.sandbox.grading.languages.java_rebuilds import compile_project
from repairgym.sandbox.grading.reports import require_checks, required_results, run_harness
from repairgym.tasks import SKIPPED, JunitTests, TestResult

_ANNOTATED = re.compile(r"@(?:org\.junit\.)?Test\b(?:(?!@(?:org\.junit\.)?Test\b)[^{;])*?\bvoid\s++(\w++)\s*+\(")
_JUNIT_3 = re.compile(r"\bpublic\s+void\s+(test\w*)\s*\(\s*\)")
_FRAMEWORK = tuple(f"{java.CLASSES}/{package}/" for package in ("org/junit", "junit", "org/hamcrest", "repairgym"))


def run(candidate: Candidate, tests: JunitTests) -> list[TestResult]:
    wanted = [_canonical(name) for name in tests.listed]
    classes = list(dict.fromkeys([*tests.classes, *(n.partition("::")[0] for n in wanted or expected_tests(tests))]))
    folders = [str(PurePosixPath(ROOT, folder)) for folder in (*tests.test_sources, *tests.sources)]
    jars = [str(PurePosixPath(ROOT, entry)) for entry in tests.classpath]
    sources = _sources(candidate, tests, classes)
    compiled = compile_project(candidate, sources, jars, ("-sourcepath", ":".join(folders), "-Xprefer:source"))
    stems = {name.rpartition(".")[2].partition("$")[0] for name in classes}
    test_files = [path for path in sources if path in tests.files or PurePosixPath(path).stem in stems]
    java.note_shadowing_classes(candidate, compiled, [candidate.read(path) or "" for path in test_files])
    compiled = {path: data for path, data in compiled.items() if not path.startswith(_FRAMEWORK)}

    def harness(done: list[str]) -> Command:
        lists = {"classes": classes, "wanted": [] if tests.classes else wanted, "finished": done}
        files = {f"{HARNESS}/{name}.txt": "".join(f"{line}\n" for line in lines) for name, lines in lists.items()}
        # The source folders are on the class path for the resources in them.
        command = java.launch(candidate, "JunitHarness", list(files), compiled, [*jars, *folders])
        # The tests are compiled, so their sources, which hold the expected values, need not be there.
        return replace(command, files={**files, **dict.fromkeys(test_files)}, env=tests.env)

    finished = run_harness(candidate, harness)
    require_checks(candidate, finished)
    if whole_class := next((r for name, r in finished.results.items() if "::" not in name), None):
        finished = replace(finished, absent=whole_class)
    found = list(finished.results)
    if not any("complete" in report for report in finished.last.reports):
        found += [name for name in expected_tests(tests) if name not in finished.results] or ["the remaining tests"]
    results = required_results(candidate, finished, found, lambda name: [name.replace("::", mark) for mark in "#."])
    if tests.classes and wanted:  # A test that the class itself ignores does not count against it.
        others = (finished.result(name) for name in found if name not in wanted)
        results += [result for result in others if result.message != SKIPPED]
    return results


def expected_tests(tests: JunitTests) -> list[str]:
    """The names of the tests that are written in the task's test files."""
    names = []
    for path, text in tests.files.items():
        source = blank_comments_and_strings(text) if path.endswith(".java") else ""
        methods = _ANNOTATED.findall(source) or (_JUNIT_3.findall(source) if "extends" in source else [])
        names += [f"{java.package_of(source)}{PurePosixPath(path).stem}::{method}" for method in methods]
    return names


def _canonical(name: str) -> str:
    """Rewrites `Class#method` or `Class.method` as `Class::method`."""
    return name if "::" in name else re.sub(r"[#.](?=[^#.]*$)", "::", name)


def _sources(candidate: Candidate, tests: JunitTests, classes: list[str]) -> list[str]:
    def is_in(path: str, folders: tuple[str, ...]) -> bool:
        return any(PurePosixPath(path).is_relative_to(folder) for folder in folders)

    def is_needed(path: str) -> bool:
        if is_in(path, tests.test_sources):
            return f"/{path}".endswith(test_files)
        # Old projects keep a package called `enum`, which no current JDK compiles.
        return is_in(path, tests.sources) and "enum" not in PurePosixPath(path).parts

    test_files = tuple(f"/{name.partition('$')[0].replace('.', '/')}.java" for name in classes)
    return [path for path in candidate.paths((".java",)) if path in tests.files or is_needed(path)]
