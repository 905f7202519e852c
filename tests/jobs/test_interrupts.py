"""What a second signal does to a step that was asked to stop."""

import contextlib
from signal import SIGINT, SIGTERM, raise_signal

import pytest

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
