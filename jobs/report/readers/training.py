"""Reads the folder of a training run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from repairgym.jobs.report import stored
from repairgym.jobs.report.audits import read_audit
from repairgym.jobs.report.content import Progress, Rate, RunReport, Sample, Stage
from repairgym.jobs.report.diffs import show_patch, show_reply
from repairgym.jobs.report.figures import TestedSample, calibrations, curves, seconds_by_role
from repairgym.jobs.report.readers.settings import read_settings, short_name
from repairgym.jobs.report.readers.statements import read_tasks, statements_of
from repairgym.jobs.report.samples import Replies, make_sample
from repairgym.jobs.report.selection import Allowance, GroupSelection
from repairgym.jobs.report.stored import read_document, read_log
from repairgym.tasks import Task

_BASE, _HELD_OUT, _TRAINING = "base", "held-out", "training"


def reply_files(folder: Path) -> list[Path]:
    """The files of the run's evaluated replies."""
    recipe = read_document(folder / "recipe.yaml", stored.StoredRecipe)
    return [path for own in _task_sets(folder).values() for path in _replies_in(own, folder, recipe).values()]


def read_training(folder: Path, allowance: Allowance) -> RunReport:
    recipe = read_document(folder / "recipe.yaml", stored.StoredRecipe)
    learned = {stage.label: stage.learned for stage in recipe.stages}
    selection = GroupSelection(folder / "samples.jsonl", allowance)
    tested: dict[str, list[TestedSample]] = defaultdict(list)

    def noting_tested() -> Iterator[stored.StoredSample]:
        for row in read_log(folder / "samples.jsonl", stored.StoredSample):
            parts = [row.rewards[name] for name in learned.get(row.stage, ()) if name in row.rewards]
            if parts and (status := row.verdict.status) != "not_run":
                tested[row.stage].append(TestedSample(row.step, row.task_id, sum(parts), status == "passed"))
            yield row

    rows = list(selection.choose(noting_tested()))
    tasks = {_TRAINING: read_tasks(folder / "tasks.jsonl", {row.task_id for row, _ in rows}).shown}
    trained = [_trained(row, n, tasks[_TRAINING].get(row.task_id), recipe.env.reply_prefix) for row, n in rows]
    replies = Replies(allowance.task_ids, trained, selection.num_seen)
    for source, place in _task_sets(folder).items():
        own = read_tasks(place / "tasks.jsonl", allowance.task_ids, with_digests=True)
        tasks[source] = own.shown
        for stage, path in _replies_in(place, folder, recipe).items():
            for reply in read_log(path, stored.StoredReply):
                replies.add(reply, source, stage, own.digests.get(reply.task_id), partial(show_reply, own.shown))
    steps: dict[str, list[stored.StoredStep]] = defaultdict(list)
    for step in read_log(folder / "metrics.jsonl", stored.StoredStep):
        steps[step.stage].append(step)
    settings = read_settings(folder / "recipe.yaml")
    return RunReport(
        title=_title(recipe, settings),
        progress=_progress(folder, recipe, steps),
        settings=settings,
        rates=_rates(folder),
        stages=[_stage(folder, s, steps[s.label], tested[s.label]) for s in recipe.stages if steps[s.label]],
        evaluations=replies.evaluations,
        samples=replies.samples,
        num_samples=replies.num_seen,
        statements=statements_of(tasks, replies.samples, allowance.max_code_chars),
    )


def _task_sets(folder: Path) -> dict[str, Path]:
    """The folder of each set of evaluated tasks. A benchmark cannot take the name of another source of samples."""
    benchmarks = {_benchmark(path.name): path for path in sorted(folder.glob("eval/*/"))}
    return {_HELD_OUT: folder / "eval", **benchmarks}


def _benchmark(name: str) -> str:
    return f"benchmark {name}" if name in (_HELD_OUT, _TRAINING) else name


def _replies_in(task_set: Path, folder: Path, recipe: stored.StoredRecipe) -> dict[str, Path]:
    """Each finished stage's replies. A stage that is being run again still has those of the discarded model."""
    names = (_BASE, *(stage.label for stage in recipe.stages))
    return {name: task_set / f"{name}.jsonl" for name in names if _is_finished(folder, name)}


def _is_finished(folder: Path, stage: str) -> bool:
    return (folder / "stages" / stage / "result.json").exists()


def _trained(row: stored.StoredSample, number: int, task: Task | None, prefix: str) -> Sample:
    """Builds a training sample. Where the policy wrote feedback, the editor's patch is shown without credits."""
    verdict = row.verdict if row.dropped is None else stored.StoredVerdict(status="dropped", message=row.dropped)
    text, feedback = (row.completion, None) if row.edit is None else (row.edit, row.completion)
    fields = vars(verdict) | {name: getattr(row, name) for name in stored.StoredEpisode.model_fields}
    reply = stored.StoredReply.model_construct(
        task_id=row.task_id, completion=text, feedback=feedback, sample=number, **fields
    )
    patch = show_patch(task, reply, prefix, row.credits) if row.edit is None else show_patch(task, reply)
    return replace(make_sample(reply, _TRAINING, row.stage, patch), step=row.step, rewards=row.rewards)


def _title(recipe: stored.StoredRecipe, settings: Mapping[str, str]) -> str:
    method = recipe.stages[-1].kind if recipe.stages else "evaluation"
    model = f"of {short_name(recipe.model)}" if recipe.model else "from scratch"
    return f"{method} {model} on {', '.join(map(short_name, settings.get('tasks.train', 'its tasks').split(', ')))}"


def _progress(
    folder: Path, recipe: stored.StoredRecipe, steps: Mapping[str, Sequence[stored.StoredStep]]
) -> list[Progress]:
    """Every stage in running order, in which the untrained model is evaluated once the editors are trained."""
    planned = [(stage.label, stage.planned_steps) for stage in recipe.stages]
    planned.insert(sum(stage.kind == "editor" for stage in recipe.stages), (_BASE, None))
    return [
        Progress(name, _is_finished(folder, name), steps[name][-1].step if steps.get(name) else 0, num_steps)
        for name, num_steps in planned
    ]


def _stage(
    folder: Path, stage: stored.StoredStage, steps: Sequence[stored.StoredStep], tested: Sequence[TestedSample]
) -> Stage:
    return Stage(
        stage.label,
        num_steps=steps[-1].step,
        is_finished=_is_finished(folder, stage.label),
        curves=curves(steps, stage.learned),
        seconds=seconds_by_role(steps),
        calibrations=calibrations(tested),
        audit=read_audit(folder / "stages" / stage.label, stage, steps, tested) if stage.learned else None,
    )


def _rates(folder: Path) -> list[Rate]:
    path = folder / "summary.json"
    summary = read_document(path, stored.RunSummary) if path.exists() else stored.RunSummary()
    scores: list[tuple[str, str, stored.StoredScore]] = []
    for stage in summary.stages:
        scores.append((_HELD_OUT, stage.name, stage))
        scores += [(_benchmark(name), stage.name, score) for name, score in stage.benchmarks.items()]
    for editor in summary.editors:
        for feedback, score in editor.held_out.items():
            scores.append(("editors, by the feedback given", f"{editor.name}: {feedback}", score))
    return [
        Rate(tasks, stage, s.pass_at_1, s.interval, s.num_tasks, s.gain, len(s.left_out)) for tasks, stage, s in scores
    ]
