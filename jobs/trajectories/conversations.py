"""Converts a list of messages to ATIF and back. The list may be mini-swe-agent's, our own, or a row of chat data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from repairgym.envs.agents.argument_types import typed_arguments
from repairgym.envs.agents.tool_calls import ToolCall, answer_with_calls, read_calls, text_before_calls
from repairgym.envs.config import ToolFormat
from repairgym.jobs.trajectories import mini
from repairgym.jobs.trajectories.atif import Call, CallNotes, Observation, Result, Step, StepNotes, Trajectory, text_of
from repairgym.jobs.trajectories.messages import Declared, Message, joined
from repairgym.tasks import TAGS


class StepReader:
    """Reads the messages of one conversation. `tools` are the schemas of those that a reply's text may call."""

    def __init__(self, tools: Sequence[dict[str, Any]], tool_format: ToolFormat, *, is_mini: bool = False) -> None:
        functions = (Declared.model_validate(tool.get("function") or tool) for tool in tools)
        self._schemas = {each.name: each.parameters.model_dump() for each in functions}
        self._tool_format, self._is_mini = tool_format, is_mini
        self._steps: list[Step] = []
        self._unanswered: list[str | None] = []
        """The ids of the last reply's calls that have no result yet. A call that cannot be read has None."""

    def read(self, messages: Sequence[Message]) -> list[Step]:
        for message in messages:
            if message.role == "assistant" or message.extra.actions:
                self._add_reply(message)
            elif message.role != "exit":
                self._add_other(message)
        return self._steps

    def _add_reply(self, message: Message) -> None:
        text = joined(message.content)
        step = Step(step_id=len(self._steps) + 1, source="agent", message=text)
        step.reasoning_content = message.reasoning or None
        ids = [call.id for call in message.calls]
        calls = [ToolCall(call.function.name, call.function.arguments) for call in message.calls]
        if not calls and (self._is_mini or message.extra.actions is not None):
            calls = self._commands(message, step)
            ids = [action.tool_call_id for action in message.extra.actions or ()]
        elif not calls:
            calls = self._written_calls(text, step)
        if len(set(filter(None, ids))) != len(calls):
            ids = [f"call_{step.step_id}_{number}" for number in range(1, len(calls) + 1)]
        pairs = list(zip(ids, calls, strict=False))
        self._unanswered = [None if call.problem else own for own, call in pairs]
        readable = [(own, call) for own, call in pairs if not call.problem]
        step.tool_calls = [
            Call(tool_call_id=own, function_name=call.name, arguments=dict(call.arguments)) for own, call in readable
        ] or None
        self._steps.append(step)

    def _commands(self, message: Message, step: Step) -> list[ToolCall]:
        """The commands of mini-swe-agent that are no native calls. It also lets its user type them."""
        text, actions = joined(message.content), message.extra.actions
        commands = [*filter(None, [mini.command_in(text)])] if actions is None else [each.command for each in actions]
        if message.role == "user":
            step.message, step.llm_call_count = "", 0
        elif any(command in text for command in commands):
            step.extra = StepNotes(text_with_calls=text)
            for command in commands:
                step.message = mini.prose_of(text_of(step.message), command)
        return [ToolCall(mini.TOOL, {"command": command}) for command in commands]

    def _written_calls(self, text: str, step: Step) -> list[ToolCall]:
        """Divides a reply, as a model wrote it, into its thinking, its prose and its calls."""
        form, names = self._tool_format, {name: list(own["properties"]) for name, own in self._schemas.items()}
        answer = answer_with_calls(text, form, names)
        if thinking := text.removesuffix(answer).strip():
            for opening, closing in TAGS.items():
                thinking = thinking.removeprefix(opening).removesuffix(closing)
            step.message, step.reasoning_content = answer.strip(), thinking.strip() or None
        calls = read_calls(answer, form, names) if names or form != "text" else []
        if not calls:
            return []
        tags = "|".join(map(re.escape, names)) if form == "text" else "tool_call"
        prose = re.split(rf"(?s)<({tags})>.*?</\1>|<(?:{tags}) ?/>", answer)[::2]
        if len(prose) != len(calls) + 1 or re.search(f"</(?:{tags})>", "".join(prose)):  # A value holds such a tag.
            prose = [text_before_calls(answer, form, names)]
        step.message = "\n".join(filter(None, map(str.strip, prose)))
        if form == "text" or any(call.problem for call in calls):
            step.extra = StepNotes(text_with_calls=text)
        schemas = self._schemas
        return [replace(call, arguments=typed_arguments(call.arguments, schemas.get(call.name, {}))) for call in calls]

    def _add_other(self, message: Message) -> None:
        text, is_system = joined(message.content), message.role in ("system", "developer")
        results = [item for item in message.items if item.type == "tool_result"]
        for item in results:
            self._add_result(item.id, joined(item.content))
        if message.extra.interrupt_type in ("UserRejection", "UserInterruption"):
            self._refuse_unanswered()
        if message.extra.exception_info == mini.NOT_EXECUTED and self._unanswered:
            self._append_result(message.tool_call_id if message.tool_call_id in self._unanswered else None, text)
        elif message.role == "tool" and self._steps and self._steps[-1].source == "agent":
            self._add_result(message.tool_call_id, text)
        elif results and not text:
            return
        elif self._unanswered and not (is_system or message.extra.interrupt_type):
            self._append_result(self._unanswered[0] if len(self._unanswered) == 1 else None, text)
            self._unanswered = []
        else:
            self._steps.append(
                Step(step_id=len(self._steps) + 1, source="system" if is_system else "user", message=text)
            )
            self._unanswered = []

    def _add_result(self, call_id: str | None, text: str) -> None:
        """A result that names no call of the last reply answers the first that is still open."""
        if call_id not in self._unanswered:
            call_id = self._unanswered[0] if self._unanswered else None
        if self._unanswered:
            self._unanswered.remove(call_id)
        self._append_result(call_id, text)

    def _append_result(self, call_id: str | None, text: str) -> None:
        if not self._steps:
            raise ValueError("the first message is a tool's result")
        step = self._steps[-1]
        step.observation = Observation(results=[*step.results, Result(source_call_id=call_id, content=text)])

    def _refuse_unanswered(self) -> None:
        for step in self._steps[-1:]:
            for call in step.tool_calls or ():
                if call.tool_call_id in self._unanswered:
                    call.extra = CallNotes(executed=False)


