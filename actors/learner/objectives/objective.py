"""The base of the objectives: what one is given of a training step, and what it returns.

A rank holds little for each token: only the columns that need a pass of the networks are stored with the rows, and
all other targets are computed when a micro-batch needs them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from repairgym.actors.learner.config import Optimization
from repairgym.actors.learner.modeling.networks import Needs, Output
from repairgym.actors.learner.objectives import losses
from repairgym.actors.learner.packing import Columns, ColumnsOfRow, Row
from repairgym.actors.learner.rank_batches import Part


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
