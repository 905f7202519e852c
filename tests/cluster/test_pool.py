import os
import signal
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import ray

from repairgym.cluster.errors import ActorLost, WorkDropped
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call
from repairgym.cluster.pools.pool import Load, Pool
from support import Clerk, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def new_pool(role, workers=1, deadline=60, arguments=()):
    return closing(Pool(Allocation(role, workers, 0.1, 0, 1), Clerk, arguments, deadline=deadline, fatal=(KeyError,)))


def value(future):
    return ray.get(future.result(60))


@pytest.fixture(scope="module")
def pool(cluster):
    with new_pool("clerk") as started:
        yield started


def test_results_chain_by_reference(pool):
    outputs = pool.scatter(Call(Clerk.pair, pool.submit(Call(Clerk.double, 3))), 2)
    assert [value(output) for output in outputs] == [6, -6]


def test_a_call_whose_input_is_not_ready_takes_no_worker(pool):
    late = Future()
    waiting = pool.submit(Call(Clerk.double, late))
    assert value(pool.submit(Call(Clerk.double, 1))) == 2
    assert not waiting.done()
    late.set_result(ray.put(21))
    assert value(waiting) == 42


@pytest.mark.parametrize(("how", "restarts"), [("raise", 0), ("die", 1), ("hang", 1)])
def test_a_failure_is_retried(how, restarts, tmp_path):
    with new_pool(how, deadline=3) as pool:
        assert value(pool.submit(Call(Clerk.fail_once, tmp_path / "flag", how))) == "recovered"
        assert pool.num_restarts == restarts


def test_lasting_failures_drop_the_work_and_what_depends_on_it(pool):
    failed = pool.submit(Call(Clerk.fail, OSError("no room")))
    with pytest.raises(WorkDropped, match=r"clerk's fail failed 3 times.*no room"):
        value(pool.submit(Call(Clerk.double, failed)))
    with pytest.raises(KeyError):
        value(pool.submit(Call(Clerk.fail, KeyError("fatal"))))
    assert value(pool.submit(Call(Clerk.double, 1))) == 2


def test_a_constructors_error_reaches_the_caller():
    with new_pool("refuser", arguments=(True,)) as pool:
        with pytest.raises(ValueError, match="this clerk cannot start"):
            value(pool.submit(Call(Clerk.pid)))
        with pytest.raises(ValueError, match="this clerk cannot start"):
            pool.wait_until_ready()


def test_shrinking_drains_and_growing_adds(tmp_path):
    gate = tmp_path / "gate"
    with new_pool("elastic") as pool:
        held = [pool.submit(Call(Clerk.hold, gate)) for _ in range(2)]
        pool.resize(2)
        wait_for(lambda: len(list(tmp_path.glob("gate.*"))) == 2, 60)
        pool.resize(1)
        gate.touch()
        assert len({value(future) for future in held}) == 2
        wait_for(lambda: len(pool.living_actors()) == 1)
        assert pool.num_restarts == 0


def test_a_worker_prefers_calls_like_those_it_has_served(pool, tmp_path):
    first = pool.submit(Call(Clerk.hold, tmp_path / "first"), "a")
    wait_for(lambda: list(tmp_path.glob("first.*")))
    other = pool.submit(Call(Clerk.hold, tmp_path / "second"), "b")
    alike = pool.submit(Call(Clerk.pid), "a")
    (tmp_path / "first").touch()
    assert value(alike) == value(first)
    (tmp_path / "second").touch()
    value(other)


def test_of_two_idle_workers_the_one_that_has_served_such_calls_gets_them():
    with new_pool("picky", workers=2) as pool:
        pool.wait_until_ready()
        pids = set()
        for _ in range(20):
            pids.add(value(pool.submit(Call(Clerk.pid), "a")))
            wait_for(lambda: not any(worker.num_busy for worker in pool._workers))
        assert len(pids) == 1


def test_a_borrowed_worker_is_a_living_one_and_its_work_holds_up_no_broadcast(tmp_path):
    with closing(
        Pool(Allocation("lent", 1, 0.1, 0, 1), Clerk, deadline=600, max_concurrency=2, direct_calls=1)
    ) as pool:
        os.kill(dead := value(pool.submit(Call(Clerk.pid))), signal.SIGKILL)
        with pool.borrow() as worker, ThreadPoolExecutor(8) as threads:
            held = [threads.submit(worker.ask, Call(Clerk.hold, tmp_path / "gate"), True) for _ in range(8)]
            wait_for(lambda: list(tmp_path.glob("gate.*")))
            [pid] = pool.gather(Call(Clerk.pid))
            (tmp_path / "gate").touch()
            assert {each.result() for each in held} == {pid} != {dead}


