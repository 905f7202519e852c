"""Gets tasks ready as they are needed: their environments on the nodes that test, and the code for their prompts."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from repairgym.cluster.errors import WorkDropped
from repairgym.common import InfrastructureError, InputError
from repairgym.envs import CountTokens, Env, EnvConfig, hides_the_repair
from repairgym.envs.prompts.context import Retrieved, retrieve
from repairgym.envs.prompts.suspects import locate
from repairgym.jobs.console import Advance, progress, say
from repairgym.sandbox import LocalGrader, RateLimited, Sandbox, environment_key
from repairgym.tasks import Task

_MAX_CHARS_PER_TOKEN = 12
"""No more code than this could fit in a prompt, so no more is sent to the driver."""
_MAX_AHEAD = 128
_LEAST_EVIDENCE, _NUM_LATEST = 50, 100
"""A set is judged on no fewer tasks than the first, unless it is smaller. Training is judged on its latest tasks."""
_NUM_CAUSES = 3


@dataclass(frozen=True)
class NeededSet:
    """A set of tasks that a run cannot do without most of."""

    name: str
    size: int
    is_scored: bool = True
    """Whether a task that is left out counts as not passed. A failure of ours must then leave none out."""


class Preparer:
    """Prepares one set of tasks. A task that cannot be prepared is reported once, and tried again at each use."""

    def __init__(
        self,
        sandbox: Sandbox,
        env: Env | None = None,
        count_tokens: CountTokens | None = None,
        needed: NeededSet | None = None,
        screen: Callable[[Retrieved], Retrieved] = lambda found: found,
    ) -> None:
        """Without an `env`, only the environments are prepared. It raises if most of a `needed` set is left out.

        `screen` takes from a prompt's code what the prompt must not show.
        """
        self.sandbox, self._env, self._needed, self._screen = sandbox, env, needed, screen
        self._latest: deque[str] = deque(maxlen=_NUM_LATEST)
        self._fits: Callable[[Task], bool] = (
            partial(env.fits, count_tokens=count_tokens) if env and count_tokens else bool
        )
        self._started: dict[str, Callable[[], Retrieved | RateLimited | str | None]] = {}
        self._unused_on_full_disk: set[str] = set()
        self.shown: dict[str, Task] = {}
        """The tasks whose code has been chosen, by id."""
        self.left_out: dict[str, str] = {}
        """The cause for each task that could not be prepared when it was last tried."""
        self.too_long: set[str] = set()
        """Those of `shown` whose prompts do not fit, even with the least code."""

    def needs_code(self, task: Task) -> bool:
        return bool(self._env and self._env.shows_code) and task.repository is not None and task.context is None

    def lacking_code(self, tasks: Sequence[Task]) -> list[Task]:
        return [task for task in tasks if self.needs_code(self.shown.get(task.id, task))]

    def prefetch(self, tasks: Sequence[Task], num_in_use: int = 0) -> None:
        """Starts on as many of these tasks as the disk has room for, beside those that are in use."""
        for task in tasks[: self._count_fitting(tasks, lambda capacity: capacity - num_in_use)][:_MAX_AHEAD]:
            self._start(task)

    def ready(self, tasks: Sequence[Task]) -> list[Task]:
        """Prepares tasks side by side, and returns those for which that succeeded."""
        ready = self._each(tasks)
        self._latest.extend(task.id for task in tasks)
        self._raise_if_most_are_missing(self._latest)
        return ready

    def can_prepare(self, task: Task) -> bool:
        """Prepares a task once more, and leaves it out if that fails."""
        return bool(self._each([task]))

    def fill_disk(self, tasks: Sequence[Task], title: str, held: set[Hashable]) -> bool:
        """Prepares the first of the tasks, until one more might evict an environment. Returns whether all had room.

        `held` has the keys of the environments that are to stay, and those of these tasks are added to it.
        """
        rest = [task for task in tasks if task.has_environment]
        with progress(f"{title}, preparing", len(rest)) as advance:
            while size := self._count_fitting(rest, lambda capacity: capacity, held):
                held.update(map(environment_key, self._each(rest[:size], advance)))
                rest = rest[size:]
        untried = {task.id for task in rest}
        tried = [task.id for task in tasks if task.id not in untried]
        self._raise_if_most_are_missing(tried)
        if rest:
            self._unused_on_full_disk.update(set(tried) - self.left_out.keys())
        return not rest

    def windows(self, tasks: Sequence[Task], title: str) -> Iterator[list[Task]]:
        """Yields the tasks in order and ready, as many at a time as fill half the disk, while the next are prepared."""
        rest = list(tasks)
        while rest:
            size = max(self._count_fitting(rest, lambda capacity: capacity // 2), 1)
            window, rest = rest[:size], rest[size:]
            if any(task.has_environment for task in window):
                with progress(f"{title}, preparing", len(tasks), len(tasks) - len(rest) - size) as advance:
                    window = self._each(window, advance)
                self.prefetch(rest[:size], size)
            yield window
        self._raise_if_most_are_missing([task.id for task in tasks])

    def with_code(self, tasks: Sequence[Task], title: str) -> list[Task]:
        """The tasks with their prompts' code. One that needs none is not prepared."""
        for _ in self.windows(self.lacking_code(tasks), title):
            pass
        return self._usable(tasks)

    def leave_out(self, task: Task, cause: str) -> None:
        if task.id not in self.left_out:
            say(f"Left out task {task.id}: {cause}")
        self.left_out[task.id] = cause
        if self._needed is not None:
            self._raise_if_most_are_missing(self.left_out, out_of=self._needed.size)

    def report_hidden_repairs(self) -> None:
        count = sum(map(hides_the_repair, self.shown.values()))
        if self._env is None or not count:
            return
        remedy = "a higher `max_prompt_tokens`"
        if self._env.config.retrieval != "oracle":
            remedy += " or `oracle` retrieval"
        say(f"{count} of {len(self.shown)} prompts lack code that their reference changes; {remedy} would show more")

    def raise_unless_any(self, tasks: Sequence[Task]) -> None:
        if not tasks and self.left_out:
            task_id, cause = next(iter(self.left_out.items()))
            raise InfrastructureError(f"none of the tasks could be prepared; for {task_id}, {cause}")

    def _raise_if_most_are_missing(self, task_ids: Collection[str], out_of: int | None = None) -> None:
        """Judges these tasks, or else the `out_of` that they are among."""
        if self._needed is None:
            return
        missing = {task_id: self.left_out[task_id] for task_id in task_ids if task_id in self.left_out}
        total = out_of or len(set(task_ids))
        if 2 * len(missing) > max(total, min(self._needed.size, _LEAST_EVIDENCE)):
            raise InfrastructureError(
                f"{len(missing)} of {total} {self._needed.name} tasks could not be prepared, which is too many to go "
                f"on without:\n{_describe_causes(missing)}\nMend that and run the same command again: it keeps what is "
                "prepared, and tries the rest once more. Or write the tasks that work to a file with `repairgym tasks "
                "prepare TASKS --out FILE`, and start a new run on those"
            )

    def _count_fitting(self, tasks: Sequence[Task], room: Callable[[int], int], held: Collection[Hashable] = ()) -> int:
        """How many of the first tasks have environments that fit in this part of the capacity, beside those `held`."""
        capacity = self.sandbox.capacity() if any(task.has_environment for task in tasks) else None
        if capacity is None:
            return len(tasks)
        keys = set(held)
        for number, task in enumerate(tasks):
            if task.has_environment:
                keys.add(environment_key(task))
            if len(keys) > room(capacity):
                return number
        return len(tasks)

    def _each(self, tasks: Sequence[Task], advance: Advance = lambda note: None) -> list[Task]:
        """Those of the tasks that can be prepared, with their code."""
        for task in tasks[:_MAX_AHEAD]:
            self._start(task)
        for number, task in enumerate(tasks):
            if number + _MAX_AHEAD < len(tasks):
                self._start(tasks[number + _MAX_AHEAD])
            self._finish(task)
            advance(f"{len(self.left_out)} left out" if self.left_out else "")
        return self._usable(tasks)

    def _usable(self, tasks: Sequence[Task]) -> list[Task]:
        return [self.shown.get(task.id, task) for task in tasks if task.id not in self.left_out]

    def _start(self, task: Task) -> None:
        if task.id in self._unused_on_full_disk:
            # It is the next to be evicted, so it must count as used before a later task's environment is fetched.
            self._unused_on_full_disk.remove(task.id)
            with suppress(WorkDropped):
                self.sandbox.inspect(_prepare, task, None)()
        if task.has_environment and task.id not in self._started:
            config = self._env.config if self._env and self.needs_code(self.shown.get(task.id, task)) else None
            self._started[task.id] = self.sandbox.inspect(_prepare, task, config)

    def _finish(self, task: Task) -> None:
        wait = self._started.pop(task.id, None)
        if wait is not None:
            try:
                found = wait()
            except WorkDropped as error:
                if self._needed is not None and self._needed.is_scored:
                    problem = f"the executors failed while they prepared {self._needed.name} task {task.id}: {error}"
                    raise InfrastructureError(f"{problem}\nRun the same command again to go on") from None
                found = str(error)
            if isinstance(found, RateLimited):
                raise found
            if isinstance(found, str):
                self.leave_out(task, found)
            elif self.left_out.pop(task.id, None) is not None:
                say(f"Task {task.id} has now been prepared")
            if isinstance(found, Retrieved):
                self.shown[task.id] = self._screen(found).fill(self._fits)
                if not self._fits(self.shown[task.id]):
                    self.too_long.add(task.id)


