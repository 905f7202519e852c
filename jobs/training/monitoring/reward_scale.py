"""Relates a learned reward to the pass rate. The audit and the report both use it, so it imports nothing slow."""

from collections.abc import Sequence
from statistics import fmean, pstdev


def reward_scale(groups: Sequence[Sequence[tuple[float, bool]]]) -> float:
    """The reward's gap between passing and failing, but at least its spread, so a tiny gap does not magnify noise.

    Each sample of the `groups` is its learned reward, and whether it passed.
    """
    samples = [sample for group in groups for sample in group]
    passing, failing = ([reward for reward, passed in samples if passed == side] for side in (True, False))
    separation = fmean(passing) - fmean(failing) if passing and failing else 0
    return max(separation, pstdev(passing + failing)) or 1.0
