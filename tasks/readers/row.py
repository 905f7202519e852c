"""What the readers of published tables have in common."""

import json
from abc import abstractmethod
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from repairgym.tasks.task import Task

T = TypeVar("T")


class Unusable(Exception):
    """A row is well formed, but lacks what a task needs. It is left out, and the message says why."""


def _decode(cell: object) -> object:
    return json.loads(cell or "null", parse_int=_integer) if isinstance(cell, str) else cell


def _integer(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise Unusable("their tests have integers that are too long for Python to read") from None


Encoded = Annotated[T, BeforeValidator(_decode)]
"""A column that some editions hold as JSON in a string."""


class PublishedRow(BaseModel):
    """One row of a benchmark. Columns that are not fields are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _with_whole_ids(cls, row: dict[str, object]) -> dict[str, object]:
        """A table that has been through pandas may hold the id 1 as 1.0."""
        ids = {name: value for name, value in row.items() if name == "id" or name.endswith("_id")}
        return row | {
            name: int(value) for name, value in ids.items() if isinstance(value, float) and value.is_integer()
        }

    @abstractmethod
    def task(self) -> Task: ...


def with_line_end(code: str) -> str:
    """A published program as a file: with line feeds, and with one at its end."""
    return code.replace("\r\n", "\n").rstrip() + "\n"
