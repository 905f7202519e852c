"""Makes tasks by injecting small bugs into the lines that a repository's passing tests run."""

import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from repairgym.common import InfrastructureError, InputError
from repairgym.jobs.datasets.mining import trials
from repairgym.jobs.datasets.mining.project import Project, is_source
from repairgym.jobs.datasets.mining.trials import MinedTasks, TrialResult, TrialRunner
from repairgym.sandbox import measure_coverage
from repairgym.tasks import (
    Grader,
    Limits,
    Patch,
    PytestTests,
    Repository,
    Snapshot,
    Submission,
    Task,
    read_diff,
    reference_of,
    try_parse,
    write_diff,
)
from repairgym.tasks.functions import qualified_functions
from repairgym.tasks.inject import NUM_ROUNDS
from repairgym.tasks.mutations import Mutation, mutate, mutations
from repairgym.tasks.patch import is_text
from repairgym.tasks.whole_suite import listed_only

MAX_TESTS = 40
MAX_MODULES = 2
"""The most test modules in one task, because collecting them takes most of a short run."""
_BOM = "\ufeff"
_NUM_PLAIN_RUNS = 3
_MAX_TRACED_SECONDS = 2
"""Slower tests are not used, because every sample would have to run them."""


@dataclass(frozen=True)
class SuiteCoverage:
    """Which tests of a commit pass every time, and the lines of source that they run."""

    tests_of: dict[str, dict[int, list[str]]]
    """The names of the tests that run each line, by path and line number."""
    module_seconds: dict[str, float]
    num_tests: int
    num_usable: int
    problem: str
    """Why the first unusable test cannot be used."""


@dataclass(frozen=True)
class _MutationSite:
    """A mutation, the function that holds it, and its number among the file's mutations."""

    path: str
    function: str
    number: int
    mutation: Mutation


@dataclass(frozen=True)
class Injector:
    """Makes mutants of one commit, and keeps those that its tests catch."""

    project: Project
    repository: Repository
    coverage: SuiteCoverage
    seed: int
    num_edits: int = 1
    """How many functions have a bug in each task."""

    def inject(self, grader: Grader, runner: TrialRunner, per_function: int, limit: int | None) -> MinedTasks:
        candidates = self._candidates(NUM_ROUNDS * per_function)
        return runner.collect(candidates, lambda task: self._try(grader, task), limit, per_function, _described)

    def _candidates(self, num_tries: int) -> Iterator[Task]:
        """Yields mutants in rounds, so that every function gets one before any gets a second."""
        files = Snapshot(self.project.git, self.repository.commit)
        sources = {path: files[path] for path in sorted(self.coverage.tests_of)}
        by_function = defaultdict(list)
        for path, source in sources.items():
            for site in _sites(path, source, self.coverage.tests_of[path]):
                by_function[f"{path}::{site.function}"].append(site)
        for name, sites in by_function.items():
            random.Random(f"{self.seed}/{name}").shuffle(sites)
        order = sorted(by_function, key=lambda name: random.Random(f"{self.seed}/{name}/order").random())
        # Functions keep their partners, so that none is on both sides of a split.
        teams = [order[at : at + self.num_edits] for at in range(0, len(order) - self.num_edits + 1, self.num_edits)]
        mutants = (list(zip(*(by_function[name][:num_tries] for name in team), strict=False)) for team in teams)
        for turn in zip_longest(*mutants):
            yield from (self._task(sites, sources) for sites in turn if sites)

    def _task(self, sites: Sequence[_MutationSite], sources: Mapping[str, str]) -> Task:
        buggy = {}
        for path in dict.fromkeys(site.path for site in sites):
            code, own = sources[path].removeprefix(_BOM), [site.mutation for site in sites if site.path == path]
            buggy[path] = sources[path].removesuffix(code) + mutate(code, own)
        places = " and in ".join(f"`{site.function}` of {site.path}" for site in sites)
        tests = tuple(dict.fromkeys(name for site in sites for name in self._tests(site)))
        return Task(
            id=f"{self.project.task_id(self.repository.commit)}/" + "+".join(f"{s.path}/bug-{s.number}" for s in sites),
            program=f"{self.project.git.path.name}/" + "+".join(f"{site.path}::{site.function}" for site in sites),
            description=f"The bug is in {places}.",
            files=buggy,
            repository=self.repository,
            tests=PytestTests(fail_to_pass=tests, options=self.project.pytest_options),
            **trials.reference_fields(buggy, {path: sources[path] for path in buggy}),
        )

    def _tests(self, site: _MutationSite) -> tuple[str, ...]:
        names = self.coverage.tests_of[site.path][site.mutation.line]
        modules = dict(Counter(map(_module, names)).most_common(MAX_MODULES))
        names = [name for name in names if _module(name) in modules]
        chosen = random.Random(f"{self.seed}/{site.path}/{site.number}").sample(names, min(len(names), MAX_TESTS))
        return tuple(name for name in names if name in chosen)

    def _try(self, grader: Grader, task: Task) -> TrialResult:
        assert isinstance(task.tests, PytestTests)
        usual = sum(self.coverage.module_seconds.get(module, 0) for module in set(map(_module, task.tests.listed)))
        limits = Limits(cpu_seconds=min(1 + 2 * usual, task.limits.cpu_seconds))
        hurried = listed_only(task).model_copy(update={"limits": limits})
        buggy = trials.run_tests(grader, hurried)
        if any(test.status not in ("passed", "failed") for test in buggy.values()):
            return TrialResult(reason="tests that hit a limit")
        if not trials.failures(buggy):
            return TrialResult(reason="no test fails")
        if self.num_edits > 1 and not _needs_every_edit(grader, hurried):
            return TrialResult(reason="an edit that no test needs")
        return trials.confirm(grader, task, trials.failures(buggy), trials.passes(buggy), num_runs=1)


