"""The base of the readers of published benchmarks."""

from abc import abstractmethod

from pydantic import BaseModel, ConfigDict

from repairgym.tasks.task import Task


class PublishedRow(BaseModel):
    """Its required fields are the columns by which the benchmark is recognised. Other columns are passed over."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @abstractmethod
    def task(self) -> Task: ...
