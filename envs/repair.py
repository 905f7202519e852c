"""The repair environment: a task becomes a prompt, and a reply becomes a patch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field

from repairgym.tasks.errors import InputError
from repairgym.tasks.patch import PatchError
from repairgym.tasks.replies import (
    DIVIDER,
    REPLACE,
    SEARCH,
    Reply,
    ReplyFormat,
    fence,
    read_reply,
    reasoning_of,
    write_reply,
)
from repairgym.tasks.schema import Record
from repairgym.tasks.task import Task

_INSTRUCTIONS: dict[ReplyFormat, str] = {
    "whole": "Reply with the whole corrected file in one code block.",
    "diff": "Reply with a unified diff in one code block.",
    "edits": f"Reply with edits in this form:\n{SEARCH}\nold lines\n{DIVIDER}\nnew lines\n{REPLACE}",
}
_REASON = "First say briefly what is wrong. "
_NAME_THE_FILE = "Put the path of each file on the line before its change."


class EnvConfig(Record):
    reply_format: ReplyFormat = "edits"
    reasoning: bool = False
    """Asks for an account of the bug before the repair."""
    system_prompt: str | None = None
    """None leaves it to the model's chat template."""
    max_prompt_tokens: int = Field(default=2048, ge=1)
    """Longer prompts are never cut: they are left out of training, fail in evaluation, and are reported."""
    retrieval: Literal["bm25", "oracle"] = "bm25"
    """How a repository task's code is chosen. `oracle` shows the files that the reference changes."""
    max_reply_tokens: int = Field(default=256, ge=1)


@dataclass(frozen=True)
class RepairEnv:
    config: EnvConfig

    def messages(self, task: Task) -> list[dict[str, str]]:
        # What all tasks share comes first, where prefix caches can reuse it.
        parts = [f"Fix the bug in the code. {_REASON * self.config.reasoning}{_INSTRUCTIONS[self.config.reply_format]}"]
        if len(task.shown) > 1 and self.config.reply_format != "diff":
            parts.append(_NAME_THE_FILE)
        if task.description:
            parts.append(task.description.strip())
        parts += [f"{path}\n{fence(text, task.language)}" for path, text in task.shown.items()]
        system = [] if self.config.system_prompt is None else [{"role": "system", "content": self.config.system_prompt}]
        return [*system, {"role": "user", "content": "\n\n".join(parts)}]

    def demonstration(self, task: Task) -> str:
        """The reference repair, as the policy should write it."""
        if task.reference is None:
            raise InputError(f"task {task.id} has no reference repair to learn from")
        return self.write(task, task.reference)

    def write(self, task: Task, repair: Mapping[str, str | None]) -> str:
        """The reply that gives these files their new text."""
        changes = {path: text for path, text in repair.items() if text != task.files.get(path)}
        return write_reply(
            task.files,
            changes,
            self.config.reply_format,
            name_files=list(task.shown) != list(changes) or len(changes) > 1,
        )

    def restate(self, task: Task, text: str) -> str:
        """Another's reply, as the policy should write it: its reasoning if that is asked for, and then its patch.

        One whose patch does not fit the task's own files is left as it is.
        """
        try:
            repair = self.write(task, read_reply(text, task.shown, mend=True).patch.apply(task.files))
        except PatchError:
            return text
        reasoning = reasoning_of(text, task.shown) if self.config.reasoning else ""
        return f"{reasoning}\n\n{repair}" if reasoning else repair

    def read(self, task: Task, text: str, *, mend: bool) -> Reply:
        """A patch in another format than the one asked for is still run, but counts as missing."""
        reply = read_reply(text, task.shown, mend=mend)
        return reply if reply.format in (None, self.config.reply_format) else replace(reply, form="missing")
