"""How well a scorer tells correct feedback from wrong."""

from collections.abc import Sequence
from statistics import StatisticsError, correlation, fmean


def reward_accuracy(correct: Sequence[float], wrong: Sequence[float], threshold: float) -> dict[str, float | None]:
    """Scores are in [0, 1], and from `threshold` up they call the feedback correct. An undefined measure is None."""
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
