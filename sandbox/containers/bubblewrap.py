"""The embedded backend: the host's toolchains, read-only, in new namespaces."""

import contextlib
import json
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from repairgym.common import InfrastructureError
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.command import ROOT
from repairgym.sandbox.containers.container import ENVIRONMENT, ContainerSpec, Mount, RunnerContainer, guest_source
from repairgym.sandbox.containers.seccomp import seccomp_program

PYTHON = Path(sys.executable).resolve()
_LIBRARIES = "/opt/repairgym"
PYTEST_MODULES = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
_TOOLCHAIN_SETTINGS = ("alternatives", "ld.so.cache", "java*", "python3*", "maven/m2.conf", "maven/logging")
# As root the runner keeps what it needs to give candidates another user and to clean up after them.
RUNNER_CAPABILITIES = ("SETUID", "SETGID", "KILL", "DAC_OVERRIDE", "FOWNER")


def bwrap_command(environment: ContainerSpec) -> list[str]:
    """The start of a command line: namespaces, toolchains and the environment's mounts."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise InfrastructureError("bubblewrap is not installed, and tests never run unisolated; see `repairgym doctor`")
    command = [bwrap, "--die-with-parent", "--new-session", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    command += ["--unshare-cgroup-try", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    command += ["--perms", "1777", "--tmpfs", "/var/tmp", "--ro-bind", "/usr", "/usr"]
    for folder in map(Path, ("/bin", "/sbin", "/lib", "/lib64")):
        if folder.is_symlink():
            command += ["--symlink", os.readlink(folder), str(folder)]
        elif folder.is_dir():
            command += _read_only(folder)
    for pattern in _TOOLCHAIN_SETTINGS:
        for setting in Path("/etc").glob(pattern):
            command += _read_only(setting)
    prefix = Path(sys.base_prefix).resolve()
    for part in dict.fromkeys([PYTHON.parent, *python_folders(prefix)]):
        if not part.is_relative_to("/usr"):
            command += _read_only(part)
    # The host's Python packages are hidden, so that a verdict does not depend on what happens to be installed.
    for packages in site.getsitepackages([str(prefix)]):
        if os.path.isdir(packages):
            command += ["--tmpfs", packages, "--remount-ro", packages]
    for mount in (*_pytest_mounts(), *environment.mounts):
        command += _read_only(mount.source, mount.target)
    return [*command, "--remount-ro", "/var/tmp"]  # Last, because a mount may be inside it.


def host_packages() -> tuple[Mount, ...]:
    """The folders of the host's Python packages that a container sees: pytest's, and those of the system's Python."""
    system = Path("/usr/lib/python3/dist-packages")
    is_seen = system.is_dir() and str(system) not in site.getsitepackages([str(Path(sys.base_prefix).resolve())])
    return (*_pytest_mounts(), Mount(system, str(system))) if is_seen else _pytest_mounts()


@cache
def _pytest_mounts() -> tuple[Mount, ...]:
    paths: list[Path] = []
    for name in PYTEST_MODULES:
        if (spec := find_spec(name)) and spec.origin:
            path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            paths += [path, *path.parent.glob(f"{name}-*.dist-info")]
    return tuple(Mount(path, f"{_LIBRARIES}/{path.name}") for path in paths)


def python_folders(prefix: Path) -> list[Path]:
    """What a Python that is installed there needs to run and to build C extensions, but for its own program.

    The prefix itself may be a home folder. conda's Python tells the compiler to use the linker in `compiler_compat`.
    """
    return [prefix / name for name in ("lib", "lib64", "include", "compiler_compat") if (prefix / name).is_dir()]


def _read_only(source: Path, target: str | None = None) -> list[str]:
    target = target or str(source)
    return ["--perms", "755", "--dir", str(Path(target).parent), "--ro-bind", str(source), target]


def bwrap_variables(environment: ContainerSpec) -> dict[str, str]:
    """The container's environment variables. One with its own Python must bring its own pytest."""
    path = ":".join([*environment.bin_folders, str(PYTHON.parent), "/usr/local/bin:/usr/bin:/bin"])
    libraries = {} if environment.bin_folders else {"PYTHONPATH": _LIBRARIES}
    return {**ENVIRONMENT, **dict(environment.variables), "PATH": path, **libraries}


class BubblewrapContainer(RunnerContainer):
    """A container made by `bwrap`. It dies when the thread that started it ends."""

    def __init__(self, config: SandboxConfig, environment: ContainerSpec) -> None:
        start, *rest = bwrap_command(environment)
        scratch = ["--size", str(config.scratch_mb << 20), "--perms", "1777", "--tmpfs"]
        # /tmp comes first, because a mount may be inside it.
        command = [start, *scratch, "/tmp", *rest, *scratch, ROOT, *scratch, "/dev/shm", "--mqueue", "/dev/mqueue"]
        command += _read_only(Path(__file__).parents[1] / "guest" / "hosts.txt", "/etc/hosts")
        command += ["--unshare-net", "--as-pid-1", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
        if os.geteuid() == 0:
            command += ["--cap-drop", "ALL", *(f for name in RUNNER_CAPABILITIES for f in ("--cap-add", f"CAP_{name}"))]
        else:
            command += ["--unshare-user"]
        self._closing = threading.Lock()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._info = tempfile.TemporaryFile()  # noqa: SIM115
        command += ["--info-fd", str(self._info.fileno())]
        with tempfile.TemporaryFile() as rules:
            rules.write(seccomp_program())
            rules.seek(0)
            self._process = subprocess.Popen(
                [*command, "--seccomp", str(rules.fileno()), str(PYTHON), "-s", "-c", guest_source("bootstrap.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=bwrap_variables(environment),
                pass_fds=[rules.fileno(), self._info.fileno()],
                start_new_session=True,
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._input, self._output = self._process.stdin, self._process.stdout
        self._bootstrap(config.start_seconds, environment.private_tree)

    def close(self) -> None:
        with self._closing:
            if self._process.returncode is None and not self._end_runner():
                # Kill the whole group: while bwrap is starting, its child is not yet set to die with it.
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            for stream in (self._input, self._output, self._errors, self._info):
                with contextlib.suppress(OSError):
                    stream.close()

    def _end_runner(self) -> bool:
        """Kills the runner and returns whether bwrap has exited. bwrap reaps the runner, so no zombie is left."""
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            if os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                os.kill(json.loads(os.pread(self._info.fileno(), 4096, 0))["child-pid"], signal.SIGKILL)
                self._process.wait(2)
        return self._process.returncode is not None

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # `_receive` will report why the runner ended.
            self._input.write(data)
            self._input.flush()

    def _receive(self) -> bytes:
        if data := os.read(self._output.fileno(), 1 << 16):
            return data
        self._errors.seek(0)
        raise EOFError(self._errors.read()[-1000:].decode(errors="replace").strip() or "it was killed")
