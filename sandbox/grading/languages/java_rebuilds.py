"""Compiles only the files in which a repair differs from the last one of its task that was compiled whole.

What is inside a method cannot change another file's classes. The compiler checks that nothing else differs, and if it
does, or the files do not compile, everything is compiled. Either way the classes are those of a whole compilation.
"""

import contextlib
import re
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from repairgym.sandbox.containers.command import HARNESS, ROOT, BuildError
from repairgym.sandbox.environments.tree import ChangedTree
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.languages import java

_EARLIER_SOURCES = f"{HARNESS}/earlier"
"""Compiler.java looks here for what to compare a source with."""
_EARLIER_CLASSES = f"{HARNESS}/compiled"
_LOCAL_PART = re.compile(r"\$\d[^/]*$")
_MIN_FILES_SPARED = 8
_MAX_KEPT_BYTES = 128 << 20


@dataclass(frozen=True)
class _Build:
    """A whole compilation: the files that were written over the repository, and the classes that came of it."""

    written: Mapping[str, str | None]
    files: ChangedTree
    classes: Mapping[str, bytes]
    size: int


_builds: OrderedDict[tuple[object, ...], _Build] = OrderedDict()
_lock = threading.Lock()


def compile_project(
    candidate: Candidate, sources: Sequence[str], classpath: Sequence[str], options: Sequence[str]
) -> Mapping[str, bytes]:
    config, written = candidate.slot.config, {**candidate.underlay, **candidate.files}
    settings = (tuple(classpath), tuple(options), candidate.task.compile_flags)
    key = (config.backend, config.image, candidate.environment, candidate.task.id, tuple(sources), settings)
    if (earlier := _builds.get(key)) and (changed := _changed_sources(candidate, sources, earlier)) is not None:
        with contextlib.suppress(BuildError):
            return _recompile(candidate, sources, changed, earlier, classpath, options)
    classes = java.compile_sources(candidate, sources, {}, ("-cp", ":".join(classpath), *options))
    if len(sources) > _MIN_FILES_SPARED and not any(path.endswith("module-info.java") for path in sources):
        size = sum(len(content or "") for content in (*classes.values(), *written.values()))
        _keep(key, _Build(written, ChangedTree(candidate.tree, written), classes, size))
    return classes


def _changed_sources(candidate: Candidate, sources: Sequence[str], earlier: _Build) -> list[str] | None:
    """None if another kind of file differs, or so many that little would be spared."""
    touched = {*earlier.written, *candidate.underlay, *candidate.files}
    changed = sorted(path for path in touched if earlier.files.get(path) != candidate.read(path))
    is_worth_it = set(changed) <= set(sources) and len(sources) - len(changed) >= _MIN_FILES_SPARED
    return changed if is_worth_it else None


def _recompile(
    candidate: Candidate,
    sources: Sequence[str],
    changed: Sequence[str],
    earlier: _Build,
    classpath: Sequence[str],
    options: Sequence[str],
) -> Mapping[str, bytes]:
    """The other sources are taken away, so that the compiler reads their classes instead."""
    if not changed:
        return earlier.classes
    files: dict[str, str | None] = {path: None for path in sources if path not in changed}
    files |= {f"{_EARLIER_SOURCES}{ROOT}/{path}": earlier.files.get(path) for path in changed}
    blobs = {_EARLIER_CLASSES + path.removeprefix(java.CLASSES): data for path, data in earlier.classes.items()}
    command = java.compilation(candidate, changed, files, ("-cp", ":".join([_EARLIER_CLASSES, *classpath]), *options))
    fresh = candidate.build(replace(command, blobs=blobs))
    replaced = set(map(_named_class, fresh))
    return {path: data for path, data in earlier.classes.items() if _named_class(path) not in replaced} | dict(fresh)


def _named_class(path: str) -> str:
    """The path of a class, less any part that names a local or anonymous class, which only its own file can use."""
    return _LOCAL_PART.sub("", path.removesuffix(".class"))


def _keep(key: tuple[object, ...], build: _Build) -> None:
    with _lock:
        _builds.pop(key, None)
        _builds[key] = build
        while sum(each.size for each in _builds.values()) > _MAX_KEPT_BYTES:
            _builds.popitem(last=False)
