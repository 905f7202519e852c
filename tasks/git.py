"""Reads a git repository's history, and writes nothing to it."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from repairgym.common import InfrastructureError, InputError, as_input_error

# These turn off features that would write under .git.
_SETTINGS = ("-c", "core.splitIndex=false", "-c", "core.fsmonitor=false")
_VARIABLES = {"GIT_NO_LAZY_FETCH": "1"}
_SET_BY_HOOKS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


def run_git(
    folder: Path, arguments: Sequence[str], *, stdin: bytes = b"", variables: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    inherited = {name: value for name, value in os.environ.items() if name not in _SET_BY_HOOKS}
    command, env = ["git", "-C", str(folder), *_SETTINGS, *arguments], {**inherited, **_VARIABLES, **(variables or {})}
    try:
        return subprocess.run(command, env=env, input=stdin, capture_output=True)
    except FileNotFoundError:
        raise InfrastructureError("git is not installed") from None


@dataclass(frozen=True)
class Commit:
    """One entry of a repository's log."""

    hash: str
    parents: tuple[str, ...]
    message: str


@dataclass(frozen=True)
class Git:
    """A local git repository, to read from. What cannot be read raises InputError, with git's own message."""

    path: Path

    @classmethod
    def at(cls, folder: Path) -> "Git":
        """Opens a folder, which must be the top of a checkout or a bare repository."""
        git = cls(Path(os.path.abspath(folder.expanduser())))
        if not git.path.is_dir():
            raise InputError(f"{folder} is not a folder; give the path of a local git repository")
        if inside := git._text("rev-parse", "--show-prefix").strip():
            raise InputError(f"{folder} is the folder {inside} of a git repository; give the top of the repository")
        return git

    def resolve(self, revision: str) -> str:
        with as_input_error(f"cannot read commit {revision}", InputError):
            return self._text("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()

    def log(self, revisions: str) -> list[Commit]:
        """Lists the commits, newest first."""
        options = ("-z", "--no-show-signature", "--encoding=UTF-8", "--format=%H %P%n%B")
        entries = self._run("log", *options, "--end-of-options", revisions, "--").decode(errors="replace").split("\0")
        parts = (entry.partition("\n") for entry in entries if entry)
        return [Commit(hashes.split()[0], tuple(hashes.split()[1:]), message.strip()) for hashes, _, message in parts]

    def changed_paths(self, before: str, after: str) -> list[str]:
        return self._text("diff-tree", "-r", "-z", "--name-only", "--no-renames", before, after).split("\0")[:-1]

    def blobs(self, commit: str) -> dict[str, str]:
        """Maps each regular file's path to the id of its blob."""
        entries = (entry.partition("\t") for entry in self._text("ls-tree", "-r", "-z", commit).split("\0"))
        return {path: about.split()[2] for about, _, path in entries if about.startswith("100")}

    def read(self, blob: str) -> str:
        return self._text("cat-file", "blob", blob)

    def check_out(self, commit: str, tree: Path) -> None:
        """Writes a commit's files, through a temporary index. History is left out, since it may hold the fix."""
        with tempfile.TemporaryDirectory() as folder:
            self._run("read-tree", "--no-sparse-checkout", commit, GIT_INDEX_FILE=f"{folder}/index")
            self._run(f"--work-tree={tree}", "checkout-index", "--all", GIT_INDEX_FILE=f"{folder}/index")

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
        return self._git.read(self._blobs[path])

    def __contains__(self, path: object) -> bool:
        return path in self._blobs

    def __iter__(self) -> Iterator[str]:
        return iter(self._blobs)

    def __len__(self) -> int:
        return len(self._blobs)

    @cached_property
    def _blobs(self) -> dict[str, str]:
        return self._git.blobs(self._commit)
