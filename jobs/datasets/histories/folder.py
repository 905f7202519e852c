"""A data set's folder: what each step stores there."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from repairgym.common.errors import InputError
from repairgym.common.rows import read_rows, write_rows
from repairgym.common.schema import Record, explain
from repairgym.jobs.store.folders import exclusive_folder, read_json, write_json
from repairgym.jobs.store.jsonl import digest
from repairgym.tasks.histories.records import Pair, Problem
from repairgym.tasks.task import Feedback, StdioCase

_MARKER = ".repairgym-data"
Stored = TypeVar("Stored", bound=Record)


class AddedTests(Record):
    version: Literal[1] = 1
    problem: str
    cases: tuple[StdioCase, ...]


class AddedFeedback(Record):
    version: Literal[1] = 1
    pair: str
    """Its `content_of`, which outlasts the pair's id when the log grows."""
    feedback: tuple[Feedback, ...]


def content_of(pair: Pair) -> str:
    return digest(pair.problem, pair.rejected, pair.accepted, pair.next_rejected)


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()

    @contextlib.contextmanager
    def locked(self, *, must_have_pairs: bool) -> Iterator[None]:
        if must_have_pairs and not (self.path / "pairs.jsonl").is_file():
            raise InputError(
                f"{self.path} holds no pairs; make them with `repairgym tasks pairs LOG --out {self.path}`"
            )
        with exclusive_folder(self.path, marker=_MARKER, kind="a data set's folder"):
            yield

    def pairs(self) -> list[Pair]:
        return self.read("pairs", Pair)

    def problems(self) -> dict[str, Problem]:
        return {problem.id: problem for problem in self.read("problems", Problem)}

    def read(self, name: str, kind: type[Stored]) -> list[Stored]:
        path, records = self.path / f"{name}.jsonl", []
        for row in read_rows(path) if path.exists() else ():
            try:
                records.append(kind.model_validate(row.fields))
            except ValidationError as error:
                raise InputError(f"{row.place}: {explain(error)}") from None
        return records

    def write(self, name: str, records: Iterable[Record]) -> None:
        write_rows(self.path / f"{name}.jsonl", (record.model_dump(exclude_none=True) for record in records))

    def report(self, section: str, content: dict[str, Any]) -> None:
        path = self.path / "report.json"
        write_json(path, {**(read_json(path) or {}), section: content})
