"""The sources of the training loop's batches: the policy's own episodes, or stored text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from repairgym.actors import Demonstration, GroupRequest, GroupSize, GroupSummary, Scorer
from repairgym.cluster.pools.calls import Call, Shared
from repairgym.cluster.pools.pool import Pool
from repairgym.common import InfrastructureError
from repairgym.envs import Chat, Env, sample_seeds
from repairgym.jobs.console import say
from repairgym.jobs.recipes.stages import RlStage
from repairgym.jobs.training.groups import Batch, EncodedGroup, Launch, PendingGroup
from repairgym.jobs.training.inputs.data import TrainingData
from repairgym.jobs.training.monitoring.audit import audit, audit_metrics, first_and_latest
from repairgym.jobs.training.schedule import follow_curriculum
from repairgym.jobs.training.state import TrainState
from repairgym.jobs.training.workers import ScoredGroup, WorkerGroups
from repairgym.rewards import Ranking
from repairgym.tasks import Task


class BatchSource(ABC):
    """Turns the items that the loop has chosen for a step into groups for the learner."""

    lookahead = 1
    """How many later steps are under way while the learner takes one."""
    carries_over = False
    """Whether a step takes the groups that finish first. `lookahead` then bounds how old they may be."""
    max_dropped_share = 0.0
    alarm: str | None = None
    """A reason to save a checkpoint and stop."""

    def steer(self, chosen: list[Any], items: Sequence[Any], state: TrainState, seed: str) -> list[Any]:
        """May put others of the `items` in place of those that are `chosen` for a batch."""
        return chosen

    @abstractmethod
    def launch(self, items: list[Any], seed: str, step: int) -> Sequence[PendingGroup]:
        """Submits the work, and returns at once."""

    def prefetch(self, items: list[Any]) -> None:  # noqa: B027
        """Starts to prepare the items of the step that will be launched next."""

    def before_step(self) -> dict[str, float]:
        """Prepares the workers for the step, and returns any metrics of that."""
        return {}

    def refill(self, batch: Batch, state: TrainState, launch: Launch) -> dict[str, float]:
        """May launch groups to replace those that teach nothing. Returns metrics of all that were sampled."""
        return {}

    def check(self, summaries: Sequence[GroupSummary], step: int) -> None:  # noqa: B027
        """Raises if the learner must not train on these groups."""

    def after_step(self, summaries: Sequence[GroupSummary], state: TrainState) -> dict[str, float]:
        """Notes in `state` what the step has shown, and returns more metrics. It may raise the `alarm`."""
        return {}


class EpisodeSource(BatchSource):
    """The policy's own episodes. Unless a reward needs verdicts, only the audit's share of them is tested."""

    def __init__(self, stage: RlStage, data: TrainingData, workers: WorkerGroups) -> None:
        self._stage, self._data, self._workers = stage, data, workers
        self._env = data.env.fresh(lenient=not stage.strict)
        self.lookahead, self.max_dropped_share = stage.max_staleness, stage.max_dropped_share
        self.carries_over = stage.carry_over

    def steer(self, chosen: list[Task], items: Sequence[Task], state: TrainState, seed: str) -> list[Task]:
        if self._stage.curriculum is None:
            return chosen
        usable = [task for task in items if task.id not in state.left_out]
        return follow_curriculum(chosen, usable, state.pass_rates, self._stage.curriculum, seed)

    def launch(self, items: list[Task], seed: str, step: int) -> list[ScoredGroup]:
        stage, preparer = self._stage, self._data.preparer
        ready = {task.id: task for task in preparer.ready(items) if task.id not in preparer.too_long}
        numbered = [(number, ready[task.id]) for number, task in enumerate(items) if task.id in ready]
        requests = [GroupRequest(t, sample_seeds(seed, step, n, t, stage.group_size)) for n, t in numbered]
        groups = self._workers.sample_and_score(requests, self._env, stage.objective.temperature, stage)
        causes = (preparer.left_out.get(task.id, "its prompt is longer than env.max_prompt_tokens") for task in items)
        pairs = zip(items, causes, strict=True)
        launched = [next(groups) if task.id in ready else ScoredGroup.left_out(task.id, why) for task, why in pairs]
        self._data.store(if_cheap=True)
        return launched

    def prefetch(self, items: list[Task]) -> None:
        self._data.preparer.prefetch(items, num_in_use=len(items) * (self.lookahead + 1))

    def before_step(self) -> dict[str, float]:
        # The learner checks every sample that is not stale against itself. Where some are stale, a probe must.
        gap = self._workers.weights.sync_weights(verify=self.lookahead > 0)
        return {} if gap is None else {"probe_gap": gap}

    def refill(self, batch: Batch, state: TrainState, launch: Launch) -> dict[str, float]:
        stage, count = self._stage, 0
        if stage.group_size == 1 or not batch.sizes:
            return {}
        while count < stage.max_refills and len(batch.with_signal) < stage.batch_tasks:
            batch.collect(launch(state.step * stage.max_refills + count))
            count += 1
        state.num_refills += count
        metrics = {"tied_groups": 1 - len(batch.with_signal) / len(batch.sizes)}
        if stage.max_refills:
            batch.train_only((batch.with_signal or range(len(batch.sizes)))[: stage.batch_tasks])
            metrics["refills"] = count
        return metrics

    def check(self, summaries: Sequence[GroupSummary], step: int) -> None:
        voids = [figures["void"] for summary in summaries for figures in summary.figures if "void" in figures]
        if sum(voids) > self._stage.max_void_share * len(voids):
            first = next(summary for summary in summaries if summary.void_reason)
            raise InfrastructureError(
                f"{sum(voids)} of {len(voids)} runs in step {step} of {self._stage.label} are void, which is more than "
                f"max_void_share allows; on task {first.task_id}, {first.void_reason}"
            )

    def after_step(self, summaries: Sequence[GroupSummary], state: TrainState) -> dict[str, float]:
        if self._stage.curriculum is not None:
            for summary in summaries:
                passes = [figures["pass_rate"] for figures in summary.figures if "pass_rate" in figures]
                if passes:
                    state.pass_rates[summary.task_id] = fmean(passes)
        return self._audit(summaries, state)

    def _audit(self, summaries: Sequence[GroupSummary], state: TrainState) -> dict[str, float]:
        """Compares the learned rewards, if there are any, with the tests."""
        config, name = self._stage.audit, self._stage.label
        learned = [f"reward/{reward.label}" for reward in self._stage.rewards if reward.is_audited]
        if not learned:
            return {}
        tested = [summary.figures for summary in summaries if "pass_rate" in summary.figures[0]]
        groups = [[(sum(own[key] for key in learned), bool(own["pass_rate"])) for own in group] for group in tested]
        state.audited = first_and_latest(state.audited, groups, config.window)
        finding = audit(state.audited, config)
        is_good = state.parted_at_step is None and (finding is None or finding.gap <= config.tolerance)
        if is_good and state.step % self._stage.checkpoint_every == 0:
            state.last_good_step = state.step
        if finding is not None and finding.has_diverged:
            if state.parted_at_step is None:
                say(f"Warning: at step {state.step} of {name}, reward and tests have diverged: {finding.description}")
                state.parted_at_step = state.step
            if config.action == "stop":
                self.alarm = f"the audit stopped {name}: {finding.description}"
        return audit_metrics(groups, state.audited[: config.window], finding)


class DemonstrationSource(BatchSource):
    """Demonstrations, in the tokens of the model that `chat` belongs to."""

    def __init__(self, env: Env, chat: Chat, scorer: Pool) -> None:
        self._env, self._scorer = env, scorer
        self._chat: Callable[[], Chat] = Shared(chat)

    def launch(self, items: list[Demonstration], seed: str, step: int) -> list[EncodedGroup]:
        futures = self._scorer.scatter(Call(Scorer.tokenize, items, self._env, self._chat), len(items))
        texts = ([m["content"] for m in each.transcript or ()] or each.task.shown.values() for each in items)
        sizes = (_size(each.reply, each.rejected or "", *own) for each, own in zip(items, texts, strict=True))
        return list(map(EncodedGroup, (each.task.id for each in items), futures, sizes))


class RankingSource(BatchSource):
    """A reward model's examples, in the tokens of `model`."""

    def __init__(self, model: str, scorer: Pool) -> None:
        self._model, self._scorer = model, scorer

    def launch(self, items: list[Ranking], seed: str, step: int) -> list[EncodedGroup]:
        futures = self._scorer.scatter(Call(Scorer.encode, items, self._model), len(items))
        sizes = (_size(each.preamble, *each.texts) for each in items)
        return list(map(EncodedGroup, (each.task_id for each in items), futures, sizes))


def _size(*texts: str) -> GroupSize:
    return GroupSize(sum(map(len, texts)))
