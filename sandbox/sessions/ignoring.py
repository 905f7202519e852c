"""Asks git which of a session's files it ignores. The container needs no git for that."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from repairgym.tasks.projects.git import NO_USER_SETTINGS, run_git

CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis")
"""Folders that are ignored in every project."""
_SECONDS = 20


def is_cache(path: str) -> bool:
    return any(part in CACHES for part in path.split("/"))


def ignored_paths(rules: Mapping[str, bytes], paths: Collection[str]) -> set[str]:
    """Those of the paths that these `.gitignore` files name, or none if their patterns take git too long."""
    if not rules or not paths:
        return set()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        run_git(root, ["init", "--quiet", "--template="], variables=NO_USER_SETTINGS)
        for path, data in rules.items():
            with contextlib.suppress(OSError, RecursionError):  # Its path is too long.
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_bytes(data)
        asked = b"".join(b"./%s\0" % os.fsencode(path) for path in paths)
        arguments = ["-c", "core.excludesFile=/dev/null", "check-ignore", "--no-index", "-z", "--stdin"]
        try:
            answer = run_git(root, arguments, stdin=asked, variables=NO_USER_SETTINGS, seconds=_SECONDS).stdout
        except subprocess.TimeoutExpired:
            return set()
    return {os.fsdecode(path).removeprefix("./") for path in answer.split(b"\0") if path}
