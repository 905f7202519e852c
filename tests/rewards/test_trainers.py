import json

import pytest

from repairgym.rewards.trainers import compute_score, trl_reward
from repairgym.tasks.errors import InputError
from repairgym.tasks.replies import fence
from repairgym.tasks.sources import load_tasks
from support import stdio_task

ADD = stdio_task("print(0)\n", ("1\n", "2\n"), ("0\n", "1\n")).model_dump(mode="json")
RIGHT, HALF = fence("print(int(input()) + 1)\n", "python"), fence("print(2)\n", "python")


def test_verl_gives_a_task_as_json_or_by_id():
    assert compute_score("any", HALF, json.dumps(ADD), {"index": 0}, partial_credit=0.5) == {"score": 0.25, "acc": 0}
    task = load_tasks("builtin:micro:2")[1]
    assert compute_score("any", fence(task.reference["main.py"], ""), task.id, tasks="builtin:micro:2")["acc"] == 1
    with pytest.raises(InputError, match="there is no task 'micro/1'"):
        compute_score("any", RIGHT, "micro/1")


def test_trl_gives_text_or_messages():
    completions = [RIGHT, [{"role": "assistant", "content": HALF}], ""]
    assert trl_reward()(prompts=["p"] * 3, completions=completions, task=[ADD] * 3, trainer_state=None) == [1, 0.5, 0]
    with pytest.raises(InputError, match="needs a column 'task'"):
        trl_reward()(prompts=["p"], completions=[RIGHT])
