"""What the loop does with groups that we failed on, and with prompts that are too long."""

import os
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from repairgym.actors import GroupSummary, SampleReport
from repairgym.actors.experience import GroupSize
from repairgym.cluster.errors import WorkDropped
from repairgym.common.errors import InfrastructureError
from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.evaluation.preparation import Preparer
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.recipes.stages import PpoStage
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.batches import EpisodeSource
from repairgym.jobs.training.failures import Failures
from repairgym.jobs.training.groups import Batch, EncodedGroup
from repairgym.jobs.training.inputs.data import TrainingData
from repairgym.jobs.training.inputs.task_sets import TaskSets
from repairgym.jobs.training.loop import Loop
from repairgym.jobs.training.monitoring.held_out import evaluate
from repairgym.jobs.training.state import TrainState
from repairgym.jobs.training.workers import ScoredGroup
from repairgym.tasks import Verdict
from support import asserts_task, read_lines


@pytest.fixture
def failures(tmp_path):
    log = RunLog(RunFolder(tmp_path), load_recipe("demo"))
    return Failures(PpoStage(steps=9, batch_tasks=4), 99, 0.25, TrainState(), log)


def test_dropped_groups_are_recorded_and_too_many_stop_the_run(failures, tmp_path):
    groups = [EncodedGroup("t", Future(), GroupSize(1)) for _ in range(4)]
    groups[0].experience.set_exception(WorkDropped("the sandbox died"))
    for group in groups[1:]:
        group.experience.set_result("a ref")
    batch = Batch().collect(groups)
    assert batch.experiences == ["a ref"] * 3
    failures.count_groups(batch)
    assert read_lines(tmp_path / "samples.jsonl")[0]["dropped"] == "the sandbox died"
    with pytest.raises(InfrastructureError, match=r"2 of 4 groups were dropped.*the sandbox died"):
        failures.count_groups(batch)


def test_a_task_that_is_trained_on_later_is_no_longer_listed_as_left_out(failures):
    failures.state.left_out = {"late": "no image", "never": "no image"}
    failures.count_groups(Batch(experiences=["a ref"], summaries=[SimpleNamespace(task_id="late")]))
    assert list(failures.state.as_result()["left_out"]) == ["never"]


def test_steps_with_nothing_to_train_on_stop_the_run_only_if_they_come_in_a_row(failures):
    empty = Batch(left_out=[(f"t{number}", "the registry is down") for number in range(25)])
    for batch in (empty, Batch(experiences=["a ref"]), empty):
        failures.count_groups(batch)
    with pytest.raises(InfrastructureError, match="50 tasks in a row were left out; for the last, t24, the registry"):
        failures.count_groups(empty)


def test_three_skipped_updates_in_a_row_stop_the_run(failures):
    for was_skipped in (True, True, False, True, True):
        failures.count_update(was_skipped=was_skipped)
    with pytest.raises(InfrastructureError, match="not finite in 3 steps of ppo in a row"):
        failures.count_update(was_skipped=True)


class Gamed(EpisodeSource):
    """Each step has one group. Its learned reward rises with the steps, while half of it goes on passing."""

    def launch(self, items, seed, step):
        figures = tuple({"reward/learned": 5 * step + passed, "pass_rate": passed} for passed in (0, 1))
        futures = [Future() for _ in range(3)]
        for future, value in zip(futures, ["a ref", GroupSummary("t", GroupSize(1), figures, None), ()], strict=True):
            future.set_result(value)
        return [ScoredGroup("t", *futures)]

    def prefetch(self, items): ...

    def before_step(self):
        return {}


@pytest.mark.parametrize(("action", "last_step"), [("stop", 8), ("warn", 12)])
def test_an_alarm_ends_the_loop_after_its_step_is_logged_and_saved(action, last_step, tmp_path, monkeypatch):
    monkeypatch.setattr("repairgym.jobs.training.groups.fetch", lambda value: value)
    rewards, audit = [{"kind": "learned", "sequence": "r"}], {"window": 4, "action": action}
    stage, folder = PpoStage(steps=12, batch_tasks=1, rewards=rewards, audit=audit), RunFolder(tmp_path)
    learner = SimpleNamespace(ranks=SimpleNamespace(save_checkpoint=os.makedirs))
    workers = SimpleNamespace(busy_seconds=dict, learn=lambda *_: {}, learner=learner)
    source, state = Gamed(stage, SimpleNamespace(env=RepairEnv(EnvConfig())), workers), TrainState()
    Loop(stage, ["t"], "seed", source, state, workers, folder, RunLog(folder, load_recipe("demo")), None).run()
    assert [row["step"] for row in read_lines(folder.metrics)] == list(range(1, last_step + 1))
    assert folder.checkpoint("ppo")[1]["step"] == last_step
    assert (state.parted_at_step, source.alarm is not None) == (8, action == "stop")


class Unsteady:
    """A sandbox that cannot prepare the tasks that are `down`."""

    def __init__(self, *down):
        self.down, self.capacity = set(down), lambda: None

    def inspect(self, function, task, *arguments):
        return lambda: "the registry is down" if task.id in self.down else None


