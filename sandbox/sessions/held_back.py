"""Takes tests out of a session's working copy, so that an agent cannot pass by hard-coding those that it sees."""

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from repairgym.tasks import Changes, SuiteTests, Task, split_lines, try_parse
from repairgym.tasks.making.whole_suite import function_of

T = TypeVar("T")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def later_half(items: Sequence[T]) -> Sequence[T]:
    """What is held back by default. A middle item is part of it."""
    return items[len(items) // 2 :]


def without_held_back(task: Task, sources: Mapping[str, str]) -> Changes:
    """The changes to the task's own files that take those tests out.

    A module with a test in `held_back` goes whole. If the task neither names any nor brings hidden tests, the modules
    with failing tests lose half of their listed test functions. One failing test stays, to show the bug.
    """
    tests = task.tests
    if tests.held_back or not isinstance(tests, SuiteTests) or tests.files or tests.patch:
        return dict.fromkeys(path for name in tests.held_back if (path := name.split("::")[0]) in sources)
    failing = _functions(tests.fail_to_pass)
    modules = {path for path, *_ in failing if path.endswith(".py") and path in sources}
    passing = [name for name in _functions(tests.pass_to_pass) if name[0] in modules and name not in failing]
    failing.sort(key=lambda name: name[-1] not in task.description)  # What the description tells is no secret.
    removed: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for name in (*later_half(failing[1:]), *later_half(passing)):
        if name[0] in modules:
            removed[name[0]].append(name[1:])
    texts = {path: _without_functions(sources[path], names) for path, names in removed.items()}
    return {path: text for path, text in texts.items() if text != sources[path]}


def _functions(ids: Sequence[str]) -> list[tuple[str, ...]]:
    """Each test function once, as its module's path, its classes and its name."""
    return list(dict.fromkeys(tuple(function_of(each).split("::")) for each in ids if "::" in each))


def _without_functions(text: str, names: list[tuple[str, ...]]) -> str:
    """A function stays if the module uses it, or if it is the last statement left in its class."""
    if (module := try_parse(text)) is None:
        return text
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    used |= {node.attr for node in ast.walk(module) if isinstance(node, ast.Attribute)}
    lines, gone = split_lines(text), set[int]()
    for *classes, name in names:
        body = module.body
        for owner in classes:
            body = next((node.body for node in body if isinstance(node, ast.ClassDef) and node.name == owner), [])
        function = next((node for node in body if isinstance(node, _Function) and node.name == name), None)
        if function is not None and name not in used and (len(body) > 1 or not classes):
            body.remove(function)
            start = min(node.lineno for node in [function, *function.decorator_list]) - 1
            while start and not lines[start - 1].strip():
                start -= 1
            gone.update(range(start, function.end_lineno or 0))
    return "".join(line for number, line in enumerate(lines) if number not in gone)
