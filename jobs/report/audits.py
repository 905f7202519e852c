"""Sets a stage's learned reward against its tests, on the samples that had both, and reads the audit's finding."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from statistics import fmean

from repairgym.jobs.report.content import Audit, TestedReward
from repairgym.jobs.report.figures import TestedSample, curve_of
from repairgym.jobs.report.stored import StoredStage, StoredState, StoredStep, read_document
from repairgym.jobs.training.monitoring.reward_scale import reward_scale


@dataclass(frozen=True)
class _Point:
    """The mean learned reward and the pass rate of the same tested samples of one step."""

    step: int
    reward: float
    pass_rate: float
    num_samples: int


def read_audit(folder: Path, stage: StoredStage, steps: Sequence[StoredStep], tested: Sequence[TestedSample]) -> Audit:
    """`folder` is the stage's own, and `tested` holds those of its stored samples that were tested."""
    rows = [(row.step, _finite(row)) for row in steps]
    step, latest = next(((step, own) for step, own in reversed(rows) if "audit_gap" in own), (None, {}))
    alarms = (step for step, own in rows if own.get("audit_gap", 0) > own.get("audit_limit", math.inf))
    num_tested = round(sum(own.get("executed", 0) for _, own in rows))
    return Audit(
        num_tested=num_tested,
        num_needed=2 * stage.audit.window * stage.group_size,
        diverged_at_step=_recorded_alarm(folder) or next(alarms, None),
        step=step,
        gap=latest.get("audit_gap"),
        limit=latest.get("audit_limit"),
        tested=_tested_reward(stage, rows, tested),
    )


def _finite(row: StoredStep) -> dict[str, float]:
    return {name: value for name, value in (row.model_extra or {}).items() if math.isfinite(value)}


def _recorded_alarm(folder: Path) -> int | None:
    """The step of the audit's alarm, as the stage's result or else its latest checkpoint has it."""
    paths = [*sorted(folder.glob("checkpoints/step-*/manifest.json")), *folder.glob("result.json")]
    return read_document(paths[-1], StoredState).parted_at_step if paths else None


def _tested_reward(
    stage: StoredStage, rows: Sequence[tuple[int, dict[str, float]]], tested: Sequence[TestedSample]
) -> TestedReward | None:
    """Uses the audit's metrics. For the steps of a release that did not log them, the stored samples stand in."""
    by_step = {point.step: point for point in [*_stored_points(tested), *_logged_points(rows, stage.learned)]}
    points = [by_step[step] for step, _ in rows if step in by_step]
    scale = next((own["audit_scale"] for _, own in reversed(rows) if own.get("audit_scale", 0) > 0), None)
    if not points or (scale is None and not tested):
        return None
    window = stage.audit.window * stage.group_size
    counts = [point.num_samples for point in points]
    first = points[: 1 + sum(total < window for total in accumulate(counts))]
    weights = counts[: len(first)]
    return TestedReward(
        reward=curve_of([(point.step, point.reward) for point in points]),
        pass_rate=curve_of([(point.step, point.pass_rate) for point in points]),
        num_samples=sum(counts),
        first_reward=fmean([point.reward for point in first], weights),
        first_pass_rate=fmean([point.pass_rate for point in first], weights),
        scale=scale or reward_scale([[(each.reward, each.has_passed) for each in tested[:window]]]),
    )


def _stored_points(tested: Sequence[TestedSample]) -> Iterator[_Point]:
    for step, group in groupby(tested, lambda each: each.step):
        own = list(group)
        yield _Point(step, fmean(each.reward for each in own), fmean(each.has_passed for each in own), len(own))


def _logged_points(rows: Sequence[tuple[int, dict[str, float]]], learned: Collection[str]) -> Iterator[_Point]:
    for step, own in rows:
        if "pass_rate" not in own or (count := round(own.get("executed", 0))) < 1:
            continue
        parts = [own.get(f"reward/{name}") for name in learned]
        were_all_tested = count == round(own.get("samples_per_second", 0) * own.get("step_seconds", 0))
        if "audit_reward" in own:
            yield _Point(step, own["audit_reward"], own["pass_rate"], count)
        elif were_all_tested and None not in parts:
            yield _Point(step, sum(filter(None, parts)), own["pass_rate"], count)
