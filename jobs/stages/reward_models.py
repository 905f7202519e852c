"""Trains R_seq or R_line, and judges it on held-out tasks as the scorers will run it."""

from collections.abc import Sequence
from typing import Any

from repairgym.cluster.calls import Call
from repairgym.cluster.host import fetch
from repairgym.jobs.console import progress
from repairgym.jobs.feeds import RankingFeed
from repairgym.jobs.stages.kinds import LineRewardStage, RewardModelStage, SequenceRewardStage
from repairgym.jobs.stages.run import Run
from repairgym.jobs.stages.samples import Part, read_examples
from repairgym.rewards.examples import PatchExample, Ranking, TaskExamples, preamble_of, span_texts
from repairgym.rewards.model_card import CARD_FILE, HEAD_FILE, ModelCard
from repairgym.rewards.quality import line_quality, sequence_quality
from repairgym.tasks.errors import InputError
from repairgym.tasks.rows import write_whole


def train_reward_model(run: Run, name: str, stage: RewardModelStage) -> dict[str, Any]:
    source, folder = run.recipe.data_of(name), run.folder.model_of(name)
    assert source is not None
    rankings = _rankings(run, stage, _read(run, stage, source, "train"))
    # Ranking alone learns nothing from a task whose targets are all equal.
    useful = [ranking for ranking in rankings if len(set(ranking.targets)) > (0 if stage.regression else 1)]
    if not useful:
        raise InputError(f"{name}: no task in {source} has changes to rank; sample more, or from a stronger policy")
    model = stage.model or run.model_of(run.recipe.parent_of(name))
    feed = RankingFeed(useful, stage.batch_tasks, f"{run.recipe.seed}/{name}", model, run.roles)
    training = run.train(name, stage, model, feed)
    run.roles.learner.save("save_head", run.model_of(name), HEAD_FILE)
    card = ModelCard.model_validate(stage.model_dump(include=set(ModelCard.model_fields)))
    write_whole(folder / CARD_FILE, [card.model_dump_json(indent=2), "\n"])
    run.folder.push()
    quality = _judge(run, name, stage, _read(run, stage, source, "held_out"))
    return {"reads": stage.reads, "training_tasks": len(useful), **training, "held_out": quality}


def _read(run: Run, stage: RewardModelStage, source: str, part: Part) -> list[TaskExamples]:
    """Spans are stored as diffs, since their results would repeat whole files."""
    examples = read_examples(run, source, part)
    if not isinstance(stage, LineRewardStage) or stage.change == "diff":
        return examples
    tasks = {task.id: task for task in [*run.sets.train, *run.sets.held_out]}

    def as_results(task_id: str, patch: PatchExample) -> PatchExample:
        task = tasks[task_id]
        texts = span_texts(task, run.env.read(task, patch.completion, mend=True).patch, "result")
        spans = tuple(span.model_copy(update={"text": text}) for span, text in zip(patch.spans, texts, strict=False))
        return patch.model_copy(update={"spans": spans})

    return [
        own.model_copy(update={"patches": tuple(as_results(own.task_id, p) for p in own.patches)}) for own in examples
    ]


def _rankings(run: Run, stage: RewardModelStage, examples: Sequence[TaskExamples]) -> list[Ranking]:
    tasks = {task.id: task for task in [*run.sets.train, *run.sets.held_out]}

    def scored(own: TaskExamples) -> list[tuple[str, float]]:
        if isinstance(stage, SequenceRewardStage):
            return [(patch.changes[stage.change], stage.target.of(patch)) for patch in own.patches]
        spans = [span for patch in own.patches for span in patch.spans]
        if stage.labels == "measured":
            return [(span.text, span.effect) for span in spans if span.effect is not None]
        return [(span.text, span.label) for span in spans]

    return [Ranking.of(own.task_id, preamble_of(tasks[own.task_id], stage.reads), scored(own)) for own in examples]


def _judge(run: Run, name: str, stage: RewardModelStage, examples: Sequence[TaskExamples]) -> dict[str, Any]:
    every_span = stage.model_copy(update={"labels": "cascade"}) if isinstance(stage, LineRewardStage) else stage
    rankings, scores = _rankings(run, every_span, examples), []
    calls = [run.roles.scorer.submit(Call("rank", (ranking, run.model_of(name)))) for ranking in rankings]
    with progress(f"{name}, held-out", len(calls)) as advance:
        for ranking, call in zip(rankings, calls, strict=True):
            scores.append(dict(zip(ranking.texts, fetch(call.result()), strict=True)))
            advance("")
    tasks = [(own.patches, score) for own, score in zip(examples, scores, strict=True)]
    if isinstance(stage, SequenceRewardStage):
        scored = [[(p, score[p.changes[stage.change]]) for p in patches] for patches, score in tasks]
        return sequence_quality(scored, stage.target)
    return line_quality([[(p, [score[span.text] for span in p.spans]) for p in patches] for patches, score in tasks])
