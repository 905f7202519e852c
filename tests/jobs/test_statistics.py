from itertools import combinations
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


def test_a_paired_gain_is_uncertain_only_where_outcomes_changed():
    gain = paired_gain([1] * 50 + [0] * 50, [1] * 60 + [0] * 40, range(100))
    assert (gain.low, gain.value, gain.high) == pytest.approx((0.0412, 0.1, 0.1588), abs=1e-4)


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
