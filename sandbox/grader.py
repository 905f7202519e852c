"""Grades submissions on this machine, in several slots at once."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from repairgym.common import InfrastructureError, InputError, as_input_error
from repairgym.common.limits import usable_cores
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.container import ContainerError, ContainerSpec
from repairgym.sandbox.containers.slot import Slot
from repairgym.sandbox.environments.prepared import Environments
from repairgym.sandbox.grading.candidate import CallLog, Candidate, Finding
from repairgym.sandbox.grading.judge import judge, unrun
from repairgym.sandbox.grading.protection import patched_files, removed_edits
from repairgym.sandbox.grading.reports import printable
from repairgym.sandbox.program import Program, ProgramRun, run_program
from repairgym.sandbox.requirements import Requirements, check_requirements
from repairgym.sandbox.selection.suites import Suites
from repairgym.sandbox.sessions.recorded_session import RecordedSession
from repairgym.sandbox.sessions.session import Session, SessionLimits, Sessions
from repairgym.sandbox.verdict_cache import VerdictCache, content_key
from repairgym.tasks import Detail, Grader, HarborTests, Patch, PatchError, Submission, Task, Verdict
from repairgym.tasks.making.whole_suite import earns_credit

NUM_ATTEMPTS = 3
_MAX_BASELINES = 16384
P = ParamSpec("P")
T = TypeVar("T")
Inspection = Callable[Concatenate["LocalGrader", Task, P], T]
LOOK_AHEAD = 4096
"""How many later verdicts may wait behind a slow one."""


class Sandbox(Grader, Protocol):
    """A grader that also prepares environments, wherever it runs tests, so that its caller needs no tree or Docker."""

    def inspect(self, function: Inspection[P, T], task: Task, *arguments: P.args, **none: P.kwargs) -> Callable[[], T]:
        """Starts `function(grader, task, *arguments)` where the task's environment is. Call the result to wait."""

    def capacity(self) -> int | None:
        """About how many environments fit in the disk budgets at once, if there are any."""


