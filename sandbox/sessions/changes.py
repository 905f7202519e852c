"""Turns what a session's container reports of its files into the diff that is graded."""

import posixpath
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from repairgym.sandbox.containers.command import Command, Entry, FileStatus, Outcome
from repairgym.sandbox.sessions.ignoring import ignored_paths, is_cache
from repairgym.tasks import EXECUTABLE, LINK, MAX_CHANGED_BYTES, MAX_PATCH_BYTES, REGULAR, Blob, Changes
from repairgym.tasks.patches.diffs import LEFT_OUT
from repairgym.tasks.patches.exact_diffs import diff_file, join_diffs
from repairgym.tasks.patches.git_headers import quoted

_ROOM = MAX_PATCH_BYTES - (64 << 10)
"""A diff must fit in a reply, with its fence and its notes."""
_HEADER_BYTES, _MAX_NAMED, _MAX_LOOSE_FILES, _MAX_RULE_BYTES = 250, 5, 50, 1 << 20
_UNKNOWN = "\0"
"""It stands for a text that the host does not have. Being binary, it makes the diff give the new file whole."""
_IGNORED, _NOT_A_FILE, _HELD_BACK = "because git ignores it", "as git has no such kind of file", "as a held-back test"
_TOO_LARGE = f"because a diff may have {MAX_PATCH_BYTES >> 20} MB"


@dataclass(frozen=True)
class Work:
    """How a working copy differs from the task's code."""

    changes: Changes = field(default_factory=dict)
    diff: str = ""
    notes: tuple[str, ...] = ()
    """A sentence for each reason why something is not in the diff."""


@dataclass(frozen=True)
class _Change:
    """What has become of one path."""

    after: Blob | None
    parts: list[str]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


class ChangeTracker:
    """Follows one working copy. A file is fetched and compared again only once its status has changed."""

    def __init__(
        self,
        send: Callable[[Command], Outcome],
        sources: Mapping[str, str],
        is_tracked: Callable[[str], bool],
        held_back: Collection[str],
    ) -> None:
        self._send, self._sources, self._is_tracked, self._held_back = send, sources, is_tracked, held_back
        self._known: dict[Entry, _Change] = {}
        self._rule_files: list[Entry] = []
        self._rules: Mapping[str, bytes] = {}
        self._is_ignored: dict[str, bool] = {}

    def work(self) -> Work:
        entries = sorted(self._send(Command(session="diff")).entries, key=lambda entry: entry.path)
        left_out: dict[str, list[str]] = defaultdict(list)
        graded = self._graded(entries, left_out)
        taken = self._fitting(graded, left_out)
        ordered = sorted((entry for entry in taken if taken[entry].parts), key=lambda entry: entry.path)
        changes: Changes = {entry.path: taken[entry].after for entry in ordered}
        diff = join_diffs(part for entry in ordered for part in taken[entry].parts)
        return Work(changes, diff, tuple(_note(reason, paths) for reason, paths in left_out.items()))

    def _graded(self, entries: list[Entry], left_out: dict[str, list[str]]) -> list[Entry]:
        """The entries that git would show as changed, with None for a status that is no file's or link's."""
        changed = [entry for entry in entries if entry.before != entry.now]
        untracked = {entry.path for entry in changed if not (entry.before and self._is_tracked(entry.path))}
        caches = set(filter(is_cache, untracked))
        ignored = self._ignored(entries, untracked - caches)
        emptied = {str(folder) for entry in changed if entry.before for folder in PurePosixPath(entry.path).parents}
        graded = []
        for entry in changed:
            own = Entry(entry.path, _as_file(entry.before), _as_file(entry.now))
            if entry.path in ignored:
                left_out[_IGNORED].append(entry.path)
            elif entry.path in self._held_back:
                left_out[_HELD_BACK].append(entry.path)
            elif entry.path not in caches:
                if entry.now and not own.now and entry.path not in emptied:
                    left_out[_NOT_A_FILE].append(entry.path + ("/" if stat.S_ISDIR(entry.now.mode) else ""))
                if own.before or own.now:
                    graded.append(own)
        return graded

    def _ignored(self, entries: list[Entry], paths: set[str]) -> set[str]:
        if not paths:
            return set()
        files = [each for each in entries if posixpath.basename(each.path) == ".gitignore" and not is_cache(each.path)]
        if files != self._rule_files:
            readable = [each.path for each in files if each.now and each.now.size <= _MAX_RULE_BYTES]
            self._rule_files, self._rules, self._is_ignored = files, self._read(readable), {}
        asked = paths - self._is_ignored.keys()
        found = ignored_paths(self._rules, asked)
        self._is_ignored |= {path: path in found for path in asked}
        return {path for path in paths if self._is_ignored[path]}

    def _fitting(self, entries: list[Entry], left_out: dict[str, list[str]]) -> dict[Entry, _Change]:
        """As many changes as a diff can hold: all deletions, then edits, and then new files, the smallest first."""
        deleted = [entry for entry in entries if entry.now is None]
        room = _ROOM - sum(_HEADER_BYTES + 2 * len(entry.path) for entry in deleted)
        to_fetch, batches = MAX_CHANGED_BYTES, []
        for batch in _batches([entry for entry in entries if entry.now is not None]):
            size = _bytes_of(batch)
            if size > to_fetch or (batch[0].before is None and size > 2 * _ROOM):
                left_out[_TOO_LARGE] += [entry.path for entry in batch]
            else:
                to_fetch -= size
                batches.append(batch)
        self._compare([*deleted, *(entry for batch in batches for entry in batch)])
        taken: dict[Entry, _Change] = {}
        for batch in batches:
            if not all(entry in self._known for entry in batch):
                left_out["because it cannot be read"] += [entry.path for entry in batch]
            elif (size := sum(self._known[entry].size for entry in batch)) > room:
                left_out[_TOO_LARGE] += [entry.path for entry in batch]
            else:
                room -= size
                taken |= {entry: self._known[entry] for entry in batch}
        for entry in deleted:
            if (change := self._known[entry]).size <= room:
                room -= change.size
            else:
                change = _Change(None, diff_file(entry.path, self._before(entry), None, as_binary=True))
            taken[entry] = change
        return taken

    def _compare(self, entries: list[Entry]) -> None:
        self._known = {entry: self._known[entry] for entry in entries if entry in self._known}
        new = [entry for entry in entries if entry not in self._known]
        contents = self._read([entry.path for entry in new if entry.now and stat.S_ISREG(entry.now.mode)])
        for entry in new:
            if entry.now and stat.S_ISREG(entry.now.mode) and entry.path not in contents:
                continue
            data = contents.get(entry.path, b"").decode(errors="surrogateescape")
            after = None if entry.now is None else _blob(entry.now, data)
            self._known[entry] = _Change(after, diff_file(entry.path, self._before(entry), after))

    def _before(self, entry: Entry) -> Blob | None:
        return None if entry.before is None else _blob(entry.before, self._sources.get(entry.path, _UNKNOWN))

    def _read(self, paths: list[str]) -> Mapping[str, bytes]:
        return self._send(Command(session="read", collect=tuple(paths))).collected if paths else {}


