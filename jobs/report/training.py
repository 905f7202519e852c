"""Reads the folder of a training run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from repairgym.common.errors import InputError
from repairgym.common.schema import explain
from repairgym.jobs.report.content import DiffLine, Rate, Run, Sample, Stage
from repairgym.jobs.report.diffs import credited_diff
from repairgym.jobs.report.figures import Outcome, calibrations, curves, seconds_by_role
from repairgym.jobs.report.samples import Selection, evaluated_sample, statement_of, trained_sample
from repairgym.jobs.report.settings import read_settings
from repairgym.jobs.report.stored import (
    RunSummary,
    StoredRecipe,
    StoredReply,
    StoredSample,
    StoredStep,
    StoredTask,
    read_document,
    read_log,
)
from repairgym.rewards.attempt import Attempt, Credit
from repairgym.rewards.registry import AUDITED_KINDS
from repairgym.tasks.replies import read_reply
from repairgym.tasks.task import Task

_HELD_OUT = "held-out"


def read_training(folder: Path, max_samples: int, max_bytes: int) -> Run:
    recipe = read_document(folder / "recipe.yaml", StoredRecipe)
    learned = {
        stage.name or stage.kind: [r.name or r.kind for r in stage.rewards if r.kind in AUDITED_KINDS]
        for stage in recipe.stages
    }
    sets = {_HELD_OUT: folder / "eval", **{path.name: path for path in sorted(folder.glob("eval/*/"))}}
    replies = {name: {stage: path / f"{stage}.jsonl" for stage in ("base", *learned)} for name, path in sets.items()}
    files = [folder / "samples.jsonl", *(path for own in replies.values() for path in own.values())]
    selection = Selection(files, max_samples, max_bytes)
    outcomes: dict[str, list[Outcome]] = defaultdict(list)

    def noting_outcomes() -> Iterator[StoredSample]:
        for row in read_log(folder / "samples.jsonl", StoredSample):
            parts = [row.rewards[name] for name in learned.get(row.stage, ()) if name in row.rewards]
            if parts and row.verdict.status != "not_run":
                outcomes[row.stage].append(Outcome(row.step, row.task_id, sum(parts), row.verdict.status == "passed"))
            yield row

    rows = list(selection.choose(noting_outcomes()))
    tasks = _read_tasks(folder / "tasks.jsonl", {row.task_id for row in rows})
    samples = [_trained(row, tasks.get(row.task_id), recipe.env.reply_prefix) for row in rows]
    shown = {"training": tasks}
    for name, paths in replies.items():
        chosen = [(stage, row) for stage, p in paths.items() for row in selection.choose(read_log(p, StoredReply))]
        tasks = shown[name] = _read_tasks(sets[name] / "tasks.jsonl", {row.task_id for _, row in chosen})
        samples += [evaluated_sample(r, name, s, _diff(tasks.get(r.task_id), r.completion)) for s, r in chosen]
    statements = {name: {key: statement_of(task) for key, task in own.items()} for name, own in shown.items()}
    stages = _stages(folder, learned, outcomes)
    return Run(read_settings(folder / "recipe.yaml"), _rates(folder), stages, samples, selection.num_seen, statements)


def _trained(row: StoredSample, task: Task | None, prefix: str) -> Sample:
    """The credit of feedback is for its own text, and none of it is the editor's patch's."""
    diff = _diff(task, row.completion, prefix, row.credits) if row.edit is None else _diff(task, row.edit)
    return trained_sample(row, diff)


def _diff(task: Task | None, text: str, prefix: str = "", credits: Sequence[Credit] = ()) -> list[DiffLine]:
    if task is None:
        return []
    return credited_diff(Attempt(task, text, read_reply(prefix + text, task.shown, lenient=True)), credits)


def _read_tasks(path: Path, wanted: set[str]) -> dict[str, Task]:
    try:
        return {row.id: Task.model_validate(dict(row)) for row in read_log(path, StoredTask) if row.id in wanted}
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None


def _stages(folder: Path, learned: dict[str, list[str]], outcomes: dict[str, list[Outcome]]) -> list[Stage]:
    """Those of the recipe that have taken steps."""
    steps: dict[str, list[StoredStep]] = defaultdict(list)
    for row in read_log(folder / "metrics.jsonl", StoredStep):
        steps[row.stage].append(row)
    return [
        Stage(
            name,
            num_steps=own[-1].step,
            is_finished=(folder / "stages" / name / "result.json").exists(),
            curves=curves(own, rewards),
            seconds=seconds_by_role(own),
            calibrations=calibrations(outcomes[name]),
        )
        for name, rewards in learned.items()
        if (own := steps[name])
    ]


def _rates(folder: Path) -> list[Rate]:
    path = folder / "summary.json"
    summary = read_document(path, RunSummary) if path.exists() else RunSummary()
    scores = [
        *((tasks, s.name, score) for s in summary.stages for tasks, score in {_HELD_OUT: s, **s.benchmarks}.items()),
        *(
            ("editors, by the feedback given", f"{editor.name}: {feedback}", score)
            for editor in summary.editors
            for feedback, score in editor.held_out.items()
        ),
    ]
    return [Rate(tasks, stage, s.pass_at_1, s.interval, s.num_tasks, s.gain) for tasks, stage, s in scores]