class LocalGrader(contextlib.AbstractContextManager["LocalGrader"]):
    """A `Sandbox` that several threads may share. Close it, or use it in a `with` block."""

    def __init__(self, config: SandboxConfig | None = None) -> None:
        self._config = config or SandboxConfig()
        num_slots = self._config.slots or usable_cores()
        self._slots = [Slot(self._config) for _ in range(num_slots)]
        self._free = list(self._slots)
        self._threads = ThreadPoolExecutor(num_slots, "slot")
        self._preparers = ThreadPoolExecutor(self._config.parallel_pulls, "prepare")
        self.environments = Environments(self._config)
        self._sessions = Sessions(self._config, self.environments, self)
        self.max_sessions = self._config.sessions
        self._by_patch, self._by_code = VerdictCache(self._config.cache_size), VerdictCache(self._config.cache_size)
        self._baselines: Callable[[bytes], dict[object, Any]] = lru_cache(_MAX_BASELINES)(lambda key: {})
        self._suites = Suites(self._judge_for_suite, self._config)
        self._lock = threading.Lock()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for slot in self._slots:  # These go first: a thread that ends kills its containers without reaping them.
            slot.close()
        self.environments.close()
        self._sessions.close()
        self._preparers.shutdown(wait=False, cancel_futures=True)
        self._threads.shutdown(cancel_futures=True)

    def inspect(self, function: Inspection[P, T], task: Task, *arguments: P.args, **none: P.kwargs) -> Callable[[], T]:
        return self._preparers.submit(function, self, task, *arguments, **none).result

    def capacity(self) -> int | None:
        return self.environments.cache.capacity()

    def check(self, requirements: Requirements | None = None) -> None:
        """Checks that a container starts and has what the tasks need, and raises an error with the cause if not."""
        self._threads.submit(self._in_slot, partial(check_requirements, requirements or Requirements())).result()

    def grade(self, submissions: Iterable[Submission]) -> Iterator[Verdict]:
        pending: deque[Future[Verdict]] = deque()
        for submission in submissions:
            pending.append(self._submit(submission))
            while pending and (pending[0].done() or len(pending) >= LOOK_AHEAD):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def run_program(self, program: Program) -> ProgramRun:
        """Runs a program without judging it. Raises InfrastructureError if the sandbox fails."""
        with as_input_error("the program cannot run", PatchError):
            return self._threads.submit(self._in_slot, partial(run_program, program)).result()

    def open_session(self, task: Task, limits: SessionLimits | None = None) -> Session:
        """Opens a working copy of the task's code, without its hidden tests. Close it when it is no longer needed."""
        kind = RecordedSession if isinstance(task.tests, HarborTests) else Session
        return kind(task, limits or SessionLimits(), self._sessions)

    @property
    def num_sessions(self) -> int:
        return len(self._sessions)

    def tree_of(self, task: Task) -> Mapping[str, str]:
        """The files of the task's repository, if it has one."""
        return self.environments.prepare(task).tree

    def _submit(self, submission: Submission) -> Future[Verdict]:
        def start() -> Future[Verdict]:
            return self._threads.submit(self._judge, submission)

        return self._by_patch.find(content_key(submission), start) if self._config.cache_size else start()

    def _judge(self, submission: Submission) -> Verdict:
        task, verdict = submission.task, self._judge_listed(submission, None, set(), may_share=True)
        if not (task.needs_whole_suite and earns_credit(task, verdict)):
            return verdict
        try:
            return self._suites.check(submission, verdict, self.environments.prepare(task))
        except (InfrastructureError, InputError) as error:
            return replace(unrun(task, "executor_error", str(error)), is_input_error=isinstance(error, InputError))

    def _judge_for_suite(
        self, submission: Submission, call_log: CallLog | None = None, *, usual_findings: set[Finding]
    ) -> Verdict:
        """A run whose every result is read is there to be repeated, so it shares no verdict."""
        return self._judge_listed(submission, call_log, usual_findings, may_share=submission.detail != "tests")

    def _judge_listed(
        self, submission: Submission, call_log: CallLog | None, usual_findings: set[Finding], *, may_share: bool
    ) -> Verdict:
        task = submission.task
        try:
            prepared = self.environments.prepare(task)
            files = patched_files(task, submission.patch, prepared.tree)
            with self._slot(prepared.environment) as slot:
                options = (submission.coverage, submission.keep_output, submission.max_tests)
                cache = partial(self._baseline_cache, task)
                candidate = Candidate(
                    task, files, prepared.tree, slot, prepared.environment, *options, cache, prepared.files
                )
                candidate = replace(
                    candidate, max_timeouts=submission.max_timeouts, call_log=call_log, usual_findings=usual_findings
                )
                run = partial(_judge_with_retries, candidate, submission.detail)
                is_shared = may_share and self._config.cache_size and task.repository is not None
                verdict = self._by_code.share(submission, candidate, run) if is_shared else run()
            return _with_notes(verdict, submission.patch, removed_edits(task, submission.patch, prepared.tree))
        except PatchError as error:
            return unrun(task, "patch_error", str(error))
        except (InfrastructureError, InputError) as error:
            return replace(unrun(task, "executor_error", str(error)), is_input_error=isinstance(error, InputError))

    def _baseline_cache(self, task: Task) -> dict[object, Any]:
        return self._baselines(content_key(Submission(task, Patch())))

    def _in_slot(self, work: Callable[[Slot], T]) -> T:
        with self._slot(ContainerSpec()) as slot:
            return work(slot)

    @contextlib.contextmanager
    def _slot(self, environment: ContainerSpec) -> Iterator[Slot]:
        """Borrows a slot, if possible one that is warm for the environment. There is always one for each thread."""
        with self._lock:
            slot = next((slot for slot in self._free if slot.holds(environment)), self._free[0])
            self._free.remove(slot)
        try:
            yield slot
        finally:
            with self._lock:
                self._free.append(slot)


def _judge_with_retries(candidate: Candidate, detail: Detail) -> Verdict:
    for _ in range(NUM_ATTEMPTS - 1):
        with contextlib.suppress(ContainerError):
            return judge(candidate, detail)
    return judge(candidate, detail)


def _with_notes(verdict: Verdict, patch: Patch, removed: list[str]) -> Verdict:
    notes = list(patch.notes)
    if removed:
        notes.append(f"edits to the tests or to how they run were left out: {', '.join(removed)}")
    if not notes:
        return verdict
    return replace(verdict, message="\n".join(filter(None, [verdict.message, *map(printable, notes)])))
