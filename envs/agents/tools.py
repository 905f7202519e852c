"""The tools of an agent. Each is a function of a `Session` and of the call's arguments, which returns text.

The policy is shown a tool's name, parameters and docstring, so those are written for it.
"""

import inspect
import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from pydantic import BaseModel, ValidationError, create_model

from repairgym.common import InputError
from repairgym.common.schema import explain, suggest
from repairgym.common.user_code import import_object, running_user_code
from repairgym.envs.agents.argument_types import typed_arguments
from repairgym.envs.agents.tool_calls import ToolCall
from repairgym.envs.agents.visible_tests import run_visible_tests
from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import TOOLS, Messages
from repairgym.sandbox import Session
from repairgym.tasks import split_lines

VIEW_LINES, MAX_MATCHES = 100, 30


class ToolError(Exception):
    """The policy has used a tool wrongly. The message is its next observation."""


def shell(session: Session, command: str) -> str:
    """Runs a bash command in the project's folder. Each command has a new shell, and there is no network."""
    return session.run(command).describe()


def view(session: Session, path: str, start: int = 1) -> str:
    """Shows up to 100 lines of a file from the line `start`, or lists a folder."""
    try:
        lines, first = split_lines(session.read(path)), max(start, 1)
    except OSError:
        return session.run(f"ls -p -- {shlex.quote(path or '.')}", plain=True).describe()
    shown = lines[first - 1 : first - 1 + VIEW_LINES]
    if not shown:
        return f"The file has {len(lines)} lines."
    if len(shown) < len(lines):
        shown.insert(0, f"[lines {first} to {first + len(shown) - 1} of {len(lines)}]\n")
    return "".join(shown)


def search(session: Session, text: str, path: str = ".") -> str:
    """Lists the lines that contain the text, in a file or in all the files of a folder."""
    grep = f"grep -rnHIF --exclude-dir=.git -e {shlex.quote(text)} -- {shlex.quote(path)}"
    found = session.run(f"{grep} | LC_ALL=C sort -t: -k1,1 -k2,2n", plain=True).output.split("\n")[:-1]
    shown = [line.removeprefix("./")[:200] for line in found[:MAX_MATCHES]]
    if len(found) > MAX_MATCHES:
        shown.append(f"and {len(found) - MAX_MATCHES} more")
    return "\n".join(shown) or "No match."


def edit(session: Session, path: str, old: str = "", *, new: str) -> str:
    """Replaces the text `old`, which must occur exactly once in the file, with `new`. Without `old`, makes a file."""
    try:
        if not old:
            if session.run(f"test -s {shlex.quote(path)}").exit_code == 0:
                raise ToolError(f"{path} exists, so give the text to replace as `old`")
            session.write(path, new if new.endswith("\n") else f"{new}\n")
            return "Done."
        before = session.read(path)
        session.write(path, _replaced(before, old, new, path))
    except OSError as error:
        raise ToolError(str(error)) from None
    return "Done."


def _replaced(text: str, old: str, new: str, path: str) -> str:
    """New lines end as those around them do, unless the call itself spells out a carriage return."""
    is_literal = "\r" in old or "\r" not in text
    pattern = re.escape(old) if is_literal else r"\r?\n".join(map(re.escape, old.split("\n")))
    if len(found := list(re.finditer(pattern, text))) != 1:
        raise ToolError(f"`old` occurs {len(found)} times in {path}")
    start, end = found[0].span()
    line_end = text.find("\n", start) if "\n" in text[start:] else text.rfind("\n")
    if not is_literal and "\r" not in new and text[:line_end].endswith("\r"):
        new = new.replace("\n", "\r\n")
    return text[:start] + new + text[end:]


def test(session: Session) -> str:
    """Runs the project's visible tests on your changes."""
    return run_visible_tests(session)


def submit(session: Session) -> str:
    """Ends your work. Your changes to the files are then judged."""
    return ""


BUILT_IN: dict[str, Callable[..., str]] = {each.__name__: each for each in (shell, view, search, edit, test, submit)}


@dataclass(frozen=True)
class Tool:
    """A tool's function, and the model that validates its arguments."""

    function: Callable[..., str]
    arguments: type[BaseModel]

    @property
    def description(self) -> str:
        return " ".join((self.function.__doc__ or "").split())

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The tool as chat templates and OpenAI-compatible APIs take it."""
        parameters = self.arguments.model_json_schema()
        properties = {n: {k: v for k, v in own.items() if k != "title"} for n, own in parameters["properties"].items()}
        parameters = {key: value for key, value in parameters.items() if key != "title"} | {"properties": properties}
        function = {"name": self.function.__name__, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@cache
def load_tools(names: tuple[str, ...]) -> dict[str, Tool]:
    """The built-in tools of these names, and users' own, which are named as `module:function`."""
    tools = {}
    for name in names:
        function = BUILT_IN.get(name) or import_object(name, "tool")
        if not (inspect.isfunction(function) and function.__doc__ and inspect.signature(function).parameters):
            raise InputError(f"the tool {name} must be a function with a docstring, whose first parameter is a session")
        if function.__name__ in tools:
            raise InputError(f"two tools are called {function.__name__}")
        with running_user_code(f"the tool {name}"):
            _, *parameters = inspect.signature(function, eval_str=True).parameters.values()
            fields: dict[str, Any] = {each.name: _field(each) for each in parameters}
            arguments = create_model(function.__name__, __config__={"extra": "forbid"}, **fields)
        tools[function.__name__] = Tool(function, arguments)
    return tools


def call_tool(tools: Mapping[str, Tool], call: ToolCall, session: Session) -> str:
    """Raises ToolError for a mistake of the policy's."""
    if call.problem is not None:
        raise ToolError(call.problem)
    if (tool := tools.get(call.name)) is None:
        raise ToolError(f"there is no tool {call.name[:100]!r}; {suggest(call.name[:100], list(tools))}")
    given = typed_arguments(call.arguments, tool.schema["function"]["parameters"])
    try:
        arguments = dict(tool.arguments.model_validate(given))
    except ValidationError as error:
        raise ToolError(explain(error)) from None
    if tool.function in BUILT_IN.values():
        return tool.function(session, **arguments)
    with running_user_code(f"the tool {call.name}", session.task.id):
        return str(tool.function(session, **arguments))


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    kind = str if parameter.annotation is parameter.empty else parameter.annotation
    return kind, ... if parameter.default is parameter.empty else parameter.default


def native_tools(config: EnvConfig) -> list[dict[str, Any]] | None:
    """The schemas to give a chat template or an endpoint, unless tools are called in plain text or there are none."""
    if config.agent is None or config.agent.tool_format == "text":
        return None
    return [tool.schema for tool in load_tools(config.agent.tools).values()]


def split_tools(messages: Messages, usual: list[dict[str, Any]] | None) -> tuple[Messages, list[dict[str, Any]] | None]:
    """Separates a conversation from the schemas of its tools, which are the `usual` ones unless it brings its own."""
    return (messages[1:], json.loads(messages[0]["content"])) if messages[0]["role"] == TOOLS else (messages, usual)
