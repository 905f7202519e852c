"""What the loop does with groups that we failed on, and with prompts that are too long."""

from concurrent.futures import Future

import pytest

from repairgym.cluster.errors import WorkDropped
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.held_out import evaluate
from repairgym.jobs.loop import Loop, Position
from repairgym.jobs.recipe_files import load_recipe
from repairgym.jobs.roles import InFlight
from repairgym.jobs.run_folder import RunFolder
from repairgym.jobs.run_log import RunLog
from repairgym.jobs.stages.kinds import PpoStage
from repairgym.jobs.stages.run import Run
from repairgym.jobs.task_sets import TaskSets
from repairgym.tasks.errors import InfrastructureError
from support import asserts_task, read_lines


def test_dropped_groups_are_recorded_and_too_many_stop_the_run(tmp_path):
    folder, stage = RunFolder(tmp_path), PpoStage(steps=9, batch_tasks=4, max_dropped_share=0.25)
    loop = Loop("ppo", stage, 9, None, None, folder, RunLog(folder, load_recipe("demo")))
    flights = [InFlight("t", Future()) for _ in range(4)]
    flights[0].experience.set_exception(WorkDropped("the sandbox died"))
    for flight in flights[1:]:
        flight.experience.set_result("a ref")
    at = Position()
    assert loop._arrived(flights, at) == flights[1:]
    assert read_lines(folder.samples)[0]["dropped"] == "the sandbox died"
    with pytest.raises(InfrastructureError, match=r"2 of 4 groups were dropped.*the sandbox died"):
        loop._arrived(flights, at)


def test_long_prompts_are_reported_left_out_of_training_and_failed_in_evaluation(tiny_model, capsys):
    short, long, chat = asserts_task("x = 1"), asserts_task("x = 1\n" * 500), Chat(tiny_model)
    run = Run(load_recipe("demo"), tiny_model, TaskSets([short, long], [], {}), chat, None, None, None, {})
    assert run.trainable == [short]
    assert "1 of 2 training tasks are left out" in capsys.readouterr().err
    summary = evaluate("sft", [long], RepairEnv(EnvConfig(max_prompt_tokens=256)), chat, None).summary()
    assert (summary["pass_at_1"], summary["num_tasks"], summary["prompts_too_long"]) == (0, 1, 1)