def why_not_a_conversation(trajectory: Trajectory) -> str | None:
    """What keeps one list of text messages from showing what the model saw."""
    for step in trajectory.steps:
        change = step.extra.context_management if step.extra else None
        if step.is_copied_context or (change and change.get("boundary") != "append"):
            return "its history was summarised or cut"
        for content in (step.message, *(result.content for result in step.results)):
            if isinstance(content, list) and any(part.type != "text" for part in content):
                return "it has an image or a sound"
    return None


def as_chat_row(trajectory: Trajectory) -> dict[str, Any]:
    """The `messages` and `tools` that transformers' chat templates take, up to the agent's last reply."""
    messages = [message for step in trajectory.steps for message in _messages_of(step)]
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    row: dict[str, Any] = {"messages": messages}
    if trajectory.agent.tool_definitions and any("tool_calls" in message for message in messages):
        row["tools"] = trajectory.agent.tool_definitions
    return row | trajectory.outcome.model_dump(include={"task_id", "sample", "status", "ending"}, exclude_none=True)


def _messages_of(step: Step) -> list[dict[str, Any]]:
    written = step.extra.text_with_calls if step.extra else None
    role = "assistant" if step.source == "agent" else step.source
    messages: list[dict[str, Any]] = [{"role": role, "content": written or text_of(step.message)}]
    if step.reasoning_content and step.reasoning_content not in messages[0]["content"]:
        messages[0]["reasoning_content"] = step.reasoning_content
    if step.tool_calls and not written:
        messages[0]["tool_calls"] = [
            {"id": c.tool_call_id, "type": "function", "function": {"name": c.function_name, "arguments": c.arguments}}
            for c in step.tool_calls
        ]
    for result in step.results:
        if result.source_call_id and not written:
            messages.append({"role": "tool", "tool_call_id": result.source_call_id, "content": text_of(result.content)})
        else:
            messages.append({"role": "user", "content": text_of(result.content)})
    return messages
