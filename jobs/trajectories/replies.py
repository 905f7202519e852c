"""Rewrites a trajectory as the replies that a recipe's agent would have to write, in its own tools and format."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from repairgym.envs.agents.tool_calls import ToolCall, write_call
from repairgym.envs.agents.tools import Tool, load_tools
from repairgym.envs.config import AgentConfig
from repairgym.jobs.trajectories import mini
from repairgym.jobs.trajectories.atif import Step, Trajectory, text_of
from repairgym.tasks import TAGS

_SHELLS = {
    "bash",
    "shell",
    "bash_command",
    "shell_command",
    "exec_command",
    "execute_bash",
    "run_shell_command",
    "terminal",
}
_EDITORS = {"str_replace_editor", "str_replace_based_edit_tool", "file_editor"}
_ENDS = {"submit", "finish", "final_answer", "mark_task_complete"}
_NOTES = {"think", "todowrite", "todo_write", "update_plan", "task_tracker"}
"""Tools that change no file and show the agent nothing new."""


class NoSuchTool(Exception):
    """The trajectory has a call that the agent's tools cannot make."""


def replies_of(trajectory: Trajectory, agent: AgentConfig, thinking: str | None = None) -> list[str]:
    """`thinking` is the tag that opens the model's thinking. Without it, the trajectory's reasoning is left out."""
    replies = []
    turns = _as_recorded(trajectory) if agent.external else _in_our_tools(trajectory, load_tools(agent.tools))
    for reasoning, prose, calls in turns:
        reply = "\n".join(filter(None, [prose, *(write_call(call, agent.tool_format) for call in calls)]))
        if thinking and reasoning and reasoning != prose and not prose.startswith(tuple(TAGS)):
            reply = f"{thinking}\n{reasoning}\n{TAGS[thinking]}\n\n{reply}"
        replies.append(reply)
    return replies


def _as_recorded(trajectory: Trajectory) -> Iterator[tuple[str, str, list[ToolCall]]]:
    for step in trajectory.replies:
        yield step.reasoning_content or "", *_prose_and_calls(step, trajectory)


def _prose_and_calls(step: Step, trajectory: Trajectory) -> tuple[str, list[ToolCall]]:
    prose = text_of(step.message)
    # Harbor leaves the command of mini-swe-agent's plain replies in the message.
    if trajectory.agent.name == mini.NAME and not step.tool_calls and (command := mini.command_in(prose)):
        return mini.prose_of(prose, command), [ToolCall(mini.TOOL, {"command": command})]
    made = (call for call in step.tool_calls or () if call.extra is None or call.extra.executed is not False)
    return prose, [ToolCall(call.function_name, call.arguments) for call in made]


def _in_our_tools(trajectory: Trajectory, tools: Mapping[str, Tool]) -> Iterator[tuple[str, str, list[ToolCall]]]:
    """Our agent calls a tool in every reply, so words without a call join the next reply, and last words submit."""
    steps, thoughts, words = trajectory.replies, list[str](), list[str]()
    for step in steps:
        prose, recorded = _prose_and_calls(step, trajectory)
        if not recorded and _was_refused(step, trajectory):
            continue
        calls = [own for call in recorded for own in _translated(call, tools)]
        may_end = step is steps[-1] and trajectory.outcome.ending in (None, "done")
        has_ended = may_end and (not recorded or any(call.name == "submit" for call in calls))
        names = [call.name for call in calls]
        calls = calls[: names.index("submit")] if has_ended and "submit" in names else calls
        calls = [call for call in calls if call.name != "submit"]
        if has_ended and "submit" in tools:
            calls.append(ToolCall("submit"))
        if missing := next((call.name for call in calls if call.name not in tools), None):
            raise NoSuchTool(f"it needs `{missing}` among env.agent.tools")
        thoughts.append(step.reasoning_content or "")
        words.append(prose.strip())
        if calls:
            yield "\n\n".join(filter(None, thoughts)), "\n\n".join(filter(None, words)), calls
            thoughts, words = [], []


