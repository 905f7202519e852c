"""Computes the curves, timings and calibration charts of a stage from its steps and samples."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from repairgym.jobs.evaluation.statistics import pass_rate
from repairgym.jobs.report.content import Calibration, Curve, RewardBin
from repairgym.jobs.report.stored import StoredStep

_Item = TypeVar("_Item")
_MAX_POINTS, _MAX_BINS, _MIN_BIN_SIZE = 200, 6, 10


@dataclass(frozen=True)
class TestedSample:
    """The learned reward and test result of a sample that was both scored by a model and tested."""

    step: int
    task_id: str
    reward: float
    has_passed: bool


def curves(steps: Sequence[StoredStep], learned: Collection[str]) -> dict[str, Curve]:
    """Returns each metric's curve. `learned` names the rewards that models give."""
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for row in steps:
        metrics = dict(row.model_extra or {})
        if parts := [metrics[key] for name in learned if (key := f"reward/{name}") in metrics]:
            metrics["learned_reward"] = sum(parts)
        for name, value in metrics.items():
            if math.isfinite(value):
                points[name].append((row.step, value))
    return {name: curve_of(own) for name, own in points.items()}


def curve_of(points: Sequence[tuple[int, float]]) -> Curve:
    """The curve through these steps and values. A long one is averaged down."""
    return Curve(*([fmean(point[axis] for point in part) for part in _split(points, _MAX_POINTS)] for axis in (0, 1)))


def seconds_by_role(steps: Sequence[StoredStep]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for row in steps:
        for name, value in row.finite.items():
            if name.endswith("_seconds") and "/" not in name:
                totals[name.removesuffix("_seconds")] += value
    return dict(totals)


def calibrations(tested: Sequence[TestedSample]) -> list[Calibration]:
    """Bins samples by reward, for each half of the steps, since a reward that is being exploited drifts."""
    found = []
    for steps in _split(sorted({each.step for each in tested}), 2):
        own = sorted((each for each in tested if steps[0] <= each.step <= steps[-1]), key=lambda each: each.reward)
        bins = [
            RewardBin(
                fmean(each.reward for each in part),
                pass_rate([each.has_passed for each in part], [each.task_id for each in part]),
                len(part),
            )
            for part in _split(own, min(max(len(own) // _MIN_BIN_SIZE, 1), _MAX_BINS))
        ]
        found.append(Calibration(steps[0], steps[-1], bins))
    return found


def _split(items: Sequence[_Item], max_parts: int) -> Iterator[Sequence[_Item]]:
    count = min(len(items), max_parts)
    return (items[len(items) * number // count : len(items) * (number + 1) // count] for number in range(count))
