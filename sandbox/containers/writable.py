"""A container for builds that write all over their image. It needs no Python there.

Commands run as root, with no network and no file of the host's. The container serves one run or one session, and
Docker's own copy-on-write layer makes it clean.
"""

import contextlib
import io
import os
import posixpath
import shlex
import tarfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import docker
from docker.errors import APIError, NotFound
from docker.utils.socket import STDOUT, frames_iter

from repairgym.sandbox.containers import writable_files
from repairgym.sandbox.containers.command import HARNESS, ROOT, Command, Outcome
from repairgym.sandbox.containers.container import Container, ContainerError, ContainerSpec
from repairgym.sandbox.containers.docker_engine import create_container, docker_errors, remove_container
from repairgym.tasks import MAX_CHANGED_BYTES, Limits, PatchError, TestStatus
from repairgym.tasks.patches.patch import is_text

_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")
_FIRST_PROCESS = "exec 3<&0; until cat <&3 >/dev/null; do sleep 1; done"
"""It ends when our connection closes. Nothing in the container can kill it, and it reaps what is orphaned."""
_MAX_FILE_BYTES, _MAX_STDERR_BYTES = 16 << 20, 16 << 10
_MAX_FETCHED_ONE_BY_ONE = 3
_DISK_SECONDS, _GRACE_SECONDS = 5, 20
_KILLED = 137
_OWN_LIMITS = Limits(wall_seconds=600, disk_mb=1 << 30).model_copy(update={"output_mb": 4 * MAX_CHANGED_BYTES >> 20})


