"""Prepares what a task runs in, once, and keeps it in the node's disk cache.

This is the only step that may use the network, and no candidate's code is there when it runs.
"""

import shlex
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

from repairgym.common import InfrastructureError, InputError, as_input_error, cache_folder
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.bubblewrap import python_folders
from repairgym.sandbox.containers.command import ROOT
from repairgym.sandbox.containers.container import PRISTINE, ContainerSpec, Mount
from repairgym.sandbox.environments import preparation
from repairgym.sandbox.environments.disk_cache import Contents, DiskCache, Lease, folder_contents
from repairgym.sandbox.environments.masking import Concealment, concealment
from repairgym.sandbox.environments.preparation import ENV
from repairgym.sandbox.environments.rate_limits import RateLimited, RateLimits
from repairgym.sandbox.environments.tree import ChangedTree, Tree
from repairgym.sandbox.log_parsers import parser_for
from repairgym.tasks import Changes, CommandTests, Git, HarborTests, PatchError, Repository, Task, read_whole_diff
from repairgym.tasks.patches.patch import EXECUTABLE, mode_of
from repairgym.tasks.task import host_path

_NUM_ATTEMPTS = 3
_LEAST_REST_SECONDS, _REST_FACTOR = 60, 10
"""An environment that failed is tried again after a minute, or after ten times as long as its attempts took."""
_NUM_RECENT = 16
_MAX_PRIVATE_BYTES = 64 << 20
"""The largest repository that a container holds in memory twice."""
_PIP = f"{ENV}/bin/pip install --quiet --no-cache-dir --disable-pip-version-check"
_INSTALL = f"""{_PIP} --no-deps --no-build-isolation --use-pep517 --ignore-installed --prefix /tmp/prefix -e .
cp -r $(find /tmp/prefix -name '*.dist-info') ."""
"""An editable install builds in place. Its metadata is then found where the code is."""
_VERSION_VARIABLES = ("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION", "POETRY_DYNAMIC_VERSIONING_BYPASS")
"""These give build tools the version that they would read from `.git`, which a tree does not have."""


@dataclass(frozen=True)
class Prepared:
    """A task's ready environment: the container that it needs, and its repository's files."""

    environment: ContainerSpec
    tree: Mapping[str, str]
    files: Changes = field(default_factory=dict)
    """What the repository's `patch` changes. `tree` has these changes, and a container's copy must be given them."""
    holder: object = None
    """Whatever must stay alive for the environment not to be evicted."""
    base: Tree | None = None
    """The repository's files without its `patch`."""
    session: ContainerSpec | None = None
    """The container that a session needs, if it is another. It does not mount the repository."""
    hidden: Concealment = field(default_factory=Concealment)


def environment_key(task: Task) -> Hashable:
    """Tasks with equal keys share an environment."""
    repository = task.repository
    return task.image, repository.model_copy(update={"patch": None}) if repository and repository.patch else repository


