"""Sessions: working copies that keep their files from one command to the next, for agents to work in."""

import posixpath
import re
import shlex
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial

from pydantic import Field

from repairgym.common import InputError
from repairgym.common.limits import usable_cores
from repairgym.common.schema import Record
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.command import ROOT, Command, Outcome
from repairgym.sandbox.containers.container import PRISTINE, Container, ContainerError, ContainerSpec
from repairgym.sandbox.containers.session_files import repository_frames
from repairgym.sandbox.containers.slot import start_container
from repairgym.sandbox.environments.prepared import Environments
from repairgym.sandbox.environments.tree import ChangedTree
from repairgym.sandbox.grading.pytest_guard import SITE
from repairgym.sandbox.sessions import session_pytest
from repairgym.sandbox.sessions.changes import ChangeTracker, Work
from repairgym.sandbox.sessions.held_back import without_held_back
from repairgym.sandbox.sessions.ignoring import CACHES
from repairgym.tasks import Patch, PatchError, PytestTests, read_diff
from repairgym.tasks.projects.runners import MAX_COMMAND_MODULES, command_variables, is_command_module
from repairgym.tasks.task import HarborTests, Limits, SuiteTests, Task
from repairgym.tasks.verdict import Grader, Submission, TestStatus, Verdict

MAX_COMMAND_BYTES = 100_000
"""Linux refuses an argument above 128 kB."""
_LIMITS = {"timeout": "out of time", "out_of_memory": "out of memory", "output_limit": "too much output or disk"}
_STRAY_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")
"""The other surrogates stand for bytes that are not UTF-8."""
_START_GIT = f"""git config --global safe.directory "$PWD" && git init -q && mkdir -p .git/info &&
git config user.name agent && git config user.email agent@localhost &&
printf '%s\\n' {" ".join(CACHES)} >>.git/info/exclude && git add -A && git commit -qm start"""
"""The folder belongs to another user than the commands, which git refuses unless it is told that the folder is safe."""


class SessionLimits(Record):
    """What one command of a session may use, and what all of them may use together."""

    command_seconds: float = Field(default=60, gt=0, le=7200)
    """A command is stopped after this long."""
    max_seconds: float = Field(default=1800, gt=0)
    """The session is spent once its commands have run for this long in all. Waiting for the policy does not count."""
    memory_mb: int = Field(default=4096, ge=64)
    """A command is stopped when its processes use more memory than this."""
    disk_mb: int = Field(default=256, ge=1)
    """The session is spent once its commands have added this much to its files."""
    max_output_chars: int = Field(default=10_000, ge=100)
    """Longer output is cut down to its beginning and its end."""


@dataclass(frozen=True)
class CommandResult:
    """What a command printed to standard output and standard error, and how it ended."""

    output: str
    exit_code: int | None
    """None if it was stopped at a limit."""
    limit: TestStatus | None = None

    def describe(self) -> str:
        """The output, with a last line that says how the command ended unless it succeeded."""
        output = self.output.rstrip()
        if self.exit_code == 0:
            return output or "[no output]"
        ending = f"[stopped: {_LIMITS[self.limit]}]" if self.limit else f"[exit status {self.exit_code}]"
        return f"{output}\n{ending}" if output else ending