class WritableContainer(Container):
    """It starts at its first command, whose limits on memory and processes then hold for all."""

    def __init__(self, environment: ContainerSpec) -> None:
        self._environment, self._folder = environment, str(environment.writable_folder)
        with docker_errors():
            self._client = docker.from_env(timeout=600)
        self._api, self._id, self._is_closed = self._client.api, "", False
        self._attachment: Any = None
        self._bytes_added = self._bytes_at_start = 0
        self._listing_at_start: writable_files.Listing = {}

    def run(self, command: Command) -> Outcome:
        self.is_clean = False
        with docker_errors():
            if not self._id:
                self._start(command.limits)
            if command.session == "diff":
                return Outcome(entries=writable_files.compared(self._listing_at_start, self._listing()))
            if command.session == "read":
                return Outcome(collected=self._read(command.collect))
            if command.files or command.blobs:
                self._lay_out(command.files, command.blobs)
            if command.session == "open":
                return self._open(command.argv, command.collect)
            outcome = self._execute(command)
        if self._is_closed and not outcome.limit:
            raise ContainerError("the sandbox was closed")
        return outcome

    def close(self) -> None:
        self._is_closed = True
        if self._id:
            remove_container(self._id)
        if self._attachment is not None:
            _close(self._attachment)
        self._client.close()

    def _start(self, limits: Limits) -> None:
        memory = limits.memory_mb << 20
        bounds = {"pids_limit": 4 * limits.processes, "mem_limit": memory, "memswap_limit": memory}
        self._id = create_container(
            self._api,
            str(self._environment.image),
            {"cap_add": _CAPABILITIES, **bounds},
            entrypoint=["sh", "-c", _FIRST_PROCESS],
            hostname="localhost",
            healthcheck={"test": ["NONE"]},
        )
        self._attachment = self._api.attach_socket(self._id, {"stdin": 1, "stdout": 1, "stream": 1})
        self._api.start(self._id)

    def _open(self, hidden: tuple[str, ...], touched: tuple[str, ...]) -> Outcome:
        """Removes what a session must not see: these paths, and the history, which may hold the fix."""
        self._upload({"script": writable_files.opening((f"{self._folder}/.git", *hidden), touched)})
        found = self._shell(f"sh -e {HARNESS}/script")
        if found.exit_code != 0:
            raise ContainerError(f"the session cannot be opened: {found.stderr}")
        self._bytes_at_start = self._written_bytes()
        if self._environment.starts_in_folder:  # A Harbor task has no diff of its files.
            self._listing_at_start = self._listing()
        return Outcome(stdout=found.stdout.strip())

    def _lay_out(self, files: Mapping[str, str | None], blobs: Mapping[str, bytes]) -> None:
        self._upload(writable_files.staged(self._folder, files, blobs))
        if (written := self._shell(f"sh -e {HARNESS}/script")).exit_code != 0:
            raise PatchError(f"the files cannot be written: {written.stderr or written.stdout}")

    def _execute(self, command: Command) -> Outcome:
        """Runs in the code's folder. A Harbor task has none, and keeps its image's working directory."""
        argv = command.argv
        if command.stdin:
            self._upload({"stdin": command.stdin.encode("utf-8", "surrogateescape")})
            argv = ("sh", "-c", f'exec "$@" <{HARNESS}/stdin', "sh", *argv)
        start = "exec 2>&1; " if command.session else ""
        if self._environment.starts_in_folder:
            start += f"cd {self._quoted('')} && "
        outcome = self._stream(("sh", "-c", f'{start}exec "$@"', "sh", *argv), command.env, command.limits)
        stdout, stderr = outcome.stdout, outcome.stderr
        if not command.keep_stdout:
            stdout, stderr = "", (stdout + stderr)[-_MAX_STDERR_BYTES:]
        if command.session:
            self._bytes_added = self._written_bytes() - self._bytes_at_start
        collected = {} if outcome.limit else self._collect(command.collect)
        return replace(outcome, stdout=stdout, stderr=stderr, collected=collected, bytes_added=self._bytes_added)

    def _shell(self, script: str) -> Outcome:
        return self._stream(("sh", "-c", script), {}, _OWN_LIMITS)

    def _stream(self, argv: tuple[str, ...], env: Mapping[str, str], limits: Limits) -> Outcome:
        process = self._api.exec_create(self._id, list(argv), environment=dict(env))["Id"]
        stdout, stderr, size, began = bytearray(), bytearray(), 0, time.monotonic()
        passed: list[TestStatus] = []
        with self._watched(limits, passed.append, lambda: size):
            socket = self._api.exec_start(process, socket=True)
            try:
                for stream, data in frames_iter(socket, tty=False):  # type: ignore[no-untyped-call]
                    size += len(data)
                    if size <= limits.output_mb * (1 << 20):
                        (stdout if stream == STDOUT else stderr).extend(data)
                        del stderr[:-_MAX_STDERR_BYTES]
            finally:
                _close(socket)
        while (state := self._api.exec_inspect(process))["Running"] and not passed:
            time.sleep(0.01)
        if not self._api.inspect_container(self._id)["State"]["Running"]:
            raise ContainerError("the container has ended")
        if size > limits.output_mb * (1 << 20):
            passed.append("output_limit")
        if state["ExitCode"] == _KILLED:  # Docker does not give the kernel's reason, but it is mostly memory.
            passed.append("out_of_memory")
        texts = {"stdout": stdout.decode("utf-8", "surrogateescape"), "stderr": stderr.decode(errors="replace")}
        ending = {"limit": passed[0]} if passed else {"exit_code": state["ExitCode"]}
        return Outcome(seconds=time.monotonic() - began, **texts, **ending)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _watched(self, limits: Limits, note: Callable[[TestStatus], None], output: Callable[[], int]) -> Iterator[None]:
        """Kills all processes once the block passes a limit. If even that does not end it, the container goes."""
        done, began = threading.Event(), time.monotonic()

        def watch() -> None:
            measured, limit = began, None
            while limit is None:
                if done.wait(0.05):
                    return
                if (now := time.monotonic()) - began > (limits.resolved.wall_seconds or 0):
                    limit = "timeout"
                elif output() > limits.output_mb * (1 << 20):
                    limit = "output_limit"
                elif now - measured > _DISK_SECONDS:
                    with contextlib.suppress(APIError, OSError, IndexError):
                        is_full = self._written_bytes() - self._bytes_at_start > limits.disk_mb << 20
                        limit = "output_limit" if is_full else None
                    measured = time.monotonic()
            note(limit)  # type: ignore[arg-type]
            with contextlib.suppress(APIError, OSError):
                self._api.exec_start(self._api.exec_create(self._id, ["sh", "-c", "kill -9 -1"])["Id"])
            if not done.wait(_GRACE_SECONDS):
                self.close()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _collect(self, patterns: tuple[str, ...]) -> dict[str, bytes]:
        script = "".join(f'IFS=; p={shlex.quote(each)}; for f in $p; do echo "$f"; done; ' for each in patterns)
        found = self._shell(f"cd {self._quoted('')} && {script}").stdout.splitlines() if patterns else []
        paths = (posixpath.join(self._folder, path) for path in found)
        contents = {self._renamed(path): self._download(path, _MAX_FILE_BYTES) for path in paths}
        return {path: data for path, data in contents.items() if data is not None}

    def _listing(self) -> writable_files.Listing:
        if (listed := self._shell(f"cd {self._quoted('')} && {writable_files.LIST}")).exit_code == 0:
            return writable_files.read_listing(listed.stdout)
        try:
            return writable_files.list_archive(self._api.get_archive(self._id, self._folder)[0])
        except NotFound:
            return {}

    def _read(self, paths: tuple[str, ...]) -> dict[str, bytes]:
        """The regular files among these. Many are fetched at once, if the image has tar."""
        found = {}
        if len(paths) > _MAX_FETCHED_ONE_BY_ONE:
            self._upload({"names": b"".join(b"./%s\0" % os.fsencode(path) for path in paths)})
            packed = self._shell(f"cd {self._quoted('')} && tar --null --no-recursion -T {HARNESS}/names -cf -")
            found = writable_files.unpacked(packed.stdout.encode(errors="surrogateescape"))
        rest = {p: self._download(f"{self._folder}/{p}", MAX_CHANGED_BYTES) for p in paths if p not in found}
        return found | {path: data for path, data in rest.items() if data is not None}

    def _download(self, path: str, max_bytes: int) -> bytes | None:
        """The bytes of a regular file, or None if there is none or it is larger."""
        if not is_text(path):  # Docker gives an empty archive for a name that is not UTF-8.
            self._upload({"script": os.fsencode(f"test -f {shlex.quote(path)} && cat {shlex.quote(path)}")})
            printed = self._shell(f"sh {HARNESS}/script")
            return printed.stdout.encode(errors="surrogateescape") if printed.exit_code == 0 else None
        with contextlib.suppress(NotFound):
            chunks, status = self._api.get_archive(self._id, path)
            if status["mode"] >> 24 == 0 and status["size"] <= max_bytes:  # The high bits tell its type.
                return next(iter(writable_files.unpacked(b"".join(chunks)).values()), None)
        return None

    def _upload(self, files: Mapping[str, bytes]) -> None:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(f"{HARNESS[1:]}/{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        self._api.put_archive(self._id, "/", buffer.getvalue())

    def _written_bytes(self) -> int:
        return int(self._api.containers(filters={"id": self._id}, size=True)[0].get("SizeRw", 0))

    def _quoted(self, path: str) -> str:
        return shlex.quote(posixpath.join(self._folder, path))

    def _renamed(self, path: str) -> str:
        return ROOT + path.removeprefix(self._folder)


def _close(stream: Any) -> None:
    """Closes one of the client's raw streams, which hides its socket and its response."""
    for part in (getattr(stream, "_response", None), getattr(stream, "_sock", None), stream):
        with contextlib.suppress(OSError, ValueError):
            if part is not None:
                part.close()
