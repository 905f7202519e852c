import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.rewards.models.calibration import Calibration
from repairgym.rewards.models.examples import PatchExample, SpanExample, Target
from repairgym.rewards.models.quality import calibration, concordance, line_quality, sequence_quality


def patch(status, *effects):
    spans = tuple(SpanExample(text="", label=0, effect=effect) for effect in effects)
    return PatchExample(
        completion="",
        changes={},
        status=status,
        share_passed=float(status == "passed"),
        changed_lines=0,
        rule="passed",
        spans=spans,
    )


def test_concordance_counts_a_tie_as_half_and_needs_two_truths():
    assert concordance([1, 1, 0, 0], [3, 1, 1, 2]) == 2.5 / 4
    assert concordance([1, 1], [0, 5]) is None


def test_knowing_only_which_tasks_are_easy_and_which_patches_apply_earns_chance():
    easy = [(patch("passed"), 0.9)] * 3 + [(patch("failed"), 0.9)]
    hard = [(patch("passed"), 0.1), (patch("failed"), 0.1), (patch("failed"), 0.1), (patch("patch_error"), 0.0)]
    quality = sequence_quality([easy, hard], Target())
    assert quality["auc"] == {"value": 0.5, "chance": 0.5, "count": 2}
    assert quality["best_of_k"] == pytest.approx(
        {"value": (3 / 4 + 1 / 3) / 2, "chance": 0.5, "ceiling": 1, "count": 2}
    )


def test_the_harmful_span_counts_only_in_failing_patches_with_one_among_several():
    counted = [(patch("failed", 1, -1), [5, 2]), (patch("failed", 0, 0, 1, -1), [1, 1, 1, 1])]
    others = [(patch("failed", -1), [0]), (patch("failed", -1, -1), [0, 1]), (patch("passed", 1, -1), [0, 1])]
    assert line_quality([counted + others])["harmful_span_lowest"] == {"value": 0.625, "chance": 0.375, "count": 2}


def test_calibration_compares_means_within_bins_of_the_score():
    assert calibration([(1, 0.5), (0, 0.5), (1, 1.4), (1, 1.4)])["value"] == pytest.approx(0.2)


def test_platt_scaling_recovers_the_curve_that_made_the_targets():
    scores, truth = [step / 4 - 30 for step in range(100)], Calibration(slope=0.3, offset=5)
    fitted = Calibration.fit(scores, targets := list(map(truth, scores)))
    assert (fitted.slope, fitted.offset) == pytest.approx((0.3, 5), rel=0.01)
    before, after = (
        calibration(list(zip(targets, each, strict=True)))["value"] for each in (scores, map(fitted, scores))
    )
    assert after < 0.01 < 1 < before


@given(st.lists(st.tuples(st.integers(-50, 50), st.floats(-0.1, 1)), min_size=1, max_size=12))
def test_calibration_never_reverses_an_order_whatever_it_was_fitted_on(pairs):
    fitted = Calibration.fit(*zip(*pairs, strict=True))
    scores = [fitted(score) for score in (-1e9, *range(-50, 50), 1e9)]
    assert scores == sorted(scores) and (scores[0], scores[-1]) == (0, 1)
