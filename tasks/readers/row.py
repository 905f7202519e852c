"""What the readers of published tables have in common."""

import json
from abc import abstractmethod
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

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

    @abstractmethod
    def task(self) -> Task: ...
