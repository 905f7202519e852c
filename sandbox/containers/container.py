"""Containers, and the connection to the warm runner that most of them hold."""

import base64
import errno
import json
import secrets
import select
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import accumulate, chain
from pathlib import Path
from typing import IO, Any

from repairgym.common import InfrastructureError, reraise
from repairgym.sandbox.containers.command import Command, Entry, FileStatus, Outcome
from repairgym.sandbox.containers.session_files import tree_frames
from repairgym.tasks import PatchError, mode_of

PRISTINE = "/pristine"
"""Where a repository's files are mounted, read-only. Each run works on a copy."""
ENVIRONMENT = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_GUEST_MODULES = """evidence confinement integrity plain interpreter callee tester trees clean_copy workspace
    working_copy supervisor warm_process runner""".split()  # noqa: SIM905
_GRACE_SECONDS = 60
_PIECE_BYTES = 1 << 18
_LONGEST_RUN_SECONDS = 36000


class ContainerError(InfrastructureError):
    """The container died or stopped answering. It says nothing about the candidate."""


@dataclass(frozen=True)
class Mount:
    """A host folder that the container sees, read-only."""

    source: Path
    target: str


@dataclass(frozen=True)
class ContainerSpec:
    """What a container holds besides the toolchains. Tasks with equal specs share containers."""

    image: str | None = None
    mounts: tuple[Mount, ...] = ()
    bin_folders: tuple[str, ...] = ()
    """Folders to put at the front of PATH."""
    writable_folder: str | None = None
    """If set, commands run as root in a new container of the image, where the code is in this folder."""
    starts_in_folder: bool = True
    tokens: tuple[str, ...] = ()
    """They change when a tree or an image is prepared again, so that no container keeps the evicted one."""
    variables: tuple[tuple[str, str], ...] = ()
    """Further environment variables, each with its value."""
    private_tree: Path | None = None
    """A repository that is not mounted, but sent to the runner, so that a run sees only its own copy."""

    @property
    def tree(self) -> Path | None:
        """The host's folder with the repository that each run gets a copy of."""
        return self.private_tree or next((mount.source for mount in self.mounts if mount.target == PRISTINE), None)


@cache
def guest_source(name: str) -> str:
    """The text of a guest file, in whichever folder it lies. A container gets them all side by side."""
    guest = files("repairgym.sandbox.guest")
    [path] = [folder / name for folder in (guest, guest / "plugins", guest / "warm") if (folder / name).is_file()]
    return path.read_text()


class Container(ABC):
    """An isolated place that runs one command at a time."""

    is_clean = True
    kept_bytes = 0
    """About how much memory it holds between runs, in a copy of its repository and in the warm pytest."""

    @abstractmethod
    def run(self, command: Command) -> Outcome: ...

    def keep_warm(self, command: Command) -> bool:
        """Starts the warm pytest with this command, unless it has. Returns whether there is one."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Ends the container and all that runs in it. It may be called twice, and from any thread."""


