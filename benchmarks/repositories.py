"""Our grading of real projects beside plain pytest and a bare fork of a warm pytest, in processor time.

Each project gets a few bugs from `tasks inject`. All sides run the tests that those tasks list, and then the
whole suite, each time with the bug's file correct but changed. They run in the same environment, and take turns.

- Ours is all that a verdict costs: this process, the container's, and under Docker the process that relays its streams.
- Plain pytest is `python -m pytest` with all bytecode kept. Only its own process counts, and not the container.
- The bare fork has pytest and every library imported, and no sandbox or guard. It is the limit of what forking saves.
- In an agent's shell, `python3 -m pytest` is a session's command, counted as ours is, after one run that compiles.

What is done once for an environment is not in those times, and is given beside them.
"""

import argparse
import contextlib
import itertools
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from projects import LIMITS, OPTIONS, processor_seconds, project_task, time_plain_pytest

from repairgym.sandbox import LocalGrader, SandboxConfig, Session
from repairgym.sandbox.warm.head_starts import RUNS_BEFORE_TRIAL
from repairgym.tasks import Patch, Submission, Task, load_tasks, reference_of

SIDES = ("plain", "fork", "ours", "typed")
REPAIR_NUMBERS = itertools.count()


@dataclass(frozen=True)
class Case:
    """A task, and its file without the bug."""

    task: Task
    path: str
    text: str

    def repair(self) -> Submission:
        """A correct one that has never been seen."""
        return Submission(self.task, Patch.from_files({self.path: f"{self.text}\n# {next(REPAIR_NUMBERS)}\n"}))

    def run(self) -> dict:
        tests = self.task.tests
        return {"path": self.path, "arguments": [*OPTIONS, *tests.options, *(tests.listed or tests.files)]}


def injected(project: Path, folder: Path, count: int, venv: Path | None) -> list[Task]:
    file = folder / f"{project.name}.jsonl"
    if not file.exists():
        command = [Path(sys.executable).with_name("repairgym"), "tasks", "inject", project, "--out", file]
        subprocess.run([*command, f"--limit={count}", *([f"--venv={venv}"] if venv else [])], check=True, stdout=2)
    return list(load_tasks(file))[:count]


def cases_of(tasks: list[Task], grader: LocalGrader) -> list[Case]:
    cases = []
    for task in tasks:
        [(path, text)] = reference_of(task).apply(task.sources(grader.tree_of(task))).items()
        tests = task.tests.model_copy(update={"whole_suite": False})
        cases.append(Case(task.model_copy(update={"tests": tests}), path, text))
    return cases


def ours(grader: LocalGrader, cases: list[Case], is_docker: bool) -> tuple[float, list[bool]]:
    """The processor time for all cases, and whether each passed. A container that closes takes its time with it."""
    repairs = [case.repair() for case in cases]
    began = processor_seconds(with_docker=is_docker)
    verdicts = list(grader.grade(repairs))
    seconds = processor_seconds(with_docker=is_docker) - began
    for case, verdict in zip(cases, verdicts, strict=True):
        verdict.or_raise(case.task)
    return seconds, [all(test.status == "passed" or test.was_skipped for test in each.tests) for each in verdicts]


def typed(session: Session, cases: list[Case], is_docker: bool) -> float:
    """The processor time of an agent's commands that change the file and run the tests."""
    began = processor_seconds(with_docker=is_docker)
    for run in map(Case.run, cases):
        change = f"echo '# {next(REPAIR_NUMBERS)}' >>{shlex.quote(run['path'])}"
        session.run(f"{change}; python3 -m pytest {shlex.join(run['arguments'])}")
    return processor_seconds(with_docker=is_docker) - began