def _was_refused(step: Step, trajectory: Trajectory) -> bool:
    """Whether a reply that ran nothing was meant to. Such a mistake is not to be imitated."""
    return bool(step.tool_calls or (step.extra and step.extra.text_with_calls) or trajectory.agent.name == mini.NAME)


def _translated(call: ToolCall, tools: Mapping[str, Tool]) -> list[ToolCall]:
    """The calls of ours that do what a call of another agent did. A call that we can make as it is stays."""
    name, arguments = call.name.lower(), {key: value for key, value in call.arguments.items() if value is not None}
    is_ours = call.name in tools and arguments.keys() <= tools[call.name].arguments.model_fields.keys()
    if is_ours and not (name == "shell" and isinstance(arguments.get("command"), list)):
        return [ToolCall(call.name, arguments)]
    if name in _ENDS:
        return [ToolCall("submit")]
    if name in _NOTES:
        return []
    if name in _EDITORS:
        name = str(arguments.get("command"))
    try:
        return _shell_calls(arguments) if name in _SHELLS else [_file_call(name, arguments)]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise NoSuchTool(f"no tool of ours does what its call of `{call.name}` did") from None


def _shell_calls(arguments: Mapping[str, Any]) -> list[ToolCall]:
    command = _argument(arguments, "command", "cmd", "keystrokes")
    if isinstance(command, list):
        is_script = len(command) == 3 and command[1] in ("-c", "-lc")
        command = command[2] if is_script else shlex.join(command)
    command, submits = mini.split_submission(command.removesuffix("\n") if "keystrokes" in arguments else command)
    if command and arguments.get("workdir"):
        command = f"cd {shlex.quote(arguments['workdir'])} && {command}"
    calls = [ToolCall("shell", {"command": command})] if command else []
    return [*calls, ToolCall("submit")] if submits else calls


def _file_call(name: str, arguments: Mapping[str, Any]) -> ToolCall:
    if name in ("grep", "grep_search", "search_file_content"):
        pattern, folder = shlex.quote(arguments["pattern"]), shlex.quote(arguments.get("path", "."))
        return ToolCall("shell", {"command": f"grep -rnE -e {pattern} {folder}"})
    if name == "glob":
        pattern = shlex.quote("*/" + arguments["pattern"].replace("**/", "*").lstrip("/"))
        return ToolCall("shell", {"command": f"find {shlex.quote(arguments.get('path', '.'))} -path {pattern}"})
    path = _argument(arguments, "path", "file_path", "filePath", "absolute_path")
    if name in ("view", "read", "read_file", "ls", "list", "list_directory"):
        start = int(arguments.get("offset") or arguments.get("view_range", [1])[0])
        return ToolCall("view", {"path": path} | ({"start": start} if start > 1 else {}))
    if name in ("edit", "replace", "str_replace") and not (arguments.get("replace_all") or arguments.get("replaceAll")):
        old = _argument(arguments, "old", "old_string", "oldString", "old_str")
        new = _argument({"new_str": ""} | dict(arguments), "new", "new_string", "newString", "new_str")
        return ToolCall("edit", {"path": path, "old": old, "new": new})
    if name in ("write", "write_file", "create"):  # Our `edit` would refuse to write over a file.
        text, folder = _argument(arguments, "content", "file_text"), str(PurePosixPath(path).parent)
        command = f"printf %s {shlex.quote(text)} > {shlex.quote(path)}"
        return ToolCall(
            "shell", {"command": command if folder == "." else f"mkdir -p {shlex.quote(folder)} && {command}"}
        )
    raise LookupError(name)


def _argument(arguments: Mapping[str, Any], *names: str) -> Any:
    """The argument that agents call by one of these names."""
    return arguments[next((name for name in names if name in arguments), names[0])]
