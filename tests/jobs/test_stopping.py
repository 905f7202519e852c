"""Commands that run tests stop at a signal, and the same command then goes on where they were."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from repairgym.common import InputError, write_rows
from repairgym.jobs.evaluation.journal import Journal
from repairgym.sandbox import SandboxConfig
from repairgym.tasks import Frame, Patch, Submission, Task, Verdict, save_tasks
from repairgym.tasks import TestResult as Result
from support import COMMAND, asserts_task, git_repository, read_lines, run_command, wait_for


class Recorder:
    """A grader whose verdicts hold the code that it was given."""

    def __init__(self):
        self.seen = []

    def grade(self, submissions):
        for submission in submissions:
            self.seen.append(code := submission.task.files["main.py"])
            test = Result("0", "failed", 0.5, "é", (Frame("main.py", 1, "f"),), {"main.py": [1]})
            yield Verdict("executor_error" if code == "error" else "failed", (test,), code)


def submissions_of(*codes):
    return [Submission(asserts_task(code), Patch()) for code in codes]


def stopped_after(submissions, out):
    with pytest.raises(KeyboardInterrupt), Journal(Recorder(), SandboxConfig(), out) as journal:
        list(journal.grade(submissions))
        raise KeyboardInterrupt


def test_only_what_is_new_changed_or_unrun_is_graded_again(tmp_path):
    stopped_after(submissions_of("a", "error", "b", "a", "c"), out := tmp_path / "out.jsonl")
    with (tmp_path / ".out.jsonl.verdicts").open("a") as file:
        file.write('{"key": "half a li')
    grader, submissions = Recorder(), submissions_of("a", "error", "changed", "a", "c", "a")
    with Journal(grader, SandboxConfig(), out) as journal:
        assert list(journal.grade(submissions)) == list(Recorder().grade(submissions))
    assert grader.seen == ["error", "changed", "a"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"version"', '"version"', "damaged in line 1; move the file away"),
        ("\n", "\r", "damaged in line 1; move the file away"),
        ('"failed"', '"odd"', "damaged; delete it.*status"),
    ],
)
def test_a_damaged_journal_is_named_and_left_as_it_is(tmp_path, old, new, message):
    stopped_after(submissions_of("a", "b"), out := tmp_path / "out.jsonl")
    path = tmp_path / ".out.jsonl.verdicts"
    damaged = path.read_text().replace(old, new).encode()
    path.write_bytes(damaged)
    with pytest.raises(InputError, match=message), Journal(Recorder(), SandboxConfig(), out) as journal:
        list(journal.grade(submissions_of("a", "b")))
    assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("start", "line_end", "end"), [("", "\n", ""), ("\ufeff", "\r\n", "\r\n"), ("\n", "\n\n", "\n ")]
)
def test_a_journal_that_an_editor_saved_loses_no_verdict(tmp_path, start, line_end, end):
    stopped_after(submissions_of("a", "b"), out := tmp_path / "out.jsonl")
    path = tmp_path / ".out.jsonl.verdicts"
    path.write_bytes((start + line_end.join(path.read_text().splitlines()) + end).encode())
    for expected in (["c"], []):
        list(Journal(grader := Recorder(), SandboxConfig(), out).grade(submissions_of("a", "b", "c")))
        assert grader.seen == expected


def test_a_journal_that_another_command_deletes_is_still_read(tmp_path):
    stopped_after(submissions := submissions_of("a", "b"), out := tmp_path / "out.jsonl")
    journal = Journal(grader := Recorder(), SandboxConfig(), out)
    (tmp_path / ".out.jsonl.verdicts").unlink()
    assert [verdict.message for verdict in journal.grade(submissions)] == ["a", "b"]
    assert grader.seen == []


def test_a_full_disk_stops_no_command_and_leaves_no_half_line(tmp_path, monkeypatch):
    submissions, out, write = submissions_of("a", "full", "c"), tmp_path / "out.jsonl", os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda file, data: write(file, data[:20] if b'"full"' in data else data))
        stopped_after(submissions, out)
    list(Journal(grader := Recorder(), SandboxConfig(), out).grade(submissions))
    assert grader.seen == ["full"]


def test_verdicts_from_other_settings_or_another_commit_are_not_used(tmp_path):
    repository = git_repository(tmp_path / "project", {"a.py": ""})
    task = Task(
        id="t",
        files={"main.py": "a"},
        repository={"path": str(repository)},
        tests={"kind": "command", "command": "true"},
    )

    def graded_again(config):
        list(Journal(grader := Recorder(), config, out).grade([Submission(task, Patch())]))
        return bool(grader.seen)

    stopped_after([Submission(task, Patch())], out := tmp_path / "out.jsonl")
    assert not graded_again(SandboxConfig(slots=3))
    assert graded_again(SandboxConfig(coverage=True))
    commit = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--allow-empty", "-qm", "More"]
    subprocess.run(commit, cwd=repository, check=True)
    assert graded_again(SandboxConfig())


@pytest.mark.parametrize("edited", ["tests/test.sh", "environment/Dockerfile"])
def test_verdicts_from_before_an_edit_to_a_harbor_tasks_folders_are_not_used(tmp_path, edited):
    for path in ("tests/test.sh", "environment/Dockerfile"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text("")
    repository = {"dockerfile": str(tmp_path / "environment/Dockerfile"), "writable": True}
    tests = {"kind": "harbor", "folder": str(tmp_path / "tests")}
    submissions = [Submission(Task(id="t", files={"main.py": "a"}, repository=repository, tests=tests), Patch())]
    stopped_after(submissions, out := tmp_path / "out.jsonl")
    for expected in ([], ["a"]):
        list(Journal(grader := Recorder(), SandboxConfig(), out).grade(submissions))
        assert grader.seen == expected
        (tmp_path / edited).write_text("# Mended.")


def signalled(arguments, folder, is_ready):
    """Sends SIGTERM to the command once it is ready, and checks that all that it started ends."""
    with subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=folder) as command:
        try:
            wait_for(lambda: is_ready(psutil.Process(command.pid)), 120)
            children = psutil.Process(command.pid).children(recursive=True)
            command.send_signal(signal.SIGTERM)
            assert command.wait(30) == 130
        finally:
            command.kill()
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children))


@pytest.mark.slow
def test_grade_keeps_what_it_had_when_it_was_stopped(tmp_path):
    save_tasks(tmp_path / "tasks.jsonl", [asserts_task("", "assert False, x", wall_seconds=300)])
    codes = ["import os; x = os.urandom(8).hex()", "import time; time.sleep(250)"]
    write_rows(tmp_path / "p.jsonl", [{"task_id": "t", "files": {"main.py": code}} for code in codes])
    arguments, kept = ["grade", "tasks.jsonl", "p.jsonl", "--out", "out.jsonl"], tmp_path / ".out.jsonl.verdicts"
    signalled(arguments, tmp_path, lambda _: kept.exists() and kept.stat().st_size)
    drawn = re.search(r"AssertionError: [0-9a-f]{16}", kept.read_text()).group()
    write_rows(tmp_path / "p.jsonl", [{"task_id": "t", "files": {"main.py": code}} for code in (codes[0], "x = 1")])
    assert "Resuming from" in run_command(*arguments, cwd=tmp_path).stderr
    messages = [row["tests"][0]["message"] for row in read_lines(tmp_path / "out.jsonl")]
    assert messages == [drawn, "AssertionError: 1"]
    assert not kept.exists()


@pytest.mark.slow
def test_a_set_up_command_ends_with_the_command_that_began_it(tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    project = git_repository(tmp_path / "project", {"a.py": "", "tests/test_a.py": "def test_a(): pass\n"})
    arguments = ["tasks", "inject", project, "--out", "out.jsonl", "--setup", "sleep 600"]
    signalled(arguments, tmp_path, lambda own: any(each.name() == "sleep" for each in own.children(recursive=True)))
    assert not list((tmp_path / "cache").rglob("tree"))


def test_a_thread_that_never_ends_does_not_hold_a_stopped_command():
    script = """import signal, threading
from repairgym.jobs.cli.signals import stop_promptly
stop_promptly()
threading.Thread(target=threading.Event().wait).start()
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).returncode == 130


@pytest.mark.parametrize("command", ["grade", "eval", "fix", "tasks", "reward-accuracy", "train"])
def test_every_command_that_runs_tests_stops_promptly_but_train_finishes_its_step(command):
    script = f"""import signal, sys
from repairgym.jobs.cli import main
main.app, sys.argv = lambda: print(signal.getsignal(signal.SIGTERM).__qualname__), ["repairgym", "{command}"]
main.main()
"""
    handler = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert handler.startswith("stop_promptly") == (command != "train")
