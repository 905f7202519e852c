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
    return _bar(title, total, done) if console.is_terminal else _ProgressLog(title, total, done).running()


@contextlib.contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Advance]:
    text = [TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[note]}")]
    columns = (text[0], BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True), text[1])
    with Progress(*columns, console=console, speed_estimate_period=600) as bar:
        line = bar.add_task(title, total=total, completed=done, note="")
        yield lambda note: bar.update(line, advance=1, note=note)


class _ProgressLog:
    """Prints the count soon after the work begins, and then now and again, even while one unit takes minutes."""

    def __init__(self, title: str, total: int, done: int) -> None:
        self._title, self._total, self._first = title, total, done
        self._count, self._note = done, ""
        self._began = self._advanced = time.monotonic()
        self._is_over = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[Advance]:
        thread = threading.Thread(target=self._log, name="progress", daemon=True)
        thread.start()
        try:
            yield self._advance
        finally:
            self._is_over.set()
            thread.join()

    def _advance(self, note: str) -> None:
        self._count, self._note, self._advanced = self._count + 1, note, time.monotonic()

    def _log(self) -> None:
        wait, last_count, last_time = _FIRST_LINE_SECONDS, None, self._began
        while not self._is_over.wait(wait):
            if self._count != last_count or time.monotonic() - last_time >= _REPEAT_SECONDS:
                wait, last_count, last_time = _LINE_SECONDS, self._count, time.monotonic()
                say(self._line(last_count))

    def _line(self, count: int) -> str:
        num_new, left = count - self._first, ""
        if num_new and (20 * num_new >= self._total - self._first or num_new > 100):
            seconds = (self._advanced - self._began) / num_new * (self._total - count)
            left = f", {timedelta(seconds=round(seconds))} left"
        return f"{self._title} {count}/{self._total}{left}  {self._note}".rstrip()


def tracked(title: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Yields the items, and shows how many have been dealt with."""
    with progress(title, total) as advance:
        for item in items:
            yield item
            advance("")
