"""Finds a submission log's columns, and cleans the values in them."""

import math
import re
from collections.abc import Collection, Mapping

from repairgym.common import InputError, Row
from repairgym.common.schema import suggest
from repairgym.tasks.tables import column_key
from repairgym.tasks.task import Language

# The column names for each role, in order of preference. A judge's `time` is often the run time, so it comes last.
ROLES = {
    "problem": ("problemid", "problem", "taskid", "task", "exercise", "assignment", "question"),
    "author": ("authorid", "author", "userid", "user", "username", "studentid", "student", "handle"),
    "order": ("order", "attempt", "sequence"),
    "time": ("submittedat", "submissiontime", "timestamp", "datetime", "createdat", "submitted", "date", "time"),
    "code": ("code", "sourcecode", "source", "program"),
    "verdict": ("verdict", "status", "result", "outcome"),
    "language": ("language", "lang"),
    "description": ("description", "statement"),
}
_LANGUAGES: dict[Language, str] = {
    "cpp": r"(c|g|clang)\+\+|\bcpp",
    "javascript": r"javascript|\bjs\b|\bnode",
    "java": r"\bjava",
    "python": r"\b(python|pypy|py)(?! ?2)(\b|\d)",
    "c": r"\b(c|gcc|clang)\d*\b(?!#)",
}
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|N/A|ERROR!|#+)")


def known_columns(mapped: Mapping[str, str]) -> set[str]:
    if unknown := next((role for role in mapped if role not in ROLES), None):
        raise InputError(f"--column: there is no role {unknown!r}; {suggest(unknown, list(ROLES))}")
    return {key for keys in ROLES.values() for key in keys} | set(map(column_key, mapped.values()))


def find_columns(place: str, names: Collection[str], mapped: Mapping[str, str]) -> dict[str, str]:
    """The column that plays each role. Only one of `order` and `time` is given."""
    by_key, there = {column_key(name): name for name in names}, ", ".join(names)
    if absent := next((name for name in mapped.values() if column_key(name) not in by_key), None):
        raise InputError(f"{place}: there is no column {absent!r}; there are: {there}")
    found = {role: by_key.pop(column_key(name), name) for role, name in mapped.items()}
    for role, keys in ROLES.items():
        if role not in found and (key := next((key for key in keys if key in by_key), None)):
            found[role] = by_key[key]
    if "order" in found and "time" in found:
        del found["order" if "time" in mapped and "order" not in mapped else "time"]
    for role in ("problem", "author", "code", "order" if "order" in found else "time"):
        if role not in found:
            raise InputError(f"{place}: no column holds the {role}; name one of {there} with --column {role}=NAME")
    if column_key(found.get("time", "")) == "date" and "time" in by_key:
        found["clock"] = by_key["time"]
    return found


def text_of(row: Row, column: str | None) -> str:
    """A cell's text, which is empty if the log has no such column or the row has no value."""
    value = row.fields.get(column or "")
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{row.place}: {column} holds {type(value).__name__}, where text is expected")
    if isinstance(value, float):
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    text = "" if value is None else str(value)
    if _SPREADSHEET_ERROR.fullmatch(text.strip()):
        raise InputError(f"{row.place}: a spreadsheet has put {text} in place of {column}; format the column as text")
    return text


def required(row: Row, column: str) -> str:
    if not (text := text_of(row, column).strip()):
        raise InputError(f"{row.place}: {column} is empty")
    if isinstance(row.fields[column], str) and _ROUNDED.fullmatch(text):
        raise InputError(f"{row.place}: a spreadsheet has rounded {column} to {text}; format the column as text")
    return text


def plain_id(name: str) -> str:
    """Normalises an id: drops leading zeros, as a spreadsheet would, and the `.0` that a data frame would add."""
    whole = re.fullmatch(r"0*(\d+?)(\.0)?", name.strip())
    return whole[1] if whole else name.strip()


def plain_code(code: str) -> str:
    return re.sub(r"\r+\n?", "\n", code).removeprefix("\ufeff").rstrip() + "\n"


def language_of(name: str) -> Language | None:
    """The language that a judge means by a name such as `GNU C++17` or `PyPy 3`, if the sandbox runs it."""
    if re.search("objective|c#", name, re.IGNORECASE):
        return None
    return next((own for own, pattern in _LANGUAGES.items() if re.search(pattern, name, re.IGNORECASE)), None)
