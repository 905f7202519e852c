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
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import docker
from docker.errors import APIError, NotFound
from docker.utils.socket import STDOUT, frames_iter

from repairgym.sandbox.containers import writable_files
from repairgym.sandbox.containers.archives import open_archive, read_file, unpacked
from repairgym.sandbox.containers.command import HARNESS, ROOT, Command, Outcome
from repairgym.sandbox.containers.container import Container, ContainerError, ContainerSpec
from repairgym.sandbox.containers.docker_engine import close_stream, docker_errors, end_attached, start_attached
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
        self._enter = f"cd {shlex.quote(self._folder)} && "
        with docker_errors():
            self._client = docker.from_env(timeout=600)
        self._api, self._id, self._is_closed = self._client.api, "", False
        self._attachment: object = None
        self._bytes_at_start = 0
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
                written = self._script(*writable_files.staged(self._folder, command.files, command.blobs))
                if written.exit_code != 0:
                    raise PatchError(f"the files cannot be written: {written.stderr or written.stdout}")
            if command.session == "open":
                return self._open(command.argv, command.collect)
            outcome = self._execute(command)
        if self._is_closed and not outcome.limit:
            raise ContainerError("the sandbox was closed")
        return outcome

    def close(self) -> None:
        self._is_closed = True
        if self._id:
            end_attached(self._id, self._attachment)
        self._client.close()

    def _start(self, limits: Limits) -> None:
        memory = limits.memory_mb << 20
        bounds = {"pids_limit": 4 * limits.processes, "mem_limit": memory, "memswap_limit": memory}
        self._id, self._attachment = start_attached(
            self._api,
            str(self._environment.image),
            {"cap_add": _CAPABILITIES, **bounds},
            entrypoint=["sh", "-c", _FIRST_PROCESS],
            hostname="localhost",
            healthcheck={"test": ["NONE"]},
        )
        self._container = self._client.containers.prepare_model({"Id": self._id})
        if self._is_closed:  # `close` had no container to remove yet.
            raise ContainerError("the sandbox was closed")

    def _open(self, hidden: tuple[str, ...], touched: tuple[str, ...]) -> Outcome:
        """Removes what a session must not see: these paths, and the history, which may hold the fix."""
        found = self._script(writable_files.opening((f"{self._folder}/.git", *hidden), touched), {})
        if found.exit_code != 0:
            raise ContainerError(f"the session cannot be opened: {found.stderr}")
        self._bytes_at_start = self._written_bytes()
        if self._environment.starts_in_folder:  # A Harbor task has no diff of its files.
            self._listing_at_start = self._listing()
        return Outcome(stdout=found.stdout.strip())

    def _execute(self, command: Command) -> Outcome:
        """Runs in the code's folder. A Harbor task has none, and keeps its image's working directory."""
        argv = command.argv
        if command.stdin:
            self._upload({"stdin": command.stdin.encode("utf-8", "surrogateescape")})
            argv = ("sh", "-c", f'exec "$@" <{HARNESS}/stdin', "sh", *argv)
        start = "exec 2>&1; " if command.session else ""
        if self._environment.starts_in_folder:
            start += self._enter
        outcome = self._stream(("sh", "-c", f'{start}exec "$@"', "sh", *argv), command.env, command.limits)
        stdout, stderr = outcome.stdout, outcome.stderr
        if not command.keep_stdout:
            stdout, stderr = "", (stdout + stderr)[-_MAX_STDERR_BYTES:]
        added = self._written_bytes() - self._bytes_at_start if command.session else 0
        collected = {} if outcome.limit else self._collect(command.collect)
        return replace(outcome, stdout=stdout, stderr=stderr, collected=collected, bytes_added=added)

    def _shell(self, script: str) -> Outcome:
        return self._stream(("sh", "-c", script), {}, _OWN_LIMITS)

    def _script(self, script: str, files: Mapping[str, bytes]) -> Outcome:
        """Runs a script of any length and any bytes, with these files beside it."""
        self._upload({"script": os.fsencode(script), **files})
        return self._shell(f"sh -e {HARNESS}/script")

    def _stream(self, argv: tuple[str, ...], env: Mapping[str, str], limits: Limits) -> Outcome:
        process = self._api.exec_create(self._id, list(argv), environment=dict(env))["Id"]
        stdout, stderr, size, began = bytearray(), bytearray(), 0, time.monotonic()
        done, max_bytes = threading.Event(), limits.output_mb * (1 << 20)
        socket = self._api.exec_start(process, socket=True)
        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(self._watch, limits, done, lambda: size > max_bytes)
            try:
                for stream, data in frames_iter(socket, tty=False):  # type: ignore[no-untyped-call]
                    size += len(data)
                    if size <= max_bytes:
                        (stdout if stream == STDOUT else stderr).extend(data)
                        del stderr[:-_MAX_STDERR_BYTES]
                while (state := self._api.exec_inspect(process))["Running"]:
                    time.sleep(0.01)
            finally:
                done.set()
                close_stream(socket)
        if not self._api.inspect_container(self._id)["State"]["Running"]:
            raise ContainerError("the container has ended")
        limit = watching.result() or ("output_limit" if size > max_bytes else None)
        if limit is None and state["ExitCode"] == _KILLED:
            limit = "out_of_memory"  # Docker does not give the kernel's reason, but it is mostly memory.
        ending = Outcome(None if limit else state["ExitCode"], limit, time.monotonic() - began)
        return replace(ending, stdout=stdout.decode("utf-8", "surrogateescape"), stderr=stderr.decode(errors="replace"))

    def _watch(self, limits: Limits, done: threading.Event, is_flooded: Callable[[], bool]) -> TestStatus | None:
        """Kills all processes once a command passes a limit. If even that does not end it, the container goes."""
        began = measured = time.monotonic()
        is_late = is_full = False
        while not (is_late or is_full):
            if done.wait(0.05):
                return None
            is_late, is_full = time.monotonic() - began > (limits.resolved.wall_seconds or 0), is_flooded()
            if not (is_late or is_full) and time.monotonic() - measured > _DISK_SECONDS:
                with contextlib.suppress(APIError, OSError, IndexError):
                    is_full = self._written_bytes() - self._bytes_at_start > limits.disk_mb << 20
                measured = time.monotonic()
        with contextlib.suppress(APIError, OSError):
            self._api.exec_start(self._api.exec_create(self._id, ["sh", "-c", "kill -9 -1"])["Id"])
        if not done.wait(_GRACE_SECONDS):
            self.close()
        return "timeout" if is_late else "output_limit"

    def _collect(self, patterns: tuple[str, ...]) -> dict[str, bytes]:
        script = "".join(f'IFS=; p={shlex.quote(each)}; for f in $p; do echo "$f"; done; ' for each in patterns)
        found = self._shell(self._enter + script).stdout.splitlines() if patterns else []
        paths = (posixpath.join(self._folder, path) for path in found)
        contents = {ROOT + path.removeprefix(self._folder): self._download(path, _MAX_FILE_BYTES) for path in paths}
        return {path: data for path, data in contents.items() if data is not None}

    def _listing(self) -> writable_files.Listing:
        if (listed := self._shell(self._enter + writable_files.LIST)).exit_code == 0:
            return writable_files.read_listing(listed.stdout)
        try:
            return writable_files.list_archive(open_archive(self._container, self._folder))
        except NotFound:
            return {}

    def _read(self, paths: tuple[str, ...]) -> dict[str, bytes]:
        """The regular files among these. Many are fetched at once, if the image has tar."""
        found = {}
        if len(paths) > _MAX_FETCHED_ONE_BY_ONE:
            self._upload({"names": b"".join(b"./%s\0" % os.fsencode(path) for path in paths)})
            packed = self._shell(f"{self._enter}tar --null --no-recursion -T {HARNESS}/names -cf -")
            found = unpacked(packed.stdout.encode(errors="surrogateescape"))
        rest = {p: self._download(f"{self._folder}/{p}", MAX_CHANGED_BYTES) for p in paths if p not in found}
        return found | {path: data for path, data in rest.items() if data is not None}

    def _download(self, path: str, max_bytes: int) -> bytes | None:
        """The bytes of a regular file, or None if there is none or it is larger."""
        if not is_text(path):  # Docker gives an empty archive for a name that is not UTF-8.
            printed = self._script(f"test -f {shlex.quote(path)} && cat {shlex.quote(path)}", {})
            return printed.stdout.encode(errors="surrogateescape") if printed.exit_code == 0 else None
        with contextlib.suppress(NotFound):
            return read_file(self._container, path, max_bytes)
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
