"""The first step of building a data set: turns a submission log into traces and pairs."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repairgym.common import InputError
from repairgym.jobs.console import say
from repairgym.jobs.datasets.histories.folder import DataFolder
from repairgym.jobs.datasets.histories.runner import Runner
from repairgym.tasks.histories.log import LogConfig, read_log
from repairgym.tasks.histories.pairs import count_signed, make_pairs, pseudonymise
from repairgym.tasks.histories.problems import describe_problems
from repairgym.tasks.histories.records import Log, Trace


def read_histories(source: str, config: LogConfig, problem_files: Sequence[Path]) -> Log:
    log = read_log(source, config)
    for path in problem_files:
        log.problems = describe_problems(log.problems, path)
    if num_signed := count_signed(log.traces):
        log.notes.append(f"{num_signed} submissions hold their author's name. Code is stored as it was written.")
    for note in log.notes:
        say(note)
    return log


def store_pairs(log: Log, folder: DataFolder, runner: Runner, held_out: float, *, verify: bool) -> None:
    """Makes and stores the pairs. The log's own verdicts take precedence, since its judge may have had more tests."""
    judged, agreement = _judge(log, runner, verify)
    traces = pseudonymise(judged)
    pairs, num_duplicates = make_pairs(traces, held_out)
    verdicts = Counter(version.accepted for trace in traces for version in trace.submissions)
    if not pairs:
        unjudged = f"{verdicts[None]} submissions have no verdict; give --column verdict=NAME, or tests with --problems"
        problem = "no author went from a rejection to an acceptance"
        raise InputError(f"{problem}: {unjudged}" if verdicts[None] else problem)
    folder.write("problems", log.problems.values())
    folder.write("traces", traces)
    folder.write("pairs", pairs)
    counts = {
        "submissions": verdicts.total(),
        "unjudged": verdicts[None],
        "problems": len(log.problems),
        "authors": len({trace.author for trace in traces}),
        "traces": len(traces),
        "traces_from_rejected_to_accepted": sum(map(_is_repaired, traces)),
        "near_duplicates": num_duplicates,
        "pairs": len(pairs),
        "pairs_with_a_failed_edit": sum(pair.next_rejected is not None for pair in pairs),
    }
    folder.report("pairs", {**counts, "agreement": agreement, "notes": log.notes})
    say(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()))
    if agreement:
        say(f"The tests agree with {agreement['agreed']} of {agreement['compared']} verdicts of the log")


def _is_repaired(trace: Trace) -> bool:
    verdicts = [version.accepted for version in trace.submissions if version.accepted is not None]
    return True in verdicts and not verdicts[0]


def _judge(log: Log, runner: Runner, verify: bool) -> tuple[list[Trace], dict[str, Any] | None]:
    waiting = {
        (number, at): problem.task(trace.language, version.code, problem.tests)
        for number, trace in enumerate(log.traces)
        if (problem := log.problems[trace.problem]).tests is not None
        for at, version in enumerate(trace.submissions)
        if verify or version.accepted is None
    }
    if verify and not waiting:
        raise InputError("--verify needs tests; give them with --problems")
    versions, num_compared, differences = [list(trace.submissions) for trace in log.traces], 0, []
    for (number, at), result in zip(waiting, runner.judge("judging", list(waiting.values())), strict=True):
        version, passed = versions[number][at], result.status == "passed"
        num_compared += version.accepted is not None
        if version.accepted is None:
            versions[number][at] = version.model_copy(update={"accepted": passed})
        elif version.accepted != passed:
            differences.append({"place": version.place, "accepted": version.accepted, "status": result.status})
    traces = [t.model_copy(update={"submissions": tuple(own)}) for t, own in zip(log.traces, versions, strict=True)]
    agreement = {"compared": num_compared, "agreed": num_compared - len(differences), "differences": differences}
    return traces, agreement if num_compared else None
