from collections import Counter
from itertools import combinations, product
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.envs.episodes import sample_seeds
from repairgym.jobs.evaluation.statistics import paired_gain, pass_at_k, pass_rate
from repairgym.jobs.training.schedule import batch_at
from support import asserts_task


def test_independent_tasks_get_wilsons_interval():
    estimate = pass_rate([1] * 30 + [0] * 70, range(100))
    assert (estimate.low, estimate.value, estimate.high) == pytest.approx((0.2189, 0.3, 0.3958), abs=1e-4)


def test_copies_of_a_program_do_not_narrow_the_interval():
    scores = [1, 1, 0, 0, 0]
    assert pass_rate(scores * 10, list(range(5)) * 10).low == pytest.approx(pass_rate(scores, range(5)).low)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1))
def test_the_interval_holds_the_rate(outcomes):
    estimate = pass_rate(*zip(*outcomes, strict=True))
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
    assert estimate.low < estimate.high


def test_two_programs_that_happen_to_agree_do_not_narrow_the_interval():
    estimate = pass_rate([1] * 25 + [0] * 25 + [1] * 26 + [0] * 24, "a" * 50 + "b" * 50)
    assert estimate.high - estimate.low > 0.7


def test_two_stray_passes_do_not_show_that_a_programs_tasks_are_independent():
    families = list(range(30)) * 8
    assert pass_rate([1, 1] + [0] * 238, families).high > pass_rate([0] * 240, families).high > 0.1


def test_a_paired_gain_is_uncertain_mostly_where_outcomes_changed():
    gain = paired_gain([1] * 50 + [0] * 50, [1] * 60 + [0] * 40, range(100))
    assert (gain.low, gain.value, gain.high) == pytest.approx((0.034, 0.1, 0.162), abs=1e-3)


@pytest.mark.parametrize("size", [1, 10])
def test_no_change_still_has_an_interval_and_few_programs_never_show_a_gain(size):
    same = paired_gain([1] * 100 * size, [1] * 100 * size, list(range(100)) * size)
    assert (same.low, same.high) == pytest.approx((-0.027, 0.027), abs=1e-3)
    gains = [paired_gain([0] * count * size, [1] * count * size, list(range(count)) * size) for count in range(1, 8)]
    assert [gain.low > 0 for gain in gains] == [False] * 5 + [True] * 2


@pytest.mark.parametrize("sizes", [[1] * 2, [1] * 4, [1] * 8, [5] * 6, [1, 1, 1, 2, 4, 9, 20], [1] * 5 + [3] * 5])
@pytest.mark.parametrize("num_unchanged", [0, 90])
def test_equal_policies_have_a_winner_at_most_5_percent_of_the_time(sizes, num_unchanged):
    """Each of these programs is mended by exactly one side, so each way to deal them out is as likely as any other."""
    families = [number for number, size in enumerate(sizes + [1] * num_unchanged) for _ in range(size)]
    deals = Counter(tuple(sorted(zip(sizes, sides, strict=True))) for sides in product((0, 1), repeat=len(sizes)))
    num_wrong = 0
    for deal, count in deals.items():
        first = [side for size, side in deal for _ in range(size)]
        gain = paired_gain(first + [0] * num_unchanged, [1 - side for side in first] + [0] * num_unchanged, families)
        num_wrong += count * (not gain.low <= 0 <= gain.high)
    assert num_wrong <= 0.05 * deals.total()


@given(st.integers(1, 20), st.integers(1, 30))
def test_every_epoch_holds_every_task_once_whatever_the_batch_size(num_tasks, size):
    stream = [task for step in range(2 * num_tasks) for task in batch_at(range(num_tasks), size, step, "seed")]
    for start in range(0, len(stream), num_tasks):
        assert sorted(stream[start : start + num_tasks]) == list(range(num_tasks))


def test_seeds_differ_by_run_step_place_and_index_and_repeat():
    keys = [(run, step, place, asserts_task("x = 1"), 4) for run in "ab" for step in range(3) for place in range(3)]
    seeds = [seed for key in keys for seed in sample_seeds(*key)]
    assert len(set(seeds)) == 72
    assert seeds == [seed for key in keys for seed in sample_seeds(*key)]


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(outcomes, k):
    k = min(k, len(outcomes))
    assert pass_at_k(len(outcomes), sum(outcomes), k) == pytest.approx(fmean(map(any, combinations(outcomes, k))))
