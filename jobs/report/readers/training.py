"""Reads the folder of a training run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from repairgym.jobs.report import stored
from repairgym.jobs.report.audits import read_audit
from repairgym.jobs.report.content import Rate, RunReport, Sample, Stage
from repairgym.jobs.report.diffs import show_patch
from repairgym.jobs.report.figures import TestedSample, calibrations, curves, seconds_by_role
from repairgym.jobs.report.readers.settings import read_settings, short_name
from repairgym.jobs.report.samples import Replies, make_sample
from repairgym.jobs.report.selection import Allowance, choose_groups
from repairgym.jobs.report.statements import read_tasks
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
    replies, samples, tested = Replies(allowance), folder / "samples.jsonl", defaultdict(list)

    def noting_tested() -> Iterator[stored.StoredSample]:
        for row in read_log(samples, stored.StoredSample):
            replies.num_seen += 1
            parts = [row.rewards[name] for name in learned.get(row.stage, ()) if name in row.rewards]
            if parts and (status := row.verdict.status) != "not_run":
                tested[row.stage].append(TestedSample(row.step, row.task_id, sum(parts), status == "passed"))
            yield row

    rows = list(choose_groups(noting_tested(), allowance.training.get(samples, 0)))
    replies.tasks[_TRAINING], _ = read_tasks(folder, {row.task_id for row in rows}, with_digests=False)
    replies.samples += [_trained(row, replies.tasks[_TRAINING].get(row.task_id), recipe.env) for row in rows]
    for source, place in _task_sets(folder).items():
        files = _replies_in(place, folder, recipe).items()
        evaluated = ((stage, row) for stage, path in files for row in read_log(path, stored.StoredReply))
        replies.add_evaluated(source, place, evaluated)
    steps = defaultdict(list)
    for step in read_log(folder / "metrics.jsonl", stored.StoredStep):
        steps[step.stage].append(step)
    stages = [_stage(folder, stage, steps[stage.label], tested[stage.label]) for stage in recipe.stages]
    # The untrained model is evaluated once the editors are trained.
    stages.insert(sum(stage.kind == "editor" for stage in recipe.stages), Stage(_BASE, _is_finished(folder, _BASE)))
    settings = read_settings(folder / "recipe.yaml")
    return replies.report(_title(recipe, settings), settings, _rates(folder), stages)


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


def _trained(row: stored.StoredSample, task: Task | None, env: stored.StoredEnv) -> Sample:
    """Builds a training sample. Where the policy wrote feedback, the editor's patch is shown without credits."""
    verdict = row.verdict if row.dropped is None else stored.StoredVerdict(status="dropped", message=row.dropped)
    texts = {} if row.edit is None else {"completion": row.edit, "feedback": row.completion}
    reply = row.model_copy(update=vars(verdict) | texts)
    patch = show_patch(task, reply, env.reply_prefix, row.credits) if row.edit is None else show_patch(task, reply)
    return make_sample(reply, _TRAINING, row.stage, patch)


def _title(recipe: stored.StoredRecipe, settings: Mapping[str, str]) -> str:
    method = recipe.stages[-1].kind if recipe.stages else "evaluation"
    model = f"of {short_name(recipe.model)}" if recipe.model else "from scratch"
    return f"{method} {model} on {', '.join(map(short_name, settings.get('tasks.train', 'its tasks').split(', ')))}"


def _stage(
    folder: Path, stage: stored.StoredStage, steps: Sequence[stored.StoredStep], tested: Sequence[TestedSample]
) -> Stage:
    return Stage(
        stage.label,
        is_finished=_is_finished(folder, stage.label),
        step=steps[-1].step if steps else None,
        planned_steps=stage.planned_steps,
        curves=curves(steps, stage.learned),
        seconds=seconds_by_role(steps),
        calibrations=calibrations(tested),
        audit=read_audit(folder / "stages" / stage.label, stage, steps, tested) if stage.learned and steps else None,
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
