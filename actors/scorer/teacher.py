"""Writes the prompts of self-distillation's teacher, which is the policy itself, shown how its reply fared."""

from collections.abc import Callable
from dataclasses import dataclass

from repairgym.actors.group import Group
from repairgym.common import InputError
from repairgym.envs import Chat, Env
from repairgym.envs.agents.visible_tests import describe_failure
from repairgym.rewards import Attempt


@dataclass(frozen=True)
class SelfTeacher:
    """Shows the task again, with the test that a reply failed and a reply of its group that passed, if one did."""

    env: Env
    load_chat: Callable[[], Chat]

    def prompts(self, group: Group) -> list[tuple[int, ...] | None]:
        """The teacher's prompt for each episode. One that passed has none, and nor has one whose prompt is too long."""
        chat = self.load_chat()
        solution = next((each.text for each in group.attempts if each.verdict.status == "passed"), None)
        return [self._prompt(chat, attempt, solution) for attempt in group.attempts]

    def _prompt(self, chat: Chat, attempt: Attempt, solution: str | None) -> tuple[int, ...] | None:
        if attempt.verdict.status == "passed":
            return None
        task = attempt.task
        hint = f"An earlier reply was wrong. {describe_failure(task, attempt.verdict)}"
        if task.hint:
            hint = f"{task.hint}\n{hint}"
        if solution:
            hint += f"\nThis reply passes:\n{solution}"
        messages = self.env.messages(task.model_copy(update={"hint": hint}))
        if messages == self.env.messages(task):
            raise InputError("self_distillation: the environment's prompt must show a task's `hint`, but it does not")
        ids = tuple(chat.prompt_ids(messages))
        return ids if self.env.config.allows(len(ids)) else None
