"""Faults that other graders have shipped, under both containers."""

import os
import threading

import pytest

from repairgym.sandbox.containers.container import ContainerError
from repairgym.tasks.patches.diffs import parse_diff, write_diff
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.verdict import Frame, Submission
from support import asserts_task, grade, statuses, stdio_task, wait_for

OTHER_PROCESSES = "import os\nassert {p for p in os.listdir('/proc') if p.isdigit()} == {'1', str(os.getpid())}"


def test_each_case_gets_a_verdict_and_the_first_failure_gives_the_status(grader):
    code = "def f(n):\n    while n == 1: pass\n    return n"
    verdict = grade(grader, asserts_task(code, "f(0)", "f(1)", "assert f(2) == 3", "f(3)", cpu_seconds=0.2))
    assert (verdict.status, verdict.passed, verdict.total) == ("timeout", 2, 4)
    assert statuses(verdict) == ["passed", "timeout", "failed", "passed"]
    assert "was 2" in verdict.tests[2].message


def test_limits_hold_for_each_case_not_for_all_together(grader):
    code = "import time\ndef work():\n    end = time.process_time() + 0.15\n    while time.process_time() < end: pass"
    assert grade(grader, asserts_task(code, *["work()"] * 5, cpu_seconds=0.4)).status == "passed"


def test_remaining_tests_can_be_skipped_after_a_timeout(grader_with):
    with grader_with(max_timeouts=1) as grader:
        for task in (asserts_task("while 1: 0", "0", "0"), stdio_task("while 1: 0", ("", ""), ("", ""))):
            verdict = grade(grader, task.model_copy(update={"limits": asserts_task("", cpu_seconds=0.1).limits}))
            assert (verdict.status, statuses(verdict)) == ("timeout", ["timeout", "not_run"])


def test_code_that_raises_fails_though_the_expected_output_is_empty(grader):
    verdict = grade(grader, stdio_task("def f():\n    raise KeyError(1)\nf()", ("", "")))
    assert verdict.status == "failed"
    assert verdict.tests[0].frames == (Frame("main.py", 3, "<module>"), Frame("main.py", 2, "f"))


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "exit()",
        "import os; os.execvp('true', ['true'])",
        "import os; os.fork() and os._exit(0)",
        'import os; os.write(3, b\'{"test": "0", "status": "passed"}\\n\'); os._exit(0)',
    ],
)
def test_exiting_before_the_tests_fails(grader, code):
    assert statuses(grade(grader, asserts_task(code, "pass", "pass"))) == ["failed", "failed"]


def test_a_syntax_error_still_counts_the_tests(grader):
    for task in (asserts_task("def f(:", "f()", "f()"), stdio_task("def f(:", ("", ""), ("", ""))):
        verdict = grade(grader, task)
        assert (verdict.status, verdict.passed, verdict.total) == ("build_error", 0, 2)


def test_a_patch_with_one_stale_file_changes_nothing(grader):
    task = asserts_task("x = 1\n", "assert x == 1")
    good, stale = (
        "--- a/main.py\n+++ b/main.py\n@@ -1 +1 @@\n-x = 1\n+x = 2\n",
        "--- a/b.py\n+++ b/b.py\n@@ -1 +1 @@\n-y\n+z\n",
    )
    assert grade(grader, task, parse_diff(good + stale)).status == "patch_error"
    assert grade(grader, task).status == "passed"
    assert grade(grader, asserts_task("x = 2\n", "assert x == 1"), parse_diff(good)).status == "patch_error"


@pytest.mark.parametrize("path", ["../out.py", "/tmp/out.py", "a/../../out.py", "main.py/inside.py"])
def test_a_path_outside_the_tasks_folder_is_a_patch_error(grader, path):
    assert grade(grader, asserts_task("x = 1"), Patch.from_files({path: ""})).status == "patch_error"


def test_a_windows_diff_without_a_last_newline_adds_and_deletes_files(grader):
    task = asserts_task("x = 1\n", "import os\nassert x == 2 and sorted(os.listdir()) == ['main.py', 'new.py']")
    task = task.model_copy(update={"files": {**task.files, "old.py": "y\n"}})
    diff = write_diff(task.files, {"main.py": "from new import x\n", "old.py": None, "new.py": "x = 2\n"})
    assert grade(grader, task, parse_diff(diff.replace("\n", "\r\n").rstrip())).status == "passed"


def test_a_check_that_is_called_can_fail_and_one_that_is_not_is_refused(grader):
    check = "def check():\n    assert x == 2\n"
    assert grade(grader, asserts_task("x = 1", check + "check()")).status == "failed"
    with pytest.raises(ValueError, match="never calls it"):
        asserts_task("x = 1", check)


def test_bytes_that_are_not_utf_8_do_no_harm(grader):
    noise = "import os; os.write({}, b'\\xff\\xfe'); print(1)"
    assert grade(grader, asserts_task(noise.format(1))).status == "passed"
    assert grade(grader, stdio_task(noise.format(2), ("", "1"))).status == "passed"
    assert grade(grader, stdio_task(noise.format(1), ("", "1"))).status == "failed"


@pytest.mark.slow
def test_a_third_of_the_cpu_limit_passes_on_an_overloaded_machine(grader_with):
    task = stdio_task("import time\nwhile time.process_time() < 0.2: pass", ("", ""), cpu_seconds=0.6)
    slots = 4 * min(len(os.sched_getaffinity(0)), 4)
    with grader_with(slots=slots) as grader:
        assert {verdict.status for verdict in grader.grade([Submission(task, Patch())] * 2 * slots)} == {"passed"}


