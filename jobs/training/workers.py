"""The workers of a run, and how a group of episodes passes between them as object refs."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from repairgym.actors import Executor, FrozenModel, GroupRequest, ObjectiveConfig, Scorer, SftConfig
from repairgym.actors.episodes.actor import EpisodePool
from repairgym.actors.episodes.worker import Player, Setup
from repairgym.actors.executor.actor import ExecutorPool, affinity
from repairgym.actors.experience import Experience, GroupSize
from repairgym.actors.group import Group, GroupSummary, SampleReport
from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.rollout.actor import FrozenActor, RolloutPool, TurnPool, frozen_pool
from repairgym.actors.scorer.teacher import SelfTeacher
from repairgym.actors.weight_sync import WeightSync
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call, Ref, Shared, fetch, when_ready
from repairgym.cluster.pools.pool import Pool
from repairgym.envs import GREEDY, Chat, Editing, EditRequest, Env, hinted
from repairgym.envs.feedback.editor import as_edit
from repairgym.jobs.recipes.stages import RlStage, ScoredStage
from repairgym.rewards import Attempt, TaskExamples
from repairgym.rewards.registry import detail_of
from repairgym.tasks import Task

_BATCHES_AHEAD = 3
T = TypeVar("T")


class LeftOut(Exception):
    """A task is not trained on, because it cannot be prepared or its prompt is too long."""


@dataclass(frozen=True)
class ScoredGroup:
    """The futures of a group that is being sampled, tested and scored."""

    task_id: str
    experience: Future[Ref[Experience]]
    summary: Future[Ref[GroupSummary]]
    reports: Future[Ref[tuple[SampleReport, ...]]]
    examples: Future[Ref[TaskExamples]] | None = None
    """The group as data for reward models, if it was tested and that was asked for."""

    @classmethod
    def left_out(cls, task_id: str, cause: str) -> "ScoredGroup":
        failed: Future[Any] = Future()
        failed.set_exception(LeftOut(cause))
        return cls(task_id, failed, failed, failed)


class FrozenRole:
    """An editor's or an adviser's rollout workers. They hold one model at a time, and none until a stage needs one."""

    def __init__(self, allocation: Allocation, env: Env, is_repeatable: bool = True) -> None:
        self._allocation, self._env, self._is_repeatable = allocation, env, is_repeatable
        self._model: FrozenModel | None = None
        self.player: Player[TurnPool] | None = None

    def start(self, model: FrozenModel) -> None:
        if self.player is None or model != self._model:
            self.close()
            pool = frozen_pool(model, self._env.config, self._allocation, self._is_repeatable)
            self._model, self.player = model, Player(pool, self._env)
            if 0 < self._allocation.gpus < 1:  # vLLM measures the GPU's free memory, so no other role may be loading.
                pool.wait_until_ready()
                pool.broadcast(Call(FrozenActor.warm_up))

    def close(self) -> None:
        if self.player is not None:
            self.player.model.close()
        self.player = None


@dataclass(frozen=True)
class WorkerGroups:
    """The pools and the learner of a run, with the resources that were reserved for each role."""

    episodes: EpisodePool
    rollout: RolloutPool
    executor: ExecutorPool
    scorer: Pool
    learner: LearnerGroup
    weights: WeightSync
    plan: dict[str, Allocation]
    adviser: FrozenRole | None = None
    editor: FrozenRole | None = None
    editing: Editing = GREEDY

    def sample_and_score(
        self, requests: Sequence[GroupRequest], env: Env, temperature: float, stage: ScoredStage | None = None
    ) -> Iterator[ScoredGroup]:
        """Has groups played, tested, and scored by any stage's rewards. An RL stage may test only the first few."""
        rewards, num_tested = stage.rewards if stage else (), len(requests)
        teacher, keep_examples, mask_cut_off = None, False, False
        if isinstance(stage, RlStage):
            num_tested = math.ceil(stage.tested_share * len(requests))
            keep_examples, mask_cut_off = stage.audit.keep_samples, stage.mask_cut_off
            teacher = SelfTeacher(env, self._chat) if stage.objective.self_distillation else None
        measure, coverage = any(each.needs_effects for each in rewards), any(each.needs_coverage for each in rewards)
        detail = "tests" if teacher or keep_examples else detail_of(rewards)
        needs_unrepaired = any(each.needs_unrepaired for each in rewards)
        masks = env.config.agent is not None and env.config.agent.unfinished == "mask", mask_cut_off
        for number, (task, group) in enumerate(self.sample(requests, env, temperature)):
            examples = None
            if number < num_tested:
                extras = measure, coverage or (keep_examples and task.language == "python"), detail, needs_unrepaired
                group = self.executor.submit(Call(Executor.execute, when_ready(group), *extras), affinity(task))
                if keep_examples:
                    examples = self.executor.submit(Call(Executor.examples, when_ready(group)), affinity(task))
            parts: list[Any] = self.scorer.scatter(Call(Scorer.score, when_ready(group), rewards, *masks, teacher), 3)
            experience, summary, reports = parts
            yield ScoredGroup(task.id, experience, summary, reports, examples)

    def sample(
        self, requests: Sequence[GroupRequest], env: Env, temperature: float
    ) -> Iterator[tuple[Task, Future[Ref[Group]]]]:
        """Submits a batch at a time, as the caller iterates. If the policy writes feedback, the editor follows it."""
        adviser, editor = (role.player if role else None for role in (self.adviser, self.editor))
        editing = self.editing if temperature else GREEDY
        setup = Setup[TurnPool](Player(self.rollout, env), temperature, adviser=adviser, editor=editor, editing=editing)
        size = self._groups_per_batch(len(requests[0].seeds)) if requests else 1
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            yield from zip((request.task for request in batch), self.episodes.roll_out(batch, setup), strict=True)

    def edit(self, requests: Sequence[EditRequest], editing: Editing) -> list[tuple[Attempt, ...]]:
        """The editor's edits for feedback that the driver holds. The episode workers play them."""
        assert self.editor is not None and self.editor.player is not None
        editor = self.editor.player
        seeds = (tuple(range(each.seed, each.seed + editing.edits)) for each in requests)
        hints = list(map(GroupRequest, (hinted(each.task, each.feedback) for each in requests), seeds))
        groups = self.episodes.transcribe(hints, Setup(editor, editing.temperature, editing.top_p))
        return [
            tuple(as_edit(attempt, request.task, editor.env.config) for attempt in fetch(group.result()).attempts)
            for request, group in zip(requests, groups, strict=True)
        ]

    def read_ahead(self, groups: Iterator[T], group_size: int) -> Iterator[T]:
        """Keeps a few batches under way ahead of the caller, so that workers stay busy and groups do not pile up."""
        count = _BATCHES_AHEAD * self.rollout.config.workers * self._groups_per_batch(group_size)
        ahead = deque(islice(groups, count))
        while ahead:
            ahead.extend(islice(groups, 1))
            yield ahead.popleft()

    @cached_property
    def _chat(self) -> Shared[Chat]:
        return Shared(self.rollout.chat)

    def _groups_per_batch(self, group_size: int) -> int:
        return max(self.rollout.config.max_samples // group_size, 1)

    def begin(self, model: str, objective: ObjectiveConfig, seed: int) -> list[str]:
        """Loads a model into the learner, and returns its notes on the fast paths that it cannot use."""
        self.weights.detach()
        with self.weights.sleep_for_training():
            return self.learner.begin(model, objective, seed)

    def sample_from(self, model: str) -> None:
        """Gives the rollout workers this model's weights."""
        self.begin(model, SftConfig(steps=1), 0)
        self.weights.sync_weights()

    def learn(self, step: int, groups: Sequence[Ref[Experience]], sizes: Sequence[GroupSize]) -> dict[str, float]:
        with self.weights.sleep_for_training():
            return self.learner.step(step, groups, sizes)

    def busy_seconds(self) -> dict[str, float]:
        """So far, how long each pool has had a call under way, and the processor time of the driver."""
        pools = {"episode": self.episodes, "rollout": self.rollout, "executor": self.executor, "scorer": self.scorer}
        frozen = {"adviser": self.adviser, "editor": self.editor}
        pools |= {name: role.player.model for name, role in frozen.items() if role and role.player}
        seconds = {f"{role}_seconds": pool.busy_seconds for role, pool in pools.items()}
        return seconds | {"driver_seconds": time.process_time()}
