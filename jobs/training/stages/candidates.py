"""The `candidates` stage: scored samples of a policy, from which SFT takes the best and DPO takes pairs."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, Literal

from repairgym.actors import GroupRequest
from repairgym.cluster.pools.calls import fetch
from repairgym.common.schema import Record
from repairgym.envs import sample_seeds
from repairgym.jobs.recipes.stages import CandidatesStage
from repairgym.jobs.store import Row, RunFolder
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.tasks import Task


class Candidate(Record):
    """A reply and its total reward."""

    completion: str
    reward: float
    was_cut_off: bool


class Candidates(Record):
    """A task's row in `candidates.jsonl`."""

    version: Literal[1] = 1
    task_id: str
    samples: tuple[Candidate, ...]

    @property
    def best(self) -> Candidate | None:
        """The reply with the highest reward, leaving out any that was cut off."""
        return max((each for each in self.samples if not each.was_cut_off), key=lambda each: each.reward, default=None)


class CandidatesRunner(StageRunner[CandidatesStage]):
    """Samples and scores replies to each of its tasks."""

    def run(self) -> dict[str, Any]:
        self.start_editor()
        self.workers.sample_from(self.start_model)
        tasks = {task.id: task for task in self.data.ready(self.data.choose_unseen(self.stage.tasks), self.name)}
        self.folder.rows(self.name, "candidates").fill(self.name, tasks, self._sample)
        scores = [[each.reward for each in own.samples] for own in read_candidates(self.folder, self.name)]
        mean, best = fmean(map(fmean, scores)), fmean(map(max, scores))
        return {"num_tasks": len(scores), "mean_reward": mean, "best_reward": best}

    def _sample(self, tasks: list[Task]) -> Iterator[Row]:
        stage, size = self.with_reward_folders(self.stage), self.stage.group_size
        requests = [GroupRequest(task, sample_seeds(self.seed, 0, 0, task, size)) for task in tasks]
        groups = self.workers.sample_and_score(requests, self.data.env, stage.temperature, stage)
        for group in self.workers.read_ahead(groups, size):
            samples = tuple(
                Candidate(completion=s.completion, reward=sum(s.rewards.values()), was_cut_off=s.stop_reason != "stop")
                for s in fetch(group.reports.result())
            )
            yield Candidates(task_id=group.task_id, samples=samples).model_dump()


def read_candidates(folder: RunFolder, stage: str) -> list[Candidates]:
    return list(map(Candidates.model_validate, folder.rows(stage, "candidates").values()))
