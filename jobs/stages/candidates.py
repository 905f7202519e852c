"""Scored samples of a policy, from which SFT takes the best and DPO takes pairs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from repairgym.actors.rollout.worker import Demonstration, Mode, Request
from repairgym.cluster.host import fetch
from repairgym.envs.feedback import feedback_of
from repairgym.jobs.console import progress
from repairgym.jobs.folders import whole_lines
from repairgym.jobs.schedule import sample_seeds
from repairgym.jobs.stages.kinds import CandidatesStage, DpoStage
from repairgym.jobs.stages.run import Run
from repairgym.tasks.errors import InputError
from repairgym.tasks.schema import Record
from repairgym.tasks.task import Task

_BATCHES_AT_A_TIME = 4


class Candidate(Record):
    completion: str
    reward: float
    was_cut_off: bool


class Candidates(Record):
    version: Literal[1] = 1
    task_id: str
    samples: tuple[Candidate, ...]

    @property
    def best(self) -> Candidate | None:
        """A reply that was cut off is not to be imitated."""
        return max((each for each in self.samples if not each.was_cut_off), key=lambda each: each.reward, default=None)


def sample_candidates(run: Run, name: str, stage: CandidatesStage) -> dict[str, Any]:
    run.sample_from(run.recipe.parent_of(name))
    run.folder.stage_folder(name).mkdir(parents=True, exist_ok=True)
    tasks, done = run.unfamiliar(stage.tasks), {own.task_id for own in _read(run, name)}
    seed, rewards = f"{run.recipe.seed}/{name}", run.with_folders(stage.rewards)
    waiting = [Request(t, sample_seeds(seed, 0, 0, t, stage.group_size)) for t in tasks if t.id not in done]
    size = _BATCHES_AT_A_TIME * run.recipe.rollout.workers * max(run.roles.batch_samples // stage.group_size, 1)
    with _path(run, name).open("a", buffering=1) as file, progress(name, len(tasks), len(done)) as advance:
        for start in range(0, len(waiting), size):
            mode = Mode(run.env, stage.temperature, mend=False)
            for flight in run.roles.attempt(waiting[start : start + size], mode, rewards):
                assert flight.report is not None
                samples = tuple(
                    Candidate(
                        completion=s.completion, reward=sum(s.rewards.values()), was_cut_off=s.stop_reason != "stop"
                    )
                    for s in fetch(flight.report.result()).samples
                )
                file.write(Candidates(task_id=flight.task_id, samples=samples).model_dump_json() + "\n")
                advance("")
    scores = [[each.reward for each in own.samples] for own in _read(run, name)]
    return {"num_tasks": len(scores), "mean_reward": fmean(map(fmean, scores)), "best_reward": fmean(map(max, scores))}


def best_candidates(run: Run, source: str, min_reward: float) -> list[Demonstration]:
    """Rejection sampling."""
    best = ((task, own.best) for task, own in _with_tasks(run, source))
    if not (
        kept := [Demonstration(task, each.completion) for task, each in best if each and each.reward >= min_reward]
    ):
        raise InputError(f"no sample of {source} has a reward of {min_reward:g}; lower the sft stage's min_reward")
    return kept


def preferences(run: Run, name: str, stage: DpoStage) -> list[Demonstration]:
    source = run.recipe.data_of(name)
    if stage.pairs == "correct_wrong":
        found = list(_correct_against_wrong(run.trainable))
    else:
        assert source is not None
        choose = _best_against_worst if stage.pairs == "best_worst" else _teacher_against_student
        found = [pair for task, own in _with_tasks(run, source) if (pair := choose(run, task, own))]
    if not found:
        raise InputError(f"{name}: no task has two different replies to pair as {stage.pairs}")
    return found


def _correct_against_wrong(tasks: Sequence[Task]) -> Iterator[Demonstration]:
    for task in tasks:
        if (correct := feedback_of(task, correct=True)) and (wrong := feedback_of(task, correct=False)):
            yield Demonstration(task, correct.text, wrong.text)


def _best_against_worst(_: Run, task: Task, own: Candidates) -> Demonstration | None:
    best, worst = own.best, min(own.samples, key=lambda each: each.reward)
    is_better = best is not None and best.reward > worst.reward and best.completion != worst.completion
    return Demonstration(task, best.completion, worst.completion) if best and is_better else None


def _teacher_against_student(run: Run, task: Task, own: Candidates) -> Demonstration | None:
    """The student's first sample, whatever its reward."""
    student = own.samples[0].completion
    teacher = run.env.demonstration(task) if run.env.can_demonstrate(task) else student
    return Demonstration(task, teacher, student) if teacher != student else None


def _with_tasks(run: Run, source: str) -> list[tuple[Task, Candidates]]:
    tasks = {task.id: task for task in run.sets.train}
    return [(tasks[own.task_id], own) for own in _read(run, source)]


def _read(run: Run, stage: str) -> list[Candidates]:
    return [Candidates.model_validate_json(line) for line in whole_lines(_path(run, stage))]


def _path(run: Run, stage: str) -> Path:
    return run.folder.stage_folder(stage) / "candidates.jsonl"
