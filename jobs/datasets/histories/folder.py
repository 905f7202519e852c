"""A data set's folder: what each step stores there."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

from repairgym.common import read_rows, write_rows
from repairgym.common.schema import Record, validating
from repairgym.jobs.store import digest, read_json, write_json
from repairgym.tasks import Feedback, StdioCase
from repairgym.tasks.histories.records import Pair, Problem

Stored = TypeVar("Stored", bound=Record)


class AddedTests(Record):
    """A problem's synthesised tests, as a row of `tests.jsonl`."""

    version: Literal[1] = 1
    problem: str
    cases: tuple[StdioCase, ...]


class AddedFeedback(Record):
    """A pair's generated feedback, as a row of `feedback.jsonl`."""

    version: Literal[1] = 1
    pair: str
    """The pair's `content_of` digest, which unlike its id stays the same when the log grows."""
    feedback: tuple[Feedback, ...]


def content_of(pair: Pair) -> str:
    return digest(pair.problem, pair.rejected, pair.accepted, pair.next_rejected)


class DataFolder:
    """Reads and writes the files that the steps of building a data set share."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()

    def pairs(self) -> list[Pair]:
        return self.read("pairs", Pair)

    def problems(self) -> dict[str, Problem]:
        return {problem.id: problem for problem in self.read("problems", Problem)}

    def read(self, name: str, kind: type[Stored]) -> list[Stored]:
        path, records = self.path / f"{name}.jsonl", []
        for row in read_rows(path) if path.exists() else ():
            with validating(row.place):
                records.append(kind.model_validate(row.fields))
        return records

    def write(self, name: str, records: Iterable[Record]) -> None:
        write_rows(self.path / f"{name}.jsonl", (record.model_dump(exclude_none=True) for record in records))

    def report(self, section: str, content: dict[str, Any]) -> None:
        path = self.path / "report.json"
        write_json(path, {**(read_json(path) or {}), section: content})
