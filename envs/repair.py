"""The repair environment: a task becomes a prompt, and a reply becomes a patch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import Messages
from repairgym.tasks.edits import DIVIDER, REPLACE, SEARCH
from repairgym.tasks.errors import InputError
from repairgym.tasks.fences import fence
from repairgym.tasks.patch import PatchError
from repairgym.tasks.replies import Reply, ReplyFormat, read_reply, reasoning_of, write_reply
from repairgym.tasks.task import Task

_INSTRUCTIONS: dict[ReplyFormat, str] = {
    "whole": "Reply with the whole corrected file in one code block.",
    "diff": "Reply with a unified diff in one code block.",
    "edits": f"Reply with edits in this form:\n{SEARCH}\nold lines\n{DIVIDER}\nnew lines\n{REPLACE}",
}
_REASON = "First say briefly what is wrong. "
_NAME_THE_FILE = "Put the path of each file on the line before its change."


@dataclass(frozen=True)
class RepairEnv:
    config: EnvConfig

    def messages(self, task: Task) -> Messages:
        # What all tasks share comes first, where prefix caches can reuse it.
        parts = [f"Fix the bug in the code. {_REASON * self.config.reasoning}{_INSTRUCTIONS[self.config.reply_format]}"]
        if len(task.shown) > 1 and self.config.reply_format != "diff":
            parts.append(_NAME_THE_FILE)
        hint = [] if task.hint is None else [f"Feedback: {task.hint}"]
        return self.config.messages(task, "\n\n".join([*parts, *statement_of(task), *hint]))

    def can_demonstrate(self, task: Task) -> bool:
        return task.reference is not None

    def demonstration(self, task: Task) -> str:
        """The reference repair, as the policy should write it."""
        if task.reference is None:
            raise InputError(f"task {task.id} has no reference repair to learn from")
        return self.write(task, task.reference)

    def write(self, task: Task, repair: Mapping[str, str | None]) -> str:
        """The reply that gives these files their new text."""
        changes = {path: text for path, text in repair.items() if text != task.files.get(path)}
        bare = re.sub(r"^(`{3,})\w+", r"\1", self.config.reply_prefix)  # Our own fences name no language.
        return write_reply(
            task.files,
            changes,
            self.config.reply_format,
            name_files=list(task.shown) != list(changes) or len(changes) > 1,
        ).removeprefix(bare)

    def restate(self, task: Task, text: str) -> str:
        """Another's reply, as the policy should write it: its reasoning if that is asked for, and then its patch.

        One whose patch does not fit the task's own files is left as it is.
        """
        try:
            repair = self.write(task, self.read(task, text, mend=True).patch.apply(task.files))
        except PatchError:
            return text
        reasoning = reasoning_of(text, task.shown) if self.config.reasoning else ""
        return f"{reasoning}\n\n{repair}" if reasoning else repair

    def read(self, task: Task, text: str, *, mend: bool) -> Reply:
        """A patch in another format than the one asked for is still run, but counts as missing."""
        reply = read_reply(self.config.reply_prefix + text, task.shown, mend=mend)
        return reply if reply.format in (None, self.config.reply_format) else replace(reply, form="missing")


def statement_of(task: Task) -> list[str]:
    """The paragraphs of a prompt that show the task."""
    description = [task.description.strip()] if task.description else []
    return [*description, *(f"{path}\n{fence(text, task.language)}" for path, text in task.shown.items())]
