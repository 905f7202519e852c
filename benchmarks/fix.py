"""How many of a run's held-out bugs `repairgym fix` repairs, each in a small project, from the command line."""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from repairgym.jobs.evaluation.statistics import pass_rate
from repairgym.sandbox.grader import LocalGrader
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.sources import load_tasks
from repairgym.tasks.task import PytestTests, Task
from repairgym.tasks.verdict import Submission

NUM_MODULES = 4
MAX_PROGRAMS = 30


def choose(tasks: list[Task], count: int) -> tuple[list[Task], list[Task]]:
    """One task for each program, by name, and the bugs: each program's first by id, then each one's second..."""
    families = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.id):
        families[task.family].append(task)
    kept = list(families.values())[:MAX_PROGRAMS]
    bugs = [own[turn] for turn in range(max(map(len, kept))) for own in kept if turn < len(own)]
    return [own[0] for own in kept], bugs[:count]


def project_files(programs: list[Task], bug: Task | None = None) -> dict[str, str]:
    """A package in which each description is a docstring, and each case a test."""
    files = {"toolbox/__init__.py": "", "pytest.ini": "[pytest]\npythonpath = .\n"}
    for number in range(NUM_MODULES):
        functions, names, tests = [], [], []
        for program in programs[number::NUM_MODULES]:
            is_buggy = bug is not None and bug.family == program.family
            head, _, body = (bug.files if is_buggy else program.reference)["main.py"].partition("\n")
            functions.append(f'{head}\n    """{program.description}"""\n{body}')
            names.append(ast.parse(functions[-1]).body[0].name)
            tests += [
                f"def test_{number}_{len(tests) + n}():\n    {case}\n" for n, case in enumerate(program.tests.cases)
            ]
        files[f"toolbox/part{number}.py"] = "\n\n".join(functions)
        files[f"tests/test_part{number}.py"] = "\n\n".join(
            [f"from toolbox.part{number} import {', '.join(names)}\n", *tests]
        )
    return files


def contents(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def measure(model: Path, programs: list[Task], bug: Task, grader: LocalGrader, more: list[str]) -> dict[str, object]:
    files, correct = project_files(programs, bug), project_files(programs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, text in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
        command = [
            sys.executable,
            "-m",
            "repairgym.jobs.cli.main",
            "fix",
            name,
            "--test",
            "pytest",
            "--model",
            str(model),
        ]
        began = time.monotonic()
        result = subprocess.run([*command, *more], capture_output=True, text=True)
        row = {"bug": bug.id, "exit": result.returncode, "seconds": round(time.monotonic() - began, 1)}
        print(result.stderr + result.stdout, file=sys.stderr)
        assert result.returncode in (0, 1) and bool(result.stdout) == (result.returncode == 0)
        assert contents(folder) == files, "the project was changed"
        if result.returncode == 0:
            subprocess.run(["git", "apply"], input=result.stdout, text=True, cwd=folder, check=True)
        after = contents(folder)
    # By the `pytest` kind, which `fix` does not use, and with the tests as they were.
    tests = {path: text for path, text in files.items() if not path.startswith("toolbox/")}
    assert tests.items() <= after.items(), "the diff changes the tests"
    task = Task(id=bug.id, files={p: t for p, t in after.items() if p not in tests}, tests=PytestTests(files=tests))
    [verdict] = grader.grade([Submission(task, Patch())])
    assert (verdict.status == "passed") == (result.returncode == 0), "the exit status is wrong"
    is_reference = all(ast.dump(ast.parse(after[path])) == ast.dump(ast.parse(correct[path])) for path in task.files)
    rounds = [int(line[6]) for line in result.stderr.splitlines() if line.startswith("Round ")]
    return row | {"program": bug.family, "is_reference": is_reference, "rounds": max(rounds)}


def summarise(rows: list[dict]) -> dict[str, object]:
    fixed = [row for row in rows if row["exit"] == 0]
    rate = pass_rate([row["exit"] == 0 for row in rows], [row["program"] for row in rows])
    return {
        "bugs": len(rows),
        "fixed": len(fixed),
        "rate": rate.value,
        "interval": [round(rate.low, 3), round(rate.high, 3)],
        "fixed_in_first_round": sum(row["rounds"] == 1 for row in fixed),
        "equal_to_reference": sum(row["is_reference"] for row in fixed),
        "median_seconds": median(row["seconds"] for row in rows),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are passed to `fix`.", allow_abbrev=False
    )
    parser.add_argument("run", type=Path, help="the folder of a `repairgym demo`")
    parser.add_argument("--bugs", type=int, default=20)
    parser.add_argument("--training", action="store_true", help="use the run's training bugs, to choose settings")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-fix.jsonl"), help="results, from which it resumes")
    options, more = parser.parse_known_args()
    tasks = load_tasks(str(options.run / ("tasks.jsonl" if options.training else "eval/tasks.jsonl")))
    programs, bugs = choose(tasks, options.bugs)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("a+", buffering=1) as out, LocalGrader() as grader:
        out.seek(0)
        rows = {row["bug"]: row for row in map(json.loads, out)}
        for bug in bugs:
            if bug.id not in rows:
                rows[bug.id] = measure(options.run / "model", programs, bug, grader, more)
                print(json.dumps(rows[bug.id]), file=out)
            print(json.dumps(rows[bug.id]), flush=True)
    print(json.dumps({"programs": len(programs), **summarise([rows[bug.id] for bug in bugs])}))
