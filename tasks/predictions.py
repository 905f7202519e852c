"""Reads files of predictions, which are the repairs to grade."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from repairgym.common import InputError, Row, read_rows
from repairgym.common.schema import suggest, validating
from repairgym.tasks.patches.diffs import read_diff
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.replies.reply import read_reply
from repairgym.tasks.task import Identifier, Task


class Prediction(BaseModel):
    """One repair for a task, as a diff, whole files or a model's reply. Other fields are ignored."""

    task_id: Identifier = Field(validation_alias=AliasChoices("task_id", "instance_id"))
    patch: str | None = Field(default=None, validation_alias=AliasChoices("patch", "model_patch"))
    files: dict[str, str] | None = None
    completion: str | None = None

    def to_patch(self, task: Task) -> Patch:
        """Reads the repair exactly as written, with no leniency. A missing or empty diff changes nothing."""
        if self.files is not None:
            return Patch.from_files(self.files)
        if self.completion is not None:
            return read_reply(self.completion, task.shown).patch
        return read_diff(self.patch or "")


def read_predictions(path: Path, tasks: Mapping[str, Task]) -> Iterator[Prediction]:
    for row in _records(path):
        with validating(row.place):
            prediction = Prediction.model_validate(row.fields)
        repairs = [prediction.patch, prediction.files, prediction.completion]
        is_null_patch = not any(repairs) and bool(prediction.model_fields_set - {"task_id"})
        if sum(repair is not None for repair in repairs) != 1 and not is_null_patch:
            raise InputError(f"{row.place}: give exactly one of `patch`, `files` and `completion`")
        if prediction.task_id not in tasks:
            hint = suggest(prediction.task_id, list(tasks))
            raise InputError(f"{row.place}: task_id: there is no task {prediction.task_id!r}; {hint}")
        yield prediction


def _records(path: Path) -> Iterator[Row]:
    """Yields each prediction's row. SWE-bench's predictions may also be one object, keyed by id."""
    for row in read_rows(path):
        entries = row.fields
        if entries and "files" not in entries and all(isinstance(entry, dict) for entry in entries.values()):
            yield from (Row(f"{path}, entry {key}", {"instance_id": key, **entry}) for key, entry in entries.items())
        else:
            yield row
