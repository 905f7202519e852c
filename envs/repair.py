"""The repair environment: a task becomes a prompt, and a reply becomes a patch."""

import re
from collections.abc import Mapping
from dataclasses import replace

from repairgym.common import InputError
from repairgym.common.user_code import import_object, running_user_code
from repairgym.envs.agents.agent import AgentEnv
from repairgym.envs.agents.external import ExternalAgentEnv
from repairgym.envs.config import EnvConfig
from repairgym.envs.env import Env
from repairgym.envs.policy import Messages
from repairgym.tasks import DIVIDER, REPLACE, SEARCH, PatchError, Task, fence
from repairgym.tasks.replies.reply import Reply, ReplyFormat, read_reply, reasoning_of, write_reply

_INSTRUCTIONS: dict[ReplyFormat, str] = {
    "whole": "Reply with the whole corrected file in one code block.",
    "diff": "Reply with a unified diff in one code block.",
    "edits": f"Reply with edits in this form:\n{SEARCH}\nold lines\n{DIVIDER}\nnew lines\n{REPLACE}",
}
_REASON = "First say briefly what is wrong. "
_NAME_THE_FILE = "Put the path of each file on the line before its change."


class RepairEnv(Env):
    """Shows the policy buggy code, and takes a patch from its reply. Custom environments derive from this class."""

    def messages(self, task: Task) -> Messages:
        # What all tasks share comes first, where prefix caches can reuse it.
        reason = _REASON if self.config.reasoning else ""
        parts = [f"Fix the bug in the code. {reason}{_INSTRUCTIONS[self.config.reply_format]}"]
        if len(task.shown) > 1 and self.config.reply_format != "diff":
            parts.append(_NAME_THE_FILE)
        hint = [] if task.hint is None else [f"Feedback: {task.hint}"]
        return self.config.messages(task, "\n\n".join([*parts, *statement_of(task), *hint]))

    def demonstration(self, task: Task) -> str | None:
        """The reference repair, as the policy should write it."""
        return None if task.reference is None else self.write(task, task.reference)

    def repaired_files(self) -> dict[str, str] | None:
        """The files that the prompt shows, as the latest reply leaves them. None if its patch does not apply."""
        try:
            changes = self.read(self.task, self.reply).patch.apply(self.task.shown)
        except PatchError:
            return None
        return {path: text for path, text in {**self.task.shown, **changes}.items() if text is not None}

    def write(self, task: Task, repair: Mapping[str, str | None]) -> str:
        """The reply that gives these files their new text."""
        changes = {path: text for path, text in repair.items() if text != task.files.get(path)}
        bare = re.sub(r"^(`{3,})\w+", r"\1", self.config.reply_prefix)  # Our own fences name no language.
        name_files = list(task.shown) != list(changes) or len(changes) > 1
        return write_reply(task.files, changes, self.config.reply_format, name_files=name_files).removeprefix(bare)

    def restate(self, task: Task, text: str) -> str:
        """Rewrites another model's reply as the policy should write it: any reasoning asked for, then the patch.

        A reply whose patch does not fit the task's own files is left as it is.
        """
        try:
            repair = self.write(task, self.fresh(lenient=True).read(task, text).patch.apply(task.files))
        except PatchError:
            return text
        reasoning = reasoning_of(text, task.shown) if self.config.reasoning else ""
        return f"{reasoning}\n\n{repair}" if reasoning else repair

    def read(self, task: Task, text: str) -> Reply:
        """Finds the patch in a reply. One in another format than was asked for is still run, but counts as missing."""
        reply = read_reply(self.config.reply_prefix + text, task.shown, lenient=self.lenient)
        return reply if reply.format in (None, self.config.reply_format) else replace(reply, form="missing")


def repair_env(config: EnvConfig) -> Env:
    """The environment that the settings choose: an agent's, a custom one, or else the built-in one of one turn."""
    if config.agent is not None:
        return ExternalAgentEnv(config) if config.agent.external else AgentEnv(config)
    if config.entry_point is None:
        return RepairEnv(config)
    kind = import_object(config.entry_point, "environment")
    if not (isinstance(kind, type) and issubclass(kind, RepairEnv)):
        raise InputError(f"the environment {config.entry_point} must be a class that derives from repairgym.RepairEnv")
    with running_user_code(f"the environment {config.entry_point}"):
        return kind(config).fresh()


def statement_of(task: Task) -> list[str]:
    """The paragraphs of a prompt that show the task."""
    description = [task.description.strip()] if task.description else []
    return [*description, *(f"{path}\n{fence(text, task.language)}" for path, text in task.shown.items())]
