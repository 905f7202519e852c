"""The request that a container is sent for each run, and the outcome that it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from repairgym.tasks import Limits, TestStatus

ROOT = "/testbed"
"""The task's folder, and the working directory."""
HARNESS = "/tmp/.harness"
"""Where our own files go."""


class BuildError(Exception):
    """The candidate does not compile."""


@dataclass(frozen=True)
class Command:
    """One run, in a clean workspace. Relative paths are in the task's folder."""

    argv: tuple[str, ...] = ()
    python: Mapping[str, Any] | None = None
    """A job for a fork of the warm interpreter, in place of `argv`."""
    ask: str | None = None
    """A line for the long-lived helper that `argv` starts, in place of a run."""
    session: Literal["open", "run", "diff", "read", "close"] | None = None
    """A step of a session, whose files stay until it is closed. Only `run` runs anything."""
    frames: Callable[[], Iterable[bytes]] | None = None
    """For a session's `open`, gives the repository to write."""
    files: Mapping[str, str | None] = field(default_factory=dict)
    blobs: Mapping[str, bytes] = field(default_factory=dict)
    pristine: bool = False
    """Whether to start from a copy of the container's repository."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Environment variables. A `python` job reads only our own settings from them."""
    secret: str | None = None
    """A harness's job. It reads this and the key from descriptor 4, and erases them before the candidate runs."""
    attachment: Mapping[str, bytes] = field(default_factory=dict)
    """Pieces that the harness can read from descriptor 5. A name always stands for the same bytes."""
    stays_warm: bool = False
    """Whether it starts the warm pytest, which outlives the run and takes the place of any earlier one."""
    forked_from: "Command | None" = None
    """Makes the run a fork of the warm pytest that this command starts. `argv` runs only if that fails."""
    key: str | None = None
    """What a report must begin with, if the harness has that built in. By default a new random one."""
    only_test: str | None = None
    """The one test that it runs, if the harness reports only its end."""
    stdin: str = ""
    keep_stdout: bool = False
    """Whether to keep all of standard output. Otherwise only its tail is kept, mixed into standard error."""
    collect: tuple[str, ...] = ()
    """Glob patterns of files to bring back. For a session, the paths to `read`, or to date afresh at its `open`."""
    limits: Limits = field(default_factory=Limits)
    runtime_mb: int = 0
    """Memory for the language's runtime, on top of the limit."""
    refuse_memory: bool = False
    """Refuses an allocation beyond the limit, rather than watching what is really used."""
    deep_stack: bool = False
    """Lets the stack use all of the memory limit."""
    num_helpers: int = 0
    """Processes of our own, on top of the limit."""
    num_tests: int = 0
    """How many tests may start in this run. The limits are renewed for each."""


class FileStatus(NamedTuple):
    """What a listing of a working copy says of a file or an empty folder."""

    mode: int
    size: int
    stamp: str
    """It changes whenever the file does."""
    target: str
    """Where it points, if it is a link."""


class Entry(NamedTuple):
    """A path of a working copy, with its status when the session was opened and now."""

    path: str
    before: FileStatus | None
    now: FileStatus | None


@dataclass(frozen=True)
class Outcome:
    """How a command ended, and what it printed, reported and wrote."""

    exit_code: int | None = None
    """Negative for a signal, and None when stopped at a limit."""
    limit: TestStatus | None = None
    seconds: float = 0.0
    """The time since the last test began."""
    was_starved: bool = False
    """It timed out on a machine that kept it waiting for a core."""
    stdout: str = ""
    stderr: str = ""
    reports: list[dict[str, Any]] = field(default_factory=list)
    collected: Mapping[str, bytes] = field(default_factory=dict)
    entries: Sequence[Entry] = ()
    """For a session's `diff`, the paths that may have changed, and each `.gitignore`."""
    bytes_added: int = 0
    """How much a session's files have grown since it was opened."""


def after_build(script: str, argv: tuple[str, ...]) -> tuple[str, ...]:
    """Runs a build before a program. It prints to standard error, and does not get the harness's descriptors."""
    return ("bash", "-c", f'(\n{script}\n) >&2 3>&- 4>&-\nexec "$@"', "bash", *argv) if script else argv
