"""The registered environments, as a Gymnasium user meets them."""

from contextlib import closing

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from repairgym.common.errors import InputError
from repairgym.tasks.replies.fences import fence
from repairgym.tasks.sources import load_tasks

SOURCE = "builtin:micro-feedback:5"
TASKS = {task.id: task for task in load_tasks(SOURCE)}
REPAIR, FEEDBACK = (f"repairgym.jobs.gym:RepairGym/{name}-v0" for name in ("Repair", "Feedback"))


@pytest.fixture(params=[REPAIR, FEEDBACK])
def arguments(request, tiny_model):
    editor = {"editor": tiny_model, "editor_env": {"max_reply_tokens": 4}} if request.param == FEEDBACK else {}
    return {"id": request.param, "tasks": SOURCE, **editor}


@pytest.mark.filterwarnings("error::UserWarning:gymnasium")
def test_gymnasiums_checker_has_no_complaint(arguments):
    with gymnasium.make(**arguments) as env:
        check_env(env.unwrapped)


def test_a_vector_environment_keeps_to_its_spaces_and_its_seed(arguments):
    with closing(gymnasium.make_vec(**arguments, num_envs=3)) as envs:
        first, _ = envs.reset(seed=1)
        prompts, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
        assert prompts in envs.observation_space
        assert (rewards.tolist(), terminated.all(), truncated.any()) == ([0, 0, 0], True, False)
        assert ("edit" in infos["final_info"]) == ("editor" in arguments)
        assert envs.reset(seed=1)[0] == first != prompts
        with pytest.raises(InputError, match="expected 3 replies"):
            envs.step(["one"])


def test_each_reply_is_scored_on_the_task_that_it_was_shown():
    with closing(gymnasium.make_vec(REPAIR, num_envs=4, tasks=SOURCE, partial_credit=0)) as envs:
        prompts, infos = envs.reset(seed=0)
        for _ in range(2):
            shown = [TASKS[name] for name in infos["task_id"]]
            assert all(task.files["main.py"] in prompt for task, prompt in zip(shown, prompts, strict=True))
            replies = [fence((task.reference if n % 2 else task.files)["main.py"]) for n, task in enumerate(shown)]
            prompts, rewards, _, _, infos = envs.step(replies)
            assert rewards.tolist() == [0, 1, 0, 1]


def test_a_task_can_be_chosen():
    name, task = list(TASKS.items())[-1]
    with gymnasium.make(REPAIR, tasks=SOURCE) as env:
        env.reset(options={"task_id": name})
        assert env.step(fence(task.reference["main.py"]))[1:3] == (1.0, True)
        with pytest.raises(InputError, match="there is no task 'x'"):
            env.reset(options={"task_id": "x"})
