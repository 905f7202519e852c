"""The work of `repairgym trajectories`: it chooses the episodes that are worth imitating, and writes them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

from repairgym.common import InputError, write_rows, write_whole
from repairgym.jobs.store import digest
from repairgym.jobs.trajectories.atif import Trajectory, text_of
from repairgym.jobs.trajectories.conversations import as_chat_row, why_not_a_conversation
from repairgym.jobs.trajectories.evaluations import read_statuses
from repairgym.jobs.trajectories.reading import Found, read_trajectories

Format = Literal["atif", "messages"]
_NAMED_TASKS = 3


@dataclass
class Tally:
    """The task of each episode that was kept, and of each that was left out, by the reason."""

    kept: list[str] = field(default_factory=list)
    left_out: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def total(self) -> int:
        return len(self.kept) + sum(map(len, self.left_out.values()))

    def reasons(self) -> list[str]:
        """A line for each reason, with its first tasks."""
        lines = []
        for reason, tasks in sorted(self.left_out.items(), key=lambda pair: -len(pair[1])):
            names = list(dict.fromkeys(tasks))
            more = f" and {len(names) - _NAMED_TASKS} more" if len(names) > _NAMED_TASKS else ""
            lines.append(f"{len(tasks)} left out because {reason}: {', '.join(names[:_NAMED_TASKS])}{more}")
        return lines


def export(sources: Sequence[Path], out: Path, form: Format, *, keep_all: bool, results: Path | None = None) -> Tally:
    """Writes a file of JSON Lines, or a folder with a file for each episode. If none is kept, nothing is written."""
    is_file = out.name.endswith((".jsonl", ".jsonl.gz"))
    _check_out(out, sources, is_file=is_file)
    found: Iterable[Found] = chain.from_iterable(map(read_trajectories, sources))
    tally = Tally()
    kept = _chosen(_with_results(found, results) if results else found, form, tally, keep_all=keep_all)
    if (first := next(kept, None)) is None:
        raise InputError("\n".join(["no episode is kept, so nothing is written", *tally.reasons()]))
    convert = as_chat_row if form == "messages" else Trajectory.as_json
    if is_file:
        write_rows(out, (convert(each.trajectory) for each in chain([first], kept)))
        return tally
    counts = Counter[str]()
    for each in [first, *kept]:  # All are read first, so that a bad file leaves no half of a folder.
        name = re.sub(r"[^\w.-]|^\.", "_", each.task_id)[:100]
        counts[name.lower()] += 1
        text = json.dumps(convert(each.trajectory), indent=2)
        write_whole(out / f"{name}.{counts[name.lower()]}.json", [text, "\n"])
    return tally


def _check_out(out: Path, sources: Sequence[Path], *, is_file: bool) -> None:
    if not is_file and out.suffix in (".json", ".parquet", ".csv", ".gz"):
        raise InputError(f"--out {out}: give a .jsonl or .jsonl.gz file, or a folder for one .json file an episode")
    if not is_file and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} exists and is not an empty folder; choose another")
    for source in sources:
        if out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--out {out} would change the source {source}; choose a place outside it")


def _with_results(found: Iterable[Found], results: Path) -> Iterator[Found]:
    statuses, seen = read_statuses(results), set[str]()
    for each in found:
        if each.task_id in seen or (each.task_id, 1) in statuses:
            raise InputError(
                f"--results needs one episode and one result for each task, but {each.task_id} has several"
            )
        seen.add(each.task_id)
        yield Found(each.place, each.trajectory.with_outcome(status=statuses.get((each.task_id, 0))))


def _chosen(found: Iterable[Found], form: Format, tally: Tally, *, keep_all: bool) -> Iterator[Found]:
    seen = set[str]()
    for each in found:
        trajectory, key = each.trajectory, _key_of(each)
        reason = None if trajectory.replies else "the agent wrote no reply"
        if not keep_all:
            reason = reason or _flaw_of(trajectory) or ("it repeats another episode" if key in seen else None)
        if form == "messages":
            reason = reason or why_not_a_conversation(trajectory)
        if reason:
            tally.left_out[reason].append(each.task_id)
            continue
        seen.add(key)
        tally.kept.append(each.task_id)
        yield each


def _flaw_of(trajectory: Trajectory) -> str | None:
    status, ending = trajectory.outcome.status, trajectory.outcome.ending
    if status is None:
        return "it has no verdict (give --results, or --all)"
    if status != "passed":
        return f"it did not pass ({status})"
    return None if ending in (None, "done") else f"it passed, but did not finish ({ending})"


def _key_of(found: Found) -> str:
    """What the agent wrote. Results and ids are left out, since they differ between runs of the same replies."""
    steps = found.trajectory.replies
    calls = [[(call.function_name, call.arguments) for call in step.tool_calls or ()] for step in steps]
    return digest(found.task_id, [(step.reasoning_content, text_of(step.message)) for step in steps], calls)
