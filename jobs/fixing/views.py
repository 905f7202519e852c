"""What a model is shown of a project, and how its reply goes back into the files."""

import ast
import difflib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from repairgym.envs import around, language_of
from repairgym.envs.prompts.suspects import Suspect
from repairgym.jobs.fixing.project import Texts
from repairgym.jobs.fixing.scope import parse_python
from repairgym.tasks import CommandTests, Patch, PatchError, Task, bare_lines, split_lines

_UNUSED_TESTS = CommandTests(command="false")


@dataclass(frozen=True)
class View:
    """Some of a project's code, as a task for a model."""

    title: str
    task: Task
    changes: Callable[[Patch], Texts]
    """Puts a reply's patch back into the files. Raises PatchError."""


def excerpt_of(suspect: Suspect, texts: Texts) -> View:
    """Presents a suspect like a training task: not indented, and with its Python docstring as the description."""
    lines, language = bare_lines(suspect.text), language_of(suspect.path) or "python"
    indent = lines[0].removesuffix(lines[0].lstrip()) if suspect.function else ""
    lines = [line.removeprefix(indent) for line in lines]
    description, hidden = _docstring("\n".join(lines)) if language == "python" else ("", range(0))
    shown = [number for number in range(len(lines)) if number not in hidden]
    files = {suspect.path: "".join(f"{lines[number]}\n" for number in shown)}
    task = Task(id=str(suspect), language=language, description=description, files=files, tests=_UNUSED_TESTS)
    places = [suspect.lines.start - 1 + number for number in [*shown, shown[-1] + 1]]
    """The file's line, from 0, for each line that is shown, and then for the line after them."""

    def changes(patch: Patch) -> Texts:
        after, file = bare_lines(_changed(patch, files)[suspect.path]), split_lines(texts[suspect.path])
        opcodes = difflib.SequenceMatcher(None, bare_lines(files[suspect.path]), after, autojunk=False).get_opcodes()
        for tag, start, stop, new_start, new_stop in reversed(opcodes):
            if tag != "equal":
                for number in reversed(places[start:stop]):
                    del file[number]
                new = after[new_start:new_stop]
                file[places[start] : places[start]] = [f"{line and indent}{line}\n" for line in new]
        return {suspect.path: "".join(file)}

    return View(str(suspect), task, changes)


def overview_of(suspects: Sequence[Suspect], texts: Texts, fits: Callable[[Task], bool], *, whole: bool) -> View:
    """Presents the suspects together. A model that rewrites `whole` files sees all of the likeliest one's file."""
    files = {suspect.path: texts[suspect.path] for suspect in suspects[: 1 if whole else None]}
    task = Task(id="overview", language=language_of(suspects[0].path) or "python", files=files, tests=_UNUSED_TESTS)
    task = task if whole else around(task, [(each.path, each.lines) for each in suspects], fits)
    return View(", ".join(task.shown), task, lambda patch: _changed(patch, task.files))


def _changed(patch: Patch, files: Texts) -> Texts:
    """Raises PatchError if it changes nothing, or anything but the text of these files."""
    changes = {path: text for path, text in patch.apply(files).items() if text != files.get(path)}
    if not changes or not all(text and path in files for path, text in changes.items()):
        raise PatchError("it is no change to the code that was shown")
    return {path: "".join(f"{line}\n" for line in bare_lines(text or "")) for path, text in changes.items()}


def _docstring(code: str) -> tuple[str, range]:
    """Returns a function's docstring and its lines, from 0, unless it shares a line with code."""
    match parse_python(code):
        case ast.Module([ast.FunctionDef(body=[ast.Expr(ast.Constant(str(text))) as first, second, *_]) as function]):
            last = first.end_lineno or first.lineno
            if function.lineno < first.lineno and last < second.lineno:
                return inspect.cleandoc(text), range(first.lineno - 1, last)
    return "", range(0)
