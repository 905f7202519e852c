"""The tasks of a run, which are stored in its folder so that a resumed run sees the same ones."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

from repairgym.common import InputError
from repairgym.envs.prompts.context import Retrieved
from repairgym.jobs.console import say
from repairgym.jobs.recipes.schema import TasksConfig
from repairgym.jobs.store import RunFolder, write_json
from repairgym.jobs.training.inputs.leaks import SPLIT_FILE, Report, notes_on, without_answers
from repairgym.tasks import Grader, Task, load_tasks, save_tasks
from repairgym.tasks.answers import Answers
from repairgym.tasks.making.inject import inject_bugs
from repairgym.tasks.split import split_by_date, split_tasks


@dataclass(frozen=True)
class TaskSets:
    """A run's training, held-out and benchmark tasks. `is_stored` says that they came from its folder."""

    train: list[Task]
    held_out: list[Task]
    benchmarks: dict[str, list[Task]]
    is_stored: bool = False
    validation: list[Task] = field(default_factory=list)
    leaks: Report | None = None
    """What was found of each other set's answers in the training tasks, when the split was made."""

    @property
    def all(self) -> list[Task]:
        return [*self.train, *self.validation, *(task for tasks in self.evaluated.values() for task in tasks)]

    @property
    def evaluated(self) -> dict[str | None, list[Task]]:
        """The held-out tasks, under None, and each benchmark's."""
        return dict([(None, self.held_out), *self.benchmarks.items()])

    @property
    def apart(self) -> dict[str, list[Task]]:
        """Each set whose answers training must not see, by the name that messages give it."""
        sets = {"held-out": self.held_out, "validation": self.validation}
        sets |= {f"{name} benchmark": tasks for name, tasks in self.benchmarks.items()}
        return {name: tasks for name, tasks in sets.items() if tasks}

    def screen(self, found: Retrieved) -> Retrieved:
        """Takes those answers out of the code that was retrieved for a training task."""
        return found.without(self._answers.withheld_lines(found.task, found.lines))

    @cached_property
    def _answers(self) -> Answers:
        return Answers(task for tasks in self.apart.values() for task in tasks if task.repository is not None)


def read_task_sets(config: TasksConfig, folder: RunFolder) -> TaskSets:
    """Loads the tasks. It needs no sandbox, so that a bad file is reported before anything starts."""
    if folder.training_tasks.exists():
        stored = {name: load_tasks(folder.eval_folder(name) / "tasks.jsonl") for name in config.benchmarks}
        train, held_out = load_tasks(folder.training_tasks), load_tasks(folder.eval_folder() / "tasks.jsonl")
        validation = load_tasks(folder.validation_tasks) if config.validation else []
        return TaskSets(train, held_out, stored, is_stored=True, validation=validation)
    apart = {"held_out": config.held_out, "validation": config.validation}
    given = {name: load_tasks(source) if isinstance(source, str) else [] for name, source in apart.items()}
    given = {"train": _load_training(config), **given}
    for first, second in combinations(given, 2):
        if shared := {task.family for task in given[first]} & {task.family for task in given[second]}:
            where = f"both tasks.{first} and tasks.{second}"
            raise InputError(f"{len(shared)} programs are in {where}, such as {min(shared)}")
    benchmarks = {name: load_tasks(source) for name, source in config.benchmarks.items()}
    return TaskSets(given["train"], given["held_out"], benchmarks, validation=given["validation"])


def _load_training(config: TasksConfig) -> list[Task]:
    """Divides each source's weight among its tasks."""
    if isinstance(config.train, str):
        return load_tasks(config.train)
    tasks: dict[str, Task] = {}
    is_weighted = any(each.weight for each in config.train)
    for each in config.train:
        own = load_tasks(each.source)
        scale = (each.weight or 1) / sum(task.weight for task in own) if is_weighted else 1
        if shared := next((task.id for task in own if task.id in tasks), None):
            raise InputError(f"tasks.train: {each.source} and an earlier source both have a task {shared!r}")
        tasks |= {task.id: task.model_copy(update={"weight": scale * task.weight}) for task in own}
    return list(tasks.values())


def complete_task_sets(sets: TaskSets, config: TasksConfig, grader: Grader, *, for_agent: bool = False) -> TaskSets:
    """Injects bugs if the recipe asks, splits off the held-out and validation tasks, and keeps their answers out."""
    if sets.is_stored:
        return sets
    if config.inject is not None:
        held_out = sets.held_out and _inject(sets.held_out, config.inject, grader)
        validation = sets.validation and _inject(sets.validation, config.inject, grader)
        sets = replace(sets, train=_inject(sets.train, config.inject, grader), held_out=held_out, validation=validation)
    if unbroken := [task.id for task in sets.all if task.reference and task.reference.items() <= task.files.items()]:
        raise InputError(
            f"{len(unbroken)} tasks, such as {unbroken[0]}, are the same as their reference; "
            "to put bugs in correct programs, set tasks.inject or use `repairgym tasks inject`"
        )
    if not isinstance(config.held_out, str):
        if config.held_out_since is None:
            train, held_out = split_tasks(sets.train, config.held_out, for_agent=for_agent)
        else:
            train, held_out = split_by_date(sets.train, config.held_out_since)
        sets = replace(sets, train=train, held_out=held_out)
    if isinstance(config.validation, float):
        train, validation = split_tasks(sets.train, config.validation, for_agent=for_agent)
        sets = replace(sets, train=train, validation=validation)
    train, leaks = without_answers(sets.train, sets.apart)
    for note in notes_on(leaks, has_agent=for_agent):
        say(note)
    return replace(sets, train=train, leaks=leaks)


def _inject(programs: list[Task], per_program: int, grader: Grader) -> list[Task]:
    injection = inject_bugs(programs, grader, per_program)
    if not injection.tasks:
        raise InputError(f"tasks.inject made {injection.describe()}")
    say(f"Injected bugs: {injection.describe()}")
    return injection.tasks


def store_task_sets(sets: TaskSets, folder: RunFolder) -> None:
    if not (sets.is_stored and (folder.path / SPLIT_FILE).exists()):
        write_json(
            folder.path / SPLIT_FILE, sets.leaks or without_answers(sets.train, sets.apart, may_leave_out=False)[1]
        )
    if not sets.is_stored:
        for name, tasks in sets.evaluated.items():
            save_tasks(folder.eval_folder(name) / "tasks.jsonl", tasks)
        if sets.validation:
            save_tasks(folder.validation_tasks, sets.validation)
        save_tasks(folder.training_tasks, sets.train)  # Last, because it says that the rest is there.
