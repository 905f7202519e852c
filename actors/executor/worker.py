"""Runs the tests on groups of attempts. It needs no Ray."""

import threading
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from repairgym.actors.group import Group
from repairgym.rewards import Attempt, Change, PatchExample, SpanExample, TaskExamples, change_of, with_verdicts
from repairgym.rewards.models.labels import label_spans
from repairgym.rewards.rules import with_unrepaired
from repairgym.rewards.spans.coverage_credit import tests_of_spans
from repairgym.rewards.spans.effects import measure_effects
from repairgym.sandbox import LocalGrader, Program, ProgramRun, Requirements, SandboxConfig
from repairgym.sandbox.grading.protection import patched_files
from repairgym.tasks import Changes, Detail, PatchError, Span, Submission, Task, Verdict, find_spans

_MAX_STARTED = 1024


class Executor:
    """Runs tests in a few sandboxes at once."""

    def __init__(self, config: SandboxConfig, requirements: Requirements | None = None) -> None:
        self._grader = LocalGrader(config)
        self._grader.check(requirements)
        self._started: dict[str, Callable[[], Any]] = {}
        self._lock = threading.Lock()

    def start_inspection(self, key: str, function: Callable[..., Any], task: Task, arguments: tuple[Any, ...]) -> None:
        """Returns at once, so that pulling an image never takes the place of running tests."""
        with self._lock:
            self._started[key] = self._grader.inspect(function, task, *arguments)
            if len(self._started) > _MAX_STARTED:  # Another worker has been asked for its result.
                del self._started[next(iter(self._started))]

    def finish_inspection(
        self, key: str, function: Callable[..., Any], task: Task, arguments: tuple[Any, ...]
    ) -> tuple[Any, str, int | None]:
        """Returns the function's result, and this node with its capacity. It starts the function if need be."""
        with self._lock:
            wait = self._started.pop(key, None) or self._grader.inspect(function, task, *arguments)
        return wait(), *self.describe_node()[:2]

    def describe_node(self, with_images: bool = False) -> tuple[str, int | None, list[str]]:
        """The node's disk cache, how many environments fit in it, and the images that it holds."""
        cache = self._grader.environments.cache
        return cache.name, cache.capacity(), cache.images() if with_images else []

    def grade(self, submissions: Sequence[Submission]) -> list[Verdict]:
        return list(self._grader.grade(submissions))

    def run_program(self, program: Program) -> ProgramRun:
        return self._grader.run_program(program)

    def execute(
        self,
        group: Group,
        measure: bool = False,
        coverage: bool = False,
        detail: Detail = "tests",
        needs_unrepaired: bool = True,
    ) -> Group:
        """Adds each attempt's verdict. A sandbox failure raises, so that it is retried and never becomes a reward."""

        def grade(runs: list[Attempt]) -> list[Verdict]:
            return self.grade([Submission(run.task, run.reply.patch, coverage, detail=detail) for run in runs])

        judged = with_verdicts(group.attempts, grade)
        if needs_unrepaired:
            judged = with_unrepaired(judged, self._grader)
        sources = group.task.sources(self._grader.tree_of(group.task)) if measure or coverage else {}
        if coverage:
            judged = [replace(attempt, span_tests=_span_tests(attempt, sources)) for attempt in judged]
        if measure:
            judged = [
                replace(attempt, span_effects=effects if effects and _has_same_spans(attempt, sources) else None)
                for attempt, effects in zip(judged, measure_effects(judged, sources, self._grader), strict=True)
            ]
        return group.with_attempts(judged)

    def label(self, group: Group, measure: bool) -> TaskExamples:
        """Runs the group, and turns it into the reward models' data."""
        return self.examples(self.execute(group, measure, coverage=group.task.language == "python"))

    def examples(self, judged: Group) -> TaskExamples:
        """Turns a group that has been run into the reward models' data."""
        return TaskExamples(task_id=judged.task.id, patches=tuple(map(self._example, judged.attempts)))

    def close(self) -> None:
        self._grader.close()

    def _example(self, attempt: Attempt) -> PatchExample:
        task, patch, verdict = attempt.task, attempt.reply.patch, attempt.verdict
        sources, shown = task.sources(self._grader.tree_of(task)), find_spans(patch, task.shown)
        real = find_spans(patch, sources)
        changes: Changes = {}
        with suppress(PatchError):
            changes = patched_files(task, patch, self._grader.tree_of(task))
        rule, labels = label_spans(task, real, verdict, ChainMap(changes, sources))  # type: ignore[arg-type]
        effects = attempt.span_effects or (None,) * len(shown)
        spans = zip(shown, labels, effects, strict=True) if _edits(real) == _edits(shown) else ()
        return PatchExample(
            completion=attempt.text,
            changes={change: change_of(attempt, change) for change in get_args(Change)},
            status=verdict.status,
            share_passed=verdict.share_passed,
            changed_lines=sum(len(span.removed) + len(span.added) for span in shown),
            rule=rule,
            spans=tuple(SpanExample(text=str(span), label=label, effect=effect) for span, label, effect in spans),
        )


def _span_tests(attempt: Attempt, sources: Mapping[str, str]) -> tuple[frozenset[str], ...] | None:
    tests = tests_of_spans(find_spans(attempt.reply.patch, sources), attempt.verdict)
    return tests if tests is not None and _has_same_spans(attempt, sources) else None


def _has_same_spans(attempt: Attempt, sources: Mapping[str, str]) -> bool:
    """Whether the patch has the same spans in the whole files as in the excerpts that scorers see in the prompt."""
    real, shown = (find_spans(attempt.reply.patch, files) for files in (sources, attempt.task.shown))
    return _edits(real) == _edits(shown)


def _edits(spans: Sequence[Span]) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    return [(span.removed, span.added) for span in spans]
