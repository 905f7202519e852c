"""Results that are costly to get, kept in a file under a digest of what was asked."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from repairgym.jobs.console import progress
from repairgym.jobs.folders import whole_lines
from repairgym.tasks.errors import InputError
from repairgym.tasks.rows import FORMAT_VERSION

Item = TypeVar("Item")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Ledger:
    """Nothing is worked out twice, and a changed question is never given an old answer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._known = {row["key"]: row["value"] for row in map(json.loads, whole_lines(path))}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged; move it away, and what it held is worked out again") from None

    def resolve(
        self, title: str, keyed: Sequence[tuple[str, Item]], work: Callable[[list[Item]], Iterable[tuple[int, Any]]]
    ) -> list[Any]:
        """The value for each key."""
        self.extend(title, keyed, work)
        return [self._known[key] for key, _ in keyed]

    def extend(
        self, title: str, keyed: Sequence[tuple[str, Item]], work: Callable[[list[Item]], Iterable[tuple[int, Any]]]
    ) -> None:
        """`work` gets the items that are new, and yields indices and values in any order."""
        if new := {key: item for key, item in keyed if key not in self._known}:
            keys = list(new)
            with self._path.open("a", buffering=1) as file, progress(title, len(new)) as advance:
                for index, value in work(list(new.values())):
                    self._known[keys[index]] = value
                    file.write(json.dumps({"version": FORMAT_VERSION, "key": keys[index], "value": value}) + "\n")
                    advance("")

    def get(self, key: str) -> Any:
        return self._known.get(key)
