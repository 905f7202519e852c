"""Puts each author's submissions in order, from numbers or from dates in any common spelling."""

import contextlib
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from typing import Literal

from dateutil import parser

from repairgym.common import InputError

DateOrder = Literal["day-first", "month-first"]
_SHORT_DATE = re.compile(r"\b(\d{1,2})([./-]) ?(\d{1,2})\2 ?\d{2,4}\b")
_GROUPED = re.compile(r"\d{1,3}([,. '\u00a0\u202f]\d{3})+")
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 3))


def sort_keys(cells: Sequence[tuple[str, str]], traces: Sequence[list[int]], dates: DateOrder | None) -> list[float]:
    """Turns each (place, text) cell into a number to sort by. `traces` are the groups of indices that get sorted."""
    numbers = [_number(text) for _, text in cells]
    if None not in numbers:
        return [number or 0.0 for number in numbers]
    if mixed := next((cell for cell, number in zip(cells, numbers, strict=True) if number is not None), None):
        other = cells[numbers.index(None)]
        raise InputError(f"{other[0]}: {other[1]!r} is not a number, as {mixed[1]!r} is at {mixed[0]}")
    readings = [[_instant(*cell, order) for cell in cells] for order in _date_orders(cells, dates)]
    for trace in traces:
        first, *others = (sorted(trace, key=reading.__getitem__) for reading in readings)
        if any(other != first for other in others):
            place, text = cells[trace[0]]
            raise InputError(f"{place}: is {text} day or month first? Say --dates day-first or --dates month-first")
    return readings[0]


def file_direction(keys: Sequence[float], traces: Sequence[Sequence[int]]) -> int:
    """1 if the file lists every trace oldest first, -1 if newest first, and 0 if its order tells nothing."""
    steps = [keys[later] - keys[earlier] for trace in traces for earlier, later in pairwise(trace)]
    return 1 if all(step >= 0 for step in steps) else -1 if all(step <= 0 for step in steps) else 0


def _number(text: str) -> float | None:
    try:
        number = float(re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _date_orders(cells: Sequence[tuple[str, str]], given: DateOrder | None) -> list[DateOrder]:
    """The orders of day and month that fit every date of the column."""
    short = [(place, match) for place, text in cells if (match := _SHORT_DATE.search(text))]
    misfits: dict[DateOrder, list[str]] = {
        "day-first": [f"{match[0]} at {place}" for place, match in short if int(match[3]) > 12],
        "month-first": [f"{match[0]} at {place}" for place, match in short if int(match[1]) > 12],
    }
    wanted = [order for order in misfits if given in (None, order)]
    if not (fitting := [order for order in wanted if not misfits[order]]):
        reasons = ", and ".join(f"not {order}, given {misfits[order][0]}" for order in wanted)
        raise InputError(f"the dates are {reasons}")
    return fitting[:1] if all(match[2] == "." for _, match in short) else fitting  # With dots, the day comes first.


def _instant(place: str, text: str, order: DateOrder) -> float:
    """Parses a date into a timestamp. A time without a zone is taken as UTC."""
    with contextlib.suppress(ValueError):
        return _seconds(datetime.fromisoformat(text))
    day_first = order == "day-first" and _SHORT_DATE.search(text) is not None
    with contextlib.suppress(ValueError, ArithmeticError):
        parse = partial(parser.parse, text, dayfirst=day_first, tzinfos=lambda _, offset: offset or 0)
        first, second = (parse(default=day) for day in _DEFAULTS)  # They differ if the text leaves out a part.
        if first == second:
            return _seconds(first)
    raise InputError(f"{place}: {text!r} is neither a number nor a whole date; write it as 2024-03-31 14:05:00")


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
