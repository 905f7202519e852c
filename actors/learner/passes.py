"""One rank's forward and backward passes over its share of an update.

Nothing is copied to or from the host between the first micro-batch and the last, so a GPU's queue never runs dry.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed

from repairgym.actors.learner.networks import Output
from repairgym.actors.learner.objectives import Columns, Objective, Targets
from repairgym.actors.learner.packing import MicroBatch


class Passes:
    """`num_tokens` counts the update's reply tokens over all ranks, and `num_slots` those of its whole step."""

    def __init__(
        self, engine: Any, objective: Objective, batches: Sequence[MicroBatch], num_tokens: int, num_slots: int
    ) -> None:
        self._engine, self._objective, self._batches = engine, objective, batches
        self._num_tokens, self._num_slots = num_tokens, num_slots
        self._kept: Columns | None = None

    def evaluate(self, names: Collection[Output], *, keep_last: bool) -> Columns:
        """With `keep_last`, the last micro-batch keeps its graph, so `find_gradients` need not run it again."""
        columns: Columns = {}
        for batch in self._batches:
            keeps = keep_last and batch is self._batches[-1]
            with torch.set_grad_enabled(keeps):
                outputs = self._forward(batch, {*names, "logprobs", "values"} if keeps else names)
            self._kept = outputs if keeps else None
            self._collect(columns, batch, {name: values for name, values in outputs.items() if name in names})
        return _over_all_ranks(columns)

    def find_gradients(self, targets: Targets) -> tuple[dict[str, float], Columns]:
        """Returns the loss's terms, and those of the outputs that the targets lack."""
        parts = []
        columns: Columns = {}
        on_device = {name: values.to(self._engine.device) for name, values in targets.columns.items()}
        for batch in reversed(self._batches):
            outputs, self._kept = self._kept or self._forward(batch, targets.reads), None
            own = {name: values[batch.slots] for name, values in on_device.items()}
            terms = self._objective.losses(outputs, own, self._num_tokens)
            losses = torch.stack(list(terms.values()))
            # DeepSpeed averages gradients over the ranks, and these losses are already shares of the whole.
            self._engine.backward(losses.sum() * torch.distributed.get_world_size(), scale_wrt_gas=False)
            parts.append(losses.detach())
            self._collect(columns, batch, {name: values for name, values in outputs.items() if name not in own})
        totals = torch.stack(parts).sum(0)
        torch.distributed.all_reduce(totals)
        return dict(zip(terms, totals.tolist(), strict=True)), _over_all_ranks(columns)

    def count_computed(self) -> int:
        """The tokens of one pass, over all ranks."""
        own = sum(batch.input_ids.numel() for batch in self._batches if len(batch.slots))
        torch.distributed.all_reduce(count := torch.tensor(own, device=self._engine.device))
        return int(count)

    def _forward(self, batch: MicroBatch, names: Collection[Output]) -> Columns:
        outputs: Columns = self._engine(batch, self._objective.temperature, frozenset(names))
        return outputs

    def _collect(self, columns: Columns, batch: MicroBatch, outputs: Columns) -> None:
        for name, values in outputs.items():
            if name not in columns:
                columns[name] = values.new_zeros(self._num_slots)
            columns[name][batch.slots] = values.detach()


def _over_all_ranks(columns: Columns) -> Columns:
    for values in columns.values():
        torch.distributed.all_reduce(values)
    return {name: values.cpu() for name, values in columns.items()}
