"""Prepares what a repository task runs in, once, and keeps it on disk.

This is the only step that may use the network, and no candidate's code is there when it runs.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from repairgym.common import InfrastructureError, InputError, cache_folder
from repairgym.sandbox import preparation
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.container import PRISTINE, ContainerSpec, Mount
from repairgym.sandbox.masking import revealing_files
from repairgym.tasks import MAX_PATCH_BYTES, Git, Repository, Task

_NUM_ATTEMPTS = 3


class Tree(Mapping[str, str]):
    """A repository's files on the host, read on demand.

    Links are never followed out of it. Bytes that are not UTF-8 survive being read and written back.
    """

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def __getitem__(self, path: str) -> str:
        try:
            file = (self._root / path).resolve()
            if file.is_relative_to(self._root) and file.is_file() and file.stat().st_size <= MAX_PATCH_BYTES:
                return file.read_bytes().decode("utf-8", "surrogateescape")
        except (OSError, RuntimeError, ValueError):  # A loop of links, or a name that no file can have.
            pass
        raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    @cached_property
    def _paths(self) -> list[str]:
        files = (Path(folder, name) for folder, _, names in os.walk(self._root) for name in names)
        readable = (file for file in files if not file.is_symlink() and file.stat().st_size <= MAX_PATCH_BYTES)
        return sorted(str(file.relative_to(self._root)) for file in readable)


@dataclass(frozen=True)
class Prepared:
    """A task's ready environment: the container that it needs, and its repository's files."""

    environment: ContainerSpec
    tree: Mapping[str, str]


class Environments:
    """Prepares each task's environment once, giving up after a few failures. Threads may share it."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self._prepared: dict[tuple[str | None, Repository], Prepared] = {}
        self._failures: dict[tuple[str | None, Repository], list[str]] = {}
        self._locks: dict[tuple[str | None, Repository], threading.Lock] = {}

    def prepare(self, task: Task) -> Prepared:
        if task.repository is None:
            return Prepared(ContainerSpec(task.image), {})
        key = (task.image, task.repository)
        with self._locks.setdefault(key, threading.Lock()):
            failures = self._failures.setdefault(key, [])
            while key not in self._prepared and len(failures) < _NUM_ATTEMPTS:
                try:
                    self._prepared[key] = self._prepare(*key)
                except (InputError, InfrastructureError, OSError) as error:
                    failures.append(str(error))
        if key not in self._prepared:
            raise InfrastructureError(f"the task's environment cannot be prepared: {failures[-1]}")
        spec, tree = self._prepared[key].environment, self._prepared[key].tree
        masks = tuple(Mount(_empty_file(), path) for path in revealing_files(task, tree, spec.mounts))
        return Prepared(replace(spec, mounts=spec.mounts + masks), tree)

    def _prepare(self, image: str | None, repository: Repository) -> Prepared:
        docker_image = image or (self._config.image if self._config.backend == "docker" else None)
        base = host_mounts(ContainerSpec(image), repository)
        commit = repository.path and resolve_commit(repository)
        runs_in = preparation.identify(docker_image) if repository.setup or not commit else None
        mounts = base.mounts if repository.setup else ()
        if repository.setup or repository.requirements:
            base = replace(base, bin_folders=(f"{preparation.ENV}/bin", *base.bin_folders))

        def fill(tree: Path, env_folder: Path) -> None:
            if commit:
                _git(repository).check_out(commit, tree)
            else:
                preparation.copy_from_image(str(image), tree)
            if repository.setup:
                preparation.run(repository.setup, docker_image, base, tree, env_folder)

        tree, env_folder = _cached_folders((commit, repository.setup, runs_in, mounts), fill)
        if repository.requirements:
            env_folder = _install_requirements(repository.requirements, docker_image, base)
        if not (env_folder / "bin").is_dir():
            base = replace(base, bin_folders=tuple(f for f in base.bin_folders if not f.startswith(preparation.ENV)))
        base = replace(base, mounts=(*base.mounts, Mount(tree, PRISTINE), Mount(env_folder, preparation.ENV)))
        return Prepared(base, Tree(tree))


def _install_requirements(requirements: tuple[str, ...], image: str | None, base: ContainerSpec) -> Path:
    """Installs packages in a cached virtual environment. pip does not see the repository, so all commits share it."""
    pip = f"{preparation.ENV}/bin/pip install --quiet --no-cache-dir --disable-pip-version-check"
    script = f"python3 -m venv {preparation.ENV}\n{pip} -- {shlex.join(requirements)}"
    identity = (script, preparation.identify(image), base.mounts)
    return _cached_folders(identity, partial(preparation.run, script, image, base))[1]


def _cached_folders(identity: object, fill: Callable[[Path, Path], None]) -> tuple[Path, Path]:
    """Returns the cached folders for a tree and its environment, calling `fill` the first time."""
    home = cache_folder() / "environments" / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    tree, env_folder = home / "tree", home / "env"
    home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Other executors of this node share the cache.
        if not (home / "ready").exists():
            shutil.rmtree(home, ignore_errors=True)
            tree.mkdir(parents=True)
            env_folder.mkdir()
            try:
                fill(tree, env_folder)
            except BaseException:
                shutil.rmtree(home, ignore_errors=True)
                raise
            subprocess.run(["chmod", "-R", "a+rX,u+w", "--", home], check=False, capture_output=True)
            (home / "ready").touch()
    return tree, env_folder


def _empty_file() -> Path:
    """It is executable, because a task's file keeps the mode of the one that it replaces."""
    if not (path := cache_folder() / "environments" / "empty").exists():
        path.touch()
        path.chmod(0o755)
    return path


def resolve_commit(repository: Repository) -> str:
    return _git(repository).resolve(repository.commit)


def _git(repository: Repository) -> Git:
    return Git(Path(str(repository.path)).expanduser())


def host_mounts(environment: ContainerSpec, repository: Repository) -> ContainerSpec:
    paths = [Path(path).expanduser().absolute() for path in repository.mounts]
    if repository.venv is not None:
        venv = Path(repository.venv).expanduser().absolute()
        python = venv / "bin" / "python"
        if not python.exists():
            raise InputError(f"{venv} is not a virtual environment: it has no bin/python")
        paths.append(venv)
        # Its interpreter is a chain of links that ends in a Python installed elsewhere.
        while python.is_symlink():
            python = python.parent / python.readlink()
            if not python.is_relative_to(venv) and not python.resolve().is_relative_to("/usr"):
                paths += [part for part in (python.parent, python.parent.parent / "lib") if part.exists()]
        environment = replace(environment, bin_folders=(str(venv / "bin"),))
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"cannot mount {missing[0]}: there is no such file or folder")
    return replace(environment, mounts=tuple(Mount(path, str(path)) for path in dict.fromkeys(paths)))
