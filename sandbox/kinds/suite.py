"""What the kinds whose tests have names share: which results count."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.reports import HarnessRun
from repairgym.tasks.task import SuiteTests
from repairgym.tasks.verdict import TestResult


def required_results(
    candidate: Candidate, finished: HarnessRun, found: Iterable[str], aliases: Callable[[str], Iterable[str]]
) -> list[TestResult]:
    """One result for each listed test or, with no list, for each that was `found`.

    A listed name that is no test's own may be an alias of several, and passes when they all do.
    """
    tests = candidate.task.tests
    assert isinstance(tests, SuiteTests)
    candidate.seen.tests_run.update(finished.results)
    if not tests.listed:
        return [finished.result(name) for name in dict.fromkeys(found)] or [finished.result("tests")]
    by_alias = defaultdict(list)
    for name in dict.fromkeys(found):
        for alias in aliases(name):
            by_alias[alias].append(name)
    may_skip = set(tests.pass_to_pass) - set(tests.fail_to_pass)
    results = []
    for name in tests.listed:
        matches = [finished.result(each) for each in ([name] if name in finished.results else by_alias[name] or [name])]
        if name in may_skip:
            for each in filter(lambda each: each.was_skipped, matches):
                candidate.note(f"it makes {each.name} skip or xfail", each.name)
            matches = [replace(each, status="passed") if each.was_skipped else each for each in matches]
        results.append(replace(next((each for each in matches if each.status != "passed"), matches[0]), name=name))
    return results
