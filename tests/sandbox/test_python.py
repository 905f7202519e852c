"""A forked program behaves as it would in a new interpreter."""

import subprocess
import sys

import pytest

from repairgym.sandbox.grading.languages.python_literals import literal_case
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Frame
from support import asserts_task, grade, statuses, stdio_task

PROGRAMS = {
    "main": "import sys, __main__\nprint(__name__, __main__.__dict__ is globals(), len(sys.argv), __file__[-7:])",
    "stdin": "import sys\nprint(repr(sys.stdin.readline()), sys.stdin.buffer.closed)",
    "descriptor 0": "print(open(0).read().split())",
    "/dev/stdin": "print(open('/dev/stdin').read().split(), file=open('/dev/stdout', 'w'))",
    "unflushed file": "out = open(1, 'w')\nout.write('late')",
    "atexit": "import atexit\natexit.register(print, 'last')\nprint('first')",
    "thread": "import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.05), print('late'))).start()",
    "recursion": "def f(n):\n    return n and 1 + f(n - 1)\nprint(f(995))",
    "deep recursion": "import sys, threading\nsys.setrecursionlimit(10**6)\nthreading.stack_size(1 << 26)\n"
    "f = lambda n: n and 1 + f(n - 1)\nthreading.Thread(target=lambda: print(f(50000))).start()",
    "finaliser": "class A:\n    def __del__(self): print('bye')\na = A()",
    "exit": "print('é')\nexit(0)\nprint('no')",
    "pool": "import multiprocessing\ndef f(x): return x * x\n"
    "if __name__ == '__main__':\n    with multiprocessing.Pool(2) as p: print(p.map(f, [1, 2]))",
    "subprocess": "import subprocess, sys\nprint(subprocess.run([sys.executable, '-c', 'exit(3)']).returncode)",
    "annotations": "def f(x: int): pass\nprint(f.__annotations__)",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_output_is_that_of_a_new_interpreter(grader, name, tmp_path):
    (tmp_path / "main.py").write_text(PROGRAMS[name])
    fresh = subprocess.check_output([sys.executable, tmp_path / "main.py"], input="1 2\n3\n", text=True)
    assert fresh
    verdict = grade(grader, stdio_task(PROGRAMS[name], ("1 2\n3\n", fresh), compare="exact"))
    assert verdict.status == "passed", verdict


def test_a_large_thread_stack_is_not_counted_until_it_is_used(grader):
    code = "import threading\nthreading.stack_size(1 << 28)\nthreading.Thread(target=lambda: print(1)).start()"
    assert grade(grader, stdio_task(code, ("", "1"), memory_mb=128)).status == "passed"


def test_random_numbers_differ_between_runs(grader):
    task = asserts_task("import random", "assert False, random.random()")
    assert grade(grader, task).tests[0].message != grade(grader, task).tests[0].message


def test_a_tasks_own_module_wins_over_a_warm_one_and_each_case_gets_it_anew(grader):
    files = {"main.py": "import heapq\nassert __name__ != '__main__'", "heapq.py": "seen = []"}
    cases = ["heapq.seen.append(1)\nassert heapq.seen == [1]"] * 2
    assert (
        statuses(grade(grader, Task(id="t", files=files, tests={"kind": "asserts", "cases": cases}))) == ["passed"] * 2
    )


def test_evidence_has_frames_and_on_request_covered_lines(grader_with):
    code = "def f(n):\n    if n:\n        return 1 / 0\n    return 2\n"
    with grader_with(coverage=True) as grader:
        good, bad = grade(grader, asserts_task(code, "f(0)", "x = 1\nf(1)")).tests
    assert (good.covered, bad.covered) == ({"main.py": [1, 2, 4]}, {"main.py": [1, 2, 3]})
    assert bad.frames == (Frame("<case>", 2, "<module>"), Frame("main.py", 3, "f"))
    assert bad.message == "ZeroDivisionError: division by zero"


def test_evidence_is_bounded(grader):
    code = "def f(): f()"
    deep, loud = grade(grader, asserts_task(code, "f()", "raise ValueError('x' * 10**6)")).tests
    assert (len(deep.frames), len(loud.message)) == (32, 2000)


@pytest.mark.parametrize("value", ["(8, 1.5)", "[8, 1.5]", "(8, 2)", "8", "8.0000001", "None"])
def test_cases_that_the_host_judges_get_the_verdict_that_python_gives(grader, value):
    cases = [
        "assert f() == (2 * 4, 3 / 2)",
        "print\nassert tuple(f()) == tuple([8, 1.5])",
        "assert abs(f() - 16 / 2) < 1e-3",
    ]
    assert all(literal_case(case, ("f",)) for case in cases)

    def in_python(case):
        try:
            exec(case, {"f": lambda: eval(value)})
        except (AssertionError, TypeError):
            return "failed"
        return "passed"

    task = asserts_task(f"def f():\n    return {value}\n", *cases)
    for _ in range(2):  # The second time, answers that held are remembered.
        assert statuses(grade(grader, task)) == list(map(in_python, cases))


def test_a_repair_can_use_archives_and_its_own_module_wins_over_a_prepared_prelude(grader):
    code = "import shutil, zlib, bz2\nassert 'gztar' in dict(shutil.get_archive_formats())\nf = lambda: heapq.OWN\n"
    tests = {"kind": "asserts", "prelude": "import heapq\n", "cases": ["assert f() == 1"]}
    task = Task(id="t", files={"main.py": code, "heapq.py": "OWN = 1\n"}, tests=tests)
    assert grade(grader, task).status == "passed"


def test_a_case_that_is_not_valid_text_fails_and_stops_nothing(grader):
    task = asserts_task("x = 1\n", "assert x == 1")
    tests = task.tests.model_copy(update={"cases": ("assert x == 1", "assert x == '\ud800'")})
    assert statuses(grade(grader, task.model_copy(update={"tests": tests}))) == ["passed", "failed"]
