"""Runs `tasks mine` and `tasks inject` on a repository, from starting the sandbox to the report."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from repairgym.common import FORMAT_VERSION, InfrastructureError, InputError, write_rows
from repairgym.common.limits import usable_cores
from repairgym.jobs.console import say
from repairgym.jobs.datasets.mining.history import mine_commits
from repairgym.jobs.datasets.mining.mutants import Injector
from repairgym.jobs.datasets.mining.project import Project
from repairgym.jobs.datasets.mining.suite_coverage import measure_tests
from repairgym.jobs.datasets.mining.trials import UNRUN, MinedTasks, TrialRunner
from repairgym.jobs.evaluation.graders import open_grader
from repairgym.jobs.store import exclusive_folder
from repairgym.sandbox import Sandbox, SandboxConfig
from repairgym.tasks import CommandTests, PytestTests, Repository, Snapshot, Task, save_tasks
from repairgym.tasks.projects.dependencies import installed_in

_THREADS_FOR_A_CLUSTER = 64


@dataclass(frozen=True)
class Mining:
    """The options that `tasks mine` and `tasks inject` share, with a method for each command."""

    project: Project
    revision: str
    out: Path
    limit: int | None
    sandbox: SandboxConfig
    address: str | None

    def mine(self, max_lines: int, *, keep_messages: bool = False) -> None:
        if not (commits := self.project.git.log(self.revision)):
            raise InputError(f"there are no commits in {self.revision}")
        say(f"Looking through {len(commits)} commits, newest first")
        with self._started(self._repository(commits[0].hash), max_timeouts=3) as (grader, runner):
            mined = mine_commits(self.project, commits, grader, runner, max_lines, self.limit, keep_messages)
            self._report(mined, "commits")

    def inject(self, per_function: int, seed: int, num_edits: int = 1) -> None:
        repository = self._repository(self.project.git.resolve(self.revision))
        with self._started(repository, max_timeouts=1) as (grader, runner):
            suite = measure_tests(self.project, repository, grader, runner)
            injector = Injector(self.project, repository, suite, seed, num_edits)
            self._report(injector.inject(grader, runner, per_function, self.limit), "mutants")

    @property
    def _folder(self) -> Path:
        """The work folder. It is hidden, so that the folder that holds `out` can still be read as tasks."""
        return self.out.with_name(f".{self.out.name}.work")

    def _repository(self, commit: str) -> Repository:
        repository = self.project.repository(commit, Snapshot(self.project.git, commit))
        if repository.requirements:
            say(f"The tests run with what the project declares: {', '.join(repository.requirements)}")
        return repository

    @contextlib.contextmanager
    def _started(self, repository: Repository, max_timeouts: int) -> Iterator[tuple[Sandbox, TrialRunner]]:
        if self.out.exists() and not self.out.is_file():
            raise InputError(f"--out {self.out} is not a file")
        config = self.sandbox.model_copy(update={"cache_size": 0, "max_timeouts": max_timeouts})
        num_threads = _THREADS_FOR_A_CLUSTER if self.address else config.slots or usable_cores()
        installed = installed_in(self.project.venv) if self.project.venv else []
        environment = [config.backend == "docker" and config.image, installed]
        tests = CommandTests(command="true") if self.project.command else PytestTests(files={"test_example.py": ""})
        example = Task(id="example", repository=repository, tests=tests)
        with (
            open_grader(config, [example], self.address) as grader,
            exclusive_folder(self._folder, marker=".repairgym-mining", kind="a folder for work on tasks"),
        ):
            yield grader, TrialRunner(self._folder, num_threads, environment)

    def _report(self, mined: MinedTasks, unit: str) -> None:
        listing = self._folder / "dropped.jsonl"
        write_rows(listing, ({"version": FORMAT_VERSION, **asdict(each)} for each in mined.dropped))
        made = f"{len(mined.tasks)} tasks from {len(mined.tasks) + len(mined.dropped)} {unit}"
        if mined.tasks:
            save_tasks(self.out, mined.tasks)
            say(f"Wrote {self.out}: {made}")
        if mined.dropped:
            say(f"Dropped, and listed in {listing}:")
        details = {each.reason: f", such as {each.detail}" for each in reversed(mined.dropped) if each.detail}
        for reason, count in Counter(each.reason for each in mined.dropped).most_common():
            detail = "" if reason == UNRUN else details.get(reason, "")
            say(f"{count:7}  {reason}{detail}")
        if unrun := [each for each in mined.dropped if each.reason == UNRUN]:
            raise InfrastructureError(f"{unrun[0].id} {UNRUN}, and the same command tries it again: {unrun[0].detail}")
        if not mined.tasks:
            raise InputError(f"made {made}")
