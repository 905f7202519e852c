"""Says whether one run, stage or evaluation beats another, on the tasks that both attempted."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean

from repairgym.common import Bucket, InputError, as_input_error, is_remote, read_rows
from repairgym.common.schema import suggest
from repairgym.jobs.evaluation.statistics import Estimate, gain_over_seeds
from repairgym.jobs.report.readers.sources import Source, open_sources
from repairgym.jobs.store import read_json
from repairgym.tasks import Task, load_tasks

SEED_PREFIXES = ("seed=", "seed-")
"""A sweep, or a benchmark, names the folder of each seed's run so."""
_HOW_TESTS_RUN = {"held_back", "build", "whole_suite"}


@dataclass(frozen=True)
class Outcomes:
    """Whether one policy's greedy attempt passed each task. `tasks` is empty if its folder has none."""

    name: str
    passes: Mapping[str, bool]
    tasks: Mapping[str, Task]


@dataclass(frozen=True)
class Comparison:
    """The second side against the first. `rates` has each side's pass rate for each of its seeds."""

    names: tuple[str, str]
    rates: tuple[list[float], list[float]]
    gain: Estimate
    num_tasks: int
    num_programs: int
    num_unshared: int
    num_better: int
    num_worse: int

    @property
    def winner(self) -> str | None:
        """The better side's name, unless the interval holds 0."""
        return self.names[1] if self.gain.low > 0 else self.names[0] if self.gain.high < 0 else None


def compare(first: str, second: str, benchmark: str | None = None) -> Comparison:
    """Each side is an evaluation, a run, or a folder with a run for each seed. The last two may end in `:STAGE`."""
    seeds, sides = zip(*(_read_side(side, benchmark) for side in (first, second)), strict=True)
    everyone = [*sides[0], *sides[1]]
    shared = [name for name in everyone[0].passes if all(name in each.passes for each in everyone)]
    if not shared:
        raise InputError(f"{first} and {second} have no task in common")
    known = [each.tasks for each in everyone if each.tasks]
    for name in shared:
        for one, other in combinations([own[name] for own in known if name in own], 2):
            if part := _difference(one, other):
                problem = f"{first} and {second} have different tasks with the id {name!r}, so they cannot be paired"
                raise InputError(f"{problem}: the {part} is not the same")
    families = [known[0][name].family if known and name in known[0] else name for name in shared]
    before, after = ([[float(each.passes[name]) for name in shared] for each in side] for side in sides)
    changes = [fmean(run[at] for run in after) - fmean(run[at] for run in before) for at in range(len(shared))]
    return Comparison(
        (sides[0][0].name, sides[1][0].name),
        (list(map(fmean, before)), list(map(fmean, after))),
        gain_over_seeds(before, after, families, same_seeds=seeds[0] == seeds[1]),
        len(shared),
        len(set(families)),
        len({name for each in everyone for name in each.passes}) - len(shared),
        sum(change > 0 for change in changes),
        sum(change < 0 for change in changes),
    )


def _difference(one: Task, other: Task) -> str | None:
    """What makes these two different problems, if anything does."""
    if one.description != other.description:
        return "description"
    if one.tests.model_dump(exclude=_HOW_TESTS_RUN) != other.tests.model_dump(exclude=_HOW_TESTS_RUN):
        return "set of tests"
    if _origin(one) != _origin(other) or _files(one, beside=other) != _files(other, beside=one):
        return "code"
    return None


def _origin(task: Task) -> object:
    """Where a repository task's code comes from. A repository's path differs between machines, so it is left out."""
    if (repository := task.repository) is None:
        return None
    return repository.commit, repository.folder, repository.patch, None if repository.path else task.image


def _files(task: Task, beside: Task) -> dict[str, str]:
    """The task's files, less those that it took from its repository for a prompt while the other task did not."""
    if task.repository is None or task.context is None or beside.context is not None:
        return task.files
    return {
        path: text for path, text in task.files.items() if path in beside.files or path not in (task.reference or ())
    }


def _read_side(side: str, benchmark: str | None) -> tuple[list[str], list[Outcomes]]:
    """The names of the seeds' folders, if it has any, and the outcomes of each run."""
    location, colon, stage = side.rpartition(":")
    if not colon or "/" in stage or Path(side).expanduser().exists():
        location, stage = side, ""
    names = (
        Bucket(location).listing() if is_remote(location) else (p.name for p in Path(location).expanduser().glob("*"))
    )
    seeds = sorted({name.partition("/")[0] for name in names if name.startswith(SEED_PREFIXES)})
    with open_sources([f"{location}/{seed}" for seed in seeds] or [location]) as sources:
        for source in sources:
            source.sync()
        outcomes = [_read_outcomes(source, location, stage, benchmark) for source in sources]
    if len(names := dict.fromkeys(each.name for each in outcomes)) > 1:
        raise InputError(f"the seeds have come to different stages ({', '.join(names)}); choose one with :STAGE")
    return seeds, outcomes


def _read_outcomes(source: Source, name: str, stage: str, benchmark: str | None) -> Outcomes:
    is_run, summary = source.is_training(), read_json(source.folder / "summary.json")
    if summary is None or (is_run and not summary["stages"]):
        raise InputError(f"{source.location} has no finished evaluation yet")
    results = source.folder / "results.jsonl"
    if is_run:
        stages = {each["name"]: each for each in summary["stages"]}
        if (stage := stage or list(stages)[-1]) not in stages:
            raise InputError(f"{source.location} has no finished stage {stage!r}; {suggest(stage, list(stages))}")
        if benchmark is not None and benchmark not in (names := list(stages[stage]["benchmarks"])):
            raise InputError(f"{source.location} has no benchmark {benchmark!r}; it has {', '.join(names) or 'none'}")
        name, results = f"{name}:{stage}", source.folder / "eval" / (benchmark or "") / f"{stage}.jsonl"
    elif stage:
        raise InputError(f"{source.location} is an evaluation, so it has no stage {stage!r}")
    statuses: dict[str, str] = {}
    for row in read_rows(results):  # A task's first row is its greedy one. With feedback, its last round counts.
        with as_input_error(f"{row.place} is not a result, as it lacks a field", KeyError):
            if "round" in row.fields or row.fields["task_id"] not in statuses:
                statuses[row.fields["task_id"]] = row.fields["status"]
    passes = {task_id: status == "passed" for task_id, status in statuses.items() if status != "executor_error"}
    tasks = results.with_name("tasks.jsonl")
    return Outcomes(name, passes, {task.id: task for task in load_tasks(tasks)} if tasks.exists() else {})
