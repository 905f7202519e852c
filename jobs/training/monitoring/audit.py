"""Watches whether a learned reward still means that tests pass.

The first groups that are executed set a scale: how much more reward a passing sample gets than a failing one. A later
rise in reward, divided by that, predicts a gain in pass rate. The gap is that predicted gain minus the observed one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev, variance

from repairgym.jobs.recipes.controls import AuditConfig

Audited = Sequence[tuple[float, bool]]
"""One group: each sample's learned reward, and whether it passed."""


@dataclass(frozen=True)
class Finding:
    """The gap, the largest gap that raises no alarm, and the figures behind them in words."""

    gap: float
    limit: float
    description: str

    @property
    def has_diverged(self) -> bool:
        return self.gap > self.limit


def reward_scale(groups: Sequence[Audited]) -> float:
    """The reward's gap between passing and failing, but at least its spread, so a tiny gap does not magnify noise."""
    samples = [sample for group in groups for sample in group]
    passing, failing = ([reward for reward, passed in samples if passed == side] for side in (True, False))
    separation = fmean(passing) - fmean(failing) if passing and failing else 0
    return max(separation, pstdev(passing + failing)) or 1.0


def first_and_latest(history: Sequence[Audited], groups: Sequence[Audited], window: int) -> list[Audited]:
    """Adds groups to the history, of which only the first window and the latest are kept."""
    everything = [*history, *groups]
    return everything[:window] + everything[window:][-window:]


def audit(history: Sequence[Audited], config: AuditConfig) -> Finding | None:
    """Compares the latest window of groups with the first. Returns None until both are full."""
    first, latest = history[: config.window], history[config.window :][-config.window :]
    if len(latest) < config.window:
        return None
    scale = reward_scale(first)
    # Samples of one task go together, so the groups count as independent.
    before, after = ([fmean(r / scale - passed for r, passed in group) for group in part] for part in (first, latest))
    error = math.sqrt((variance(before) + variance(after)) / config.window)
    rewards = [fmean(reward for group in part for reward, _ in group) for part in (first, latest)]
    rates = [fmean(passed for group in part for _, passed in group) for part in (first, latest)]
    description = "the learned reward went from {:.2f} to {:.2f}, and the pass rate from {:.0%} to {:.0%}"
    return Finding(fmean(after) - fmean(before), config.tolerance + 2 * error, description.format(*rewards, *rates))


def audit_metrics(groups: Sequence[Audited], first: Sequence[Audited], finding: Finding | None) -> dict[str, float]:
    """The metrics of a step in which these `groups` were tested. `first` is the first window, as far as it is full."""
    metrics = {"audit_gap": finding.gap, "audit_limit": finding.limit} if finding else {}
    rewards = [reward for group in groups for reward, _ in group]
    if rewards:
        metrics |= {"audit_reward": fmean(rewards), "audit_scale": reward_scale(first)}
    return metrics