class Environments:
    """Prepares each task's environment when it is asked for, with a rest after a few failures. Threads may share it."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config, self.cache = config, DiskCache(config.disk_bytes, _remove_image)
        self._in_use: WeakValueDictionary[Hashable, Prepared] = WeakValueDictionary()
        self._recent: deque[Prepared] = deque(maxlen=0 if config.disk_bytes else _NUM_RECENT)
        self._failures: dict[Hashable, tuple[float, str]] = {}
        """Until when each environment that failed is not tried again, and why it failed."""
        self._limits, self._stop = RateLimits(), threading.Event()
        self._locks: dict[Hashable, threading.Lock] = {}
        self._commit_of = lru_cache(maxsize=None)(resolve_commit)  # A branch may move while a run goes on.

    def prepare(self, task: Task) -> Prepared:
        """Raises InfrastructureError, with the cause, if the task cannot be prepared."""
        if not task.has_environment:
            return Prepared(ContainerSpec(), {})
        try:
            if isinstance(task.tests, CommandTests) and task.tests.log_parser:
                parser_for(task)
            shared = self._shared(task)
            if task.repository is None:
                return shared
            with as_input_error("the repository's patch does not apply", PatchError):
                files = read_whole_diff(task.repository.patch or "").apply(shared.tree)
        except InputError as error:
            raise InfrastructureError(f"the task's environment cannot be prepared: {error}") from None
        spec, tree, base = shared.environment, _Leased(shared, files), shared.base
        if base is None:
            return Prepared(spec, tree, files, shared)
        hidden = concealment(task, files | task.files, base, spec, self._config.image_for(spec.image))
        masks = (Mount(_empty_file(base.get(path.removeprefix(f"{PRISTINE}/"))), path) for path in hidden.files)
        for_grading = replace(spec, mounts=(*spec.mounts, *masks))
        masked = {path.removeprefix(f"{PRISTINE}/") for path in hidden.files if path.startswith(f"{PRISTINE}/")}
        if masked and masked <= files.keys() | task.files.keys() and _is_small(base.root, spec.tokens):
            # Each run writes over those files. With no mount to mask them in, the repository's bugs share containers.
            for_grading = replace(_without_repository(for_grading), private_tree=base.root)
        mounts = (*spec.mounts, *_session_masks(() if spec.writable_folder else hidden.parts))
        session = _without_repository(replace(spec, mounts=mounts))
        return Prepared(for_grading, tree, files | hidden.replacements, shared, base, session, hidden)

    def close(self) -> None:
        """Ends the set-up commands that other threads are waiting for."""
        self._stop.set()

    def _shared(self, task: Task) -> Prepared:
        key = environment_key(task)
        with self._locks.setdefault(key, threading.Lock()):
            if (prepared := self._in_use.get(key)) is not None:
                return prepared
            began, (rests_until, cause) = time.monotonic(), self._failures.get(key, (0, ""))
            if began < rests_until:
                raise InputError(cause)
            for _ in range(_NUM_ATTEMPTS):
                try:
                    prepared = self._in_use[key] = self._prepare(task)
                    self._recent.append(prepared)
                    return prepared
                except RateLimited:
                    raise
                except (InputError, InfrastructureError, OSError) as error:
                    cause = str(error)
                    if isinstance(error, InputError):
                        break
            now = time.monotonic()
            self._failures[key] = (now + max(_LEAST_REST_SECONDS, _REST_FACTOR * (now - began)), cause)
            raise InputError(cause)

    def _prepare(self, task: Task) -> Prepared:
        leases = self._images(task)
        spec = ContainerSpec(leases[-1].contents.image if leases else None)
        if (repository := task.repository) is None:
            return Prepared(replace(spec, tokens=_tokens(leases)), {}, holder=leases)
        if isinstance(task.tests, HarborTests):
            spec = replace(spec, writable_folder=repository.folder, starts_in_folder=False, tokens=_tokens(leases))
            return Prepared(spec, {}, holder=leases)
        spec = host_mounts(spec, repository)
        tree, env = self._folders(repository, spec)
        leases += [tree, env]
        if repository.install:  # A repair of compiled code builds the project again.
            spec = replace(spec, variables=self._version_variables(repository))
        if repository.writable:
            spec = replace(spec, writable_folder=repository.folder or ROOT)
        else:
            bins = [f"{ENV}/bin"] if (env.folder / "env/bin").is_dir() else []
            mounts = (*spec.mounts, Mount(tree.folder / "tree", PRISTINE), Mount(env.folder / "env", ENV))
            spec = replace(spec, mounts=mounts, bin_folders=(*bins, *spec.bin_folders))
        base = Tree(tree.folder / "tree")
        return Prepared(replace(spec, tokens=_tokens(leases)), base, holder=leases, base=base)

    def _images(self, task: Task) -> list[Lease]:
        """The images that the task needs. It runs in the last."""
        repository = task.repository or Repository()
        if task.image is None and repository.dockerfile is None:
            return []
        from repairgym.sandbox.environments.images import lease_built, lease_image

        if repository.dockerfile is not None:
            leases = [lease_built(self.cache, self._limits, dockerfile=host_path(repository.dockerfile))]
        else:
            leases = [lease_image(str(task.image), self._config, self.cache, self._limits)]
        if repository.image_setup:
            base = str(leases[0].contents.image)
            leases.append(lease_built(self.cache, self._limits, base=base, script=repository.image_setup))
        return leases

    def _folders(self, repository: Repository, spec: ContainerSpec) -> tuple[Lease, Lease]:
        """The entries that hold the tree and /opt/env, which may be one."""
        image = self._config.image_for(spec.image)
        commit, setup = repository.path and self._commit_of(repository), repository.setup
        runs_in = preparation.identify(image) if setup or repository.requirements or not commit else None
        if repository.setup_mounts:
            spec = host_mounts(ContainerSpec(spec.image), Repository(mounts=repository.setup_mounts))
        spec = replace(spec, bin_folders=(f"{ENV}/bin", *spec.bin_folders))

        def check_out(tree: Path) -> None:
            if commit:
                _git(repository).check_out(commit, tree)
                Tree(tree).record_tracked(_git(repository).paths(commit))
            elif not repository.setup_mounts:
                folder = repository.folder or ROOT
                if tracked := preparation.copy_from_image(str(image), folder, tree, only_sources=repository.writable):
                    Tree(tree).record_tracked(tracked)

        def run(script: str, folders: dict[str, Path], *mounts: Mount) -> None:
            own = replace(spec, mounts=(*spec.mounts, *mounts), variables=self._version_variables(repository))
            preparation.run(script, image, own, folders, self._stop)

        def fill_shared(tree: Path, env: Path) -> None:
            if repository.requirements:  # pip does not see the repository, so all commits can share what it installs.
                script = f"python3 -m venv {ENV}\n{_PIP} -- {shlex.join(repository.requirements)}"
                preparation.run(script, image, spec, {ROOT: tree, ENV: env}, self._stop)
            else:
                check_out(tree)
                run(str(setup), {ROOT: tree, ENV: env})
                subprocess.run(["rm", "-rf", "--", tree], check=False, capture_output=True)

        def fill(tree: Path, env: Path) -> None:
            check_out(tree)
            if shared is None and setup:
                run(setup, {ROOT: tree, ENV: env})
            if shared is not None and repository.install:
                run(_INSTALL, {ROOT: tree}, Mount(shared.folder / "env", ENV))
            if shared and (shared.folder / "env/node_modules").is_dir() and not (tree / "node_modules").exists():
                (tree / "node_modules").symlink_to(f"{ENV}/node_modules")

        shared, sharing = None, repository.requirements or (setup and repository.shared_as)
        if sharing:
            shared = self._acquire((sharing, setup, runs_in, spec.mounts), "packages", fill_shared)
        identity = (commit, setup, runs_in, spec.mounts if setup else ())
        extras = (repository.folder, repository.writable, sharing if repository.install or setup else None)
        tree = self._acquire((*identity, *extras), "tree", fill)
        return tree, shared or tree

    def _version_variables(self, repository: Repository) -> tuple[tuple[str, str], ...]:
        version = _git(repository).version(self._commit_of(repository)) if repository.path else "0"
        return tuple((name, version) for name in _VERSION_VARIABLES)

    def _acquire(self, identity: object, kind: str, fill: Callable[[Path, Path], None]) -> Lease:
        def fill_entry(folder: Path) -> Contents:
            (folder / "tree").mkdir()
            (folder / "env").mkdir()
            fill(folder / "tree", folder / "env")
            subprocess.run(["chmod", "-R", "a+rX,u+w", "--", folder], check=False, capture_output=True)
            return replace(folder_contents(folder), kind=kind)

        return self.cache.acquire(identity, fill_entry, Contents(kind))


class _Leased(ChangedTree):
    """A task's tree. Its environment is not evicted while it is referred to."""

    def __init__(self, shared: Prepared, changes: Changes) -> None:
        super().__init__(shared.tree, changes)
        self._shared = shared


