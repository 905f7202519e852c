"""The rewards that a recipe can name."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Annotated, Literal

from pydantic import Field

from repairgym.rewards.attempt import Attempt, Reward, Score
from repairgym.rewards.rules import execution_reward, format_penalty
from repairgym.tasks.errors import InputError
from repairgym.tasks.schema import Record


class _Weighted(Record):
    kind: str
    name: str | None = None
    """Its name in the metrics; by default its kind."""
    weight: float = 1.0

    @property
    def label(self) -> str:
        return self.name or self.kind


class ExecutionReward(_Weighted):
    kind: Literal["execution"] = "execution"
    partial_credit: float = Field(default=1.0, ge=0, le=1)
    """A failing repair gets this times the share of tests that it passes."""


class FormatReward(_Weighted):
    kind: Literal["format"] = "format"


class ModelReward(_Weighted):
    kind: Literal["model"] = "model"
    model: str
    output: str | None = None
    """The label whose probability is the score, for a model with several."""
    batch_size: int = Field(default=16, ge=1)


class FunctionReward(_Weighted):
    kind: Literal["function"] = "function"
    function: str = Field(pattern=r"^[\w.]+:\w+$")
    """`module:name`. It takes an `Attempt`, and returns a number or a list of `Credit`."""


RewardConfig = Annotated[ExecutionReward | FormatReward | ModelReward | FunctionReward, Field(discriminator="kind")]


def make_reward(config: RewardConfig, device: str = "cpu") -> Reward:
    match config:
        case ExecutionReward(partial_credit=partial_credit):
            return lambda attempts: [execution_reward(attempt, partial_credit) for attempt in attempts]
        case FormatReward():
            return lambda attempts: [format_penalty(attempt) for attempt in attempts]
        case ModelReward():
            from repairgym.rewards.classifier import ClassifierReward

            return ClassifierReward(config.model, config.output, config.batch_size, device)
        case FunctionReward():
            return _user_reward(config.function)


def _user_reward(reference: str) -> Reward:
    module, name = reference.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function: Callable[[Attempt], Score] = getattr(import_module(module), name)
    except Exception as error:
        raise InputError(f"cannot import the reward {reference}: {type(error).__name__}: {error}") from None

    def reward(attempts: Sequence[Attempt]) -> list[Score]:
        try:
            return [function(attempt) for attempt in attempts]
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"the reward {reference} failed on task {attempts[0].task.id}, "
                f"at {place.filename}:{place.lineno}: {type(error).__name__}: {error}"
            ) from None

    return reward
