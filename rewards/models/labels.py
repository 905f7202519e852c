"""Labels a patch's spans from its test results, by BoostAPR's cascade of rules and then by coverage."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Literal

from repairgym.tasks import AssertTests, Function, Span, Task, TestResult, Verdict, find_functions, names_in

Rule = Literal["passed", "assertion", "traceback", "coverage", "not_applied", "no_evidence"]
Files = Mapping[str, str | None]
Labels = tuple[float, ...]
"""A label for each span. Only their order matters."""
GOOD, UNBLAMED, SUSPECT, BLAMED = 1.0, 0.5, 0.25, 0.0
_ASSERTION = re.compile(r"[\w.$]*(Assertion(Failed)?Error|ComparisonFailure)\b|assert ")


def label_spans(task: Task, spans: Sequence[Span], verdict: Verdict, patched: Files) -> tuple[Rule, Labels]:
    """The first rule that blames any span, and its labels. `patched` is the code that ran, tests included."""
    if verdict.status == "passed":
        return "passed", (GOOD,) * len(spans)
    if verdict.status == "patch_error":
        return "not_applied", (SUSPECT,) * len(spans)
    blame = _Blame(task, spans, patched)
    failures = [test for test in verdict.tests if test.status not in ("passed", "not_run")]
    assertions = [test for test in failures if _ASSERTION.match(test.message)]
    cascade: list[tuple[Rule, float, Iterator[Span]]] = [
        ("assertion", BLAMED, (span for test in assertions for span in blame.on_call_chain(test))),
        ("traceback", SUSPECT, (span for test in failures for span in blame.in_traceback(test))),
        ("coverage", SUSPECT, (span for test in failures for span in blame.covered(test))),
    ]
    for rule, label, suspects in cascade:
        blamed = set(suspects)
        if blamed:
            return rule, tuple(label if span in blamed else UNBLAMED for span in spans)
    return "no_evidence", (SUSPECT,) * len(spans)


class _Blame:
    """Finds the spans that a failing test implicates, with one method for each rule."""

    def __init__(self, task: Task, spans: Sequence[Span], patched: Files) -> None:
        self._task, self._spans = task, spans
        self._functions = cache(lambda path: find_functions(patched.get(path) or "", task.language))

    def covered(self, test: TestResult) -> list[Span]:
        return [span for span in self._spans if set(span.lines) & set((test.covered or {}).get(span.path, ()))]

    def in_traceback(self, test: TestResult) -> list[Span]:
        """The spans in a function that the traceback passes through, or on one of its lines outside any function."""
        blamed = []
        for frame in test.frames:
            function = self._enclosing(frame.path, frame.line)
            lines = set(function.lines if function else [frame.line])
            blamed += [span for span in self._spans if span.path == frame.path and lines & set(span.lines)]
        return blamed

    def on_call_chain(self, test: TestResult) -> list[Span]:
        """The spans in functions that a failed assertion may have called. With coverage, only spans that ran.

        Those calls have returned by the time that it fails, so they are followed by name from the test's code.
        """
        names = self._mentioned(test)
        paths = {span.path for span in self._spans} | {frame.path for frame in test.frames} | set(self._task.files)
        waiting = [(path, function) for path in paths for function in self._functions(path)]
        chain: list[tuple[str, Function]] = []
        while reached := [(path, function) for path, function in waiting if function.name in names]:
            chain += reached
            waiting = [(path, function) for path, function in waiting if function.name not in names]
            names = names.union(*(function.names for _, function in reached))
        return [
            span
            for span in (self._spans if test.covered is None else self.covered(test))
            if any(path == span.path and set(function.lines) & set(span.lines) for path, function in chain)
        ]

    def _mentioned(self, test: TestResult) -> frozenset[str]:
        tests = self._task.tests
        case = tests.cases[int(test.name)] if isinstance(tests, AssertTests) else ""
        framed = (self._enclosing(frame.path, frame.line) for frame in test.frames)
        return names_in(case).union(*(function.names for function in framed if function))

    def _enclosing(self, path: str, line: int) -> Function | None:
        around = [function for function in self._functions(path) if line in function.lines]
        return min(around, key=lambda function: len(function.lines), default=None)
