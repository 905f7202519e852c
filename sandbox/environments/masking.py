"""Finds the files in a repository task's containers that would give its repair or its hidden tests away.

A task whose bug was injected lays a buggy file over a commit that has the correct one. And an environment or an image
may hold another copy of the project, at a version that has the fix.
"""

import os
import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from repairgym.sandbox.containers.bubblewrap import PYTEST_MODULES, host_packages
from repairgym.sandbox.containers.command import ROOT
from repairgym.sandbox.containers.container import PRISTINE, ContainerSpec, Mount
from repairgym.sandbox.environments import preparation
from repairgym.sandbox.environments.copies import ARCHIVES, Copy, Listing, find_archives, find_copies
from repairgym.sandbox.environments.tree import Tree
from repairgym.tasks import Changes, Patch, SuiteTests, Task, read_diff, reference_of

_RECORD = ".dist-info/RECORD"
"""An installer lists there the size and hash of each file, which would show the one that the bug has changed."""


@dataclass(frozen=True)
class Concealment:
    """What to hide of a task's container, by absolute paths there."""

    files: tuple[str, ...] = ()
    """The revealing files and their bytecode, which a repair's run finds empty."""
    replacements: Changes = field(default_factory=dict)
    """The same for a writable container, whose tests may import a copy: the task's own text, or no file."""
    parts: tuple[str, ...] = ()
    """What a session does not have. A folder's path ends with a slash. Single files would show where the bug is."""
    touched: tuple[str, ...] = ()
    """The files that a writable session dates afresh, so that the replaced ones do not stand out."""


def concealment(task: Task, files: Changes, tree: Tree, spec: ContainerSpec, image: str | None) -> Concealment:
    """`files` are what the task lays over the tree, and `image` is what it runs in, unless that is bubblewrap."""
    replaced = {path for path, text in files.items() if tree.get(path, text) != text}
    if spec.writable_folder:  # There, even a file that is written again unchanged gets a time of its own.
        replaced = set(files)
    secrets = replaced | (reference_of(task) or Patch()).paths | _hidden_tests(task)
    if not secrets:
        return Concealment()
    own = tuple((path, files[path] if path in files else tree.get(path)) for path in sorted(secrets))
    return _search(own, frozenset(replaced), _Place(spec, image, tree))


@dataclass(frozen=True)
class _Place:
    """A task's environment. The spec's tokens identify its tree."""

    spec: ContainerSpec
    image: str | None
    tree: Tree = field(compare=False)

    @property
    def mounts(self) -> tuple[Mount, ...]:
        return self.spec.mounts + (host_packages() if self.image is None else ())

    def read(self, paths: Collection[str]) -> dict[str, str]:
        found = {}
        for path in paths:
            if mount := next((m for m in self.mounts if path.startswith(f"{m.target}/")), None):
                found[path] = Path(f"{mount.source}{path.removeprefix(mount.target)}").read_bytes()
        if self.image is not None and (rest := set(paths) - found.keys()):
            found |= preparation.read_from_image(self.image, rest)
        return {path: data.decode(errors="surrogateescape") for path, data in found.items()}


def _hidden_tests(task: Task) -> set[str]:
    if not isinstance(tests := task.tests, SuiteTests):
        return set()
    held_back = {name.partition("::")[0] for name in tests.held_back if "::" in name}
    return {*tests.files, *read_diff(tests.patch or "").paths, *held_back}


