"""Finds the files in a repository task's container that would give its repair away.

A task whose bug was injected lays a buggy file over a commit that has the correct one. And an environment may hold an
installed copy of the project, at a version that has the fix. Each such file is mounted over with an empty one.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from glob import escape
from pathlib import Path, PurePosixPath

from repairgym.sandbox.bubblewrap import PYTEST_MODULES
from repairgym.sandbox.container import PRISTINE, Mount
from repairgym.tasks import Patch, Task, reference_of

_INSTALLED = ("lib/python*/site-packages", "lib/python*/site-packages/*.egg")
_BUILT = ("build/lib*", ".venv/lib/python*/site-packages", "venv/lib/python*/site-packages")


def revealing_files(task: Task, tree: Mapping[str, str], mounts: tuple[Mount, ...]) -> tuple[str, ...]:
    """The paths, in the container, of the correct versions of the task's files and of their bytecode."""
    replaced = frozenset(path for path, text in task.files.items() if tree.get(path, text) != text)
    return _search(replaced, replaced | (reference_of(task) or Patch()).paths, mounts)


@lru_cache(maxsize=4096)
def _search(replaced: frozenset[str], secret: frozenset[str], mounts: tuple[Mount, ...]) -> tuple[str, ...]:
    [repository] = (mount for mount in mounts if mount.target == PRISTINE)
    found = list(_existing(repository, replaced))
    names = [_import_path(path, repository.source) for path in secret if path.endswith(".py")]
    # The test runner must keep working where the project is one of its own packages.
    modules = [escape(str(each)) for each in names if each.parts[0].removesuffix(".py") not in PYTEST_MODULES]
    for mount in mounts:
        folders = _BUILT if mount is repository else _INSTALLED
        copies = (copy for folder in folders for module in modules for copy in mount.source.glob(f"{folder}/{module}"))
        found += _existing(mount, (str(copy.relative_to(mount.source)) for copy in copies))
    return tuple(sorted(set(found)))


def _import_path(path: str, root: Path) -> PurePosixPath:
    """Where a source file lies once it is installed: below its outermost package."""
    pure = PurePosixPath(path)
    packages = [folder for folder in pure.parents[:-1] if (root / folder / "__init__.py").exists()]
    return pure.relative_to((packages[-1] if packages else pure).parent)


def _existing(mount: Mount, paths: Iterable[str]) -> Iterator[str]:
    """Yields the container's path of each of these files in a mount, and of its bytecode. Links are followed."""
    root = mount.source.resolve()
    for file in (root / path for path in paths):
        for each in map(Path.resolve, [file, *file.parent.glob(f"__pycache__/{escape(file.stem)}.*.pyc")]):
            if each.is_file() and each.is_relative_to(root):
                yield f"{mount.target}/{each.relative_to(root)}"
