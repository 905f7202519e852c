"""Sets a stage's learned reward against its tests, on the samples that had both, and reads the audit's finding."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from repairgym.jobs.report.content import Audit, TestedReward
from repairgym.jobs.report.figures import TestedSample, curve_of
from repairgym.jobs.report.stored import StoredStage, StoredState, StoredStep, read_document
from repairgym.jobs.store import migrations
from repairgym.jobs.training.monitoring.audit import reward_scale


def read_audit(folder: Path, stage: StoredStage, steps: Sequence[StoredStep], tested: Sequence[TestedSample]) -> Audit:
    """`folder` is the stage's own, and `tested` holds those of its stored samples that were tested."""
    rows = [(row.step, row.finite) for row in steps]
    step, latest = next(((step, own) for step, own in reversed(rows) if "audit_gap" in own), (None, {}))
    alarms = (step for step, own in rows if own.get("audit_gap", 0) > own.get("audit_limit", math.inf))
    num_tested = round(sum(own.get("executed", 0) for _, own in rows))
    return Audit(
        num_tested=num_tested,
        num_needed=2 * stage.audit_window * stage.group_size,
        diverged_at_step=_recorded_alarm(folder) or next(alarms, None),
        step=step,
        gap=latest.get("audit_gap"),
        limit=latest.get("audit_limit"),
        tested=_tested_reward(stage, rows, tested),
    )


def _recorded_alarm(folder: Path) -> int | None:
    """The step of the audit's alarm, as the stage's result or else its latest checkpoint has it."""
    paths = [*sorted(folder.glob("checkpoints/step-*/manifest.json")), *folder.glob("result.json")]
    return read_document(paths[-1], StoredState).parted_at_step if paths else None


def _tested_reward(
    stage: StoredStage, rows: Sequence[tuple[int, dict[str, float]]], tested: Sequence[TestedSample]
) -> TestedReward | None:
    samples = defaultdict(list)
    for each in tested:
        samples[each.step].append((each.reward, each.has_passed))
    rewards, pass_rates, counts = [], [], []  # Each step's figures are of the same tested samples.
    for step, logged in rows:
        metrics = migrations.upgrade_audit_metrics(logged, stage.learned, samples[step])
        if {"audit_reward", "pass_rate"} <= metrics.keys() and metrics.get("executed", 0) >= 1:
            rewards.append((step, metrics["audit_reward"]))
            pass_rates.append((step, metrics["pass_rate"]))
            counts.append(round(metrics["executed"]))
    scale = next((own["audit_scale"] for _, own in reversed(rows) if own.get("audit_scale", 0) > 0), None)
    if not counts or (scale is None and not tested):
        return None
    window = stage.audit_window * stage.group_size
    num_first = 1 + sum(total < window for total in accumulate(counts))
    return TestedReward(
        reward=curve_of(rewards),
        pass_rate=curve_of(pass_rates),
        num_samples=sum(counts),
        first_reward=fmean([reward for _, reward in rewards[:num_first]], counts[:num_first]),
        first_pass_rate=fmean([rate for _, rate in pass_rates[:num_first]], counts[:num_first]),
        scale=scale or reward_scale([[(each.reward, each.has_passed) for each in tested[:window]]]),
    )
