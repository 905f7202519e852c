"""The base of the objectives: what one is given of a training step, and what it returns.

A rank holds little for each token: only the columns that need a pass of the networks are stored with the rows, and
all other targets are computed when a micro-batch needs them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from repairgym.actors.learner.config import Optimization
from repairgym.actors.learner.modeling.networks import Needs, Output
from repairgym.actors.learner.objectives import losses
from repairgym.actors.learner.packing import Row
from repairgym.actors.learner.rank_batches import Part

Columns = dict[str, Tensor]
"""Named tensors with one value for each action token of some rows."""
ColumnsOfRow = Callable[[Row], Mapping[str, NDArray[Any]]]


@dataclass(frozen=True)
class Step:
    """One rank's view of a training step. Its functions are collective calls."""

    groups: Sequence[Sequence[Row]]
    """The rows of each group that this rank trains on."""
    whole_groups: Sequence[Sequence[Row]]
    """The same groups, with the rows that other ranks train on. Those have no columns here."""
    parts: Mapping[int, Part]
    num_tokens: int
    """The action tokens of all ranks."""
    policy_version: int
    is_one_update: bool
    """If so, the gradient is taken at the weights that the step began with."""
    evaluate: Callable[[Collection[Output]], Iterable[tuple[list[Row], Columns]]]
    """Runs the networks on all of the rank's rows, a few at a time."""
    all_sum: Callable[[Mapping[str, float]], dict[str, float]]
    """Sums named numbers over all ranks."""
    evaluate_other: Callable[[Sequence[Row]], Iterable[tuple[list[Row], Columns]]]
    """Gives the policy's log-probabilities for rows that are not trained on."""

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group]

    def sum_by_group(self, own: Sequence[float]) -> list[float]:
        """Given a sum over this rank's rows of each group, returns each whole group's."""
        totals = self.all_sum({str(part.group): own[at] for at, part in self.parts.items()})
        return [totals[str(self.parts[at].group)] if at in self.parts else each for at, each in enumerate(own)]


@dataclass(frozen=True)
class Targets:
    """What an objective has prepared for the updates of a step."""

    of_row: ColumnsOfRow = lambda _: {}
    """The columns that the loss is given for a row."""
    metrics: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, float] = field(default_factory=dict)
    """Sums over the step's tokens, for `Objective.compute_metrics`. They win over those of the backward pass."""
    reads: tuple[Output, ...] = ("logprobs", "values")
    """The networks' outputs that the loss is given."""


@dataclass(frozen=True)
class UpdateSize:
    """The rows and the action tokens of one optimizer update, over all ranks."""

    num_rows: int
    num_tokens: int


class Objective:
    """The base of all objectives. On its own it is SFT."""

    needs = Needs()
    temperature = 1.0
    frozen_steps = 0
    """For this many steps, only the critic learns."""

    def __init__(self, config: Optimization) -> None:
        self._config = config
        self.critic_lr = config.lr
        """The learning rate of the critic and of the scalar head."""
        self.state: dict[str, float] = {}
        """It is saved with each checkpoint."""

    def prepare(self, step: Step) -> Targets:
        return Targets()

    def losses(self, outputs: Columns, targets: Columns, size: UpdateSize) -> dict[str, Tensor]:
        """Named terms, whose sum is minimised. One with no gradient is only logged, and one named _NAME is not."""
        return {"loss": losses.sft_loss(outputs["logprobs"], size.num_tokens)}

    def statistics(self, columns: Columns) -> dict[str, Tensor]:
        """Sums over these tokens. Each token is counted once in a step, before the weights change."""
        return {}

    def compute_metrics(self, sums: Mapping[str, float], num_tokens: int) -> dict[str, float]:
        """Turns the step's statistics into metrics. It may raise, to keep a bad step from being applied."""
        return {}


def new_sums() -> dict[str, Any]:
    """A dict whose `update` adds."""
    return cast(dict[str, Any], Counter())


def lengths_of(rows: Sequence[Row]) -> list[int]:
    return [row.trajectory.num_actions for row in rows]


def concat_rows(rows: Sequence[Row], of_row: ColumnsOfRow) -> Columns:
    """Concatenates each column over the rows, in float32."""
    each = [of_row(row) for row in rows]
    names = each[0] if each else ()
    return {name: torch.from_numpy(np.concatenate([own[name] for own in each], dtype=np.float32)) for name in names}


def split_rows(rows: Sequence[Row], columns: Columns) -> None:
    """Gives each row its part of each column."""
    for name, values in columns.items():
        for row, own in zip(rows, np.split(values.numpy(), np.cumsum(lengths_of(rows))[:-1]), strict=True):
            row.columns[name] = own
