"""What a second signal does to a step that was asked to stop."""

import contextlib
from signal import SIGINT, SIGTERM, raise_signal

import pytest

from repairgym.cluster.errors import ActorLost
from repairgym.common import InfrastructureError
from repairgym.jobs.training.interrupts import deferred_interrupt


@pytest.mark.parametrize(
    ("signals", "finishes"),
    [([SIGINT], True), ([SIGTERM, SIGTERM], True), ([SIGINT, SIGINT], False), ([SIGTERM, SIGINT], False)],
)
def test_only_ctrl_c_cuts_the_last_step_short(signals, finishes):
    finished = False
    with contextlib.suppress(KeyboardInterrupt), deferred_interrupt() as interrupted:
        assert not interrupted()
        for number in signals:
            raise_signal(number)
        finished = interrupted()
    assert finished == finishes


@pytest.mark.parametrize("error", [OSError("no space left"), ActorLost("the learner died")])
def test_a_checkpoint_that_fails_after_ctrl_c_is_reported_and_restarts_nothing(error):
    with pytest.raises(InfrastructureError, match=f"before its checkpoint was saved: {error}"), deferred_interrupt():
        raise_signal(SIGINT)
        raise error