def _without_repository(spec: ContainerSpec) -> ContainerSpec:
    return replace(spec, mounts=tuple(each for each in spec.mounts if not f"{each.target}/".startswith(f"{PRISTINE}/")))


@lru_cache(maxsize=256)
def _is_small(tree: Path, tokens: tuple[str, ...]) -> bool:
    """The tokens change when the tree is prepared again."""
    return sum(folder_contents(tree).parts.values()) <= _MAX_PRIVATE_BYTES


def _tokens(leases: list[Lease]) -> tuple[str, ...]:
    return tuple(lease.contents.token for lease in leases)


def _remove_image(contents: Contents) -> bool:
    from repairgym.sandbox.environments.images import remove_image

    return remove_image(contents)


def _session_masks(parts: tuple[str, ...]) -> list[Mount]:
    folder = cache_folder() / "environments" / "empty.d"
    if parts:
        folder.mkdir(0o755, exist_ok=True)
    return [Mount(folder if path.endswith("/") else _empty_file(None), path.rstrip("/")) for path in parts]


def _empty_file(like: str | None) -> Path:
    """It has the mode of the file that it hides, which a task's own file then keeps."""
    is_executable = mode_of(like) == EXECUTABLE
    if not (path := cache_folder() / "environments" / ("empty" if is_executable else "empty.txt")).exists():
        path.touch()
        path.chmod(0o755 if is_executable else 0o644)
    return path


def resolve_commit(repository: Repository) -> str:
    return _git(repository).resolve(repository.commit)


def _git(repository: Repository) -> Git:
    return Git(host_path(str(repository.path)), repository.folder or "")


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
                paths += [python.parent, *python_folders(python.parent.parent)]
        environment = replace(environment, bin_folders=(str(venv / "bin"),))
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"cannot mount {missing[0]}: there is no such file or folder")
    return replace(environment, mounts=tuple(Mount(path, str(path)) for path in dict.fromkeys(paths)))
