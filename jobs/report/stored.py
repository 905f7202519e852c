"""The stored fields that a report reads. Other fields are ignored, so that any release's folder can be read."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import AliasPath, BaseModel, Field, ValidationError

from repairgym.common import InputError, as_input_error
from repairgym.common.schema import validating
from repairgym.common.yaml_text import parse_yaml
from repairgym.rewards import AUDITED_KINDS, Credit

_Model = TypeVar("_Model", bound=BaseModel)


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


class StoredRow(_Versioned):
    """A row about one task."""

    task_id: str


class StoredReply(StoredRow, StoredVerdict):
    """A row that holds a reply, or its result. Each kind of file has only some of the fields."""

    completion: str = ""
    feedback: str | None = None
    sample: int = 0
    step: int | None = None
    rewards: dict[str, float] = {}
    round: int | None = None
    draft: dict[str, str] | None = None
    """After the first round, the files that the editor was given."""
    ending: str | None = None
    """This and the following fields are an agent's, whose `completion` is its diff."""
    transcript: list[StoredMessage] = []
    turn_credits: list[tuple[float, float]] = []


class StoredSample(StoredReply):
    """A row of a run's samples.jsonl."""

    stage: str
    step: int
    edit: str | None = None
    verdict: StoredVerdict = StoredVerdict()
    credits: list[Credit] = []
    dropped: str | None = None


class StoredTask(BaseModel, extra="allow"):
    """A row of tasks.jsonl, which is validated in full only if it is shown."""

    id: str


class StoredStep(_Versioned, extra="allow", allow_inf_nan=True):
    """A row of metrics.jsonl, whose extra fields are the metrics."""

    __pydantic_extra__: dict[str, float]
    stage: str
    step: int

    @property
    def finite(self) -> dict[str, float]:
        return {name: value for name, value in (self.model_extra or {}).items() if math.isfinite(value)}


class StoredState(_Versioned):
    """A stage's result.json, or the manifest of its checkpoint."""

    parted_at_step: int | None = None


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
    left_out: dict[str, str] = {}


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

    @property
    def label(self) -> str:
        return self.name or self.kind


class StoredStage(StoredReward):
    """A stage of a recipe. Like a reward, it has a kind and may have a name."""

    rewards: list[StoredReward] = []
    steps: int | None = None
    epochs: float | None = None
    group_size: int = Field(default=1, ge=1)
    audit_window: int = Field(default=64, ge=1, validation_alias=AliasPath("audit", "window"))

    @property
    def learned(self) -> list[str]:
        """The names of the rewards that models give."""
        return [reward.label for reward in self.rewards if reward.kind in AUDITED_KINDS]

    @property
    def planned_steps(self) -> int | None:
        """Its number of steps, if the recipe fixes it. A supervised stage's `epochs` may end it sooner."""
        return self.steps if self.rewards or self.epochs is None else None


class StoredEnv(_Stored):
    """A recipe's `env` section, or the same fields of an evaluation's settings."""

    reply_prefix: str = ""


class StoredRecipe(_Versioned):
    """A run's recipe.yaml."""

    model: str | None = None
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
                row = kind.model_validate_json(line)
            except ValidationError:  # Pydantic's faster parser also refuses a lone surrogate.
                try:
                    fields = json.loads(line)
                except (ValueError, RecursionError) as error:
                    if line.endswith(b"\n") and line.strip():
                        raise InputError(f"{path}, line {number}: not valid JSON: {error}") from None
                    continue
                row = validated(fields, kind, f"{path}, line {number}")
            yield row


def validated(fields: Any, kind: type[_Model], place: str) -> _Model:
    with validating(place):
        return kind.model_validate(fields)
