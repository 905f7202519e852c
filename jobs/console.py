"""Prints for the user: messages and progress to standard error, and results to standard output."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, highlight=False, markup=False, emoji=False)
output = Console(highlight=False, markup=False, emoji=False)
_FIRST_LINE_SECONDS, _LINE_SECONDS, _REPEAT_SECONDS = 2.0, 15.0, 60.0
T = TypeVar("T")

Advance = Callable[[str], None]
"""Counts one more unit, and shows a note beside the bar."""


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


def show(result: str) -> None:
    output.print(result, soft_wrap=True)


def announce_dashboard(url: str | None) -> None:
    say(f"Ray dashboard: {url or 'none is running'}")


@contextlib.contextmanager
def waiting(message: str) -> Iterator[None]:
    """Says what the block is doing, unless it ends soon. It is for work that cannot be counted."""
    timer = threading.Timer(_FIRST_LINE_SECONDS, say, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def progress(title: str, total: int, done: int = 0) -> contextlib.AbstractContextManager[Advance]:
    """Shows progress as a live bar in a terminal, or as an occasional line in a log."""
    return _bar(title, total, done) if console.is_terminal else _log(title, total, done)


@contextlib.contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Advance]:
    text = [TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[note]}")]
    columns = (text[0], BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True), text[1])
    with Progress(*columns, console=console, speed_estimate_period=600) as bar:
        line = bar.add_task(title, total=total, completed=done, note="")
        yield lambda note: bar.update(line, advance=1, note=note)


@contextlib.contextmanager
def _log(title: str, total: int, done: int) -> Iterator[Advance]:
    """Prints the count soon after the work begins, and then now and again, even while one unit takes minutes."""
    began, is_over = time.monotonic(), threading.Event()
    count, line = done, f"{title} {done}/{total}"

    def advance(note: str) -> None:
        nonlocal count, line
        count += 1
        num_new, left = count - done, ""
        if 20 * num_new >= total - done or num_new > 100:
            seconds = (time.monotonic() - began) / num_new * (total - count)
            left = f", {timedelta(seconds=round(seconds))} left"
        line = f"{title} {count}/{total}{left}  {note}".rstrip()

    def repeat() -> None:
        wait, said, said_at = _FIRST_LINE_SECONDS, None, began
        while not is_over.wait(wait):
            if line != said or time.monotonic() - said_at >= _REPEAT_SECONDS:
                wait, said, said_at = _LINE_SECONDS, line, time.monotonic()
                say(said)

    thread = threading.Thread(target=repeat, name="progress", daemon=True)
    thread.start()
    try:
        yield advance
    finally:
        is_over.set()
        thread.join()


def tracked(title: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Yields the items, and shows how many have been dealt with."""
    with progress(title, total) as advance:
        for item in items:
            yield item
            advance("")
