"""Reads problems' descriptions and tests: one problem a row, or the Coffee authors' map from problem to tests."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from repairgym.common import InputError, Row, read_rows
from repairgym.common.schema import validating
from repairgym.tasks.histories.cells import plain_id
from repairgym.tasks.histories.records import Problem

_COFFEE_CASES = "success_test_case"


def describe_problems(problems: Mapping[str, Problem], path: Path) -> dict[str, Problem]:
    """Updates the log's problems from a file. What the file says of a problem replaces what was known of it."""
    described: dict[str, Problem] = {}
    for row in (each for whole in read_rows(path) for each in _split_coffee_map(whole)):
        with validating(row.place):
            given = Problem.model_validate(row.non_null)
        if (name := plain_id(given.id)) in described:
            raise InputError(f"{row.place}: id: {given.id!r} is the id of an earlier problem too")
        said = {field: getattr(given, field) for field in given.model_fields_set - {"id"}}
        described[name] = problems.get(name, given).model_copy(update=said)
    if not described.keys() & problems.keys():
        raise InputError(f"{path} describes none of the log's problems, such as {next(iter(problems))!r}")
    return {name: described.get(name, problem) for name, problem in problems.items()}


def _split_coffee_map(row: Row) -> Iterator[Row]:
    if not any(isinstance(value, dict) and _COFFEE_CASES in value for value in row.fields.values()):
        yield row
        return
    for name, value in row.fields.items():
        place = f"{row.place}, problem {name}"
        pairs = value.get(_COFFEE_CASES) if isinstance(value, dict) else None
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise InputError(f"{place}: {_COFFEE_CASES} must be a list of [input, output] pairs")
        cases = [{"input": given, "output": expected} for given, expected in pairs]
        yield Row(place, {"id": name, "tests": {"kind": "stdio", "cases": cases} if cases else None})
