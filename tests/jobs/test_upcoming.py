"""Which environments a run prepares before it reserves its GPUs."""

from repairgym.envs import Chat, repair_env
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.store import RunFolder
from repairgym.jobs.training.inputs.data import TrainingData
from repairgym.jobs.training.inputs.task_sets import TaskSets
from repairgym.jobs.training.inputs.upcoming import prepare_ahead
from repairgym.jobs.training.schedule import batch_at
from support import asserts_task

TASKS = [asserts_task("x = 1").model_copy(update={"id": f"t{n}", "image": f"image-{n}"}) for n in range(30)]
SETS = TaskSets(TASKS[:24], TASKS[24:27], {"other": TASKS[27:]})
GRPO = {"kind": "grpo", "steps": 5, "batch_tasks": 2}


class Recorder:
    """A sandbox that notes the tasks that it is asked to prepare."""

    def __init__(self, capacity):
        self.tasks, self.capacity = [], lambda: capacity

    def inspect(self, function, task, *arguments):
        self.tasks.append(task)
        return lambda: None


def prepared(model, folder, stages, pending, capacity=None):
    settings = {"model": model, "tasks": {"train": "unused"}, "env": {"chat": False}, "base": {"formats": ["whole"]}}
    recipe, sandbox = (
        Recipe.model_validate({**settings, "run_dir": str(folder.path), "stages": stages}),
        Recorder(capacity),
    )
    data = TrainingData(SETS, repair_env(recipe.env), Chat(model, recipe.env), recipe.seed, sandbox, folder)
    prepare_ahead(pending, recipe, data, folder)
    return sandbox.tasks, data


def steps(*numbers):
    return [task for step in numbers for task in batch_at(SETS.train, 2, step, "0/grpo")]


def test_a_new_run_goes_in_the_order_of_use_and_a_resumed_one_skips_its_finished_steps(tiny_model, tmp_path):
    folder = RunFolder(str(tmp_path))
    assert prepared(tiny_model, folder, [GRPO], ["base", "grpo"])[0] == TASKS[24:] + steps(0, 1, 2, 3, 4)
    assert prepared(tiny_model, folder, [GRPO], ["base", "grpo"], capacity=8)[0] == TASKS[24:] + steps(0)
    with folder.new_checkpoint("grpo", 3, {"step": 3}):
        pass
    assert prepared(tiny_model, folder, [GRPO], ["grpo"])[0] == steps(3, 4) + TASKS[24:]


def test_a_stage_that_tests_nothing_prepares_nothing_and_another_only_its_own_tasks(tiny_model, tmp_path):
    folder, stages = (
        RunFolder(str(tmp_path)),
        [{"kind": "samples", "tasks": 4}, {"kind": "sequence_reward", "steps": 1}],
    )
    assert prepared(tiny_model, folder, stages, ["sequence_reward"])[0] == []
    tasks, data = prepared(tiny_model, folder, stages, ["samples", "sequence_reward"])
    assert tasks == SETS.held_out + data.choose_unseen(4)