class Bench:
    """One project under one sandbox."""

    def __init__(self, grader: LocalGrader, whole: Task, is_docker: bool) -> None:
        self._grader, self._whole, self._is_docker = grader, whole, is_docker
        for record in grader.environments.prepare(whole).environment.tree.parent.glob("pytest-*"):
            record.unlink()  # So that what is done once is timed too.
        self._session = grader.open_session(whole, LIMITS)

    def measure(self, cases: list[Case], rounds: int, repeats: int) -> dict[str, float]:
        """Milliseconds a run for each side, and the seconds that ours took to prepare, less the runs within that."""
        totals = Counter()
        for case in cases:
            totals["first"] += ours(self._grader, [case] * (RUNS_BEFORE_TRIAL + 1), self._is_docker)[0]
            with contextlib.closing(self._grader.open_session(self._whole, LIMITS)) as agents:
                typed(agents, [case], self._is_docker)
                for number in range(rounds):
                    totals.update(self._take_turns([case] * repeats, number == 0))
                    totals["typed"] += typed(agents, [case] * repeats, self._is_docker)
        if totals["unlike"]:
            print(f"Warning: {totals['unlike']} runs of {self._whole.id} ended unlike ours", file=sys.stderr)
        each = {side: totals[side] / (len(cases) * rounds * repeats) for side in SIDES}
        once = totals["first"] - len(cases) * (RUNS_BEFORE_TRIAL + 1) * each["ours"]
        return {side: 1000 * seconds for side, seconds in each.items()} | {"once": max(once, 0)}

    def _take_turns(self, cases: list[Case], is_first: bool) -> Counter:
        seconds, passed = ours(self._grader, cases, self._is_docker)
        totals = Counter(ours=seconds)
        theirs = time_plain_pytest(self._session, [case.run() for case in cases], is_first)
        for has_passed, run in zip(passed, theirs, strict=True):
            for side, (used, status) in run.items():
                totals[side] += used
                totals["unlike"] += has_passed != (status == 0)
        return totals


def measure_project(config: SandboxConfig, project: Path, tasks: list[Task], options: argparse.Namespace) -> dict:
    with LocalGrader(config) as grader:
        cases, whole = cases_of(tasks, grader), project_task(project, venv=options.venv)
        bench = Bench(grader, whole, config.backend == "docker")
        rows = {"a task's tests": bench.measure(cases, options.rounds, options.repeats)}
        if not options.no_suite:
            suite = Case(whole.model_copy(update={"limits": tasks[0].limits}), cases[0].path, cases[0].text)
            rows["the whole suite"] = bench.measure([suite], options.rounds, 2)
        return rows


def print_table(title: str, rows: dict[str, dict[str, float]]) -> None:
    others = SIDES[1:]
    print(f"\n{title}: the time of a run, and how many times as fast as plain pytest that is\n")
    print("| Project | Plain pytest | Bare fork | Ours | In an agent's shell | Once |\n|---|---|---|---|---|---|")
    for name, row in rows.items():
        cells = " | ".join(f"{row[side]:.0f} ms, {row['plain'] / row[side]:.2f}" for side in others)
        print(f"| {name} | {row['plain']:.0f} ms | {cells} | {row['once']:.1f} s |")
    means = (geometric_mean(row["plain"] / row[side] for row in rows.values()) for side in others)
    print(f"| Geometric mean | | {' | '.join(f'{mean:.2f}' for mean in means)} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("projects", nargs="+", type=Path, help="git checkouts of projects that pytest tests")
    parser.add_argument("--image", help="also measure under Docker, with this image")
    parser.add_argument("--only-docker", action="store_true", help="leave out bubblewrap")
    parser.add_argument("--venv", type=Path, help="an environment for the projects, in place of what they declare")
    parser.add_argument("--tasks", type=Path, help="a folder that keeps each project's tasks as NAME.jsonl")
    parser.add_argument("--count", type=int, default=8, help="tasks for each project")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side takes at a task")
    parser.add_argument("--repeats", type=int, default=4, help="runs in a turn")
    parser.add_argument("--no-suite", action="store_true", help="leave out the whole suite")
    options = parser.parse_args()
    configs = [] if options.only_docker else [SandboxConfig(slots=1, cache_size=0)]
    if options.image:
        configs.append(SandboxConfig(backend="docker", image=options.image, slots=1, cache_size=0))
    projects = [project.resolve() for project in options.projects]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.tasks or Path(scratch)
        tasks = {project: injected(project, folder, options.count, options.venv) for project in projects}
    for config in configs:
        measured = {project.name: measure_project(config, project, tasks[project], options) for project in projects}
        for tests in next(iter(measured.values())):
            print_table(f"{config.backend}, {tests}", {name: rows[tests] for name, rows in measured.items()})


if __name__ == "__main__":
    main()
