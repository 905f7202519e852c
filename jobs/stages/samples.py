"""The reward models' data: several patches for each task, executed and labelled."""

import json
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal

from repairgym.actors.executor.actor import affinity
from repairgym.actors.rollout.worker import Mode, Request
from repairgym.cluster.calls import Call
from repairgym.cluster.errors import WorkDropped
from repairgym.cluster.host import Ref, fetch
from repairgym.jobs.console import progress, say
from repairgym.jobs.folders import whole_lines
from repairgym.jobs.schedule import sample_seeds
from repairgym.jobs.stages.kinds import SamplesStage
from repairgym.jobs.stages.run import Run
from repairgym.rewards.examples import TaskExamples
from repairgym.tasks.errors import InfrastructureError
from repairgym.tasks.task import Task

Part = Literal["train", "held_out"]
_BATCHES_AHEAD = 2


def sample_patches(run: Run, name: str, stage: SamplesStage) -> dict[str, Any]:
    run.sample_from(run.recipe.parent_of(name))
    run.folder.stage_folder(name).mkdir(parents=True, exist_ok=True)
    _collect(run, name, stage, "train", run.unfamiliar(stage.tasks))
    _collect(run, name, stage, "held_out", run.choose(run.fitting(run.sets.held_out), stage.held_out_tasks))
    return {part: _summarise(read_examples(run, name, part)) for part in ("train", "held_out")}


def read_examples(run: Run, stage: str, part: Part) -> list[TaskExamples]:
    return [TaskExamples.model_validate(json.loads(line)) for line in whole_lines(_path(run, stage, part))]


def _path(run: Run, stage: str, part: Part) -> Path:
    return run.folder.stage_folder(stage) / f"{part}.jsonl"


def _collect(run: Run, name: str, stage: SamplesStage, part: Part, tasks: Sequence[Task]) -> None:
    """A task that we failed on is not written, so it is tried again if the stage is."""
    done, num_dropped = {examples.task_id for examples in read_examples(run, name, part)}, 0
    waiting, measure = [task for task in tasks if task.id not in done], stage.measure in ("all", part)
    with (
        _path(run, name, part).open("a", buffering=1) as file,
        progress(f"{name}, {part}", len(tasks), len(done)) as advance,
    ):
        for task, labelled in _label(run, f"{run.recipe.seed}/{name}", stage, waiting, measure):
            try:
                file.write(json.dumps(fetch(labelled.result()).model_dump()) + "\n")
            except WorkDropped as error:
                num_dropped += 1
                if num_dropped > stage.max_dropped_share * len(tasks):
                    raise InfrastructureError(f"{num_dropped} tasks were dropped; the last because {error}") from None
                say(f"Dropped task {task.id}: {error}")
            advance("")


def _label(
    run: Run, seed: str, stage: SamplesStage, tasks: Sequence[Task], measure: bool
) -> Iterator[tuple[Task, Future[Ref]]]:
    """Sampling keeps only a little ahead of the executors, so that groups do not pile up in memory."""
    requests = [Request(task, sample_seeds(seed, 0, 0, task, stage.group_size)) for task in tasks]
    ahead = _BATCHES_AHEAD * run.recipe.rollout.workers * max(run.roles.batch_samples // stage.group_size, 1)
    pending: deque[tuple[Task, Future[Ref]]] = deque()
    for task, group in run.roles.roll_out(requests, Mode(run.env, stage.temperature, mend=True)):
        pending.append((task, run.roles.executor.submit(Call("label", (group, measure), affinity(task)))))
        if len(pending) > ahead:
            yield pending.popleft()
    yield from pending


def _summarise(examples: Sequence[TaskExamples]) -> dict[str, Any]:
    patches = [patch for own in examples for patch in own.patches]
    rules = Counter(patch.rule for patch in patches)
    return {
        "num_tasks": len(examples),
        "num_patches": len(patches),
        "statuses": dict(Counter(patch.status for patch in patches)),
        "rules": {rule: count / len(patches) for rule, count in rules.most_common()},
    }
