"""Programs as online judges accept them."""

import pytest

from repairgym.tasks.patches.diffs import parse_diff
from support import asserts_task, grade, stdio_task

DEEP = {
    "main.c": ("c", '#include <stdio.h>\nint f(int n) { volatile int a[8] = {0}; return n ? f(n - 1) + 1 + a[1] : 0; }\nint main() { printf("%d", f(900000)); }'),
    "Main.java": ("java", "public class Main { static int f(int n) { return n == 0 ? 0 : f(n - 1) + 1; }\npublic static void main(String[] a) { System.out.print(f(900000)); } }"),
    "main.js": ("javascript", "const f = (n) => (n ? f(n - 1) + 1 : 0); console.log(f(900000))"),
    "main.py": ("python", "import functools, sys\nsys.setrecursionlimit(10**6)\n@functools.cache\ndef f(n): return n and f(n - 1) + 1\nprint(f(90000) * 10)"),
}  # fmt: skip


@pytest.mark.parametrize("path", DEEP)
def test_the_stack_may_use_the_memory_limit(grader, path):
    language, code = DEEP[path]
    assert (
        grade(grader, stdio_task(code, ("", "900000"), path=path, language=language, memory_mb=256)).status == "passed"
    )


def test_the_stack_may_use_no_more_than_that(grader):
    code = DEEP["main.c"][1].replace("900000", "-1")
    assert (
        grade(grader, stdio_task(code, ("", ""), path="main.c", language="c", memory_mb=64)).status == "out_of_memory"
    )


def test_an_answer_may_have_any_number_of_digits(grader):
    assert grade(grader, stdio_task("print(10 ** 5000)", ("", "1" + "0" * 5000))).status == "passed"


@pytest.mark.parametrize(("printed", "status"), [(" 1\\n\\n2.0 ", "passed"), ("1 2", "failed"), ("1 2.0 3", "failed")])
def test_tokens_are_compared_whatever_the_space_between_them(grader, printed, status):
    assert grade(grader, stdio_task(f"print('{printed}')", ("", "1 2.0"), compare="tokens")).status == status


def test_localhost_resolves(grader):
    assert grade(
        grader, asserts_task("import socket", "assert socket.gethostbyname('localhost') == '127.0.0.1'")
    ).passed


def test_a_stray_binary_file_is_named_in_the_verdict(grader):
    diff = "--- a/main.py\n+++ b/main.py\n@@ -1 +1 @@\n-x = 1\n+x = 2\nBinary files /dev/null and b/a.db differ\n"
    verdict = grade(grader, asserts_task("x = 1\n", "assert x == 2"), parse_diff(diff))
    assert (verdict.status, verdict.message) == ("passed", "binary files were left out: a.db")


def test_a_timeout_is_not_cached(grader_with, monkeypatch):
    with grader_with(cache_size=8) as grader:
        [slot], runs = grader._slots, []
        monkeypatch.setattr(slot, "run", lambda *given, run=slot.run: runs.append(run(*given)) or runs[-1])
        task = stdio_task("import time; time.sleep(9)", ("", ""), wall_seconds=0.5)
        assert [grade(grader, task).status for _ in range(2)] == ["timeout"] * 2
    assert len(runs) == 2 + sum(run.was_starved for run in runs[:-1])


def test_a_timeout_of_a_run_that_waited_for_a_core_is_confirmed_once(grader_with, monkeypatch):
    """Four busy processes on one core stand in for an overloaded machine."""
    code = "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nos.fork(), os.fork()\nwhile True: pass"
    with grader_with() as grader:
        [slot], runs = grader._slots, []
        monkeypatch.setattr(slot, "run", lambda *given, run=slot.run: runs.append(run(*given)) or runs[-1])
        assert grade(grader, stdio_task(code, ("", ""), wall_seconds=0.5)).status == "timeout"
    assert [run.was_starved for run in runs] == [True, True]
