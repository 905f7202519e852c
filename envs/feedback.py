"""The feedback environment: the policy says what is wrong, and an editor writes the code."""

from dataclasses import dataclass

from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import Messages
from repairgym.envs.repair import RepairEnv, statement_of
from repairgym.tasks.errors import InputError
from repairgym.tasks.patch import Patch
from repairgym.tasks.replies import Reply
from repairgym.tasks.task import Feedback, Task
from repairgym.tasks.thinking import answer_of

_INSTRUCTION = "Tell the author briefly what is wrong with the code and how to mend it. Write no code."
_UNEDITED = Patch(problem="no editor has followed this feedback")


@dataclass(frozen=True)
class FeedbackEnv:
    config: EnvConfig

    def messages(self, task: Task) -> Messages:
        return self.config.messages(task, "\n\n".join([_INSTRUCTION, *statement_of(task)]))

    def can_demonstrate(self, task: Task) -> bool:
        return feedback_of(task, correct=True) is not None

    def demonstration(self, task: Task) -> str:
        if (feedback := feedback_of(task, correct=True)) is None:
            raise InputError(f"task {task.id} has no correct feedback to learn from")
        return feedback.text

    def read(self, task: Task, text: str, *, mend: bool) -> Reply:
        return Reply(None, "valid" if answer_of(text).strip() else "missing", _UNEDITED)


Env = RepairEnv | FeedbackEnv


def feedback_of(task: Task, *, correct: bool) -> Feedback | None:
    return next((feedback for feedback in task.feedback if feedback.correct == correct), None)


def hinted(task: Task, feedback: str | None) -> Task:
    """The task as an editor is given it, with none of the feedback model's thinking."""
    return task.model_copy(update={"hint": answer_of(feedback or "").strip() or None})
