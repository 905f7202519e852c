"""One rank's forward and backward passes over its share of an update.

Micro-batches are moved to the device a few at a time. That bounds their memory, and a GPU still has a queue of work,
because nothing is copied to or from the host within such a window.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch

from repairgym.actors.attention.tree import AttentionSpec
from repairgym.actors.learner.distributed import from_all_ranks
from repairgym.actors.learner.modeling.networks import Output
from repairgym.actors.learner.objectives.objective import Objective, Targets, UpdateSize
from repairgym.actors.learner.packing import Columns, MicroBatch, Row, collate, concat_rows, divide

_WINDOW = 8


class Passes:
    """Runs some rows through the networks. Passes are collective, so a rank with less work adds empty ones."""

    def __init__(
        self, engine: Any, objective: Objective, rows: Sequence[Row], budget: int, attention: AttentionSpec | None
    ) -> None:
        self._engine, self._objective, self._attention = engine, objective, attention
        self._set_size = 1 if attention is None else attention.ranks.size
        batches = divide(rows, budget * self._set_size, attention is not None)
        own = len(batches), len(rows), sum(row.trajectory.num_actions for row in rows)
        batch_counts, row_counts, token_counts = zip(*from_all_ranks(own)[:: self._set_size], strict=True)
        batches = [[] for _ in range(max(batch_counts) - len(batches))] + batches
        self._windows = [batches[start : start + _WINDOW] for start in range(0, len(batches), _WINDOW)]
        self.size = UpdateSize(sum(row_counts), sum(token_counts))
        self._collated: tuple[object, list[MicroBatch]] = (None, [])
        self._kept: Columns | None = None

    def evaluate(self, names: Collection[Output], *, keep_last: bool) -> Iterator[tuple[list[Row], Columns]]:
        """Yields rows and their outputs. With `keep_last`, `forward_backward` reuses the last micro-batch's graph."""
        for window in self._windows:
            parts = []
            for members, batch in zip(window, self._collate(window), strict=True):
                keeps = keep_last and members is self._windows[-1][-1]
                with torch.set_grad_enabled(keeps):
                    outputs = self._forward(batch, {*names, "logprobs", "values"} if keeps else names)
                self._kept = outputs if keeps else None
                parts.append({name: values.detach() for name, values in outputs.items() if name in names})
            if rows := list(chain(*window)):
                yield rows, {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}

    def forward_backward(self, targets: Targets, *, measure: bool) -> tuple[dict[str, float], dict[str, float]]:
        """Accumulates the gradient. Returns the loss's terms and the statistics, each summed over all ranks."""
        losses: dict[str, Any] = defaultdict(float)
        statistics: dict[str, Any] = defaultdict(float)
        for window in reversed(self._windows):
            batches, columns = self._collate(window), concat_rows(list(chain(*window)), targets.of_row)
            sizes = [batch.num_actions for batch in batches]
            split = {name: values.to(self._engine.device).split(sizes) for name, values in columns.items()}
            for number, batch in reversed(list(enumerate(batches))):
                outputs, self._kept = self._kept or self._forward(batch, targets.reads), None
                if not window[number]:
                    self._backward(outputs)
                    continue
                own = {name: parts[number] for name, parts in split.items()}
                terms = self._objective.losses(outputs, own, self.size)
                self._backward(terms)
                measured = self._objective.statistics(outputs | own) if measure else {}
                statistics["learner_tokens"] += batch.num_tokens
                for totals, new in ((losses, terms), (statistics, measured)):
                    for name, value in new.items():
                        totals[name] += value.detach()
        return self.all_sum(losses), self.all_sum(statistics)

    def all_sum(self, own: Mapping[str, Any]) -> dict[str, float]:
        """Sums named numbers over the ranks, which may lack some names. Ranks that share their rows count once."""
        each = from_all_ranks({name: float(value) for name, value in own.items()})[:: self._set_size]
        return {name: sum(other.get(name, 0.0) for other in each) for numbers in each for name in numbers}

    def _collate(self, window: list[list[Row]]) -> list[MicroBatch]:
        if self._collated[0] is not window:
            self._collated = (None, [])  # The last window is freed before the next is built.
            self._collated = (window, [collate(rows, self._attention, self._engine.device) for rows in window])
        return self._collated[1]

    def _forward(self, batch: MicroBatch, names: Collection[Output]) -> Columns:
        outputs: Columns = self._engine(batch, self._objective.temperature, frozenset(names))
        return outputs

    def _backward(self, terms: Columns) -> None:
        """Backpropagates the terms. They are shares of the whole loss, so DeepSpeed's mean over ranks is undone."""
        loss = torch.stack([term.sum() for term in terms.values()]).sum()
        self._engine.backward(loss * torch.distributed.get_world_size(), scale_wrt_gas=False)
