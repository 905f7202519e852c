"""Reads a git repository's history, and writes nothing to it."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path

from repairgym.common import InfrastructureError, InputError, as_input_error

# These turn off features that would write under .git.
_SETTINGS = ("-c", "core.splitIndex=false", "-c", "core.fsmonitor=false")
_VARIABLES = {"GIT_NO_LAZY_FETCH": "1"}
NO_USER_SETTINGS = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
"""Variables for a command whose result must not depend on how git is configured here."""
_SET_BY_HOOKS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


def run_git(
    folder: Path,
    arguments: Sequence[str],
    *,
    stdin: bytes = b"",
    variables: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    inherited = {name: value for name, value in os.environ.items() if name not in _SET_BY_HOOKS}
    command, env = ["git", "-C", str(folder), *_SETTINGS, *arguments], {**inherited, **_VARIABLES, **(variables or {})}
    try:
        return subprocess.run(command, env=env, input=stdin, capture_output=True, timeout=seconds)
    except FileNotFoundError:
        raise InfrastructureError("git is not installed") from None


@dataclass(frozen=True)
class Commit:
    """One entry of a repository's log."""

    hash: str
    parents: tuple[str, ...]
    message: str
    date: date


@dataclass(frozen=True)
class Git:
    """A local git repository, to read from. What cannot be read raises InputError, with git's own message."""

    path: Path
    folder: str = ""
    """A folder of the repository, such as one project of a monorepo. If set, only its files are seen."""

    @classmethod
    def at(cls, folder: Path) -> "Git":
        """Opens a checkout, a folder of one, or a bare repository."""
        git = cls(Path(os.path.abspath(folder.expanduser())))
        if not git.path.is_dir():
            raise InputError(f"{folder} is not a folder; give the path of a local git repository")
        if inside := git._text("rev-parse", "--show-prefix").removesuffix("\n").rstrip("/"):
            git = cls(Path(git._text("rev-parse", "--show-toplevel").removesuffix("\n")), inside)
            if not git._text("rev-list", "-1", "--all", "--", f":(literal){inside}"):
                raise InputError(f"{folder} is the folder {inside} of a git repository, and no commit has it")
        return git

    def resolve(self, revision: str) -> str:
        with as_input_error(f"cannot read commit {revision}", InputError):
            return self._text("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()

    def log(self, revisions: str) -> list[Commit]:
        """Lists the commits, newest first."""
        options = ("-z", "--date-order", "--no-show-signature", "--encoding=UTF-8", "--format=%cs %H %P%n%B")
        entries = self._run("log", *options, "--end-of-options", revisions, "--").decode(errors="replace").split("\0")
        parts = ((entry.partition("\n")[0].split(), entry.partition("\n")[2].strip()) for entry in entries if entry)
        return [Commit(own, tuple(parents), text, date.fromisoformat(day)) for (day, own, *parents), text in parts]

    def version(self, commit: str) -> str:
        """The number in the latest tag before a commit, or 0."""
        tag = run_git(self.path, ["describe", "--tags", "--abbrev=0", commit]).stdout.decode(errors="replace")
        number = re.search(r"\d+(\.\d+)+", tag)
        return number[0] if number else "0"

    def changed_paths(self, before: str, after: str) -> list[str]:
        options = ["-r", "-z", "--name-only", "--no-renames"]
        if self.folder:
            options.append(f"--relative={self.folder}/")
        return self._text("diff-tree", *options, before, after).split("\0")[:-1]

    def blobs(self, commit: str) -> dict[str, str]:
        """Maps each regular file's path to the id of its blob."""
        return {path: name for path, mode, name in self._entries(commit) if mode.startswith("100")}

    def paths(self, commit: str) -> list[str]:
        """The paths of all that a commit has, links too."""
        return [path for path, _, _ in self._entries(commit)]

    def read(self, blob: str) -> str:
        return self._text("cat-file", "blob", blob)

    def check_out(self, commit: str, tree: Path) -> None:
        """Writes a commit's files, through a temporary index. History is left out, since it may hold the fix."""
        with tempfile.TemporaryDirectory() as folder:
            self._run("read-tree", "--no-sparse-checkout", f"{commit}:{self.folder}", GIT_INDEX_FILE=f"{folder}/index")
            self._run(f"--work-tree={tree}", "checkout-index", "--all", GIT_INDEX_FILE=f"{folder}/index")

    def _entries(self, commit: str) -> Iterator[tuple[str, str, str]]:
        """Yields each entry's path, mode and object. A commit that lacks the folder has none."""
        prefix = f"{self.folder}/" if self.folder else ""
        for entry in self._text("ls-tree", "-r", "-z", commit, prefix or ".").split("\0")[:-1]:
            about, _, path = entry.partition("\t")
            yield path.removeprefix(prefix), about.split()[0], about.split()[2]

    def _text(self, *arguments: str) -> str:
        return self._run(*arguments).decode("utf-8", "surrogateescape")

    def _run(self, *arguments: str, **variables: str) -> bytes:
        if (result := run_git(self.path, arguments, variables=variables)).returncode != 0:
            raise InputError(f"{self.path}: {result.stderr.decode(errors='replace').strip().removeprefix('fatal: ')}")
        return result.stdout


class Snapshot(Mapping[str, str]):
    """A commit's files, read as they are asked for. Bytes that are not UTF-8 become surrogates."""

    def __init__(self, git: Git, commit: str) -> None:
        self._git, self._commit = git, commit

    def __getitem__(self, path: str) -> str:
        return _read_blob(self._git, self._blobs[path])

    def __contains__(self, path: object) -> bool:
        return path in self._blobs

    def __iter__(self) -> Iterator[str]:
        return iter(self._blobs)

    def __len__(self) -> int:
        return len(self._blobs)

    @cached_property
    def _blobs(self) -> dict[str, str]:
        return self._git.blobs(self._commit)


_read_blob = lru_cache(maxsize=512)(Git.read)
"""Neighbouring commits share nearly all their files."""