def test_a_borrowed_worker_misses_its_deadline_by_hanging_and_not_by_having_a_long_queue(tmp_path):
    with (
        closing(Pool(Allocation("busy", 1, 0.1, 0, 1), Clerk, deadline=6, max_concurrency=2, direct_calls=1)) as pool,
        pool.borrow() as worker,
        ThreadPoolExecutor(40) as threads,
    ):
        assert list(threads.map(lambda _: worker.ask(Call(Clerk.nap, 0.2), True), range(40))) == [0.2] * 40
        with pytest.raises(ActorLost, match="waited 6 s for the busy's fail_once"):
            worker.ask(Call(Clerk.fail_once, tmp_path / "flag", "hang"), True)


def test_a_missed_deadline_is_named_in_full_though_pings_were_answered_meanwhile(tmp_path, monkeypatch):
    with (
        closing(Pool(Allocation("late", 1, 0.1, 0, 1), Clerk, deadline=3, max_concurrency=2)) as pool,
        pool.borrow() as worker,
    ):
        monkeypatch.setattr("repairgym.cluster.pools.worker.PING_SECONDS", 1)
        monkeypatch.setattr(worker, "ping", lambda: 0)
        with pytest.raises(ActorLost, match="waited 3 s for the late's fail_once"):
            worker.ask(Call(Clerk.fail_once, tmp_path / "flag", "hang"), False)


def test_workers_that_die_together_do_not_use_up_a_calls_attempts():
    with new_pool("doomed", workers=4) as pool:
        pool.wait_until_ready()
        for actor in pool.living_actors():
            os.kill(ray.get(actor.call.remote("pid", None))[1], signal.SIGKILL)
        assert value(pool.submit(Call(Clerk.double, 1))) == 2


def test_a_worker_that_stops_answering_is_replaced_long_before_the_deadline(monkeypatch):
    monkeypatch.setattr("repairgym.cluster.pools.worker.PING_SECONDS", 4)
    with closing(Pool(Allocation("frozen", 1, 0.1, 0, 1), Clerk, deadline=3600, max_concurrency=2)) as pool:
        frozen = psutil.Process(value(pool.submit(Call(Clerk.pid))))
        frozen.suspend()
        assert value(pool.submit(Call(Clerk.pid))) != frozen.pid
        wait_for(lambda: not frozen.is_running() or frozen.status() == "zombie", 60)


def test_calls_go_to_the_least_busy_worker_and_overlapping_time_counts_once(tmp_path):
    with closing(Pool(Allocation("wide", 2, 0.1, 0, 1), Clerk, deadline=60, max_concurrency=8)) as pool:
        pool.wait_until_ready()
        began, calls = time.monotonic(), [pool.submit(Call(Clerk.hold, tmp_path / "gate")) for _ in range(6)]
        wait_for(lambda: pool.load().running == 6)
        (tmp_path / "gate").touch()
        assert list(Counter(map(value, calls)).values()) == [3, 3]
        assert 0 < pool.busy_seconds <= time.monotonic() - began


def test_a_worker_without_a_node_neither_stops_the_pool_nor_outstays_a_resize():
    share = Allocation("greedy", 1, 0.6 * ray.cluster_resources()["CPU"], 0, 1)
    with closing(Pool(share, Clerk, deadline=60)) as pool:
        pool.wait_until_ready()
        pool.allocation = replace(share, wait_seconds=1)
        pool.resize(2)
        assert value(pool.submit(Call(Clerk.double, 1))) == 2
        time.sleep(2.5)
        assert (pool.failure, pool.load().starting) == (None, 1)
        pool.resize(1)
        wait_for(lambda: pool.load() == Load(1, 0, 0, 0, 0))


def test_only_a_call_that_is_still_queued_can_be_withdrawn(pool, tmp_path):
    running, queued = pool.submit(Call(Clerk.hold, tmp_path / "gate")), pool.submit(Call(Clerk.pid))
    wait_for(lambda: list(tmp_path.glob("gate.*")))
    assert (pool.withdraw(running), pool.withdraw(queued), queued.cancelled()) == (False, True, True)
    (tmp_path / "gate").touch()
    value(running)
