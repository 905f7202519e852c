"""BoostAPR's first stage: demonstrations, kept only if their patch passes the tests."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from repairgym.actors.rollout.worker import Demonstration
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import say
from repairgym.jobs.grade import describe, grade_all
from repairgym.jobs.stages.candidates import best_candidates
from repairgym.jobs.stages.kinds import CandidatesStage, DemonstrationsStage, SftStage
from repairgym.jobs.stages.run import Run
from repairgym.jobs.stages.teacher import ask_teacher
from repairgym.tasks.errors import InputError
from repairgym.tasks.fences import fence
from repairgym.tasks.patch import PatchError
from repairgym.tasks.predictions import read_predictions
from repairgym.tasks.rows import FORMAT_VERSION, read_rows, write_rows
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Submission

_KEPT = "demonstrations.jsonl"


def gather_demonstrations(run: Run, name: str, stage: DemonstrationsStage) -> dict[str, Any]:
    folder, sources = run.folder.stage_folder(name), {}
    kept: list[tuple[str, Demonstration]] = []
    folder.mkdir(parents=True, exist_ok=True)

    def verify(source: str, offered: Sequence[Demonstration]) -> None:
        restated = [
            Demonstration(each.task, RepairEnv(run.recipe.env).restate(each.task, each.reply)) for each in offered
        ]
        statuses = _judge(run, f"{name}, from the {source}", restated)
        kept.extend((source, each) for each, status in zip(restated, statuses, strict=True) if status == "passed")
        counts = Counter(statuses)
        share = counts["passed"] / len(offered) if offered else None
        sources[source] = {"offered": len(offered), "kept": counts["passed"], "yield": share, "statuses": dict(counts)}
        say(f"{name}: the {source} gave {len(offered)}: {describe(counts)}")

    if stage.file is not None:
        verify("file", read_own(run, stage.file))
    if stage.teacher is not None:
        tasks = run.choose(run.trainable, stage.tasks)
        verify("teacher", ask_teacher(run, stage.teacher, tasks, folder / "replies.jsonl"))
    if stage.references or not sources:
        covered = {each.task.id for _, each in kept}
        verify(
            "references", _references(run, [t for t in run.choose(run.trainable, stage.tasks) if t.id not in covered])
        )
    if not kept:
        raise InputError(f"{name}: no demonstration passed its tests; `references: true` falls back on the references")
    distinct = {(each.task.id, each.reply): source for source, each in kept}
    rows = ({"task_id": task, "completion": text, "source": source} for (task, text), source in distinct.items())
    write_rows(folder / _KEPT, ({"version": FORMAT_VERSION, **row} for row in rows))
    return {"kept": len(distinct), "tasks_covered": len({task for task, _ in distinct}), "sources": sources}


def demonstrations_for(run: Run, name: str, stage: SftStage) -> list[Demonstration]:
    source = run.recipe.data_of(name)
    if source is not None and isinstance(run.recipe.named_stages[source], CandidatesStage):
        return best_candidates(run, source, stage.min_reward)[: stage.demonstrations]
    if source is not None:
        tasks, rows = {task.id: task for task in run.sets.train}, read_rows(run.folder.stage_folder(source) / _KEPT)
        return [Demonstration(tasks[row.fields["task_id"]], row.fields["completion"]) for row in rows][
            : stage.demonstrations
        ]
    if not (solved := [task for task in run.trainable if run.env.can_demonstrate(task)]):
        wanted = "correct `feedback`" if run.recipe.editor else "a `reference`"
        raise InputError(f"an sft stage needs tasks with {wanted}, and there are none")
    return _references(run, run.choose(solved, stage.demonstrations))


def read_own(run: Run, path: Path) -> list[Demonstration]:
    """Those for held-out tasks, or for prompts that are too long, are left out."""
    tasks, trainable = {task.id: task for task in [*run.sets.held_out, *run.sets.train]}, {t.id for t in run.trainable}
    predictions, own = list(read_predictions(path.expanduser(), tasks)), []
    for prediction in predictions:
        task, text = tasks[prediction.task_id], prediction.completion
        if text is None or run.recipe.env.reply_prefix:  # A whole reply would repeat the prefix.
            text = text or fence(prediction.patch or "", "diff")
            with suppress(PatchError):
                text = RepairEnv(run.recipe.env).write(task, prediction.to_patch(task).apply(task.files))
        own += [Demonstration(task, text)] * (task.id in trainable)
    if len(own) < len(predictions):
        say(f"{path}: {len(predictions) - len(own)} are left out, because their tasks are held out or too long")
    return own


def _references(run: Run, tasks: Sequence[Task]) -> list[Demonstration]:
    return [Demonstration(task, run.env.demonstration(task)) for task in tasks if run.env.can_demonstrate(task)]


def _judge(run: Run, title: str, offered: Sequence[Demonstration]) -> list[str]:
    """The very text that would be learnt is run, as evaluation would run it."""
    replies = [run.env.read(each.task, each.reply, mend=False) for each in offered]
    submissions = [Submission(each.task, reply.patch) for each, reply in zip(offered, replies, strict=True)]
    statuses: list[str] = []
    for each, reply, verdict in zip(offered, replies, grade_all(submissions, run.roles.executor, title), strict=True):
        is_long = len(run.chat.reply_ids(each.reply)) > run.recipe.env.max_reply_tokens
        flaw = "wrong_format" if reply.form != "valid" else "too_long" if is_long else None
        statuses.append(flaw if flaw and verdict.status == "passed" else verdict.status)
    return statuses
