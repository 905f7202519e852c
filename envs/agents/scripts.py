"""Turns a task's reference repair into the tool calls with which an agent could have found and made it."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping

from repairgym.envs.agents.tool_calls import ToolCall
from repairgym.envs.agents.tools import MAX_MATCHES, VIEW_LINES
from repairgym.tasks import HarborTests, PatchError, Task, reference_of, split_lines
from repairgym.tasks.readers.harbor import SCRIPT
from repairgym.tasks.replies.edits import unique_edits

_DEFINITION = re.compile(
    r"\s*(?!(?:return|if|elif|else|while|for|with|raise|yield|assert|await|new)\b)(?:[\w<>\[\]*&]+\s+)+\*?(\w+)\s*[(:{]"
)
"""A name after its keyword or type, as in `def name(`, `class Name:` and `static int name(`."""


def reference_calls(task: Task, sources: Mapping[str, str], tools: Collection[str]) -> list[ToolCall] | None:
    """Runs the tests, searches for, views and edits each place, and submits. Calls of other tools are left out."""
    if (patch := reference_of(task)) is None:
        return None
    try:
        changes = patch.apply(sources)
    except PatchError:
        return None
    if isinstance(task.tests, HarborTests):
        calls = [ToolCall("shell", {"command": changes[SCRIPT]}), ToolCall("submit")]
        return [call for call in calls if call.name in tools]
    clues = task.description if "search" in tools else ""
    edits = (call for path, text in changes.items() for call in _calls_to_write(path, sources.get(path), text, clues))
    return [call for call in [ToolCall("test"), *edits, ToolCall("submit")] if call.name in tools]


def _calls_to_write(path: str, before: str | None, after: str | None, clues: str) -> Iterator[ToolCall]:
    if after is None:
        yield ToolCall("shell", {"command": f"rm {shlex.quote(path)}"})
    elif not before:
        yield ToolCall("edit", {"path": path, "new": after})
    else:
        seen = range(0)
        for line, old, new in unique_edits(before, after):
            if line not in seen or line + len(old) - 1 not in seen:
                first = 0 if line + len(old) <= VIEW_LINES else max(line - 10, 0)
                if landmark := _landmark(split_lines(before), range(line + len(old) - VIEW_LINES, line + 1), clues):
                    name, first = landmark
                    yield ToolCall("search", {"text": name} | ({"path": path} if path in clues else {}))
                seen = range(first, first + VIEW_LINES)
                yield ToolCall("view", {"path": path} | ({"start": first + 1} if first else {}))
            ending = "" if new else "\n"  # Otherwise a blank line would be left.
            yield ToolCall("edit", {"path": path, "old": "\n".join(old) + ending, "new": "\n".join(new)})


def _landmark(lines: list[str], window: range, clues: str) -> tuple[str, int] | None:
    """The nearest function or class in the window that the clues name, and its line.

    A search for it tells the agent where to look. Without one, SFT would teach it to guess line numbers.
    """
    names = set(re.findall(r"\w{3,}", clues))
    for number in reversed(range(max(window.start, 0), min(window.stop, len(lines)))):
        found = _DEFINITION.match(lines[number])
        if found and found[1] in names and sum(found[1] in line for line in lines) <= MAX_MATCHES:
            return found[1], number
    return None
