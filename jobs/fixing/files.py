"""Which of a project's files go into the sandbox, and a private git repository that holds them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from repairgym.common import InfrastructureError, InputError
from repairgym.jobs.console import say
from repairgym.tasks import run_git

MAX_FILE_MB = 32
MAX_TOTAL_MB = 1024
_UNCHANGED_BYTES = "* -text -filter -ident -working-tree-encoding\n"


def is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def list_files(root: Path, store: Path) -> list[str]:
    """Lists the files to copy, except ignored ones, dependencies and huge ones. Makes `store` an empty repository."""
    _git(store.parent, "init", "--quiet", "--bare", "--template=", str(store))
    kept, total = [], 0
    left_out: dict[str, dict[str, None]] = defaultdict(dict)
    holds_dependencies = cache(lambda folder: folder.name == "node_modules" or is_environment(root / folder))
    for path in sorted(set(_unignored(root, store))):
        file = root / path
        if folder := next(filter(holds_dependencies, reversed(Path(path).parents[:-1])), None):
            left_out["dependencies"][f"{folder}/"] = None
        elif not file.is_symlink() and not os.access(file, os.R_OK):
            left_out["unreadable"][path] = None
        elif (size := file.lstat().st_size) > MAX_FILE_MB << 20:
            left_out[f"over {MAX_FILE_MB} MB"][path] = None
        elif "__pycache__" not in Path(path).parts:
            kept.append(path)
            total += size
    for reason, paths in left_out.items():
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        say(f"Not copied ({reason}): {', '.join(list(paths)[:3])}{more}")
    if total > MAX_TOTAL_MB << 20:
        raise InputError(f"{root} holds over {MAX_TOTAL_MB} MB; put what the tests do not need in its .gitignore")
    return kept


def commit_files(root: Path, paths: Sequence[str], store: Path) -> str:
    """Commits the files byte for byte, whatever git's settings. The commit's hash is unique to this run."""
    (store / "info").mkdir(exist_ok=True)
    (store / "info/attributes").write_text(_UNCHANGED_BYTES)
    git = partial(_git, root, f"--git-dir={store}", f"--work-tree={root}", "-c", "core.compression=0")
    git("update-index", "--add", "-z", "--stdin", stdin="".join(f"{path}\0" for path in paths))
    author = ("-c", "user.name=repairgym", "-c", "user.email=fix@localhost")
    return git(*author, "commit-tree", "--no-gpg-sign", "-m", str(store), git("write-tree").strip()).strip()


def _unignored(folder: Path, store: Path) -> Iterator[str]:
    """Lists files, with those of submodules. .gitignore applies even if no repository tracks the folder."""
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = _git(folder, *listing, may_fail=True) or _git(folder, f"--git-dir={store}", "--work-tree=.", *listing)
    for name in names.split("\0")[:-1]:
        path = folder / name
        if os.path.islink(path) or os.path.isfile(path):
            yield name
        elif os.path.exists(path / ".git"):
            yield from (f"{name.rstrip('/')}/{inner}" for inner in _unignored(path, store))


def _git(folder: Path, *arguments: str, stdin: str = "", may_fail: bool = False) -> str:
    result = run_git(folder, arguments, stdin=os.fsencode(stdin))
    if result.returncode != 0 and not may_fail:
        raise InfrastructureError(f"git cannot copy {folder}: {result.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(result.stdout)
