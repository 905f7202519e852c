"""The stored fields that a report reads. Other fields are ignored, so that any release's folder can be read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from repairgym.common import InputError, as_input_error
from repairgym.common.schema import validating
from repairgym.common.yaml_text import parse_yaml
from repairgym.rewards import Credit

_Model = TypeVar("_Model", bound=BaseModel)
_BLOCK_BYTES = 1 << 20


class _Stored(BaseModel, allow_inf_nan=False):
    """A stored record, whose numbers must be finite."""


class _Versioned(_Stored):
    """A stored record with a format version."""

    version: Literal[1] = 1


class StoredTest(_Stored):
    """The result of one test."""

    name: str
    status: str
    message: str = ""


class StoredVerdict(_Stored):
    """The result of a repair's tests."""

    status: str = "not_run"
    passed: int = 0
    total: int = 0
    message: str = ""
    tests: list[StoredTest] = []


class StoredMessage(_Stored):
    """A reply of an agent, or what it was told."""

    role: str
    content: str


class StoredEpisode(_Versioned):
    """The fields that an agent's sample or reply has beside its diff."""

    ending: str | None = None
    transcript: list[StoredMessage] = []
    turn_credits: list[tuple[float, float]] = []


class StoredSample(StoredEpisode):
    """A row of a run's samples.jsonl."""

    task_id: str
    stage: str
    step: int
    completion: str = ""
    edit: str | None = None
    verdict: StoredVerdict = StoredVerdict()
    rewards: dict[str, float] = {}
    credits: list[Credit] = []
    dropped: str | None = None


class StoredReply(StoredEpisode, StoredVerdict):
    """A row from the evaluation of a stage or a model. Each kind of file has only some of the fields."""

    task_id: str
    completion: str = ""
    feedback: str | None = None
    sample: int = 0
    round: int | None = None


class StoredTask(BaseModel, extra="allow"):
    """A row of tasks.jsonl, which is validated in full only if it is shown."""

    id: str


class StoredStep(_Versioned, extra="allow", allow_inf_nan=True):
    """A row of metrics.jsonl, whose extra fields are the metrics."""

    __pydantic_extra__: dict[str, float]
    stage: str
    step: int


class StoredEstimate(_Stored):
    """A value with its confidence interval. A gain names the stage that it is `over`."""

    value: float
    interval: tuple[float, float]
    over: str | None = None


class StoredScore(_Stored):
    """The pass rate on one set of tasks."""

    pass_at_1: float
    interval: tuple[float, float]
    num_tasks: int | None = None
    gain: StoredEstimate | None = None


class StoredResult(StoredScore):
    """A stage's pass rates, on the held-out tasks and on each benchmark."""

    name: str
    benchmarks: dict[str, StoredScore] = {}


class StoredEditor(_Stored):
    """An editor's pass rates, by the kind of feedback that it was given."""

    name: str
    held_out: dict[str, StoredScore]


class RunSummary(_Versioned):
    """A training run's summary.json."""

    stages: list[StoredResult] = []
    editors: list[StoredEditor] = []


class EvaluationSummary(_Versioned, StoredScore):
    """An evaluation's summary.json."""

    model: str
    feedback: str | None = None
    sampled: dict[str, StoredEstimate] = {}
    rounds: list[StoredScore] = []


class StoredSettings(_Versioned, extra="allow"):
    """A recipe or an evaluation's settings, with every key kept."""


class StoredReward(_Stored):
    """A reward of a recipe's stage."""

    kind: str
    name: str | None = None


class StoredStage(StoredReward):
    """A stage of a recipe. Like a reward, it has a kind and may have a name."""

    rewards: list[StoredReward] = []


class StoredEnv(_Stored):
    """A recipe's `env` section."""

    reply_prefix: str = ""


class StoredRecipe(_Versioned):
    """A run's recipe.yaml."""

    env: StoredEnv = StoredEnv()
    stages: list[StoredStage]


def read_document(path: Path, kind: type[_Model]) -> _Model:
    with as_input_error(f"cannot read {path}", OSError, ValueError, RecursionError):
        content = path.read_bytes()
        fields = parse_yaml(content, str(path)) if path.suffix == ".yaml" else json.loads(content)
        return validated(fields, kind, str(path))


def read_log(path: Path, kind: type[_Model]) -> Iterator[_Model]:
    """Yields the rows of JSON Lines. An unfinished run may have no file yet, or only half of its last line."""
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
                yield validated(fields, kind, f"{path}, line {number}")


def count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(_BLOCK_BYTES), b""))


def validated(fields: Any, kind: type[_Model], place: str) -> _Model:
    with validating(place):
        return kind.model_validate(fields)


def read_settings(path: Path) -> dict[str, str]:
    """Reads settings under the dotted keys that override them, so that runs can be compared."""
    stored = read_document(path, StoredSettings).model_extra or {}
    return {key: value for key, value in _flattened(stored) if key != "run_dir"}


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {item.get("name") or item.get("kind"): item for item in value}
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, default=str)
