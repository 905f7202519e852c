"""Span labels and measured effects, from real runs in the sandbox."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.actors.executor.worker import Executor
from repairgym.rewards.attempt import Attempt
from repairgym.rewards.models.examples import Target
from repairgym.rewards.models.labels import BLAMED, GOOD, SUSPECT, UNBLAMED
from repairgym.rewards.spans.effects import span_effects, subsets_to_run
from repairgym.sandbox.config import SandboxConfig
from repairgym.tasks.replies.reply import read_reply, write_reply
from repairgym.tasks.task import Task
from support import asserts_task, group_of, stdio_task

PYTHON = "def other():\n    return %s\n\ndef helper(n):\n    return %s\n\ndef f(n):\n    return helper(n)\n"
JAVA = (
    "class S {\n  static int other() {\n    return %s;\n  }\n  static int helper(int n) {\n    return %s;\n  }\n"
    "  static int f(int n) {\n    return helper(n);\n  }\n}\n"
)
JUNIT = "public class STest {\n  @org.junit.Test public void a() { org.junit.Assert.assertEquals(1, S.f(1)); }\n}\n"
PYTEST = "from lib import f\ndef test_f():\n    assert f(1) == 1\n"
TASKS = {
    "python": asserts_task(PYTHON % (0, 0), "assert f(1) == 1"),
    "pytest": Task(
        id="t", files={"lib.py": PYTHON % (0, 0)}, tests={"kind": "pytest", "files": {"test_lib.py": PYTEST}}
    ),
    "java": asserts_task(JAVA % (0, 0), "assert S.f(1) == 1;", path="S.java", language="java"),
    "junit": Task(
        id="t",
        language="java",
        files={"S.java": JAVA % (0, 0)},
        tests={"kind": "junit", "files": {"STest.java": JUNIT}},
    ),
}


@pytest.fixture(scope="module")
def label():
    with closing(Executor(SandboxConfig(slots=1))) as executor:

        def label(task, code, measure=False):
            text = code if code.startswith("---") else write_reply(task.files, {task.entry_path: code}, "diff")
            group = group_of([Attempt(task, text, read_reply(text, task.files))], [()], [()])
            return executor.label(group, measure).patches[0]

        yield label


def labels(patch):
    return patch.rule, [span.label for span in patch.spans]


@pytest.mark.parametrize("kind", ["python", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(TASKS)[1:])])
@pytest.mark.parametrize(
    ("helper", "expected"),
    [
        ("n", ("passed", [GOOD, GOOD])),
        ("n + 1", ("assertion", [UNBLAMED, BLAMED])),
        ("n / (n - 1)", ("traceback", [UNBLAMED, SUSPECT])),
    ],
)
def test_of_two_edited_functions_the_one_that_the_failure_goes_through_is_blamed(label, kind, helper, expected):
    task = TASKS[kind]
    assert labels(label(task, (PYTHON if task.language == "python" else JAVA) % (5, helper))) == expected


def test_a_wrong_answer_has_no_traceback_so_coverage_decides(label):
    code = "if input() == 'a':\n    print(%s)\nelse:\n    print(%s)\n"
    task = stdio_task(code % (0, 0), ("a", "1"), ("b", "2"))
    patch = label(task, code % (1, 3))
    assert labels(patch) == ("coverage", [UNBLAMED, SUSPECT])
    assert Target().of(patch) == pytest.approx(0.2 + 0.8 * 0.5 - 0.1 * 0.01 * 4)


def test_a_patch_that_does_not_apply_or_leaves_no_evidence_gets_one_label(label):
    patch = label(TASKS["python"], "--- a/main.py\n+++ b/main.py\n@@ -1,3 +1,3 @@\n-x\n+y\n z\n-v\n+w\n", measure=True)
    assert labels(patch) == ("not_applied", [SUSPECT, SUSPECT])
    assert [span.effect for span in patch.spans] == [None, None]
    assert labels(label(TASKS["python"], PYTHON % (5, 0))) == ("no_evidence", [SUSPECT])


@pytest.mark.parametrize("num_spans", [3, 6])
def test_measured_effects_find_the_helpful_the_harmful_and_the_idle_span(label, num_spans):
    def code(values):
        return "".join(f"x{number} = {value}\n\n" for number, value in enumerate(values))

    task = asserts_task(code([0] * num_spans), "assert x0 == 1", "assert x1 == 0")
    patch = label(task, code([1] * num_spans), measure=True)
    assert [span.effect for span in patch.spans] == [0.5, -0.5] + [0] * (num_spans - 2)


@given(st.integers(1, 4), st.randoms(use_true_random=False))
def test_shapley_values_share_out_exactly_what_the_patch_gains(num_spans, rng):
    whole = frozenset(range(num_spans))
    worth = {kept: rng.random() for kept in [*subsets_to_run(num_spans), whole]}
    assert sum(span_effects(num_spans, worth)) == pytest.approx(worth[whole] - worth[frozenset()], abs=1e-9)


def test_spans_that_work_only_together_share_equally():
    worth = {kept: float({0, 1} <= kept) for kept in [*subsets_to_run(3), frozenset({0, 1, 2})]}
    assert span_effects(3, worth) == (0.5, 0.5, 0)
