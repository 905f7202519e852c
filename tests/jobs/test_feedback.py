"""`tasks add-feedback` on tasks that have reference repairs."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from repairgym.sandbox import LocalGrader
from repairgym.tasks import Feedback, Patch, load_tasks, save_tasks
from support import asserts_task, grade, run_command

pytestmark = pytest.mark.slow
RIGHT = {"main.py": "def f(a):\n    return a + a\n"}
BUG = asserts_task("def f(a):\n    return a * a\n", "assert f(3) == 6").model_copy(update={"reference": RIGHT})


class Model(BaseHTTPRequestHandler):
    """Its feedback is the line that it was told to write."""

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        self.server.asked.append(prompt)
        line = prompt.split("After:\n")[1].splitlines()[0]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": f"<think>Hm.</think>{line}"}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def add_feedback(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()

        def add_feedback(tasks, *arguments, status=0):
            save_tasks(tmp_path / "in.jsonl", tasks)
            model = ["--model", "m", "--endpoint", f"http://127.0.0.1:{server.server_port}/v1", "--brief"]
            result = run_command("tasks", "add-feedback", "in.jsonl", *model, *arguments, cwd=tmp_path)
            assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
            return result.stderr, server.asked

        yield add_feedback
        server.shutdown()


def test_correct_feedback_describes_the_reference_and_wrong_feedback_a_change_that_fails(add_feedback, tmp_path):
    own = Feedback(text="Mine.", correct=True)
    two_ways = BUG.model_copy(update={"id": "two ways", "files": {"main.py": "def f(a):\n    return a + 2\n"}})
    tasks = [
        two_ways,
        two_ways.model_copy(update={"id": "has some", "feedback": (own,)}),
        BUG,
        BUG.model_copy(update={"id": "beyond"}),
    ]
    for _ in range(2):
        printed, asked = add_feedback(tasks, "--out", "out.jsonl", "--limit", 3)
        assert len(asked) == len(set(asked)) >= 3
    assert "2 correct, 2 wrong" in printed
    first, has_some, one_way, beyond = load_tasks(tmp_path / "out.jsonl")
    correct, wrong = first.feedback
    assert correct == Feedback(text="return a + a", correct=True, source="model:m")
    assert not wrong.correct and wrong.text in wrong.repair["main.py"] != first.files["main.py"]
    with LocalGrader() as grader:
        assert grade(grader, first, Patch.from_files(wrong.repair)).status == "failed"
    assert has_some.feedback[0] == own and [each.correct for each in has_some.feedback] == [True, False]
    assert [each.correct for each in one_way.feedback] == [True]  # Its only mutation is the repair.
    assert beyond == tasks[3]


@pytest.mark.parametrize(
    ("change", "arguments", "cause"),
    [
        ({}, [], "need --out"),
        ({}, ["--out", "in.jsonl"], "in.jsonl"),
        ({"reference": None}, ["--out", "out.jsonl"], "has no reference repair"),
        ({"files": RIGHT}, ["--out", "out.jsonl"], "is the same as its reference"),
    ],
)
def test_tasks_that_cannot_have_feedback_are_refused_before_any_request(change, arguments, cause, add_feedback):
    printed, asked = add_feedback([BUG.model_copy(update=change)], *arguments, status=2)
    assert cause in printed and not asked
