"""Measures how good a reward model, or a scorer of feedback, is.

Patches are compared only within a task, so that a model earns nothing by judging a task's difficulty.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import StatisticsError, correlation, fmean
from typing import Any

from repairgym.rewards.models.examples import PatchExample, Target

_CALIBRATION_BINS = 5

Scored = Sequence[tuple[PatchExample, float]]
"""One task's patches, each with R_seq's score."""
SpanScored = Sequence[tuple[PatchExample, Sequence[float]]]
"""One task's patches, each with R_line's score for each span."""


def concordance(truths: Sequence[float], scores: Sequence[float]) -> float | None:
    """The share of pairs with different truths that the scores order alike, ties as half. For 0/1 it is the AUC."""
    items = list(zip(truths, scores, strict=True))
    return _mean((a > b) + (a == b) / 2 for high, a in items for low, b in items if high > low)


def sequence_quality(tasks: Sequence[Scored], target: Target) -> dict[str, Any]:
    def auc(left_out: tuple[str, ...]) -> dict[str, Any]:
        kept = ([(p.status == "passed", score) for p, score in own if p.status not in left_out] for own in tasks)
        return _over_tasks(kept)

    def best(own: Scored) -> float:
        top = max(score for _, score in own)
        return fmean(patch.status == "passed" for patch, score in own if score == top)

    return {
        "ranking_accuracy": _over_tasks([(target.of(p), score) for p, score in own] for own in tasks),
        "auc": auc(("patch_error",)),
        "auc_among_built": auc(("patch_error", "build_error")),
        "calibration": calibration([(target.of(patch), score) for own in tasks for patch, score in own]),
        "best_of_k": {
            "value": _mean(map(best, tasks)),
            "chance": _mean(fmean(patch.status == "passed" for patch, _ in own) for own in tasks),
            "ceiling": _mean(any(patch.status == "passed" for patch, _ in own) for own in tasks),
            "count": len(tasks),
        },
    }


def line_quality(tasks: Sequence[SpanScored]) -> dict[str, Any]:
    """Measures R_line against the labels and the measured effects. A span is harmful if its effect is negative."""
    hits, chances = [], []
    for patch, scores in (each for own in tasks for each in own):
        harmful = [score for span, score in zip(patch.spans, scores, strict=True) if (span.effect or 0) < 0]
        if patch.status != "passed" and len(harmful) == 1 and len(scores) > 1:
            hits.append((harmful[0] == min(scores)) / list(scores).count(min(scores)))
            chances.append(1 / len(scores))
    labelled = ([(s.label, x) for p, xs in own for s, x in zip(p.spans, xs, strict=True)] for own in tasks)
    return {
        "ranking_accuracy": _over_tasks(labelled),
        "harmful_span_lowest": {"value": _mean(hits), "chance": _mean(chances), "count": len(hits)},
    }


def calibration(pairs: Sequence[tuple[float, float]]) -> dict[str, Any]:
    """Bins (target, score) pairs by score. The value is the mean gap between a bin's score and its target."""
    bins = defaultdict(list)
    for target, score in pairs:
        bins[min(max(int(score * _CALIBRATION_BINS), 0), _CALIBRATION_BINS - 1)].append((target, score))
    rows = [
        {"score": fmean(score for _, score in own), "target": fmean(target for target, _ in own), "count": len(own)}
        for _, own in sorted(bins.items())
    ]
    gap = sum(row["count"] * abs(row["score"] - row["target"]) for row in rows) / len(pairs) if pairs else None
    return {"value": gap, "count": len(pairs), "bins": rows}


def _over_tasks(tasks: Iterable[Sequence[tuple[float, float]]]) -> dict[str, Any]:
    each = [concordance([truth for truth, _ in own], [score for _, score in own]) for own in tasks]
    known = [value for value in each if value is not None]
    return {"value": _mean(known), "chance": 0.5, "count": len(known)}


def _mean(values: Iterable[float]) -> float | None:
    known = list(values)
    return fmean(known) if known else None


def reward_accuracy(correct: Sequence[float], wrong: Sequence[float], threshold: float) -> dict[str, float | None]:
    """How well scores in [0, 1] tell correct feedback, at `threshold` or more, from wrong. None means undefined."""
    hits, false_alarms = (sum(score >= threshold for score in scores) for scores in (correct, wrong))
    scores, labels = [*correct, *wrong], [1.0] * len(correct) + [0.0] * len(wrong)
    try:
        pearson = correlation(scores, labels) if len(set(scores)) > 1 else None
    except StatisticsError:
        pearson = None
    return {
        "pass_under_correct": hits / len(correct),
        "pass_under_wrong": false_alarms / len(wrong),
        "precision": hits / (hits + false_alarms) if hits + false_alarms else None,
        "recall": hits / len(correct),
        "f1": 2 * hits / (hits + false_alarms + len(correct)),
        "pearson": pearson,
        "mse": fmean((score - label) ** 2 for score, label in zip(scores, labels, strict=True)),
    }