@lru_cache(maxsize=1024)
def _search(own: tuple[tuple[str, str | None], ...], replaced: frozenset[str], place: _Place) -> Concealment:
    """`own` has each secret path with the text that a session sees there."""
    secrets, tree, home = dict(own), place.tree, place.spec.writable_folder or PRISTINE
    suffixes = frozenset(posixpath.splitext(path)[1] for path in secrets) - {""}
    listing = _listing(place, suffixes | {".py", ".pyc", _RECORD, *ARCHIVES})
    project = {path for path in tree if not path.endswith(".pyc")} | secrets.keys()
    copies = find_copies(listing, project, secrets, home)
    stale = [path for secret in replaced for path in listing.bytecode_of(f"{home}/{secret}")]
    revealing = _revealing(copies, secrets, listing, place)
    archives = {p for p in find_archives(listing, project, secrets) if not tree.is_tracked(p.removeprefix(f"{home}/"))}
    bytecode = [each for path in revealing for each in listing.bytecode_of(path)]
    records = {record for copy in copies for record in _records_of(copy, copy.parts(project, listing), listing, place)}
    if place.spec.writable_folder is None:
        originals = [f"{PRISTINE}/{real}" for path in replaced if (real := tree.resolve(path))]
        # The test runner must keep working where the project is one of its own packages.
        runner = tuple(f"{copy.folder}/{name}" for copy in copies for name in PYTEST_MODULES)
        masked = [path for path in (*revealing, *bytecode) if not _is_within(path.removesuffix(".py"), runner)]
        parts = archives.union(records, *(copy.parts(project, listing) for copy in copies))
        return Concealment(tuple(sorted({*originals, *stale, *masked, *archives})), parts=_outermost(parts, listing))
    altered = [copy for copy in copies if any(path.startswith(f"{copy.folder}/") for path in revealing)]
    touched = {path for copy in altered for part in copy.parts(project, listing) for path in listing.below(part)}
    if replaced:
        touched |= {f"{home}/{path}" for path in project if tree.is_tracked(path)}
    compiled = {each for path in touched for each in listing.bytecode_of(path)}
    histories = {f"{copy.folder}/.git" for copy in copies if not copy.is_installed}
    replacements: Changes = {**revealing, **dict.fromkeys([*stale, *bytecode, *archives])}
    return Concealment((), replacements, tuple(sorted(compiled | histories | records)), tuple(sorted(touched)))


def _revealing(copies: set[Copy], secrets: Mapping[str, str | None], listing: Listing, place: _Place) -> Changes:
    """The copies of secret files that differ from what a session sees, each with that text."""
    found = {own: text for copy in copies for path, text in secrets.items() if (own := copy.path_of(path))}
    texts = place.read(found.keys() & listing.paths)
    return {path: found[path] for path, text in texts.items() if text != found[path]}


def _records_of(copy: Copy, parts: set[str], listing: Listing, place: _Place) -> set[str]:
    """The installer's records that list these parts of a copy."""
    beside = (path for path in listing.paths if path.endswith(_RECORD) and path.rsplit("/", 2)[0] == copy.folder)
    names = {path.removeprefix(f"{copy.folder}/") for path in parts}
    return {record for record, listed in _installed_by(place, frozenset(beside)).items() if listed & names}


@lru_cache(maxsize=8)
def _installed_by(place: _Place, records: frozenset[str]) -> dict[str, set[str]]:
    """The files and folders that each record has at the top of its site."""
    texts = place.read(records)
    return {path: {line.partition(",")[0].partition("/")[0] for line in texts[path].splitlines()} for path in texts}


def _outermost(paths: set[str], listing: Listing) -> tuple[str, ...]:
    folders = paths & listing.folders
    kept = (path for path in paths if not _is_within(posixpath.dirname(path), folders))
    return tuple(sorted(f"{path}/" if path in folders else path for path in kept))


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


@lru_cache(maxsize=8)
def _listing(place: _Place, suffixes: frozenset[str]) -> Listing:
    """The container's regular files with these suffixes, and the HEAD of each git repository."""
    endings, paths = (*sorted(suffixes), "/.git/HEAD"), []
    if place.image is not None:
        covered = () if place.spec.writable_folder else (ROOT, "/tmp", *(mount.target for mount in place.mounts))
        paths += [path for path in _list_image(place.image, endings) if not _is_within(path, covered)]
    return Listing([*paths, *(path for mount in place.mounts for path in _list_mount(mount, endings))])


_list_image = lru_cache(maxsize=4)(preparation.list_image)


@lru_cache(maxsize=32)
def _list_mount(mount: Mount, endings: tuple[str, ...]) -> list[str]:
    files = (f"{folder}/{name}" for folder, _, names in os.walk(mount.source) for name in names)
    wanted = (file for file in files if file.endswith(endings) and not os.path.islink(file))
    return [mount.target + file.removeprefix(str(mount.source)) for file in wanted]
