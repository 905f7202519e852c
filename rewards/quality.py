"""How good a reward model is. Patches are compared only within a task, so that judging difficulty earns nothing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from repairgym.rewards.examples import PatchExample, Target

_CALIBRATION_BINS = 5

Scored = Sequence[tuple[PatchExample, float]]
"""One task's patches, each with R_seq's score."""
SpanScored = Sequence[tuple[PatchExample, Sequence[float]]]
"""One task's patches, each with R_line's score for each span."""


def concordance(truths: Sequence[float], scores: Sequence[float]) -> float | None:
    """The share of pairs with different truths that the scores order alike; a tie counts half. AUC, for two truths."""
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
    """The measured effects are the truth: a span is harmful if, on the whole, the patch does better without it."""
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
    """From (target, score) pairs. The value is the mean gap between the two, over bins of the score."""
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
    return fmean(known) if (known := list(values)) else None
