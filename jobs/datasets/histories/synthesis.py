"""Adds tests. A model and mutation propose inputs, and accepted programs give the outputs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from repairgym.common import InputError
from repairgym.jobs.console import say
from repairgym.jobs.datasets.histories.folder import AddedTests, DataFolder
from repairgym.jobs.datasets.histories.runner import Runner
from repairgym.jobs.evaluation.cached_policy import CachedPolicy
from repairgym.sandbox.grading.kinds.stdio import outputs_match
from repairgym.tasks import StdioCase, StdioTests, Task, code_blocks, fence
from repairgym.tasks.histories.inputs import mutate_inputs
from repairgym.tasks.histories.records import Pair, Problem

_NUM_SOLUTIONS = 3
_REQUESTS, _TEMPERATURE = 4, 0.8
_MUTANTS_PER_TEST = 2
_REQUEST = (
    "Write five varied inputs for this program, edge cases among them. Each must be valid and short. "
    "Put each in a code block of its own, exactly as the program would read it, and write no code."
)


@dataclass
class _TestSuite:
    """The tests that are being synthesised for one problem."""

    problem: Problem
    solutions: list[Pair]
    """Pairs by different authors, whose accepted programs give the expected outputs."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The expected output of each input that has been kept."""

    @property
    def given(self) -> StdioTests | None:
        return self.problem.tests if isinstance(self.problem.tests, StdioTests) else None

    @property
    def samples(self) -> list[str]:
        return [case.input for case in self.given.cases] if self.given else []

    def mutants(self, limit: int, seed: int) -> list[str]:
        count = _MUTANTS_PER_TEST * (limit - len(self.outputs))
        return mutate_inputs([*self.samples, *self.outputs], count, f"{seed}/{self.problem.id}")

    def trial(self, solution: Pair, inputs: Sequence[str]) -> Task:
        """Runs a solution with half the time limit, so that no kept test depends on how busy a machine is."""
        limits = self.problem.limits.model_copy(update={"cpu_seconds": self.problem.limits.cpu_seconds / 2})
        tests = StdioTests(cases=tuple(StdioCase(input=text, output="") for text in inputs))
        return self.problem.model_copy(update={"limits": limits}).task(solution.language, solution.accepted, tests)


def add_tests(folder: DataFolder, runner: Runner, annotator: CachedPolicy | None, per_problem: int, seed: int) -> None:
    suites, sources = _suites(folder.pairs(), folder.problems(), runner), {}
    if annotator is None and not any(suite.samples for suite in suites):
        raise InputError("no problem has a sample input to mutate; give --model to propose inputs")
    if annotator is not None:
        proposed = _propose(suites, annotator, seed)
        sources["model"] = _add_valid_inputs("the model's inputs", suites, proposed, runner, per_problem)
    mutants = [suite.mutants(per_problem, seed) for suite in suites]
    sources["mutation"] = _add_valid_inputs("mutated inputs", suites, mutants, runner, per_problem)
    cases = {s.problem.id: tuple(StdioCase(input=i, output=o) for i, o in s.outputs.items()) for s in suites}
    folder.write("tests", (AddedTests(problem=name, cases=own) for name, own in cases.items() if own))
    folder.report("tests", {"model": annotator and annotator.model, "sources": sources})
    for source, counts in sources.items():
        say(f"Inputs by {source}: {', '.join(f'{n} {outcome}' for outcome, n in counts.items()) or 'none'}")


def _suites(pairs: Sequence[Pair], problems: Mapping[str, Problem], runner: Runner) -> list[_TestSuite]:
    """Starts a suite for each problem. An accepted program that fails the given tests is not used as a solution."""
    usable = [p for p in pairs if (tests := problems[p.problem].tests) is None or isinstance(tests, StdioTests)]
    checks = {
        pair.id: problem.task(pair.language, pair.accepted, problem.tests)
        for pair in usable
        if (problem := problems[pair.problem]).tests is not None
    }
    results = dict(zip(checks, runner.judge("accepted programs", list(checks.values())), strict=True))
    by_author: dict[str, dict[str, Pair]] = defaultdict(dict)
    for pair in usable:
        if pair.id not in results or results[pair.id].status == "passed":
            by_author[pair.problem].setdefault(pair.author, pair)
    return [_TestSuite(problems[name], list(own.values())[:_NUM_SOLUTIONS]) for name, own in by_author.items()]


def _propose(suites: Sequence[_TestSuite], annotator: CachedPolicy, seed: int) -> list[list[str]]:
    def prompt(suite: _TestSuite) -> str:
        program = fence(suite.solutions[0].accepted, suite.solutions[0].language)
        example = f"An example of an input:\n{fence(min(suite.samples, key=len))}" if suite.samples else ""
        return "\n\n".join(filter(None, [suite.problem.description, program, example, _REQUEST]))

    prompts = [(prompt(suite), _REQUESTS * seed + number) for suite in suites for number in range(_REQUESTS)]
    replies = annotator.ask(prompts, _TEMPERATURE)
    if num_long := replies.count(None) // _REQUESTS:
        say(f"{num_long} problems get no inputs from the model: their prompts are over --max-prompt-tokens")
    each = (replies[at : at + _REQUESTS] for at in range(0, len(replies), _REQUESTS))
    return [[block for reply in own for block in code_blocks(reply or "") if block.strip()] for own in each]


def _add_valid_inputs(
    title: str, suites: Sequence[_TestSuite], offered: Sequence[Sequence[str]], runner: Runner, limit: int
) -> dict[str, int]:
    """Keeps the inputs on which all solutions agree, and counts the outcomes. The first solution runs each twice.

    An input that the problem does not allow tends to crash them, or to make them differ.
    """
    alive = [
        {text: "" for text in inputs if text not in suite.outputs and text not in suite.samples}
        for suite, inputs in zip(suites, offered, strict=True)
    ]
    outcomes = Counter[str]()
    for repeat in range(_NUM_SOLUTIONS + 1):
        turn = max(repeat - 1, 0)
        live = [(s, own) for s, own in zip(suites, alive, strict=True) if own and turn < len(s.solutions)]
        printed = runner.outputs(title, [s.trial(s.solutions[turn], list(own)) for s, own in live], repeat)
        for (suite, own), outputs in zip(live, printed, strict=True):
            rules = suite.given or StdioTests(cases=(StdioCase(output=""),))
            for text, output in zip(list(own), outputs, strict=True):
                if output is not None and (repeat == 0 or outputs_match(output, own[text], rules)):
                    own[text] = output if repeat == 0 else own[text]
                else:
                    outcomes["failed" if output is None else "unstable" if repeat == 1 else "disputed"] += 1
                    del own[text]
    for suite, own in zip(suites, alive, strict=True):
        kept = dict(islice(own.items(), limit - len(suite.outputs)))
        suite.outputs |= kept
        outcomes.update(kept=len(kept), spare=len(own) - len(kept))
    return {outcome: count for outcome, count in outcomes.most_common() if count}