class Session:
    """A task's working copy in a container of its own. It runs one command at a time.

    Each command gets a new shell, and its processes end with it, so an idle session uses no processor time. A method
    raises ContainerError if the container has died, which is never the commands' doing.
    """

    def __init__(self, task: Task, limits: SessionLimits, sessions: "Sessions") -> None:
        self.task, self.limits, self._sessions = task, limits, sessions
        prepared = sessions.environments.prepare(task)
        self._seconds_used, self._bytes_added, self._lock = 0.0, 0, threading.RLock()
        hidden = without_held_back(task, task.sources(prepared.tree))
        self.sources = ChangedTree(task.sources(prepared.tree), hidden)
        self._spec = prepared.session or prepared.environment
        files, base = {**prepared.files, **task.files, **hidden}, prepared.base

        def is_tracked(path: str) -> bool:
            return path in files or (base is not None and base.is_tracked(path))

        own = weakref.proxy(self)  # A cycle would keep the environment from being evicted.
        self._tracker = ChangeTracker(lambda command: own._send(command), self.sources, is_tracked, hidden)
        opening = Command(session="open", files=files)
        if task.repository is not None and task.repository.writable:
            bounds = Limits(memory_mb=limits.memory_mb, processes=task.limits.processes)
            gone = (*task.repository.hidden, *prepared.hidden.parts)
            opening = replace(opening, argv=gone, collect=prepared.hidden.touched, limits=bounds)
        elif base is not None:
            parts = {path.removeprefix(f"{PRISTINE}/").rstrip("/") for path in prepared.hidden.parts}
            opening = Command(session="open", frames=partial(repository_frames, base.root, files, is_tracked, parts))
        warm_up = None
        self._python_path = f"{ROOT}:{ROOT}/src"  # The working copy must win over any installed version of the project.
        if session_pytest.uses_pytest(task):
            warm_up = session_pytest.warm_up_command(task, sessions.config, prepared)
            opening = replace(opening, files=session_pytest.shell_files(warm_up is not None))
            self._python_path = f"{SITE}:{self._python_path}"
        self._container: Container | None
        try:
            self._container, opened = sessions.borrow(self._spec, opening, warm_up)
        except PatchError as error:
            raise InputError(f"task {task.id}: {error}") from None
        self._shell = opened.stdout
        is_plain = task.repository is None and not self._spec.writable_folder
        self._known = {path: text for path, text in task.files.items() if path not in hidden} if is_plain else {}
        """The task's own files, until a command runs. So far they can be read and replaced without a process."""

    @property
    def spent(self) -> str | None:
        """The name of the limit for the whole session that its commands have reached, if any."""
        if self._bytes_added > self.limits.disk_mb << 20:
            return "disk_mb"
        return "max_seconds" if self._seconds_used >= self.limits.max_seconds else None

    def run(
        self,
        command: str,
        *,
        folder: str = "",
        env: Mapping[str, str] | None = None,
        stdin: str = "",
        seconds: float | None = None,
        plain: bool = False,
    ) -> CommandResult:
        """Runs a shell command in the task's folder. `seconds` replaces `command_seconds`.

        A `plain` command's output is not clipped. It gets none of the task's settings, which could add to its output.
        """
        if not plain:  # A plain command only reads.
            self._record(command, folder, env or {}, stdin, seconds or self.limits.command_seconds)
        command = f"cd {shlex.quote(folder)} || exit; {command}" if folder else command
        if len(command.encode(errors="replace")) > MAX_COMMAND_BYTES or "\0" in command:
            return CommandResult(f"A command may have at most {MAX_COMMAND_BYTES} bytes, and no null byte.", 126)
        tests, limits, self._known = self.task.tests, self.limits, {}
        start = f"export PYTHONPATH={self._python_path}${{PYTHONPATH:+:$PYTHONPATH}}; "
        start = "" if self._spec.writable_folder else start
        if not plain and isinstance(tests, PytestTests) and tests.activate:
            start = f"{tests.activate}\n{start}"
        left = min(seconds or limits.command_seconds, max(limits.max_seconds - self._seconds_used, 0.1), 7200)
        bounds = Limits(cpu_seconds=7200, wall_seconds=left, memory_mb=limits.memory_mb, disk_mb=limits.disk_mb)
        request = Command((self._shell, "-c", _valid(start + command)), session="run", keep_stdout=True, limits=bounds)
        env = {**({} if plain else self._variables), **(env or {})}
        with self._sessions.cores:
            outcome = self._send(replace(request, stdin=_STRAY_SURROGATE.sub("?", stdin), env=env))
        self._seconds_used, self._bytes_added = self._seconds_used + outcome.seconds, outcome.bytes_added
        output = outcome.stdout if plain else clipped(outcome.stdout, limits.max_output_chars)
        return CommandResult(output, None if outcome.limit else outcome.exit_code, outcome.limit)

    def start_git(self) -> None:
        """Makes the working copy a git repository with one commit, if the container has git. Agents use `git diff`."""
        self.run(_START_GIT)
        self._seconds_used = 0.0

    def read(self, path: str) -> str:
        """A file's text. Bytes that are not UTF-8 survive being written back. Raises OSError."""
        if self._container is not None and (text := self._known.get(path)) is not None:
            return text
        return self._checked(self.run(f"cat -- {shlex.quote(path)}", plain=True))

    def write(self, path: str, text: str) -> None:
        """Writes a file, and makes its folder if need be. Raises OSError."""
        with self._lock:
            if path in self._known and len(text) < MAX_COMMAND_BYTES and text == _valid(text):
                self._bytes_added = self._send(Command(session="read", files={path: text})).bytes_added
                self._known[path] = text
                return
        folder = shlex.quote(posixpath.dirname(path) or ".")
        self._checked(self.run(f"mkdir -p -- {folder} && cat > {shlex.quote(path)}", stdin=text))

    def work(self) -> Work:
        """How the working copy differs from the task's code, less what git ignores."""
        with self._lock:
            return self._tracker.work()

    def diff(self) -> str:
        """The changes as a unified diff. It is all that is graded, and in another container."""
        return self.work().diff

    def grade(self, task: Task) -> Verdict:
        """Runs another task's tests on the diff, in a clean container. Its time counts as a command's."""
        [verdict] = self._sessions.grader.grade([Submission(task, read_diff(self.diff()))])
        self._seconds_used += sum(test.seconds for test in verdict.tests)
        return verdict.or_raise(task)

    @cached_property
    def unrepaired(self) -> Verdict:
        """The verdict of the task's own code."""
        [verdict] = self._sessions.grader.grade([Submission(self.task, Patch())])
        return verdict.or_raise(self.task)

    def close(self) -> None:
        with self._lock:
            container, self._container = self._container, None
        if container is not None:
            self._sessions.give_back(self._spec, container)

    @cached_property
    def _variables(self) -> Mapping[str, str]:
        """The tests' variables. Those that list test modules name only what is in the working copy."""
        if not isinstance(tests := self.task.tests, SuiteTests) or isinstance(tests, HarborTests):
            return {}
        named = tests.env.get("TEST_FILES", "").split()
        if "TEST_NAMES" not in tests.env or all(path in self.sources for path in named):
            return tests.env
        visible = [path for path in named if path in self.sources] or sorted(filter(is_command_module, self.sources))
        return tests.env | command_variables(visible[:MAX_COMMAND_MODULES])

    def _record(self, command: str, folder: str, env: Mapping[str, str], stdin: str, seconds: float) -> None:
        """Notes a command that is about to run, in a session whose work is its commands."""

    def _send(self, command: Command) -> Outcome:
        with self._lock:
            if self._container is None:
                raise ContainerError("the session is closed")
            try:
                return self._container.run(command)
            except ContainerError:
                self._container.is_clean = False
                self.close()
                raise

    def _checked(self, result: CommandResult) -> str:
        if result.exit_code != 0:
            raise OSError(f"it passed a limit: {result.limit}" if result.limit else _valid(result.output).strip()[:500])
        return result.output


