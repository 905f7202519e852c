"""Gets tasks ready as they are needed: their environments on the nodes that test, and the code for their prompts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from repairgym.cluster.errors import WorkDropped
from repairgym.common import InfrastructureError, InputError
from repairgym.envs import CountTokens, Env, EnvConfig, hides_the_repair
from repairgym.envs.context import Retrieved, retrieve
from repairgym.envs.suspects import locate
from repairgym.jobs.console import progress, say
from repairgym.sandbox import LocalGrader, Sandbox, environment_key
from repairgym.tasks import Task

_MAX_CHARS_PER_TOKEN = 12
"""No more code than this could fit in a prompt, so no more is sent to the driver."""
_MAX_AHEAD = 128


class Preparer:
    """Prepares one set of tasks. A task that cannot be prepared is reported once, and is then left out."""

    def __init__(self, sandbox: Sandbox, env: Env | None = None, count_tokens: CountTokens | None = None) -> None:
        """Without an `env`, only the environments are prepared."""
        self._sandbox, self._env = sandbox, env
        self._fits: Callable[[Task], bool] = (
            partial(env.fits, count_tokens=count_tokens) if env and count_tokens else bool
        )
        self._started: dict[str, Callable[[], Retrieved | str | None]] = {}
        self.shown: dict[str, Task] = {}
        """The tasks whose code has been chosen, by id."""
        self.left_out: dict[str, str] = {}
        """The cause for each task that could not be prepared."""
        self.too_long: set[str] = set()
        """Those of `shown` whose prompts do not fit, even with the least code."""

    def needs_code(self, task: Task) -> bool:
        return bool(self._env and self._env.shows_code) and task.repository is not None and task.context is None

    def prefetch(self, tasks: Sequence[Task], num_in_use: int = 0) -> None:
        """Starts on as many of these tasks as the disk has room for, beside those that are in use."""
        for task in tasks[: self._count_fitting(tasks, lambda capacity: capacity - num_in_use)][:_MAX_AHEAD]:
            self._start(task)

    def ready(self, tasks: Sequence[Task]) -> list[Task]:
        """Prepares tasks side by side, and returns those for which that succeeded."""
        return list(filter(None, self._each(tasks)))

    def windows(self, tasks: Sequence[Task], title: str) -> Iterator[list[Task]]:
        """Yields the tasks in order and ready, as many at a time as fill half the disk, while the next are prepared."""
        rest = list(tasks)
        while rest:
            size = max(self._count_fitting(rest, lambda capacity: capacity // 2), 1)
            window, rest, ready = rest[:size], rest[size:], []
            if any(task.has_environment for task in window):
                with progress(f"{title}, preparing", len(tasks), len(tasks) - len(rest) - size) as advance:
                    for task in self._each(window):
                        ready.append(task)
                        advance(f"{len(self.left_out)} left out" * bool(self.left_out))
                self.prefetch(rest[:size], size)
            yield list(filter(None, ready or window))

    def with_code(self, tasks: Sequence[Task], title: str) -> list[Task]:
        """The tasks with their prompts' code. One that needs none is not prepared."""
        for _ in self.windows([task for task in tasks if self.needs_code(self.shown.get(task.id, task))], title):
            pass
        return [self.shown.get(task.id, task) for task in tasks if task.id not in self.left_out]

    def report_hidden_repairs(self) -> None:
        if self._env and (count := sum(map(hides_the_repair, self.shown.values()))):
            remedy = "a higher `max_prompt_tokens`" + " or `oracle` retrieval" * (
                self._env.config.retrieval != "oracle"
            )
            say(
                f"{count} of {len(self.shown)} prompts lack code that their reference changes; {remedy} would show more"
            )

    def raise_unless_any(self, tasks: Sequence[Task]) -> None:
        if not tasks and self.left_out:
            task_id, cause = next(iter(self.left_out.items()))
            raise InfrastructureError(f"none of the tasks could be prepared; for {task_id}, {cause}")

    def _count_fitting(self, tasks: Sequence[Task], room: Callable[[int], int]) -> int:
        """How many of the first tasks have environments that fit in this part of the capacity."""
        if not any(task.has_environment for task in tasks) or (capacity := self._sandbox.capacity()) is None:
            return len(tasks)
        keys = set()
        for number, task in enumerate(tasks):
            keys |= {environment_key(task)} if task.has_environment else set()
            if len(keys) > room(capacity):
                return number
        return len(tasks)

    def _each(self, tasks: Sequence[Task]) -> Iterator[Task | None]:
        for task in tasks[:_MAX_AHEAD]:
            self._start(task)
        for number, task in enumerate(tasks):
            for later in tasks[number + _MAX_AHEAD :][:1]:
                self._start(later)
            yield self._finish(task)

    def _start(self, task: Task) -> None:
        if task.has_environment and task.id not in self._started and task.id not in self.left_out:
            config = self._env.config if self._env and self.needs_code(self.shown.get(task.id, task)) else None
            self._started[task.id] = self._sandbox.inspect(_prepare, task, config)

    def _finish(self, task: Task) -> Task | None:
        if (wait := self._started.pop(task.id, None)) is not None:
            try:
                found = wait()
            except WorkDropped as error:
                found = str(error)
            if isinstance(found, str):
                self.left_out[task.id] = found
                say(f"Left out task {task.id}: {found}")
            elif found is not None:
                self.shown[task.id] = found.fill(self._fits)
                self.too_long.update([task.id] * (not self._fits(self.shown[task.id])))
        return None if task.id in self.left_out else self.shown.get(task.id, task)


def _prepare(sandbox: LocalGrader, task: Task, config: EnvConfig | None) -> Retrieved | str | None:
    """Runs where the tests do. Returns the code for a prompt if a `config` asks for it, or else what went wrong."""
    try:
        tree = sandbox.tree_of(task)
        if config is None:
            return None
        if config.retrieval == "tests" and not task.suspects:
            task = task.model_copy(update={"suspects": locate(sandbox, task)})
        return retrieve(task, tree, config.retrieval, max_chars=_MAX_CHARS_PER_TOKEN * config.max_prompt_tokens)
    except (InfrastructureError, InputError) as error:
        return str(error)
