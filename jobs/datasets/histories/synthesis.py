"""Adds tests. A model and mutation propose inputs, and accepted programs give the outputs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from repairgym.common.errors import InputError
from repairgym.jobs.console import say
from repairgym.jobs.datasets.histories.folder import AddedTests, DataFolder
from repairgym.jobs.datasets.histories.runner import Runner
from repairgym.jobs.datasets.histories.writer import Writer
from repairgym.sandbox.kinds.stdio import outputs_match
from repairgym.tasks.fences import fence
from repairgym.tasks.histories.inputs import mutate_inputs
from repairgym.tasks.histories.records import Pair, Problem
from repairgym.tasks.replies import code_blocks
from repairgym.tasks.task import StdioCase, StdioTests, Task

_WITNESSES = 3
_REQUESTS, _TEMPERATURE = 4, 0.8
_SURPLUS = 2
_REQUEST = (
    "Write five varied inputs for this program, edge cases among them. Each must be valid and short. "
    "Put each in a code block of its own, exactly as the program would read it, and write no code."
)


@dataclass
class _Draft:
    problem: Problem
    witnesses: list[Pair]
    """Accepted programs, by different authors."""
    outputs: dict[str, str] = field(default_factory=dict)
    """By input, for those that were kept."""

    @property
    def given(self) -> StdioTests | None:
        return self.problem.tests if isinstance(self.problem.tests, StdioTests) else None

    @property
    def samples(self) -> list[str]:
        return [case.input for case in self.given.cases] if self.given else []

    def trial(self, witness: Pair, inputs: Sequence[str]) -> Task:
        """With half the time, so that a test does not turn on how busy a machine is."""
        limits = self.problem.limits.model_copy(update={"cpu_seconds": self.problem.limits.cpu_seconds / 2})
        tests = StdioTests(cases=tuple(StdioCase(input=text, output="") for text in inputs))
        return self.problem.model_copy(update={"limits": limits}).task(witness.language, witness.accepted, tests)


def add_tests(folder: DataFolder, runner: Runner, writer: Writer | None, per_problem: int, seed: int) -> None:
    drafts, sources = _drafts(folder.pairs(), folder.problems(), runner), {}
    if writer is None and not any(draft.samples for draft in drafts):
        raise InputError("no problem has a sample input to mutate; give --model to propose inputs")
    if writer is not None:
        proposed = _propose(drafts, writer, folder, seed)
        sources["model"] = _admit("the model's inputs", drafts, proposed, runner, per_problem)
    mutants = [
        mutate_inputs([*d.samples, *d.outputs], _SURPLUS * (per_problem - len(d.outputs)), f"{seed}/{d.problem.id}")
        for d in drafts
    ]
    sources["mutation"] = _admit("mutated inputs", drafts, mutants, runner, per_problem)
    cases = {d.problem.id: tuple(StdioCase(input=i, output=o) for i, o in d.outputs.items()) for d in drafts}
    folder.write("tests", (AddedTests(problem=name, cases=own) for name, own in cases.items() if own))
    folder.report("tests", {"model": writer and writer.model, "sources": sources})
    for source, counts in sources.items():
        say(f"Inputs by {source}: {', '.join(f'{n} {fate}' for fate, n in counts.items()) or 'none'}")


def _drafts(pairs: Sequence[Pair], problems: Mapping[str, Problem], runner: Runner) -> list[_Draft]:
    """A program that fails the given tests is no witness."""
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
    return [_Draft(problems[name], list(own.values())[:_WITNESSES]) for name, own in by_author.items()]


def _propose(drafts: Sequence[_Draft], writer: Writer, folder: DataFolder, seed: int) -> list[list[str]]:
    def prompt(draft: _Draft) -> str:
        program = fence(draft.witnesses[0].accepted, draft.witnesses[0].language)
        example = f"An example of an input:\n{fence(min(draft.samples, key=len))}" if draft.samples else ""
        return "\n\n".join(filter(None, [draft.problem.description, program, example, _REQUEST]))

    prompts = [(prompt(draft), _REQUESTS * seed + number) for draft in drafts for number in range(_REQUESTS)]
    replies = writer.ask(prompts, _TEMPERATURE, folder.path)
    if num_long := replies.count(None) // _REQUESTS:
        say(f"{num_long} problems get no inputs from the model: their prompts are over --max-prompt-tokens")
    each = (replies[at : at + _REQUESTS] for at in range(0, len(replies), _REQUESTS))
    return [[block for reply in own for block in code_blocks(reply or "") if block.strip()] for own in each]


def _admit(
    title: str, drafts: Sequence[_Draft], offered: Sequence[Sequence[str]], runner: Runner, limit: int
) -> dict[str, int]:
    """The first witness runs an input twice, and the others once. All must print the same.

    An input that the problem does not allow tends to crash them, or to make them differ.
    """
    alive = [
        {text: "" for text in inputs if text not in draft.outputs and text not in draft.samples}
        for draft, inputs in zip(drafts, offered, strict=True)
    ]
    fates = Counter[str]()
    for repeat in range(_WITNESSES + 1):
        turn = max(repeat - 1, 0)
        live = [(d, own) for d, own in zip(drafts, alive, strict=True) if own and turn < len(d.witnesses)]
        printed = runner.outputs(title, [d.trial(d.witnesses[turn], list(own)) for d, own in live], repeat)
        for (draft, own), outputs in zip(live, printed, strict=True):
            rules = draft.given or StdioTests(cases=(StdioCase(output=""),))
            for text, output in zip(list(own), outputs, strict=True):
                if output is not None and (repeat == 0 or outputs_match(output, own[text], rules)):
                    own[text] = output if repeat == 0 else own[text]
                else:
                    fates["failed" if output is None else "unstable" if repeat == 1 else "disputed"] += 1
                    del own[text]
    for draft, own in zip(drafts, alive, strict=True):
        kept = dict(islice(own.items(), limit - len(draft.outputs)))
        draft.outputs |= kept
        fates.update(kept=len(kept), spare=len(own) - len(kept))
    return {fate: count for fate, count in fates.most_common() if count}
