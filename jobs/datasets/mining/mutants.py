"""Makes tasks by injecting small bugs into the lines that a repository's passing tests run."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from repairgym.jobs.datasets.mining import trials
from repairgym.jobs.datasets.mining.project import Project
from repairgym.jobs.datasets.mining.suite_coverage import SuiteCoverage
from repairgym.jobs.datasets.mining.trials import MinedTasks, TrialResult, TrialRunner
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
from repairgym.tasks.analysis.functions import qualified_functions
from repairgym.tasks.making.inject import NUM_ROUNDS
from repairgym.tasks.making.mutations import Mutation, mutate, mutations
from repairgym.tasks.making.whole_suite import listed_only, module_of
from repairgym.tasks.patches.patch import is_text
from repairgym.tasks.verdict import without_addresses

MAX_TESTS = 40
MAX_MODULES = 2
"""The most test modules in one task, because collecting them takes most of a short run."""
_SPARE_SECONDS = 0.3
"""A mutant is taken to hang once a test has used this much processor time beyond `SuiteCoverage.seconds`."""
_BOM = "\ufeff"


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
        modules = dict(Counter(map(module_of, names)).most_common(MAX_MODULES))
        names = [name for name in names if module_of(name) in modules]
        chosen = random.Random(f"{self.seed}/{site.path}/{site.number}").sample(names, min(len(names), MAX_TESTS))
        return tuple(name for name in names if name in chosen)

    def _try(self, grader: Grader, task: Task) -> TrialResult:
        assert isinstance(task.tests, PytestTests)
        usual = max(self.coverage.seconds[name] for name in task.tests.listed)
        limits = Limits(cpu_seconds=min(usual + _SPARE_SECONDS, task.limits.cpu_seconds))
        hurried = listed_only(task).model_copy(update={"limits": limits})
        buggy = trials.run_tests(grader, hurried)
        if all(test.status == "timeout" and not test.seconds for test in buggy.values()):
            # No test has begun. A start takes longer than was measured where it cannot be a fork.
            hurried = listed_only(task)
            buggy = trials.run_tests(grader, hurried)
        if trials.hits_a_limit(buggy):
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
    return without_addresses(message).partition("\n")[0][:120]
