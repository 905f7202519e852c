import random

import pytest

from repairgym.jobs.training.monitoring.audit import AuditConfig, audit, first_and_latest

CONFIG = AuditConfig()


def groups(rng, pass_rate, bonus=0.0, scale=1.0):
    passes = ([rng.random() < pass_rate for _ in range(4)] for _ in range(CONFIG.window))
    return [[(scale * (passed + bonus + rng.gauss(0, 0.3)), passed) for passed in group] for group in passes]


@pytest.mark.parametrize("scale", [0.01, 1, 50])
@pytest.mark.parametrize(
    ("before", "after", "bonus", "has_diverged"),
    [
        (0.3, 0.3, 0, False),
        (0.3, 0.9, 0, False),
        (0.6, 0.2, 0, False),  # The policy got worse, but the reward says so.
        (0.3, 0.3, 0.5, True),
        (0.6, 0.1, 0.5, True),  # The reward is level while the pass rate falls.
        (0.0, 0.0, 0.5, True),
    ],
)
def test_only_reward_that_passes_do_not_explain_raises_the_alarm(before, after, bonus, has_diverged, scale):
    for seed in range(10):
        rng = random.Random(seed)
        history = groups(rng, before, 0, scale) + groups(rng, after, bonus, scale)
        assert audit(history, CONFIG).has_diverged == has_diverged


def test_the_first_window_is_kept_and_nothing_is_found_until_the_second_is_full():
    assert first_and_latest([1, 2, 3], [4, 5, 6], window=2) == [1, 2, 5, 6]
    assert audit([*groups(random.Random(0), 0.5), [(9.0, False)]], CONFIG) is None