class RunnerContainer(Container):
    """The host's connection to the runner in a long-lived container, whichever backend started it."""

    _output: IO[bytes]
    """The stream that is polled for the runner's output."""
    _warmed_by: Command | None = None
    """The command that started the warm pytest, if that is alive."""
    _attached: frozenset[str] = frozenset()
    """The names in the attachment that the runner holds."""

    @abstractmethod
    def _send(self, data: bytes) -> None: ...

    @abstractmethod
    def _receive(self) -> bytes:
        """Reads some of the runner's output, possibly none. Raises EOFError, with its stderr, once it has ended."""

    def run(self, command: Command) -> Outcome:
        if command.forked_from is not None:
            command = self._as_fork(command, command.forked_from)
        request = _request(command)
        request["has_new_attachment"] = bool(command.attachment) and command.attachment.keys() != self._attached
        timeout = min(request["limits"]["wall"] * (command.num_tests + 1), _LONGEST_RUN_SECONDS) + _GRACE_SECONDS
        secret = "" if command.secret is None else f"{request['key']}\n{command.secret}"
        parts = [secret.encode(errors="replace"), json.dumps(request).encode()]
        if request["has_new_attachment"]:
            parts.append(_packed(command.attachment))
            self._attached = frozenset(command.attachment)
        frames = chain(parts, command.frames(), [b""]) if command.frames else parts
        answer = self._exchange(_framed(frames), timeout, "finish a run")
        self.is_clean, self.kept_bytes = answer.pop("is_clean"), answer.pop("kept_bytes")
        if not answer.pop("is_warm"):
            self._warmed_by = None
        elif command.stays_warm:
            self._warmed_by = command
        for report in answer.get("reports", ())[:1]:
            if "cannot_start" in report:
                raise ContainerError(f"the sandbox cannot start {report['cannot_start']}; see `repairgym doctor`")
        if "layout_error" in answer:
            if answer["errno"] in (None, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                raise PatchError(f"the files cannot be written: {answer['layout_error']}")
            raise ContainerError(f"the task's files cannot be written in the sandbox: {answer['layout_error']}")
        collected = {path: base64.b64decode(data) for path, data in answer.pop("collected", {}).items()}
        entries = [
            Entry(path, before and FileStatus(*before), now and FileStatus(*now))
            for path, before, now in answer.pop("entries", ())
        ]
        return Outcome(**answer, collected=collected, entries=entries)

    def keep_warm(self, command: Command) -> bool:
        if command != self._warmed_by:
            self.run(command)
        return self._warmed_by is not None

    def _as_fork(self, command: Command, warm_up: Command) -> Command:
        """Starts the warm pytest if need be, and leaves out of the command the files that it has."""
        if not self.keep_warm(warm_up):
            return replace(command, forked_from=None)
        return replace(command, files={path: text for path, text in command.files.items() if path not in warm_up.files})

    def _bootstrap(self, seconds: float, tree: Path | None) -> None:
        try:
            modules = [(name, guest_source(f"{name}.py")) for name in _GUEST_MODULES]
            self._exchange([json.dumps(modules).encode() + b"\n"], seconds, "become ready")
            frames = () if tree is None else tree_frames(tree)
            self._exchange(_framed(chain(frames, [b""])), seconds, "take its repository")
        except BaseException:
            self.close()
            raise

    def _exchange(self, message: Iterable[bytes], seconds: float, purpose: str) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        received = bytearray()
        with reraise(ContainerError, f"the sandbox ended before it could {purpose}", OSError, EOFError, ValueError):
            poller = select.poll()
            poller.register(self._output, select.POLLIN)
            for piece in message:
                self._send(piece)
            while not received.endswith(b"\n"):
                if time.monotonic() > deadline:
                    raise ContainerError(f"the sandbox did not {purpose} within {seconds:.0f} s")
                if poller.poll(250):
                    received += self._receive()
            return dict(json.loads(received))


def _framed(frames: Iterable[bytes]) -> Iterator[bytes]:
    """Puts each frame after its length, and joins short ones."""
    pending = bytearray()
    for frame in frames:
        pending += len(frame).to_bytes(8) + frame
        if len(pending) > _PIECE_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending)


def _packed(pieces: Mapping[str, bytes]) -> bytes:
    """The length of an index, the index with each piece's offset and size, and the pieces."""
    offsets = accumulate(map(len, pieces.values()), initial=0)
    index = json.dumps({name: [next(offsets), len(piece)] for name, piece in pieces.items()}).encode()
    return b"".join([len(index).to_bytes(8), index, *pieces.values()])


def _request(command: Command) -> dict[str, Any]:
    limits = command.limits
    memory = (limits.memory_mb + command.runtime_mb) << 20
    return {
        "argv": command.argv,
        "python": command.python,
        "ask": command.ask,
        "session": command.session,
        "has_attachment": bool(command.attachment),
        "stays_warm": command.stays_warm,
        "is_fork": command.forked_from is not None,
        "has_frames": command.frames is not None,
        "files": command.files,
        "modes": {path: mode for path, text in command.files.items() if (mode := mode_of(text))},
        "blobs": {path: base64.b64encode(data).decode() for path, data in command.blobs.items()},
        "pristine": command.pristine,
        "env": command.env,
        "stdin": command.stdin,
        "keep_stdout": command.keep_stdout,
        "collect": command.collect,
        "key": command.key or secrets.token_hex(8),
        "has_secret": command.secret is not None,
        "limits": {
            "cpu": limits.cpu_seconds,
            "wall": limits.resolved.wall_seconds,
            "memory": memory,
            # Most runtimes crash on a refused allocation, or reserve far more than they use, so for them this is only
            # a backstop behind the watch on resident memory.
            "data": memory if command.refuse_memory else 4 * memory + (2 << 30),
            "check_peak": not command.refuse_memory,
            "output": int(limits.output_mb * (1 << 20)),
            "disk": limits.disk_mb << 20,
            "processes": limits.processes + command.num_helpers,
            "deep_stack": command.deep_stack,
            "num_tests": command.num_tests,
        },
    }
