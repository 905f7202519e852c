"""The stages that train R_seq and R_line, and judge them on held-out tasks as the scorers will run them."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from repairgym.actors import Scorer
from repairgym.cluster.pools.calls import Call, fetch
from repairgym.common import InputError, write_whole
from repairgym.jobs.console import tracked
from repairgym.jobs.recipes.stages import LineRewardStage, RewardModelStage, SequenceRewardStage
from repairgym.jobs.training.batches import RankingSource
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.jobs.training.stages.samples import Part, read_audited, read_examples
from repairgym.rewards import (
    CARD_FILE,
    Calibration,
    ModelCard,
    PatchExample,
    Ranking,
    TaskExamples,
    preamble_of,
    span_texts,
)
from repairgym.rewards.models.quality import line_quality, sequence_quality
from repairgym.tasks import Task
from repairgym.tasks.split import held_out_families

Stage = TypeVar("Stage", bound=RewardModelStage)


class _RewardModelRunner(StageRunner[Stage]):
    """Trains a reward model on a `samples` stage's examples, or on those that an RL stage's audit kept."""

    def run(self) -> dict[str, Any]:
        stage, source = self.stage, str(self.recipe.data_of(self.name))
        examples, to_calibrate = self._split(self._read(source, "train"))
        rankings = [self._ranking(own, self._targets(own)) for own in examples]
        # Ranking alone learns nothing from a task whose targets are all equal.
        least = 1 if stage.objective.regression else 2
        useful = [each for each in rankings if len(set(each.targets)) >= least]
        if not useful:
            raise InputError(f"{self.name}: no task in {source} has changes to rank; sample more, or a stronger policy")
        training = self.train(stage, useful, RankingSource(self.start_model, self.workers.scorer))
        self.workers.learner.ranks.save_head(self.model_of(self.name))
        card = ModelCard.model_validate(stage.model_dump(include=set(ModelCard.model_fields)))
        self._write_card(card)
        if to_calibrate:
            card = card.model_copy(update={"calibration": self._calibrate(to_calibrate)})
            self._write_card(card)
        quality = self._quality(self._read(str(self.recipe.judged_on(self.name)), "held_out"), card)
        return {"reads": stage.reads, "training_tasks": len(useful), **training, "held_out": quality}

    @abstractmethod
    def _targets(self, examples: TaskExamples) -> list[tuple[str, float]]:
        """Each of a task's texts, and the score that it should get."""

    @abstractmethod
    def _quality(self, held_out: Sequence[TaskExamples], card: ModelCard) -> dict[str, Any]: ...

    def _split(self, examples: list[TaskExamples]) -> tuple[list[TaskExamples], list[TaskExamples]]:
        """The examples to train on, and those to calibrate on."""
        return examples, []

    def _calibrate(self, examples: Sequence[TaskExamples]) -> Calibration:
        each = list(map(self._targets, examples))
        scores = self._scores(list(map(self._ranking, examples, each)), "calibration")
        pairs = [(score[text], target) for own, score in zip(each, scores, strict=True) for text, target in own]
        return Calibration.fit(*zip(*pairs, strict=True))

    def _write_card(self, card: ModelCard) -> None:
        text = card.model_dump_json(indent=2, exclude_none=True)
        write_whole(self.folder.model_of(self.name) / CARD_FILE, [text, "\n"])
        self.folder.push()

    def _read(self, source: str, part: Part) -> list[TaskExamples]:
        is_audit = self.recipe.named_stages[source].kind != "samples"
        return read_audited(self.folder, source) if is_audit else read_examples(self.folder, source, part)

    def _ranking(self, examples: TaskExamples, targets: list[tuple[str, float]]) -> Ranking:
        return Ranking.of(examples.task_id, preamble_of(self.data.by_id[examples.task_id], self.stage.reads), targets)

    def _scores(self, rankings: Sequence[Ranking], part: str = "held-out") -> Iterator[dict[str, float]]:
        """The saved model's uncalibrated score of each text, for each ranking."""
        calls = [self.workers.scorer.submit(Call(Scorer.rank, each, self.model_of(self.name))) for each in rankings]
        for ranking, call in zip(rankings, tracked(f"{self.name}, {part}", calls, len(calls)), strict=True):
            yield dict(zip(ranking.texts, fetch(call.result()), strict=True))


class SequenceRewardRunner(_RewardModelRunner[SequenceRewardStage]):
    """Trains R_seq, which scores a whole patch."""

    def _split(self, examples: list[TaskExamples]) -> tuple[list[TaskExamples], list[TaskExamples]]:
        if not self.stage.calibration_share:
            return examples, []
        tasks = [self.data.by_id[own.task_id] for own in examples]
        chosen = held_out_families(Counter(task.family for task in tasks), self.stage.calibration_share)
        ids = {task.id for task in tasks if task.family in chosen}
        trained = [own for own in examples if own.task_id not in ids or self.stage.calibrate_in_sample]
        return trained, [own for own in examples if own.task_id in ids]

    def _targets(self, examples: TaskExamples) -> list[tuple[str, float]]:
        return [(patch.changes[self.stage.change], self.stage.target.of(patch)) for patch in examples.patches]

    def _quality(self, held_out: Sequence[TaskExamples], card: ModelCard) -> dict[str, Any]:
        pairs = zip(held_out, self._scores([self._ranking(own, self._targets(own)) for own in held_out]), strict=True)
        raw = [[(patch, score[patch.changes[self.stage.change]]) for patch in own.patches] for own, score in pairs]
        quality = sequence_quality([[(p, card.calibrated(x)) for p, x in own] for own in raw], self.stage.target)
        if card.calibration is not None:
            quality["uncalibrated"] = sequence_quality(raw, self.stage.target)["calibration"]
        return quality


class LineRewardRunner(_RewardModelRunner[LineRewardStage]):
    """Trains R_line, which scores each span of a patch."""

    def _targets(self, examples: TaskExamples) -> list[tuple[str, float]]:
        if self.stage.labels == "measured":
            return [(s.text, s.effect) for patch in examples.patches for s in patch.spans if s.effect is not None]
        return _labelled_spans(examples)

    def _quality(self, held_out: Sequence[TaskExamples], card: ModelCard) -> dict[str, Any]:
        pairs = zip(held_out, self._scores([self._ranking(own, _labelled_spans(own)) for own in held_out]), strict=True)
        scored = [[(p, [score[span.text] for span in p.spans]) for p in own.patches] for own, score in pairs]
        return line_quality(scored)

    def _read(self, source: str, part: Part) -> list[TaskExamples]:
        """Spans are stored as diffs, to save repeating whole files. This converts them if the model reads results."""
        examples, env = super()._read(source, part), self.data.env.fresh(lenient=True)

        def as_results(task: Task, patch: PatchExample) -> PatchExample:
            texts = span_texts(task, env.read(task, patch.completion).patch, "result")
            spans = (span.model_copy(update={"text": text}) for span, text in zip(patch.spans, texts, strict=False))
            return patch.model_copy(update={"spans": tuple(spans)})

        def converted(own: TaskExamples) -> TaskExamples:
            patches = (as_results(self.data.by_id[own.task_id], patch) for patch in own.patches)
            return own.model_copy(update={"patches": tuple(patches)})

        return examples if self.stage.change == "diff" else list(map(converted, examples))


def _labelled_spans(examples: TaskExamples) -> list[tuple[str, float]]:
    return [(span.text, span.label) for patch in examples.patches for span in patch.spans]