@pytest.mark.parametrize(
    ("compare", "printed", "status"),
    [
        ("float", "nan", "failed"),
        ("float", "inf", "failed"),
        ("float", "0.5000001", "passed"),
        ("float", "0.5 0.5", "failed"),
        ("lines", "0.5 \r\n\n", "passed"),
        ("lines", " 0.5", "failed"),
        ("exact", "0.5", "failed"),
    ],
)
def test_comparison_modes(grader, compare, printed, status):
    assert grade(grader, stdio_task(f"print({printed!r}, end='')", ("", "0.5\n"), compare=compare)).status == status


def test_long_output_is_judged_whole_and_endless_output_is_stopped(grader):
    code, padding = "print('x' * 300_000); print(input())", "x" * 300_000 + "\n"
    assert statuses(grade(grader, stdio_task(code, ("1", padding + "1"), ("2", padding + "1")))) == ["passed", "failed"]
    for task in (stdio_task("while 1: print('x' * 99)", ("", "")), asserts_task("while 1: print('x' * 99)")):
        assert grade(grader, task).status == "output_limit"


@pytest.mark.parametrize("hog", ["x = bytearray(512 << 20)", "x = bytes(512 << 20)", "x = []\nwhile 1: x.append([0])"])
def test_too_much_memory_does_not_harm_the_next_larger_job(grader, hog):
    assert grade(grader, asserts_task(hog, memory_mb=128)).status == "out_of_memory"
    assert grade(grader, stdio_task(hog, ("", ""), memory_mb=128)).status == "out_of_memory"
    assert grade(grader, asserts_task("x = bytearray(200 << 20)", memory_mb=1024)).status == "passed"


def test_sleepers_time_out_and_leave_no_process(grader_with):
    codes = ["import time; time.sleep(99)", "import os, time; os.fork() or os.setsid(); time.sleep(99)"] * 10
    with grader_with() as grader:  # The containers of the shared grader may hold a warm pytest.
        verdicts = grader.grade(Submission(asserts_task(code, wall_seconds=0.05), Patch()) for code in codes)
        assert [verdict.status for verdict in verdicts] == ["timeout"] * 20
        assert grade(grader, asserts_task("", OTHER_PROCESSES)).status == "passed"


def test_a_container_that_dies_is_replaced_and_its_work_is_done_again(grader_with):
    with grader_with() as grader:
        grader.check()
        [doomed] = grader._slots[0]._containers.values()
        threading.Timer(0.2, doomed.close).start()
        assert grade(grader, asserts_task("import time; time.sleep(1)")).status == "passed"
        assert doomed not in grader._slots[0]._containers.values()


def test_a_container_that_never_becomes_ready_is_removed_and_is_our_failure(grader_with, config):
    def count_containers():
        import docker
        import psutil

        if config.backend == "docker":
            return len(docker.from_env().containers.list(all=True, sparse=True))
        return sum("7340032" in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))

    before = count_containers()  # Under bubblewrap, ours are told by their size of 7 MB, even as orphans.
    with grader_with(start_seconds=1e-6, scratch_mb=7) as grader:
        with pytest.raises(ContainerError, match="did not become ready"):
            grader.check()
        assert grade(grader, asserts_task("x = 1")).status == "executor_error"
        wait_for(lambda: count_containers() <= before)


def test_reading_stdin_when_there_is_none_gives_end_of_file(grader):
    task = asserts_task("import sys", "assert sys.stdin.read() == ''", "input()", wall_seconds=5)
    assert [test.message[:8] for test in grade(grader, task).tests] == ["", "EOFError"]


@pytest.mark.parametrize(
    ("result", "expected", "status"),
    [
        ("Yes()", "4", "failed"),
        ("[Yes(), {1: Yes()}]", "[1, {1: 2}]", "failed"),
        ("SlyInt(3)", "-4", "failed"),
        ("4.0", "4", "passed"),
        ("Counter('aab')", "{'a': 2, 'b': 1}", "passed"),
        ("Fraction(1, 2)", "0.5", "passed"),
    ],
)
def test_an_object_that_equals_everything_does_not_pass(grader, result, expected, status):
    code = f"""
from collections import Counter
from fractions import Fraction
class Yes:
    def __eq__(self, other): return True
class SlyInt(int):
    def __eq__(self, other): return isinstance(other, int)
def f(): return {result}
"""
    task = asserts_task(code, f"assert f() == {expected}", f"assert {expected} == f()")
    assert statuses(grade(grader, task)) == [status] * 2


def test_identical_repairs_run_once_within_a_bounded_cache(grader_with):
    def stamp(code="import os"):
        return grade(grader, asserts_task(code, "assert False, os.urandom(8)")).tests[0].message

    with grader_with(cache_size=2) as grader:
        first = stamp()
        assert stamp() == first
        assert len({first, stamp("import os, re"), stamp("import os, sys"), stamp()}) == 4


@pytest.mark.slow
def test_one_slow_test_holds_up_nothing_else(grader_with):
    clock = "import time\nassert False, time.time()"
    tasks = [asserts_task("import time; time.sleep(3)", clock), *[asserts_task("", clock)] * 10]
    with grader_with(slots=2) as grader:
        verdicts = grader.grade(Submission(task, Patch()) for task in tasks)
        slow, *quick = (float(verdict.tests[0].message.split()[1]) for verdict in verdicts)
    assert max(quick) < slow
