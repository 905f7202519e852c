"""Turns a data set's pairs into tasks, with the tests and feedback that they have so far. Every step ends with it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path

from repairgym.common import InputError
from repairgym.jobs.console import say
from repairgym.jobs.datasets.histories.folder import AddedFeedback, AddedTests, DataFolder, content_of
from repairgym.jobs.datasets.histories.runner import Result, Runner
from repairgym.jobs.store import exclusive_folder
from repairgym.sandbox import SandboxConfig
from repairgym.tasks import Feedback, StdioTests, Task, Tests, save_tasks
from repairgym.tasks.histories.records import Pair, Problem, files_of


@contextmanager
def updating(
    path: Path, sandbox: SandboxConfig, address: str | None, *, is_first: bool = False
) -> Iterator[tuple[DataFolder, Runner]]:
    """Locks a data set's folder for one step, and writes the tasks when that has ended."""
    if not is_first and not (path.expanduser() / "pairs.jsonl").is_file():
        raise InputError(f"{path} holds no pairs; make them with `repairgym tasks pairs LOG --out {path}`")
    folder = DataFolder(path)
    with exclusive_folder(folder.path, marker=".repairgym-data", kind="a data set's folder"):
        runner = Runner(folder.path, sandbox, address)
        yield folder, runner
        _assemble(folder, runner)


def _assemble(folder: DataFolder, runner: Runner) -> None:
    """Writes a task for each pair whose accepted program passes its tests and whose rejected one fails."""
    pairs, problems = folder.pairs(), folder.problems()
    written = {each.pair: each.feedback for each in folder.read("feedback", AddedFeedback)}
    synthesised = {each.problem: StdioTests(cases=each.cases) for each in folder.read("tests", AddedTests)}

    def run(title: str, side: str, tests: Mapping[Pair, Tests]) -> dict[Pair, Result]:
        programs = {pair: pair.accepted if side == "accepted" else pair.rejected for pair in tests}
        tasks = [problems[pair.problem].task(pair.language, programs[pair], own) for pair, own in tests.items()]
        return dict(zip(tests, runner.judge(f"{side} programs, {title} tests", tasks), strict=True))

    given = {pair: tests for pair in pairs if (tests := problems[pair.problem].tests)}
    invalid = {pair for pair, result in run("given", "accepted", given).items() if result.status != "passed"}
    offered = {
        pair: _judged_like(problems[pair.problem], synthesised[pair.problem])
        for pair in pairs
        if pair.problem in synthesised and pair not in invalid
    }
    # A task keeps only those synthesised tests that its own accepted program passes.
    checked = run("synthesised", "accepted", offered)
    fitting = {pair: tuple(compress(offered[pair].cases, result.passes)) for pair, result in checked.items()}
    added = {pair: offered[pair].model_copy(update={"cases": cases}) for pair, cases in fitting.items() if cases}
    valid = {pair: tests for pair, tests in given.items() if pair not in invalid}
    results = {"given": run("given", "rejected", valid), "synthesised": run("synthesised", "rejected", added)}
    caught = {pair for own in results.values() for pair, result in own.items() if result.status != "passed"}
    tested = {pair for own in results.values() for pair in own}
    kept = {
        pair: _task(pair, problems[pair.problem], given.get(pair), added.get(pair), written.get(content_of(pair), ()))
        for pair in pairs
        if pair in caught
    }
    for part, is_held_out in (("train", False), ("held_out", True)):
        save_tasks(folder.path / f"{part}.jsonl", [task for pair, task in kept.items() if pair.held_out == is_held_out])
    left_out = {
        "no_tests": len(pairs) - len(tested) - len(invalid),
        "accepted_program_fails": len(invalid),
        "rejected_program_passes": len(tested - caught),
    }
    sizes = Counter(pair.held_out for pair in kept)
    catches = {source: _catches(list(own.values())) for source, own in results.items() if own}
    num_failing = len({(p.problem, p.accepted) for p, cases in fitting.items() if cases != offered[p].cases})
    references = {"tried": len({(p.problem, p.accepted) for p in fitting}), "failing_a_synthesised_test": num_failing}
    report = {"train": sizes[False], "held_out": sizes[True], "left_out": left_out, "rejected_programs": catches}
    folder.report("tasks", {**report, "accepted_programs": references})
    for source, own in catches.items():
        say(f"The {source} tests catch {own['caught']} of the {own['built']} rejected programs that build")
    if fitting:
        say(f"{num_failing} of {references['tried']} accepted programs fail a synthesised test, which their tasks omit")
    if reasons := ", ".join(f"{count} ({reason.replace('_', ' ')})" for reason, count in left_out.items() if count):
        say(f"Pairs left out: {reasons}")
    say(f"Wrote {sizes[False]} tasks to {folder.path / 'train.jsonl'} and {sizes[True]} to held_out.jsonl")
    if left_out["no_tests"] and not synthesised:
        say(f"Give them tests with `repairgym tasks add-tests {folder.path} --model NAME`")


def _judged_like(problem: Problem, tests: StdioTests) -> StdioTests:
    return problem.tests.model_copy(update={"cases": tests.cases}) if isinstance(problem.tests, StdioTests) else tests


def _catches(results: Sequence[Result]) -> dict[str, int]:
    built = [result for result in results if result.status != "build_error"]
    return {"tried": len(results), "built": len(built), "caught": sum(result.status != "passed" for result in built)}


def _task(pair: Pair, problem: Problem, given: Tests | None, added: StdioTests | None, own: Sequence[Feedback]) -> Task:
    tests = given or added
    assert tests is not None
    if isinstance(given, StdioTests) and added is not None:
        tests = given.model_copy(update={"cases": given.cases + added.cases})
    published = [Feedback(text=pair.feedback, correct=True, source="model:published")] if pair.feedback else []
    fields = {"id": pair.id, "reference": files_of(pair.language, pair.accepted), "feedback": (*published, *own)}
    return problem.task(pair.language, pair.rejected, tests).model_copy(update=fields)
