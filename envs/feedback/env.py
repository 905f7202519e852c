"""The feedback environment: the policy says what is wrong, and an editor writes the code."""

from repairgym.common import InputError
from repairgym.envs.config import EnvConfig
from repairgym.envs.env import Env
from repairgym.envs.policy import Messages
from repairgym.envs.repair import statement_of
from repairgym.tasks import Feedback, Patch, Reply, Task, answer_of

_INSTRUCTION = "Tell the author briefly what is wrong with the code and how to mend it. Write no code."
_UNEDITED = Patch(problem="no editor has followed this feedback")


class FeedbackEnv(Env):
    """Asks the policy what is wrong with buggy code. Its attempt has no patch until an `Editor` has followed it."""

    def __init__(self, config: EnvConfig, *, lenient: bool = False) -> None:
        if config.entry_point is not None or config.agent is not None:
            raise InputError("env: an agent or a custom environment makes patches, so it cannot go with an editor")
        super().__init__(config, lenient=lenient)

    def messages(self, task: Task) -> Messages:
        return self.config.messages(task, "\n\n".join([_INSTRUCTION, *statement_of(task)]))

    def demonstration(self, task: Task) -> str | None:
        feedback = feedback_of(task, correct=True)
        return feedback.text if feedback else None

    def read(self, task: Task, text: str) -> Reply:
        return Reply(None, "valid" if answer_of(text).strip() else "missing", _UNEDITED)


def feedback_of(task: Task, *, correct: bool) -> Feedback | None:
    return next((feedback for feedback in task.feedback if feedback.correct == correct), None)


def hinted(task: Task, feedback: str | None) -> Task:
    """The task as an editor is given it, with none of the feedback model's thinking."""
    return task.model_copy(update={"hint": answer_of(feedback or "").strip() or None})
