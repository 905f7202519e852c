import pytest

from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.tasks.suites.micro import micro_tasks

TASKS = micro_tasks(20)


@pytest.mark.parametrize("reply_format", ["diff", "edits", "whole"])
def test_a_demonstration_reads_back_as_the_reference(reply_format):
    env = RepairEnv(EnvConfig(reply_format=reply_format))
    for task in TASKS:
        reply = env.read(task, env.demonstration(task))
        assert (reply.form, reply.patch.apply(task.files)) == ("valid", task.reference)


def test_a_reply_in_another_format_is_run_but_is_not_well_formed():
    whole = RepairEnv(EnvConfig(reply_format="whole")).demonstration(TASKS[0])
    reply = RepairEnv(EnvConfig(reply_format="diff")).read(TASKS[0], whole)
    assert (reply.form, reply.patch.apply(TASKS[0].files)) == ("missing", TASKS[0].reference)


def test_the_prompt_has_the_bug_in_the_models_template_and_neither_tests_nor_answer(tiny_model):
    task, chat = TASKS[0], Chat(tiny_model)
    ids = chat.prompt_ids(RepairEnv(EnvConfig(system_prompt="Be brief.")).messages(task))
    prompt = chat.decode(ids).text
    assert prompt.startswith("Be brief.\n")
    assert ids[-1:] == chat.encode("<|reply|>")
    assert task.description in prompt
    assert task.files["main.py"] in prompt
    assert task.reference["main.py"] not in prompt
    assert task.tests.cases[0] not in prompt
