"""Benchmarks that are published as source trees: QuixBugs and HumanEval-Java."""

import re
from collections.abc import Iterator
from pathlib import Path

from repairgym.common import read_text
from repairgym.tasks.patches.patch import MAX_PATCH_BYTES
from repairgym.tasks.task import JunitTests, PytestTests, Task

_RUNNING_TEST = re.compile(r"(@[\w.]*Ignore\b[^@]*)?@[\w.]*Test\b[^{]*?(@[\w.]*Ignore\b[^{]*?)?void\s+(\w+)")
# QuixBugs skips these itself, as too slow.
_SLOW_PYTHON_CASES = {"knapsack": 9, "levenshtein": 3}


def tree_tasks(root: Path) -> list[Task]:
    """Reads the benchmark in a folder. The list is empty if the folder holds neither."""
    try:
        return [*_quixbugs_python(root), *_quixbugs_java(root), *_humaneval_java(root)]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"the benchmark is incomplete: {error}") from None


def _texts(root: Path, *paths: str) -> dict[str, str]:
    return {path: read_text(root / path, MAX_PATCH_BYTES) for path in paths}


def _quixbugs_python(root: Path) -> Iterator[Task]:
    for test in sorted(root.glob("python_testcases/test_*.py")):
        name = test.stem.removeprefix("test_")
        path, test_path = f"python_programs/{name}.py", f"python_testcases/{test.name}"
        support = ["conftest.py", "python_testcases/load_testdata.py", "python_testcases/node.py"]
        support += [data for data in [f"json_testcases/{name}.json"] if (root / data).exists()]
        slow = _SLOW_PYTHON_CASES.get(name)
        options = () if slow is None else ("--deselect", f"{test_path}::test_{name}[input_data{slow}-")
        yield Task(
            id=f"quixbugs/python/{name}",
            files=_texts(root, path),
            reference={path: read_text(root / f"correct_{path}", MAX_PATCH_BYTES)},
            tests=PytestTests(files=_texts(root, test_path, *support), options=options),
        )


def _quixbugs_java(root: Path) -> Iterator[Task]:
    for test in sorted(root.glob("java_testcases/junit/*_TEST.java")):
        name = test.stem.removesuffix("_TEST")
        path, test_path = f"java_programs/{name}.java", str(test.relative_to(root))
        correct = read_text(root / f"correct_{path}", MAX_PATCH_BYTES)
        support = ["java_programs/Node.java", "java_programs/WeightedEdge.java"]
        files = _texts(root, test_path, "java_testcases/junit/QuixFixOracleHelper.java", *support)
        # Naming the tests leaves out the one that QuixBugs ignores.
        methods = [match[3] for match in _RUNNING_TEST.finditer(files[test_path]) if not (match[1] or match[2])]
        listed = tuple(f"java_testcases.junit.{test.stem}::{method}" for method in methods)
        yield Task(
            id=f"quixbugs/java/{name}",
            language="java",
            files=_texts(root, path),
            reference={path: correct.replace("package correct_java_programs", "package java_programs")},
            tests=JunitTests(files=files, fail_to_pass=listed),
        )


def _humaneval_java(root: Path) -> Iterator[Task]:
    for buggy in sorted(root.glob("src/main/java/humaneval/buggy/*.java")):
        path = str(buggy.relative_to(root))
        correct = read_text(buggy.parent.parent / "correct" / buggy.name, MAX_PATCH_BYTES)
        yield Task(
            id=f"humaneval-java/{buggy.stem}",
            language="java",
            files=_texts(root, path),
            reference={path: correct.replace("package humaneval.correct", "package humaneval.buggy")},
            tests=JunitTests(files=_texts(root, f"src/test/java/humaneval/TEST_{buggy.name}")),
        )
