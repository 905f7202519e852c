"""The frozen editor, which turns feedback into a patch."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from repairgym.envs.config import EnvConfig
from repairgym.envs.feedback import hinted
from repairgym.envs.policy import Policy, Question
from repairgym.envs.repair import RepairEnv
from repairgym.rewards.attempt import Attempt
from repairgym.tasks.patch import Patch
from repairgym.tasks.replies import Reply
from repairgym.tasks.schema import Record
from repairgym.tasks.task import Task

_TOO_LONG = Reply(None, "missing", Patch(problem="the editor's prompt is too long"))


class Editing(Record):
    """The defaults are the paper's."""

    edits: int = Field(default=1, ge=1)
    """How many are sampled for each feedback. Their scores are averaged."""
    temperature: float = Field(default=0.4, ge=0)
    """Of the edits that reward feedback."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Likewise."""


GREEDY = Editing(temperature=0)


@dataclass(frozen=True)
class Advice:
    task: Task
    text: str | None
    seed: int = 0


@dataclass(frozen=True)
class Editor:
    policy: Policy
    config: EnvConfig

    def follow(self, advice: Sequence[Advice], editing: Editing) -> list[tuple[Attempt, ...]]:
        """The edits for each. Feedback that makes the prompt too long gets patches that do not apply."""
        env, width = RepairEnv(self.config), editing.edits
        prompts = [env.messages(hinted(each.task, each.text)) for each in advice]
        fitting = [n for n, own in enumerate(prompts) if self.policy.count_tokens(own) <= self.config.max_prompt_tokens]
        places = [(number, edit) for number in fitting for edit in range(width)]
        questions = [
            Question(prompts[number], editing.temperature, advice[number].seed + edit, editing.top_p)
            for number, edit in places
        ]
        edits = [[Attempt(each.task, "", _TOO_LONG)] * width for each in advice]
        for index, text in self.policy.answer(questions) if questions else ():
            number, edit = places[index]
            task = advice[number].task
            edits[number][edit] = Attempt(task, self.config.reply_prefix + text, env.read(task, text, mend=False))
        return [tuple(own) for own in edits]
