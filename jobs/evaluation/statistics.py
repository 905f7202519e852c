"""Pass rates and their 95% intervals.

Tasks made from one program tend to pass or fail together, so the intervals count programs, not tasks, as independent.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

_TAIL, _Z = 0.025, 1.959964
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)
"""The 97.5% quantiles for 1 to 9 degrees of freedom."""
_NUM_SUBSETS = 1 << 14
FEWEST_PROGRAMS = 6
"""If fewer programs changed, chance alone has them all change the same way more than 5% of the time."""


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def as_json(self, name: str = "value") -> dict[str, object]:
        return {name: self.value, "interval": [self.low, self.high]}


def pass_rate(scores: Sequence[float | None], families: Sequence[str]) -> Estimate:
    """The mean of scores in [0, 1], with Wilson's interval at their effective number of independent tasks.

    None is a task that could not be attempted. It earns nothing, and the interval reaches as far as if it had passed.
    """
    worst, best = (_wilson([unknown if s is None else s for s in scores], families) for unknown in (0, 1))
    return Estimate(worst.value, worst.low, max(worst.high, best.high))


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
    rates = [list(map(fmean, runs)) for runs in (before, after)]
    samples = [[second - first for first, second in zip(*rates, strict=True)]] if same_seeds else rates
    spreads = [_student_t(len(own) - 1) * statistics.stdev(own) / len(own) ** 0.5 for own in samples if len(own) > 1]
    gain = fmean(changes)
    below = gain - _lowest_gain(changes, families)
    above = -gain - _lowest_gain([-change for change in changes], families)
    return Estimate(gain, max(gain - math.hypot(below, *spreads), -1), min(gain + math.hypot(above, *spreads), 1))


def _wilson(scores: Sequence[float], families: Sequence[str]) -> Estimate:
    rate, size = fmean(scores), _effective_size(scores, families)
    centre = (rate + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    margin = _Z * math.sqrt(rate * (1 - rate) / size + (_Z / size) ** 2 / 4) / (1 + _Z**2 / size)
    return Estimate(rate, max(min(centre - margin, rate), 0), min(max(centre + margin, rate), 1))


def _effective_size(scores: Sequence[float], families: Sequence[str]) -> float:
    """How many independent tasks the scores are worth. It is least if each program's tasks all pass or all fail.

    The variance rests on the programs that show the rarer outcome. A few may mislead, so Student's t discounts it.
    """
    rate, programs = fmean(scores), _by_program(scores, families)
    least = len(scores) ** 2 / sum(size**2 for _, size in programs)
    variance = sum((total - rate * size) ** 2 for total, size in programs) / len(scores) ** 2
    num_telling = min(int(least), sum(total > 0 for total, _ in programs), sum(total < n for total, n in programs))
    if variance == 0 or num_telling < 2:
        return least
    suggested = min(len(scores), rate * (1 - rate) / variance * (least - 1) / least)
    return max(least, suggested * (_Z / _student_t(num_telling - 1)) ** 2)


def _lowest_gain(changes: Sequence[float], families: Sequence[str]) -> float:
    """The lower end of the interval of the mean change.

    The permutation bound alone has no width where nothing changed. The normal bound covers that case, by counting one
    more task as better and one more as worse. Where too few programs changed to show how they do, it adds whole ones.
    """
    programs = _by_program(changes, families)
    is_sparse = sum(total != 0 for total, _ in programs) < FEWEST_PROGRAMS
    added = len(changes) / len(programs) if is_sparse else 1
    padded, num_tasks = [*programs, (added, added), (-added, added)], len(changes) + 2 * added
    mean = sum(changes) / num_tasks
    error = math.hypot(*(total - mean * size for total, size in padded)) / num_tasks
    return min(_permutation_bound(programs), mean - _Z * error)


def _permutation_bound(programs: Sequence[tuple[float, int]]) -> float:
    """The least gain that a paired permutation test accepts, in which each program's two sides may be swapped.

    That is a quantile of the mean change over subsets of the programs. Between equal policies it is above 0 at most
    2.5% of the time, whatever the number and the sizes of the programs.
    """
    counts = Counter(sorted(programs))  # Programs of one total and size are drawn together.
    if 2 ** len(programs) <= _NUM_SUBSETS:
        chosen = (np.arange(2 ** len(programs))[:, None] >> np.arange(len(programs))) & 1
        totals, sizes = (chosen @ np.array(programs, dtype=float)).T
    else:
        chosen = np.random.default_rng(0).binomial(list(counts.values()), 0.5, (_NUM_SUBSETS, len(counts)))
        totals, sizes = (chosen @ np.array(list(counts), dtype=float)).T
    means = np.where(sizes > 0, totals.round(9) / np.maximum(sizes, 1), -1)
    return float(np.sort(means)[int(_TAIL * len(means))])


def _by_program(scores: Sequence[float], families: Sequence[str]) -> list[tuple[float, int]]:
    """The total score and the number of tasks of each program."""
    grouped: dict[str, list[float]] = defaultdict(list)
    for score, family in zip(scores, families, strict=True):
        grouped[family].append(score)
    return [(round(math.fsum(own), 12), len(own)) for own in grouped.values()]


def _student_t(degrees: int) -> float:
    """The 97.5% quantile. Beyond the table, its series in 1 / `degrees` is right to two decimals."""
    if degrees <= len(_STUDENT_T):
        return _STUDENT_T[degrees - 1]
    return _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)
