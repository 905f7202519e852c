"""What the loop does with groups that we failed on, and with prompts that are too long."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from repairgym.actors.experience import GroupSize
from repairgym.cluster.errors import WorkDropped
from repairgym.common.errors import InfrastructureError
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.recipes.stages import PpoStage
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.batches import EncodedGroup, EpisodeSource
from repairgym.jobs.training.data import TrainingData
from repairgym.jobs.training.held_out import evaluate
from repairgym.jobs.training.loop import Loop
from repairgym.jobs.training.state import TrainState
from repairgym.jobs.training.task_sets import TaskSets
from support import asserts_task, read_lines


def test_dropped_groups_are_recorded_and_too_many_stop_the_run(tmp_path):
    folder, stage = RunFolder(tmp_path), PpoStage(steps=9, batch_tasks=4, max_dropped_share=0.25)
    source = EpisodeSource(stage, SimpleNamespace(env=RepairEnv(EnvConfig())), None)
    loop = Loop(stage, [], "seed", source, None, folder, RunLog(folder, load_recipe("demo")))
    groups = [EncodedGroup("t", Future(), GroupSize(1)) for _ in range(4)]
    groups[0].experience.set_exception(WorkDropped("the sandbox died"))
    for group in groups[1:]:
        group.experience.set_result("a ref")
    batch, state = loop._collect(groups), TrainState()
    assert batch.experiences == ["a ref"] * 3
    loop._count_dropped(batch, state)
    assert read_lines(folder.samples)[0]["dropped"] == "the sandbox died"
    with pytest.raises(InfrastructureError, match=r"2 of 4 groups were dropped.*the sandbox died"):
        loop._count_dropped(batch, state)


def test_long_prompts_are_reported_left_out_of_training_and_failed_in_evaluation(tiny_model, capsys):
    short, long, chat = asserts_task("x = 1"), asserts_task("x = 1\n" * 500), Chat(tiny_model)
    env = RepairEnv(EnvConfig(max_prompt_tokens=256))
    data = TrainingData(TaskSets([short, long], [], {}), env, chat, 0, None, None)
    assert data.trainable == [short]
    assert "1 of 2 training tasks are left out" in capsys.readouterr().err
    summary = evaluate("sft", [long], env, chat, None, data.preparer).summary()
    assert (summary["pass_at_1"], summary["num_tasks"], summary["prompts_too_long"]) == (0, 1, 1)


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_stage_does_not_correct_an_edits_indentation(strict):
    source = EpisodeSource(PpoStage(steps=1, strict=strict), SimpleNamespace(env=RepairEnv(EnvConfig())), None)
    task, text = (
        asserts_task("def f():\n  return 0\n"),
        "<<<<<<< SEARCH\n    return 0\n=======\n    return 1\n>>>>>>> REPLACE",
    )
    reply = source._env.read(task, text)
    assert (reply.form, reply.patch.problem is not None) == ("recoverable", strict)