def test_a_task_that_cannot_be_prepared_counts_against_the_score_and_is_tried_again_at_its_next_use():
    tasks = [asserts_task("x = 1").model_copy(update={"id": f"t{n}", "image": "image"}) for n in range(10)]
    sample = SampleReport("", "valid", Verdict("passed", (), 0), {}, 1, "stop", 0)
    group = SimpleNamespace(reports=SimpleNamespace(result=lambda: [sample]))
    workers = SimpleNamespace(sample_and_score=lambda requests, *_, **__: [group] * len(requests))
    env, chat = RepairEnv(EnvConfig()), SimpleNamespace(count_tokens=len)
    preparer = Preparer(sandbox := Unsteady(*(task.id for task in tasks[1:])))
    with patch("repairgym.jobs.training.monitoring.held_out.fetch", lambda value: value):
        during = evaluate("base", tasks, env, chat, workers, preparer).summary()
        sandbox.down.clear()
        after = evaluate("sft", tasks, env, chat, workers, preparer).summary()
    assert (during["pass_at_1"], during["num_tasks"], len(during["left_out"])) == (0.1, 10, 9)
    assert during["interval"] == pytest.approx([0.018, 1], abs=1e-3)
    assert (after["pass_at_1"], after["left_out"]) == (1, {})


@pytest.mark.parametrize("cause", ["eviction", "crashes"])
def test_a_dropped_attempt_counts_against_the_score_only_if_its_task_cannot_be_prepared(cause, monkeypatch):
    monkeypatch.setattr("repairgym.jobs.training.monitoring.held_out.fetch", lambda value: value)
    tasks = [asserts_task("x = 1").model_copy(update={"id": f"t{n}", "image": "image"}) for n in range(2)]
    sandbox = Unsteady()

    def sample_and_score(requests, *_, **__):
        """The groups share a call, which fails if t0 is among them."""
        if cause == "eviction":
            sandbox.down.add("t0")
        reports = Future()
        if any(request.task.id == "t0" for request in requests):
            reports.set_exception(WorkDropped("a call failed 3 times"))
        else:
            reports.set_result([SampleReport("", "valid", Verdict("passed", (), 0), {}, 1, "stop", 0)])
        return [SimpleNamespace(reports=reports)] * len(requests)

    env, chat = RepairEnv(EnvConfig()), SimpleNamespace(count_tokens=len)
    workers, preparer = SimpleNamespace(sample_and_score=sample_and_score), Preparer(sandbox)
    if cause == "crashes":
        with pytest.raises(WorkDropped, match="failed 3 times"):
            evaluate("sft", tasks, env, chat, workers, preparer)
        assert not preparer.left_out
    else:
        summary = evaluate("sft", tasks, env, chat, workers, preparer).summary()
        assert (summary["pass_at_1"], summary["left_out"]) == (0.5, {"t0": "the registry is down"})


def test_executors_that_crash_while_preparing_stop_an_evaluation_but_only_leave_out_a_training_task():
    def crash():
        raise WorkDropped("a call failed 3 times")

    tasks = [asserts_task("x = 1").model_copy(update={"id": f"t{n}", "image": "image"}) for n in range(3)]
    sandbox = SimpleNamespace(capacity=lambda: None, inspect=lambda _, task, __: crash if task.id == "t0" else tuple)
    env, chat = RepairEnv(EnvConfig()), SimpleNamespace(count_tokens=len)
    data = TrainingData(TaskSets(tasks, tasks, {"other": tasks}, validation=tasks), env, chat, 0, sandbox, None)
    for preparer in (*data.preparers.values(), data.validation_preparer):
        with pytest.raises(InfrastructureError, match=r"executors failed while they prepared .* t0: a call failed 3"):
            evaluate("sft", tasks, env, chat, None, preparer)
        assert not preparer.left_out
    assert data.preparer.ready(tasks) == tasks[1:] and list(data.preparer.left_out) == ["t0"]


def test_long_prompts_are_reported_left_out_of_training_and_failed_in_evaluation(tiny_model, capsys):
    short, long, chat = asserts_task("x = 1"), asserts_task("x = 1\n" * 500), Chat(tiny_model)
    env = RepairEnv(EnvConfig(max_prompt_tokens=256))
    data = TrainingData(TaskSets([short, long], [], {}), env, chat, 0, None, None)
    assert data.trainable == [short]
    assert "1 of 2 training tasks are left out" in capsys.readouterr().err
    summary = evaluate("sft", [long], env, chat, None, data.preparer).summary()
    assert (summary["pass_at_1"], summary["num_tasks"], summary["prompts_too_long"]) == (0, 1, 1)


@pytest.mark.parametrize(("settings", "strict"), [({}, True), ({"strict": False}, False)])
def test_by_default_training_refuses_the_slips_that_evaluation_does(settings, strict):
    source = EpisodeSource(PpoStage(steps=1, **settings), SimpleNamespace(env=RepairEnv(EnvConfig())), None)
    task, text = (
        asserts_task("def f():\n  return 0\n"),
        "<<<<<<< SEARCH\n    return 0\n=======\n    return 1\n>>>>>>> REPLACE",
    )
    reply = source._env.read(task, text)
    assert (reply.form, reply.patch.problem is not None) == ("recoverable", strict)
