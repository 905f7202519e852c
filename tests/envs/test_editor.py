"""Prompts from templates, and an editor that follows feedback."""

import pytest
from pydantic import ValidationError

from repairgym.envs.config import EnvConfig
from repairgym.envs.feedback.editor import Editing, Editor, EditRequest
from repairgym.envs.feedback.env import FeedbackEnv, hinted
from repairgym.envs.policy import Turn
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.sandbox.grader import LocalGrader
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.sources import load_tasks
from repairgym.tasks.verdict import Submission
from support import asserts_task

TASKS = load_tasks("builtin:micro-feedback:12")
COMPLETING = EnvConfig(
    template="Incorrect code:\n{{ code }}\nFeedback: {{ feedback }}\nCorrect code:\n```{{ language }}\n",
    chat=False,
    reply_format="whole",
    reply_prefix="```python\n",
    max_prompt_tokens=90,
)


class Echo:
    """Writes the feedback and the seed as its program."""

    in_lock_step = False

    def count_tokens(self, messages, history):
        return len(messages[0]["content"])

    def generate(self, requests):
        for number, request in reversed(list(enumerate(requests))):
            yield number, Turn(f"{request.messages[0]['content'].splitlines()[2][10:]} = {request.seed}\n```")


def test_a_template_can_ask_a_base_model_to_complete_a_code_block(tiny_model):
    env, chat, task = RepairEnv(COMPLETING), Chat(tiny_model), TASKS[0]
    prompt = chat.prompt_ids(env.messages(hinted(asserts_task("x = 1\n"), " Use 2. ")))
    assert prompt == chat.encode("Incorrect code:\nx = 1\nFeedback: Use 2.\nCorrect code:\n```python\n")
    assert env.demonstration(task) == task.reference["main.py"] + "```"
    assert env.read(task, env.demonstration(task)).patch.apply(task.files) == task.reference


@pytest.mark.parametrize("template", ["{{ problem }}", "{% if %}", "{% if feedback %}{{ tests }}{% endif %}"])
def test_a_bad_template_is_refused_with_the_names_that_it_may_use(template):
    with pytest.raises(ValidationError, match="with description, code, language, feedback"):
        EnvConfig(template=template)


def test_each_feedback_gets_its_own_edits_and_one_that_is_too_long_gets_none():
    task = asserts_task("x = 1\n")
    requests = [EditRequest(task, "a", 10), EditRequest(task, "b" * 99), EditRequest(task, "c", 20)]
    first, long, last = Editor(Echo(), COMPLETING).edit(requests, Editing(edits=2))
    programs = [edit.reply.patch.apply(task.files)["main.py"] for edit in first + last]
    assert programs == ["a = 10\n", "a = 11\n", "c = 20\n", "c = 21\n"]
    assert [edit.reply.patch.problem for edit in long] == ["the prompt is too long"] * 2


def test_no_prompt_shows_the_stored_feedback_or_the_tests():
    task = TASKS[0]
    for env in (FeedbackEnv(EnvConfig()), RepairEnv(EnvConfig())):
        [prompt] = [message["content"] for message in env.messages(task)]
        assert task.files["main.py"] in prompt
        assert not any(text in prompt for text in (*task.tests.cases, *(each.text for each in task.feedback)))


def test_micro_feedback_says_what_its_repair_does_and_only_the_correct_one_passes():
    def follow(task, text):
        numbers = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
        words = [str(numbers.index(word)) if word in numbers else word for word in text.split()]
        _, new, _, _, step, _, _, _, _, old = words
        lines, at = task.files["main.py"].splitlines(True), 1 + ["first", "second", "last"].index(step)
        return {"main.py": "".join([*lines[:at], lines[at].replace(old, new), *lines[at + 1 :]])}

    given = [(task, each) for task in TASKS for each in task.feedback]
    assert all(follow(task, each.text) == (each.repair or task.reference) for task, each in given)
    with LocalGrader() as grader:
        verdicts = grader.grade(Submission(task, Patch.from_files(follow(task, each.text))) for task, each in given)
        assert [verdict.status == "passed" for verdict in verdicts] == [True, False] * len(TASKS)
