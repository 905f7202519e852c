"""Tasks from small bugs put in the lines that a repository's tests run."""

import ast
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from repairgym.jobs.datasets.mining.harvest import Harvest, Workshop
from repairgym.jobs.datasets.mining.project import Project, is_text, reference_fields
from repairgym.jobs.datasets.mining.survey import Survey
from repairgym.jobs.datasets.mining.trials import Finding, confirm, failures, passes, run_tests
from repairgym.tasks.git import Snapshot
from repairgym.tasks.inject import NUM_ROUNDS
from repairgym.tasks.mutations import Mutation, mutate, mutations
from repairgym.tasks.syntax import parse_module
from repairgym.tasks.task import Limits, PytestTests, Repository, Task
from repairgym.tasks.verdict import Grader

MAX_TESTS = 40
MAX_MODULES = 2
"""Most of a short run goes on collecting the modules of its tests."""
_BOM = "\ufeff"


@dataclass(frozen=True)
class _Site:
    path: str
    function: str
    number: int
    mutation: Mutation


@dataclass(frozen=True)
class Injector:
    project: Project
    repository: Repository
    survey: Survey
    seed: int

    def inject(self, grader: Grader, workshop: Workshop, per_function: int, limit: int | None) -> Harvest:
        candidates = self._candidates(NUM_ROUNDS * per_function)
        return workshop.harvest(candidates, lambda task: self._try(grader, task), limit, per_function, _described)

    def _candidates(self, num_tries: int) -> Iterator[Task]:
        """Every function gets a mutant before any gets a second."""
        files = Snapshot(self.project.git, self.repository.commit)
        sources = {path: files[path] for path in sorted(self.survey.tests_of)}
        by_function = defaultdict(list)
        for path, source in sources.items():
            for site in _sites(path, source, self.survey.tests_of[path]):
                by_function[f"{path}::{site.function}"].append(site)
        for name, sites in by_function.items():
            random.Random(f"{self.seed}/{name}").shuffle(sites)
        order = sorted(by_function, key=lambda name: random.Random(f"{self.seed}/{name}/order").random())
        for turn in zip_longest(*(by_function[name][:num_tries] for name in order)):
            yield from (self._task(site, sources[site.path]) for site in turn if site)

    def _task(self, site: _Site, source: str) -> Task:
        code = source.removeprefix(_BOM)
        buggy = {site.path: source.removesuffix(code) + mutate(code, [site.mutation])}
        return Task.model_validate(
            {
                "id": f"{self.project.task_id(self.repository.commit)}/{site.path}/bug-{site.number}",
                "program": f"{self.project.git.path.name}/{site.path}::{site.function}",
                "description": f"The bug is in `{site.function}` of {site.path}.",
                "files": buggy,
                "repository": self.repository,
                "tests": PytestTests(fail_to_pass=self._tests(site), options=self.project.pytest_options),
                **reference_fields(buggy, {site.path: source}),
            }
        )

    def _tests(self, site: _Site) -> tuple[str, ...]:
        names = self.survey.tests_of[site.path][site.mutation.line]
        modules = dict(Counter(map(_module, names)).most_common(MAX_MODULES))
        names = [name for name in names if _module(name) in modules]
        chosen = random.Random(f"{self.seed}/{site.path}/{site.number}").sample(names, min(len(names), MAX_TESTS))
        return tuple(name for name in names if name in chosen)

    def _try(self, grader: Grader, task: Task) -> Finding:
        assert isinstance(task.tests, PytestTests)
        usual = sum(self.survey.module_seconds.get(module, 0) for module in set(map(_module, task.tests.listed)))
        impatient = Limits(cpu_seconds=min(1 + 2 * usual, task.limits.cpu_seconds))
        buggy = run_tests(grader, task.model_copy(update={"limits": impatient}))
        if any(test.status not in ("passed", "failed") for test in buggy.values()):
            return Finding(reason="tests that hit a limit")
        if not failures(buggy):
            return Finding(reason="no test fails")
        return confirm(grader, task, failures(buggy), passes(buggy), num_runs=1)


def _module(test: str) -> str:
    return test.partition("::")[0]


def _sites(path: str, source: str, covered: Mapping[int, object]) -> list[_Site]:
    if not is_text(code := source.removeprefix(_BOM)):
        return []
    try:
        owners = dict(_functions(parse_module(code), ""))
    except SyntaxError:  # The sandbox's Python may be newer than ours.
        return []
    numbered = enumerate(mutations(code))
    return [_Site(path, owners[m.line], n, m) for n, m in numbered if m.line in covered and m.line in owners]


def _functions(node: ast.AST, prefix: str) -> Iterator[tuple[int, str]]:
    """Each line of a function or method, with its name. What is nested in a function is part of it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from ((line, prefix + child.name) for line in range(child.lineno, (child.end_lineno or 0) + 1))
        else:
            yield from _functions(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)


def _described(task: Task, finding: Finding) -> Task:
    pairs = zip(finding.fail_to_pass, finding.messages, strict=False)
    lines = [f"{name[:120]}: {_gist(message)}" for name, message in pairs]
    return task.model_copy(update={"description": "\n".join([f"{task.description} Failing tests:", *lines])})


def _gist(message: str) -> str:
    """Addresses are left out, so that a seed gives the same tasks again."""
    return re.sub(r"0x[0-9A-Fa-f.]{5,}|(?<=\.\.\.)[x0-9A-Fa-f]+(?=>)", "", message).partition("\n")[0][:120]
