"""In a log, progress is shown even while nothing finishes."""

import queue

import pytest

from repairgym.jobs import console


@pytest.fixture
def lines(monkeypatch):
    said = queue.Queue()
    monkeypatch.setattr(console, "say", said.put)
    monkeypatch.setattr(console, "_FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(console, "_LINE_SECONDS", 0.01)
    return said


def test_a_line_comes_before_the_first_unit_ends_and_the_next_when_the_count_changes(lines):
    with console.progress("grading", 5, done=2) as advance:
        assert lines.get(timeout=60) == "grading 2/5"
        advance("all is well")
        line = lines.get(timeout=60)
    assert line.startswith("grading 3/5, 0:00:") and line.endswith(" left  all is well")
    assert lines.empty()


def test_a_count_that_stands_still_is_repeated(lines, monkeypatch):
    monkeypatch.setattr(console, "_REPEAT_SECONDS", 0.02)
    with console.progress("mining", 9):
        assert [lines.get(timeout=60) for _ in range(3)] == ["mining 0/9"] * 3


def test_quick_work_prints_nothing(lines, monkeypatch):
    monkeypatch.setattr(console, "_FIRST_LINE_SECONDS", 600)
    assert list(console.tracked("checking", "abc", 3)) == ["a", "b", "c"]
    assert lines.empty()


def test_a_wait_is_named_only_if_it_lasts(lines, monkeypatch):
    with console.waiting("Starting Ray"):
        assert lines.get(timeout=60) == "Starting Ray"
    monkeypatch.setattr(console, "_FIRST_LINE_SECONDS", 600)
    with console.waiting("Loading"):
        pass
    assert lines.empty()
