"""The parts of a folder's files that a report reads. Other fields are passed over, so any release's folder will do."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from repairgym.common.errors import InputError
from repairgym.common.schema import explain
from repairgym.common.yaml_text import parse_yaml
from repairgym.rewards.attempt import Credit

_Model = TypeVar("_Model", bound=BaseModel)
_BLOCK_BYTES = 1 << 20


class _Stored(BaseModel, allow_inf_nan=False):
    pass


class _Versioned(_Stored):
    version: Literal[1] = 1


class StoredTest(_Stored):
    name: str
    status: str
    message: str = ""


class StoredVerdict(_Stored):
    status: str = "not_run"
    passed: int = 0
    total: int = 0
    message: str = ""
    tests: list[StoredTest] = []


class StoredSample(_Versioned):
    task_id: str
    stage: str
    step: int
    completion: str = ""
    edit: str | None = None
    verdict: StoredVerdict = StoredVerdict()
    rewards: dict[str, float] = {}
    credits: list[Credit] = []
    dropped: str | None = None


class StoredReply(_Versioned, StoredVerdict):
    """From an evaluation, of a stage or of a model. Each kind of file has some of the fields."""

    task_id: str
    completion: str = ""
    feedback: str | None = None
    sample: int = 0
    round: int | None = None


class StoredPrediction(_Stored):
    instance_id: str
    model_patch: str


class StoredTask(BaseModel, extra="allow"):
    id: str


class StoredStep(_Versioned, extra="allow", allow_inf_nan=True):
    __pydantic_extra__: dict[str, float]
    stage: str
    step: int


class StoredEstimate(_Stored):
    value: float
    interval: tuple[float, float]
    over: str | None = None


class StoredScore(_Stored):
    pass_at_1: float
    interval: tuple[float, float]
    num_tasks: int | None = None
    gain: StoredEstimate | None = None


class StoredResult(StoredScore):
    name: str
    benchmarks: dict[str, StoredScore] = {}


class StoredEditor(_Stored):
    name: str
    held_out: dict[str, StoredScore]


class RunSummary(_Versioned):
    stages: list[StoredResult] = []
    editors: list[StoredEditor] = []


class EvaluationSummary(_Versioned, StoredScore):
    model: str
    feedback: str | None = None
    sampled: dict[str, StoredEstimate] = {}
    rounds: list[StoredScore] = []


class StoredSettings(_Versioned, extra="allow"):
    pass


class StoredReward(_Stored):
    kind: str
    name: str | None = None


class StoredStage(_Stored):
    kind: str
    name: str | None = None
    rewards: list[StoredReward] = []


class StoredEnv(_Stored):
    reply_prefix: str = ""


class StoredRecipe(_Versioned):
    env: StoredEnv = StoredEnv()
    stages: list[StoredStage]


def read_document(path: Path, kind: type[_Model]) -> _Model:
    try:
        content = path.read_bytes()
        return _checked(
            parse_yaml(content, str(path)) if path.suffix == ".yaml" else json.loads(content), kind, str(path)
        )
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_log(path: Path, kind: type[_Model]) -> Iterator[_Model]:
    """A run that has not ended may not have begun the file, or may have written half of its last line."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                fields = json.loads(line)
            except ValueError as error:
                if line.endswith(b"\n") and line.strip():
                    raise InputError(f"{path}, line {number}: not valid JSON: {error}") from None
            else:
                yield _checked(fields, kind, f"{path}, line {number}")


def count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(_BLOCK_BYTES), b""))


def _checked(fields: Any, kind: type[_Model], place: str) -> _Model:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{place}: {explain(error)}") from None
