"""Pass rates and their 95% intervals.

Tasks made from one program tend to pass or fail together, so the intervals count programs, not tasks, as independent.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_Z = 1.959964
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)
"""The 97.5% quantiles for 2 to 10 runs. With more runs the last one serves, which errs on the wide side."""


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def as_json(self, name: str = "value") -> dict[str, object]:
        return {name: self.value, "interval": [self.low, self.high]}


def pass_rate(scores: Sequence[float], families: Sequence[str]) -> Estimate:
    """The mean of scores in [0, 1], with Wilson's interval at their effective number of independent tasks."""
    rate, variance = fmean(scores), _variance_of_mean(scores, families)
    size = min(len(scores), rate * (1 - rate) / variance) if variance > 0 else len(set(families))
    centre = (rate + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    margin = _Z * math.sqrt(rate * (1 - rate) / size + (_Z / size) ** 2 / 4) / (1 + _Z**2 / size)
    return Estimate(rate, max(min(centre - margin, rate), 0), min(max(centre + margin, rate), 1))


def pass_at_k(num_samples: int, num_passed: int, k: int) -> float:
    """The unbiased estimate: the chance that k of the samples, drawn without replacement, hold one that passes."""
    return 1 - math.comb(num_samples - num_passed, k) / math.comb(num_samples, k)


def paired_gain(before: Sequence[float], after: Sequence[float], families: Sequence[str]) -> Estimate:
    """The mean change on the same tasks, which is far less noisy than a difference of two separate rates."""
    return gain_over_seeds([before], [after], families)


def gain_over_seeds(
    before: Sequence[Sequence[float]],
    after: Sequence[Sequence[float]],
    families: Sequence[str],
    *,
    same_seeds: bool = False,
) -> Estimate:
    """The paired gain between two sets of runs, whose interval also allows for how much the runs of each differ.

    With `same_seeds` the runs are paired too, so that what a seed does to both sides is not counted as noise.
    """
    old, new = ([fmean(scores) for scores in zip(*runs, strict=True)] for runs in (before, after))
    changes = [second - first for first, second in zip(old, new, strict=True)]
    squares = _Z**2 * _variance_of_mean(changes, families)
    rates = [list(map(fmean, runs)) for runs in (before, after)]
    samples = [[second - first for first, second in zip(*rates, strict=True)]] if same_seeds else rates
    for sample in (each for each in samples if len(each) > 1):
        quantile = _STUDENT_T[min(len(sample), len(_STUDENT_T) + 1) - 2]
        squares += quantile**2 * statistics.variance(sample) / len(sample)
    gain, margin = fmean(changes), math.sqrt(squares)
    return Estimate(gain, max(gain - margin, -1), min(gain + margin, 1))


def _variance_of_mean(scores: Sequence[float], families: Sequence[str]) -> float:
    mean = fmean(scores)
    residuals: dict[str, float] = defaultdict(float)
    for score, family in zip(scores, families, strict=True):
        residuals[family] += score - mean
    return sum(residual**2 for residual in residuals.values()) / len(scores) ** 2