class Sessions:
    """Opens sessions, and keeps the containers of closed ones warm for the next. Threads may share it.

    Its containers never grade, and its commands do not take grading's slots.
    """

    def __init__(self, config: SandboxConfig, environments: Environments, grader: Grader) -> None:
        self.environments, self.grader, self.config = environments, grader, config
        num_cores = config.slots or usable_cores()
        self.cores = threading.Semaphore(num_cores)
        self._starters = ThreadPoolExecutor(num_cores, "session")  # bubblewrap ends with the thread that started it.
        self._lock, self._is_closed = threading.Lock(), False
        self._idle: list[tuple[ContainerSpec, Container]] = []
        self._busy: set[Container] = set()

    def __len__(self) -> int:
        """How many are open."""
        return len(self._busy)

    def borrow(self, spec: ContainerSpec, opening: Command, warm_up: Command | None) -> tuple[Container, Outcome]:
        """Lays out a working copy. A warm container that has died meanwhile is passed over."""
        while True:
            with self._lock:
                at = next((at for at, (own, _) in enumerate(self._idle) if own == spec), None)
                warm = None if at is None else self._idle.pop(at)[1]
            container = warm or self._starters.submit(start_container, self.config, spec).result()
            with self._lock:
                self._busy.add(container)
            try:
                if warm_up is not None:  # Now, while nothing of an agent's is there to have a part in it.
                    container.keep_warm(warm_up)
                return container, container.run(opening)
            except BaseException as error:
                container.is_clean = False
                self.give_back(spec, container)
                if warm is None or not isinstance(error, ContainerError):
                    raise

    def give_back(self, spec: ContainerSpec, container: Container) -> None:
        """Wipes a container. It is ended if that fails, and so is the oldest of too many idle ones."""
        try:
            is_clean = container.is_clean and not self._is_closed and bool(container.run(Command(session="close")))
        except ContainerError:
            is_clean = False
        with self._lock:
            self._busy.discard(container)
            ending = []
            if is_clean and container.is_clean and not self._is_closed:
                self._idle.append((spec, container))
            else:
                ending.append(container)
            while self._idle and len(self._idle) + len(self._busy) > self.config.sessions:
                ending.append(self._idle.pop(0)[1])
        for each in ending:
            each.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed, ending, self._idle = True, [*(each for _, each in self._idle), *self._busy], []
        for container in ending:
            container.close()
        self._starters.shutdown(cancel_futures=True)


def clipped(text: str, limit: int) -> str:
    """The text's beginning and end, with a question mark for each byte that is not UTF-8."""
    text = _valid(text)
    if len(text) <= limit + 40:  # Text that has been clipped is not clipped again.
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit // 2 * 2} characters left out]\n{text[-(limit // 2) :]}"


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()
