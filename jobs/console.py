"""Prints for the user: messages and progress to standard error, and results to standard output."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, highlight=False, markup=False, emoji=False)
output = Console(highlight=False, markup=False, emoji=False)
_LOG_SECONDS = 15
T = TypeVar("T")

Advance = Callable[[str], None]
"""Counts one more unit, and shows a note beside the bar."""


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


@contextlib.contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Shows progress as a live bar in a terminal, or as an occasional line in a log."""
    text = [TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[note]}")]
    columns = (text[0], BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True), text[1])
    began = last_logged = time.monotonic()
    count = done
    with Progress(*columns, console=console, disable=not console.is_terminal, speed_estimate_period=600) as bar:
        line = bar.add_task(title, total=total, completed=done, note="")

        def advance(note: str) -> None:
            nonlocal count, last_logged
            count, now = count + 1, time.monotonic()
            if not bar.disable:
                bar.update(line, completed=count, note=note)
            elif now - last_logged > _LOG_SECONDS:
                remaining = timedelta(seconds=round((now - began) / (count - done) * (total - count)))
                left = f", {remaining} left" if 20 * (count - done) >= total - done or count - done > 100 else ""
                say(f"{title} {count}/{total}{left}  {note}".rstrip())
                last_logged = now

        yield advance


def tracked(title: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Yields the items, and shows how many have been dealt with."""
    with progress(title, total) as advance:
        for item in items:
            yield item
            advance("")
