"""What the readers of published tables have in common."""

import json
from abc import abstractmethod
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

from repairgym.tasks.task import Task

T = TypeVar("T")
Encoded = Annotated[T, BeforeValidator(lambda cell: json.loads(cell or "null") if isinstance(cell, str) else cell)]
"""A column that some editions hold as JSON in a string."""


class Unusable(Exception):
    """A row is well formed, but lacks what a task needs. It is left out, and the message says why."""


class PublishedRow(BaseModel):
    """One row of a benchmark. Columns that are not fields are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @abstractmethod
    def task(self) -> Task: ...