def _needs_every_edit(grader: Grader, task: Task) -> bool:
    """Whether the tests fail whenever one of the reference's edits is left out."""
    patch = reference_of(task) or Patch()
    exact = read_diff(write_diff(task.files, patch.apply(task.files), context=0))
    partial = (
        Patch(tuple(replace(each, hunks=tuple(h for h in each.hunks if h is not hunk)) for each in exact.edits))
        for edit in exact.edits
        for hunk in edit.hunks
    )
    verdicts = grader.grade(Submission(task, each, detail="status") for each in partial)
    return all(verdict.or_raise(task).status == "failed" for verdict in verdicts)


def _module(test: str) -> str:
    return test.partition("::")[0]


def _sites(path: str, source: str, covered: Mapping[int, object]) -> list[_MutationSite]:
    if not is_text(code := source.removeprefix(_BOM)) or try_parse(code) is None:
        return []
    owners = {line: name for name, lines in qualified_functions(code) for line in lines}
    numbered = enumerate(mutations(code))
    return [_MutationSite(path, owners[m.line], n, m) for n, m in numbered if m.line in covered and m.line in owners]


def _described(task: Task, result: TrialResult) -> Task:
    pairs = zip(result.fail_to_pass, result.messages, strict=False)
    lines = [f"{name[:120]}: {_gist(message)}" for name, message in pairs]
    return task.model_copy(update={"description": "\n".join([f"{task.description} Failing tests:", *lines])})


def _gist(message: str) -> str:
    """Returns the first line without memory addresses, so that a seed gives the same tasks again."""
    return re.sub(r"0x[0-9A-Fa-f.]{5,}|(?<=\.\.\.)[x0-9A-Fa-f]+(?=>)", "", message).partition("\n")[0][:120]


def measure_tests(project: Project, repository: Repository, grader: Grader, runner: TrialRunner) -> SuiteCoverage:
    files = Snapshot(project.git, repository.commit)
    modules = [
        Task(id=path, repository=repository, tests=PytestTests(files={path: text}, options=project.pytest_options))
        for path in files
        if project.is_test_module(path) and is_text(text := files[path])
    ]
    if not modules:
        raise InputError(f"commit {repository.commit[:10]} of {project.git.path} has no test_*.py or *_test.py")
    reports, _ = runner.run_each("measuring coverage", modules, lambda module: _measure(grader, module))
    tests_of: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        if isinstance(report, InfrastructureError):
            raise report
        for name, lines in report["lines"].items():
            for path in filter(files.__contains__, lines):
                for number in lines[path]:
                    tests_of[path][number].append(name)
    return SuiteCoverage(
        tests_of,
        {module.id: report["seconds"] for module, report in zip(modules, reports, strict=True)},
        sum(report["num_tests"] for report in reports),
        sum(len(report["lines"]) for report in reports),
        next((report["problem"] for report in reports if report["problem"]), ""),
    )


def _measure(grader: Grader, module: Task) -> dict[str, Any]:
    coverage = measure_coverage(grader, module)
    began = time.monotonic()
    runs = [trials.run_tests(grader, module) for _ in range(_NUM_PLAIN_RUNS)]
    seconds = (time.monotonic() - began) / _NUM_PLAIN_RUNS
    stable = set(coverage.tests).intersection(*map(trials.passes, runs))
    lines = {
        name: {path: sorted(numbers) for path, numbers in test.lines.items() if is_source(path)}
        for name, test in coverage.tests.items()
        if name in stable and test.status == "passed" and test.seconds < _MAX_TRACED_SECONDS
    }
    return {"lines": lines, "seconds": seconds, "num_tests": len(runs[0]), "problem": trials.first_problem(runs[0])}
