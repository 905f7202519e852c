"""Reads the folder of a training run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from repairgym.jobs.report import stored
from repairgym.jobs.report.content import DiffLine, Rate, RunReport, Sample, Stage
from repairgym.jobs.report.diffs import credited_diff
from repairgym.jobs.report.figures import Outcome, calibrations, curves, seconds_by_role
from repairgym.jobs.report.samples import Selection, make_sample, statement_of
from repairgym.jobs.report.stored import read_document, read_log, read_settings, validated
from repairgym.rewards import AUDITED_KINDS, Attempt, Credit
from repairgym.tasks import Task, read_reply

_HELD_OUT = "held-out"


def read_training(folder: Path, max_samples: int, max_bytes: int) -> RunReport:
    recipe = read_document(folder / "recipe.yaml", stored.StoredRecipe)
    learned = {
        stage.name or stage.kind: [r.name or r.kind for r in stage.rewards if r.kind in AUDITED_KINDS]
        for stage in recipe.stages
    }
    sets = {_HELD_OUT: folder / "eval", **{path.name: path for path in sorted(folder.glob("eval/*/"))}}
    replies = {name: {stage: path / f"{stage}.jsonl" for stage in ("base", *learned)} for name, path in sets.items()}
    files = [folder / "samples.jsonl", *(path for own in replies.values() for path in own.values())]
    selection = Selection(files, max_samples, max_bytes)
    outcomes: dict[str, list[Outcome]] = defaultdict(list)

    def noting_outcomes() -> Iterator[stored.StoredSample]:
        for row in read_log(folder / "samples.jsonl", stored.StoredSample):
            parts = [row.rewards[name] for name in learned.get(row.stage, ()) if name in row.rewards]
            if parts and row.verdict.status != "not_run":
                outcomes[row.stage].append(Outcome(row.step, row.task_id, sum(parts), row.verdict.status == "passed"))
            yield row

    rows = list(selection.choose(noting_outcomes()))
    tasks = _read_tasks(folder / "tasks.jsonl", {row.task_id for row in rows})
    samples = [_trained(row, tasks.get(row.task_id), recipe.env.reply_prefix) for row in rows]
    shown = {"training": tasks}
    for name, paths in replies.items():
        chosen = [(s, row) for s, path in paths.items() for row in selection.choose(read_log(path, stored.StoredReply))]
        tasks = shown[name] = _read_tasks(sets[name] / "tasks.jsonl", {row.task_id for _, row in chosen})
        samples += [make_sample(r, name, s, _diff(tasks.get(r.task_id), r.completion)) for s, r in chosen]
    statements = {name: {key: statement_of(task) for key, task in own.items()} for name, own in shown.items()}
    stages = _stages(folder, learned, outcomes)
    settings = read_settings(folder / "recipe.yaml")
    return RunReport(settings, _rates(folder), stages, samples, selection.num_seen, statements)


def _trained(row: stored.StoredSample, task: Task | None, prefix: str) -> Sample:
    """Builds a training sample. Where the policy wrote feedback, the editor's patch is shown without credits."""
    verdict = row.verdict if row.dropped is None else stored.StoredVerdict(status="dropped", message=row.dropped)
    text, feedback = (row.completion, None) if row.edit is None else (row.edit, row.completion)
    fields = dict(verdict) | {name: getattr(row, name) for name in stored.StoredEpisode.model_fields}
    reply = stored.StoredReply.model_construct(task_id=row.task_id, completion=text, feedback=feedback, **fields)
    diff = _diff(task, text, prefix, row.credits) if row.edit is None else _diff(task, text)
    return replace(make_sample(reply, "training", row.stage, diff), step=row.step, rewards=row.rewards)


def _diff(task: Task | None, text: str, prefix: str = "", credits: Sequence[Credit] = ()) -> list[DiffLine]:
    if task is None:
        return []
    return credited_diff(Attempt(task, text, read_reply(prefix + text, task.shown, lenient=True)), credits)


def _read_tasks(path: Path, wanted: set[str]) -> dict[str, Task]:
    rows = read_log(path, stored.StoredTask)
    return {row.id: validated(dict(row), Task, str(path)) for row in rows if row.id in wanted}


def _stages(folder: Path, learned: dict[str, list[str]], outcomes: dict[str, list[Outcome]]) -> list[Stage]:
    """Summarises each stage of the recipe that has taken a step."""
    steps: dict[str, list[stored.StoredStep]] = defaultdict(list)
    for row in read_log(folder / "metrics.jsonl", stored.StoredStep):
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
    summary = read_document(path, stored.RunSummary) if path.exists() else stored.RunSummary()
    scores = [(tasks, s.name, score) for s in summary.stages for tasks, score in {_HELD_OUT: s, **s.benchmarks}.items()]
    for editor in summary.editors:
        for feedback, score in editor.held_out.items():
            scores.append(("editors, by the feedback given", f"{editor.name}: {feedback}", score))
    return [Rate(tasks, stage, s.pass_at_1, s.interval, s.num_tasks, s.gain) for tasks, stage, s in scores]
