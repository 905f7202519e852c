"""The one store for costly results: a JSON Lines file from which interrupted work resumes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from repairgym.common import FORMAT_VERSION, InputError
from repairgym.jobs.console import progress

Item = TypeVar("Item")
Row = dict[str, Any]


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class JsonlStore:
    """Rows that are appended as they are computed, and identified by some of their fields."""

    def __init__(self, path: Path, *key_fields: str) -> None:
        self._path, self._key_of = path, itemgetter(*key_fields)
        lines = []
        if path.exists():
            with path.open("rb+") as file:
                lines = [line for line in file if line.endswith(b"\n")]
                file.truncate(sum(map(len, lines)))  # A killed run may have left half a line.
        try:
            self.rows: dict[Any, Row] = {self._key_of(row): row for row in map(json.loads, lines)}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged; move it away, and what it held is computed again") from None

    def fill(self, title: str, items: Mapping[Any, Item], compute: Callable[[list[Item]], Iterable[Row]]) -> None:
        """Gives `compute` the items whose keys have no row yet, and stores the rows that it yields, in any order."""
        if missing := [item for key, item in items.items() if key not in self.rows]:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            num_done = len(items) - len(missing)
            with self._path.open("a", buffering=1) as file, progress(title, len(items), num_done) as advance:
                for row in compute(missing):
                    self.rows[self._key_of(row)] = row
                    file.write(json.dumps({"version": FORMAT_VERSION, **row}) + "\n")
                    advance("")


class JsonlCache(JsonlStore):
    """A store of values under a digest of their inputs, so that changed inputs never get an old value."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "key")

    def resolve(
        self, title: str, keyed: Sequence[tuple[str, Item]], compute: Callable[[list[Item]], Iterable[tuple[int, Any]]]
    ) -> list[Any]:
        """The value for each key. `compute` yields indices and values, and an item that it leaves out gets None."""
        self.fill(
            title,
            {key: (key, item) for key, item in keyed},
            lambda new: ({"key": new[at][0], "value": value} for at, value in compute([item for _, item in new])),
        )
        return [self.rows.get(key, {}).get("value") for key, _ in keyed]
