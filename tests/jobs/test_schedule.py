"""Which groups each step trains on, when slow ones carry over."""

import json
from concurrent.futures import Future

from hypothesis import given
from hypothesis import strategies as st

from repairgym.actors import GroupSize
from repairgym.jobs.training import schedule as schedules
from repairgym.jobs.training.groups import EncodedGroup
from repairgym.jobs.training.schedule import CarryOverSchedule

SIZE, NUM_STEPS = 3, 6


class Simulation:
    """Groups finish after given times, on a clock that advances only while a step waits."""

    def __init__(self, seconds):
        self.seconds, self.now, self.step, self.ends, self.launched_at = seconds, 0, 0, {}, {}

    def launch(self, step):
        groups = [EncodedGroup((step, position), Future(), GroupSize(1)) for position in range(SIZE)]
        for position, group in enumerate(groups):
            self.ends[group.experience] = self.now + self.seconds[step * SIZE + position]
            self.launched_at[group.task_id] = self.step
        return groups

    def wait(self, futures, return_when=None):
        self.now = max(self.now, (min if return_when else max)(map(self.ends.get, futures), default=0))
        for future, end in self.ends.items():
            if end <= self.now and not future.done():
                future.set_result(None)

    def run(self, max_staleness, resume_at=None):
        """Returns the groups of each step."""
        real_wait, schedules.wait = schedules.wait, self.wait
        try:
            schedule, steps = CarryOverSchedule(self.launch, range(NUM_STEPS), SIZE, max_staleness, []), []
            for self.step in range(NUM_STEPS):
                if self.step == resume_at:
                    stored = json.loads(json.dumps(schedule.unfinished))
                    schedule = CarryOverSchedule(self.launch, range(self.step, NUM_STEPS), SIZE, max_staleness, stored)
                groups = schedule.take(schedule.choose(self.step))
                assert all(group.experience.done() for group in groups)
                assert all(self.step - self.launched_at[group.task_id] <= max_staleness for group in groups)
                steps.append([group.task_id for group in groups])
            return steps
        finally:
            schedules.wait = real_wait


@given(
    st.lists(st.sampled_from([1, 1, 2, 5, 100]), min_size=SIZE * NUM_STEPS, max_size=SIZE * NUM_STEPS),
    st.integers(2, 4),
    st.none() | st.integers(1, NUM_STEPS - 1),
)
def test_every_group_is_trained_on_once_and_in_time_even_after_a_resume(seconds, max_staleness, resume_at):
    steps = Simulation(seconds).run(max_staleness, resume_at)
    assert [len(groups) for groups in steps] == [SIZE] * NUM_STEPS
    assert len({group for groups in steps for group in groups}) == SIZE * NUM_STEPS


def test_a_slow_group_holds_up_no_step_until_it_would_be_too_stale():
    steps = Simulation([100] + [1] * (SIZE * NUM_STEPS - 1)).run(max_staleness=3)
    assert [(0, 0) in groups for groups in steps] == [False, False, False, True, False, False]
