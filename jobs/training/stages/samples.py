"""The `samples` stage, which makes the reward models' data: several patches for each task, tested and labelled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

from repairgym.actors import Executor, GroupRequest
from repairgym.actors.executor.actor import affinity
from repairgym.cluster.errors import WorkDropped
from repairgym.cluster.pools.calls import Call, fetch, when_ready
from repairgym.common import InfrastructureError, read_rows
from repairgym.envs import sample_seeds
from repairgym.jobs.console import say
from repairgym.jobs.recipes.stages import SamplesStage
from repairgym.jobs.store import Row, RunFolder
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.rewards import TaskExamples
from repairgym.tasks import Task

Part = Literal["train", "held_out"]


class SamplesRunner(StageRunner[SamplesStage]):
    """Samples and labels patches for training tasks, and for the held-out tasks that judge the reward models."""

    def run(self) -> dict[str, Any]:
        self.workers.sample_from(self.start_model)
        data = self.data
        held_out = data.choose(data.ready(data.sets.held_out, self.name, held_out=True), self.stage.held_out_tasks)
        train = data.ready(data.choose_unseen(self.stage.tasks), self.name)
        parts: dict[Part, list[Task]] = {"train": train, "held_out": held_out}
        for part, tasks in parts.items():
            label = partial(self._label, self.stage.measure in ("all", part), self.stage.max_dropped_share * len(tasks))
            self.folder.rows(self.name, part).fill(f"{self.name}, {part}", {task.id: task for task in tasks}, label)
        return {part: _summarise(read_examples(self.folder, self.name, part)) for part in parts}

    def _label(self, measure: bool, max_dropped: float, tasks: list[Task]) -> Iterator[Row]:
        """Yields each task's labelled patches. A dropped task gets no row, so a resumed stage tries it again."""
        workers, size, num_dropped = self.workers, self.stage.group_size, 0
        requests = [GroupRequest(task, sample_seeds(self.seed, 0, 0, task, size)) for task in tasks]
        labelled = (
            (task, workers.executor.submit(Call(Executor.label, when_ready(group), measure), affinity(task)))
            for task, group in workers.sample(requests, self.data.env.fresh(lenient=True), self.stage.temperature)
        )
        for task, examples in workers.read_ahead(labelled, size):
            try:
                yield fetch(examples.result()).model_dump()
            except WorkDropped as error:
                num_dropped += 1
                if num_dropped > max_dropped:
                    raise InfrastructureError(f"{num_dropped} tasks were dropped; the last because {error}") from None
                say(f"Dropped task {task.id}: {error}")


def read_examples(folder: RunFolder, stage: str, part: Part) -> list[TaskExamples]:
    return list(map(TaskExamples.model_validate, folder.rows(stage, part).values()))


def read_audited(folder: RunFolder, stage: str) -> list[TaskExamples]:
    """The groups that an RL stage's audit tested and kept."""
    rows = (row.fields for row in read_rows(folder.audit)) if folder.audit.exists() else ()
    return [TaskExamples(task_id=row["task_id"], patches=row["patches"]) for row in rows if row["stage"] == stage]


def _summarise(examples: Sequence[TaskExamples]) -> dict[str, Any]:
    patches = [patch for own in examples for patch in own.patches]
    rules = Counter(patch.rule for patch in patches)
    return {
        "num_tasks": len(examples),
        "num_patches": len(patches),
        "statuses": dict(Counter(patch.status for patch in patches)),
        "rules": {rule: count / len(patches) for rule, count in rules.most_common()},
    }
