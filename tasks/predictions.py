"""Repairs to grade, as files give them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from repairgym.common.errors import InputError
from repairgym.common.rows import Row, read_rows
from repairgym.common.schema import explain, suggest
from repairgym.tasks.diffs import read_diff
from repairgym.tasks.patch import Patch
from repairgym.tasks.replies import read_reply
from repairgym.tasks.task import Identifier, Task


class Prediction(BaseModel):
    """Other fields are passed over."""

    task_id: Identifier = Field(validation_alias=AliasChoices("task_id", "instance_id"))
    patch: str | None = Field(default=None, validation_alias=AliasChoices("patch", "model_patch"))
    files: dict[str, str] | None = None
    completion: str | None = None

    def to_patch(self, task: Task) -> Patch:
        """Exactly as written. A missing or empty diff changes nothing."""
        if self.files is not None:
            return Patch.from_files(self.files)
        if self.completion is not None:
            return read_reply(self.completion, task.shown).patch
        return read_diff(self.patch or "")


def read_predictions(path: Path, tasks: Mapping[str, Task]) -> Iterator[Prediction]:
    for row in _records(path):
        try:
            prediction = Prediction.model_validate(row.fields)
        except ValidationError as error:
            raise InputError(f"{row.place}: {explain(error)}") from None
        repairs = [prediction.patch, prediction.files, prediction.completion]
        is_null_patch = not any(repairs) and bool(prediction.model_fields_set - {"task_id"})
        if sum(repair is not None for repair in repairs) != 1 and not is_null_patch:
            raise InputError(f"{row.place}: give exactly one of `patch`, `files` and `completion`")
        if prediction.task_id not in tasks:
            hint = suggest(prediction.task_id, list(tasks))
            raise InputError(f"{row.place}: task_id: there is no task {prediction.task_id!r}; {hint}")
        yield prediction


def _records(path: Path) -> Iterator[Row]:
    """SWE-bench's predictions may also be one object, keyed by id."""
    for row in read_rows(path):
        entries: dict[str, Any] = row.fields
        if entries and "files" not in entries and all(isinstance(entry, dict) for entry in entries.values()):
            yield from (Row(f"{path}, entry {key}", {"instance_id": key, **entry}) for key, entry in entries.items())
        else:
            yield row
