"""Finds copies of a project among a container's other files, such as an installed release that has the fix."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

_SITE = re.compile(r"(.*/)?(site-packages|dist-packages|[^/]+\.egg|build/lib[^/]*|opt/repairgym)")
_LIBRARY = re.compile(r"/(lib(64)?/python[\d.]*|node_modules)/")
ARCHIVES = (".whl", ".egg", ".tar.gz", ".zip")


class Listing:
    """The absolute paths of some of a container's files."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths, self.folders = frozenset(paths), set[str]()
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._bytecode: dict[str, list[str]] = defaultdict(list)
        for path in self.paths:
            folder, _, name = path.rpartition("/")
            self._by_name[name].append(path)
            if name.endswith(".pyc"):
                self._bytecode[f"{folder.removesuffix('/__pycache__')}/{name.partition('.')[0]}.py"].append(path)
            while folder and folder not in self.folders:
                self.folders.add(folder)
                folder = folder.rpartition("/")[0]

    def ending_with(self, path: str) -> list[str]:
        return [each for each in self._by_name.get(posixpath.basename(path), ()) if each.endswith(f"/{path}")]

    def below(self, path: str) -> list[str]:
        return [each for each in self.paths if each == path or each.startswith(f"{path}/")]

    def bytecode_of(self, path: str) -> list[str]:
        return self._bytecode.get(path, [])


@dataclass(frozen=True)
class Copy:
    """A folder that holds what the project has in its folder `root`, which is empty or ends with a slash."""

    folder: str
    root: str

    @property
    def is_installed(self) -> bool:
        """Whether it holds other projects' packages too. Otherwise it is a checkout."""
        return _SITE.fullmatch(self.folder) is not None

    def path_of(self, path: str) -> str | None:
        return f"{self.folder}/{path.removeprefix(self.root)}" if path.startswith(self.root) else None

    def parts(self, project: Collection[str], listing: Listing) -> set[str]:
        """The project's packages and modules in it. They are the same for all tasks, so they point to no file."""
        if self.is_installed:
            tops = {_package_of(path, project) for path in project if path.endswith(".py")}
        else:
            inside = (path.removeprefix(self.root) for path in project if path.startswith(self.root))
            tops = {self.root + name for name in (".git", *(path.partition("/")[0] for path in inside))}
        found = {own for top in tops if (own := self.path_of(top)) in listing.paths or own in listing.folders}
        return {each for path in found if path for each in (path, *listing.bytecode_of(path))}


def find_copies(listing: Listing, project: Collection[str], secrets: Collection[str], home: str) -> set[Copy]:
    """The copies that have a secret file, or its package. `home` is where the container has the project itself."""
    found = set()
    for secret in secrets:
        package, suffix = _package_of(secret, project), posixpath.splitext(secret)[1]
        for root in _roots(package):
            for probe in {secret, f"{package}/__init__.py"}:
                inside = probe.removeprefix(root)
                for path in listing.ending_with(inside):
                    copy = Copy(path.removesuffix(f"/{inside}"), root)
                    if copy.is_installed:
                        is_copy = suffix == ".py" and not _runs_conda(copy.folder, listing)
                    else:
                        is_copy = not f"{copy.folder}/".startswith(f"{home}/") and _mirrors(
                            copy, listing, project, suffix
                        )
                    if is_copy and f"{copy.folder}/" != f"{home}/{root}":
                        found.add(copy)
    return found


def find_archives(listing: Listing, project: Collection[str], secrets: Collection[str]) -> set[str]:
    """Wheels and source archives that are named after a package with a secret file."""
    names = {posixpath.basename(_package_of(path, project)).removesuffix(".py") for path in secrets}
    pattern = "|".join(re.escape(name).replace("_", "[-_.]") for name in names)
    named = re.compile(rf"(?i).*/(?:{pattern})-\d[^/]*")
    return {path for path in listing.paths if path.endswith(ARCHIVES) and named.fullmatch(path)}


def _package_of(path: str, project: Collection[str]) -> str:
    """The outermost package that holds a file, or else the file. The project's own folder is none."""
    parts = path.split("/")
    folders = ("/".join(parts[:depth]) for depth in range(1, len(parts)))
    return next((folder for folder in folders if f"{folder}/__init__.py" in project), path)


def _roots(package: str) -> Iterator[str]:
    """The folders from which it may be imported. A test's helper is never installed by itself."""
    *folders, name = package.split("/")
    is_helper = name.endswith(".py") and not name.startswith("test") and any("test" in each for each in folders)
    for depth in range(len(folders) + (not is_helper)):
        yield "".join(f"{folder}/" for folder in folders[:depth])


def _mirrors(copy: Copy, listing: Listing, project: Collection[str], suffix: str) -> bool:
    """Whether most of the project's files of one kind are there, and the folder is no library's own."""
    if not copy.folder or _LIBRARY.search(f"{copy.folder}/"):
        return False
    wanted = [own for path in project if path.endswith(suffix) and (own := copy.path_of(path))]
    num_there = sum(path in listing.paths for path in wanted)
    return num_there >= 2 and 2 * num_there > len(wanted)


def _runs_conda(site: str, listing: Listing) -> bool:
    """Whether these are the packages with which conda activates another environment. It needs them whole."""
    return f"{site}/conda" in listing.folders and f"{site.partition('/lib/')[0]}/envs" in listing.folders
