"""The user's project: copies it into the sandbox, and reads its source there."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from repairgym.common import InfrastructureError, InputError
from repairgym.common.schema import Record
from repairgym.envs import MAX_FILE_CHARACTERS, language_of
from repairgym.jobs.console import say
from repairgym.jobs.fixing.files import commit_files, is_environment, list_files
from repairgym.jobs.fixing.scope import holds_tests, is_code, is_test_path
from repairgym.jobs.fixing.source import Source
from repairgym.sandbox import Environments, LocalGrader, Prepared, Requirements, SandboxConfig
from repairgym.sandbox.environments.disk_cache import remove_folder
from repairgym.sandbox.environments.tree import Tree
from repairgym.tasks import CommandTests, Git, Repository, Snapshot, Task
from repairgym.tasks.projects.dependencies import declared_requirements

Texts = dict[str, str]
"""The new text of some sources, by path, in the form of `Source.text`."""


class ProjectConfig(Record):
    """The options of `fix` that say where the project is, and how its tests run."""

    path: Path
    """A folder, or a file that may change."""
    more_files: tuple[Path, ...] = ()
    any_language: bool = False
    command: str
    venv: Path | None = None
    setup: str | None = None
    sandbox: SandboxConfig


@dataclass(frozen=True)
class Project:
    """A project that has been copied into the sandbox."""

    root: Path
    command: str
    repository: Repository
    grader: LocalGrader
    tree: Mapping[str, str]
    copy: Tree
    """The same files, on this machine."""
    sources: Mapping[str, Source]
    """The files that a repair may change."""
    only: tuple[str, ...] = ()
    """The files that the user named, if any."""

    def texts(self, changed: Texts) -> Texts:
        return {path: source.text for path, source in self.sources.items()} | changed

    def files(self, changed: Texts) -> dict[str, str]:
        """Encodes changed texts with each file's own encoding and line ends, in the form of `tree`."""
        encoded = {path: self.sources[path].encode(text) for path, text in changed.items()}
        return {path: data.decode(errors="surrogateescape") for path, data in encoded.items()}


@contextlib.contextmanager
def open_project(config: ProjectConfig) -> Iterator[Project]:
    root, only = _locate([config.path, *config.more_files])
    with tempfile.TemporaryDirectory(prefix="repairgym-fix-") as folder, contextlib.ExitStack() as stack:
        store = Path(folder, "store")
        paths = list_files(root, store)
        repository = _repository(config, root, store, commit_files(root, paths, store))
        with LocalGrader(config.sandbox) as grader:
            grader.check(Requirements(repositories=frozenset([repository])))
            copy = _prepare(config.sandbox, repository.model_copy(update={"requirements": ()}))
            stack.callback(_discard, copy)
            if repository.requirements:
                _prepare(config.sandbox, repository)
            sources = _sources(root, set(paths), copy.tree, config, only)
            assert copy.base is not None
            yield Project(root, config.command, repository, grader, copy.tree, copy.base, sources, only)


def _locate(paths: list[Path]) -> tuple[Path, tuple[str, ...]]:
    """The project's folder and, if the paths are files, their paths there."""
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"there is no file or folder {missing[0]}")
    paths = [path.resolve() for path in paths]
    if any(path.is_dir() for path in paths):
        if len(paths) > 1:
            raise InputError("give either one folder, or the files that may change")
        return paths[0], ()
    is_here = all(path.is_relative_to(Path.cwd()) for path in paths)
    if len(paths) > 1 and not is_here:
        raise InputError("to name several files, run the command in their project's folder")
    root = Path.cwd() if is_here else paths[0].parent
    only = tuple(str(path.relative_to(root)) for path in paths)
    if test := next(filter(is_test_path, only), None):
        raise InputError(f"{test} is a test or a setting, which a repair may not change; give the project's folder")
    return root, only


def _repository(config: ProjectConfig, root: Path, store: Path, commit: str) -> Repository:
    """Python's packages come from what was given, else from an environment that is found, else as declared."""
    venv = config.venv
    declared: tuple[str, ...] = ()
    if venv is None and not config.setup and config.sandbox.backend != "docker":
        declared = declared_requirements(Snapshot(Git(store), commit))
        active = [Path(path) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if (path := os.environ.get(name))][:1]
        if declared and active == [Path(sys.prefix)]:  # It may be active only for the sake of this command.
            active = []
        if venv := next(filter(is_environment, [root / ".venv", *sorted(root.iterdir()), *active]), None):
            say(f"Using the Python environment {venv}")
    return Repository(
        path=str(store),
        commit=commit,
        setup=config.setup,
        requirements=() if venv else declared,
        venv=None if venv is None else os.path.abspath(venv),
        mounts=tuple(str(path) for path in [root / "node_modules"] if path.is_dir() and not config.setup),
    )


def _prepare(config: SandboxConfig, repository: Repository) -> Prepared:
    if repository.setup or repository.requirements:
        say(f"Setting up: {repository.setup or ', '.join(repository.requirements)}")
    try:
        return Environments(config).prepare(Task(id="copy", repository=repository, tests=CommandTests(command="true")))
    except InfrastructureError as error:
        _, is_setup, how = str(error).partition("the set-up command")
        if is_setup and repository.requirements:
            raise InputError(f"pip{how}\nGive an environment that has the project's packages with --venv") from None
        raise (InputError(f"--setup{how}") if is_setup else error) from None


def _discard(prepared: Prepared) -> None:
    """Removes the copy from the cache, since no other run has a use for it."""
    assert prepared.environment.tree is not None
    home = prepared.environment.tree.parent
    remove_folder(home)
    for lock in home.parent.glob(f"{home.name}.*"):
        lock.unlink(missing_ok=True)


def _sources(
    root: Path, paths: set[str], tree: Mapping[str, str], config: ProjectConfig, only: tuple[str, ...]
) -> dict[str, Source]:
    """Finds the files that a repair may change. Those that the set-up command made or changed are left out."""
    sources = {}
    for path in tree:
        language = language_of(path)
        may_change = path in paths and path.isprintable() and path in (only or [path]) and not is_test_path(path)
        if may_change and (language or (config.any_language and (only or is_code(path)))):
            data = tree[path].encode(errors="surrogateescape")
            is_text = 0 < len(data) <= MAX_FILE_CHARACTERS and b"\0" not in data
            if is_text and data == (root / path).read_bytes():
                sources[path] = Source(data, language)
    scripts = "\n".join([config.command, *(tree[name] for name in ("Makefile", "package.json") if name in tree)])
    return {
        path: source
        for path, source in sources.items()
        if only or not holds_tests(path, source, config.command if source.language else scripts)
    }