def _as_file(status: FileStatus | None) -> FileStatus | None:
    return status if status and (stat.S_ISREG(status.mode) or stat.S_ISLNK(status.mode)) else None


def _blob(status: FileStatus, text: str) -> Blob:
    if stat.S_ISLNK(status.mode):
        return Blob(status.target, LINK)
    return Blob(text, EXECUTABLE if status.mode & stat.S_IXUSR else REGULAR)


def _bytes_of(entries: Iterable[Entry]) -> int:
    return sum(entry.now.size + _HEADER_BYTES for entry in entries if entry.now)


def _batches(entries: list[Entry]) -> list[list[Entry]]:
    """Divides changes into what is kept or left out together, such as all the new files of a virtual environment."""
    by_top: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.before is None:
            by_top[entry.path.partition("/")[0]].append(entry)
    batches = [[entry] for entry in entries if entry.before is not None]
    for own in by_top.values():
        is_bulk = len(own) > _MAX_LOOSE_FILES and _bytes_of(own) > _ROOM // 2
        batches += _by_folder(own) if is_bulk else [[entry] for entry in own]
    return sorted(batches, key=lambda batch: (batch[0].before is None, _bytes_of(batch)))


def _by_folder(entries: list[Entry]) -> list[list[Entry]]:
    """One batch for each thing in the entries' common folder, so that a module does not go with litter beside it."""
    depth = len(posixpath.commonpath([entry.path for entry in entries]).split("/"))
    batches: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        batches[entry.path.split("/")[depth]].append(entry)
    return list(batches.values())


def _note(reason: str, paths: list[str]) -> str:
    """Names the paths. Many that share their top folder are counted in one name."""
    by_top: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        by_top[path.partition("/")[0]].append(path)
    names = []
    for own in by_top.values():
        if len(own) > _MAX_NAMED:
            names.append(f"{len(own)} files in {quoted(posixpath.commonpath(own)[:200])}/")
        else:
            names += [quoted(path[:200]) for path in own]
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return f"{LEFT_OUT}{reason}: {', '.join(names[:_MAX_NAMED])}{more}"