def count_located_by_tests(tasks: Sequence[Task], env: Env) -> int:
    """For how many of the tasks the failing tests, which a policy cannot see, chose the code in the prompt."""
    if not env.shows_code or env.config.retrieval == "oracle":
        return 0
    return sum(bool(task.repository and task.suspects) for task in tasks)


def _describe_causes(causes: dict[str, str]) -> str:
    """The commonest kinds of cause, each with an example. Those of one kind differ only in names and numbers."""
    kinds = defaultdict(list)
    for task_id, cause in causes.items():
        kinds[re.sub(r"\S*[\d/]\S*", "", cause)].append(task_id)
    commonest = sorted(kinds.values(), key=len, reverse=True)[:_NUM_CAUSES]
    return "\n".join(f"  {len(ids)} like {ids[0]}: {' '.join(causes[ids[0]].split())[:400]}" for ids in commonest)


def _prepare(sandbox: LocalGrader, task: Task, config: EnvConfig | None) -> Retrieved | RateLimited | str | None:
    """Runs where the tests do. Returns the code for a prompt if a `config` asks for it, or else what went wrong."""
    try:
        tree = sandbox.tree_of(task)
        if config is None:
            return None
        if config.retrieval == "tests" and not task.suspects:
            task = task.model_copy(update={"suspects": locate(sandbox, task)})
        return retrieve(task, tree, config.retrieval, max_chars=_MAX_CHARS_PER_TOKEN * config.max_prompt_tokens)
    except RateLimited as error:
        return error  # A pool would try again a call that raised it.
    except (InfrastructureError, InputError) as error:
        return str(error)
