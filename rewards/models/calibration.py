"""Platt scaling, which turns R_seq's score into an estimate of its target and keeps the order of any two patches."""

import math
from collections.abc import Sequence
from typing import Self

from pydantic import Field

from repairgym.common.schema import Record

_RIDGE = 1e-4
"""Keeps the slope finite when the scores separate the targets perfectly, and above 0 when they say nothing."""


class Calibration(Record):
    """The calibrated score is sigmoid(slope * score + offset)."""

    slope: float = Field(gt=0)
    offset: float

    def __call__(self, score: float) -> float:
        return (1 + math.tanh((self.slope * score + self.offset) / 2)) / 2

    @classmethod
    def fit(cls, scores: Sequence[float], targets: Sequence[float]) -> Self:
        """Minimises the cross-entropy with the targets, which are clipped to [0, 1]."""
        import torch

        given, wanted = (torch.tensor(each, dtype=torch.float64) for each in (scores, targets))
        mean, spread = given.mean().item(), given.std(correction=0).item() or 1.0
        parameters = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> torch.Tensor:
            logits = parameters[0].exp() * (given - mean) / spread + parameters[1]
            error = torch.nn.functional.binary_cross_entropy_with_logits(logits, wanted.clamp(0, 1))
            total = error + _RIDGE * parameters.square().sum()
            [parameters.grad] = torch.autograd.grad(total, [parameters])
            return total.detach()

        optimizer.step(loss)
        log_slope, offset = parameters.tolist()
        slope = math.exp(log_slope) / spread
        return cls(slope=slope, offset=offset - slope * mean)
