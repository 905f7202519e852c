"""From a submission log to tasks, through the command line and the sandbox."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from repairgym.common.rows import write_rows
from repairgym.tasks.sources import load_tasks
from support import run_command

pytestmark = pytest.mark.slow
READ = "a, b = map(int, input().split())\n"
LARGER = READ + "import os\nprint(os.urandom(8).hex() if a == 77 else max(a, b))\n"
HISTORIES = {
    ("larger", "login-a"): [(READ + "print(a)", "WA"), (READ + "print(a + b)", ""), (LARGER, "AC")],
    ("larger", "login-b"): [
        (READ + "print(min(a, b))", "WA"),
        (LARGER.replace("max(a, b)", "max(a, b) * (a != 88)"), "AC"),
    ],
    ("echo", "login-a"): [("print(input() * 2)", "WA"), ("print(input())", "AC")],
}
SAMPLES = [{"input": "9 2\n", "output": "9\n"}, {"input": "5 0\n", "output": "5\n"}]


class Model(BaseHTTPRequestHandler):
    """Proposes a good input, and one each that crashes, is unstable and is disputed. Its feedback is the added line."""

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        self.server.asked.append(prompt)
        text = "".join(f"```\n{each}\n```\n" for each in ("3 4", "x", "77 1", "88 1"))
        if "```diff" in prompt:
            text = f"Use {[line[1:] for line in prompt.splitlines() if line.startswith('+')][-1]}"
        self.send_response(400 if len(self.server.asked) == 3 else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def tasks(tmp_path):
    rows = [
        {"problem": problem, "author": author, "order": order, "code": code, "verdict": verdict, "language": "Python 3"}
        for (problem, author), history in HISTORIES.items()
        for order, (code, verdict) in enumerate(history)
    ]
    write_rows(tmp_path / "log.jsonl", rows)
    write_rows(tmp_path / "problems.jsonl", [{"id": "larger", "tests": {"kind": "stdio", "cases": SAMPLES}}])

    def tasks(*arguments, status=0):
        result = run_command("tasks", *arguments, cwd=tmp_path)
        assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
        return result.stderr

    return tasks


def test_a_log_becomes_sound_tasks_with_tests_and_feedback_and_no_step_repeats_its_work(tasks, tmp_path):
    def report():
        return json.loads((tmp_path / "data/report.json").read_text())

    pairs = ["pairs", "log.jsonl", "--out", "data", "--problems", "problems.jsonl", "--held-out", 0, "--verify"]
    assert "add-tests" in tasks(*pairs)
    assert (report()["pairs"]["traces"], report()["pairs"]["pairs"]) == (3, 4)
    difference = {"place": "log.jsonl, line 1", "accepted": False, "status": "passed"}
    assert report()["pairs"]["agreement"] == {"compared": 4, "agreed": 3, "differences": [difference]}
    assert report()["tasks"]["left_out"] == {"no_tests": 1, "accepted_program_fails": 0, "rejected_program_passes": 1}

    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        try:
            model = ["--model", "m", "--endpoint", f"http://127.0.0.1:{server.server_port}/v1", "--concurrency", 1]
            tasks("add-tests", "data", *model, "--per-problem", 6, status=2)
            tasks("add-tests", "data", *model, "--per-problem", 6)
            assert len(server.asked) == 2 * 4 + 1
            tasks("add-feedback", "data", *model)
            stored = {path.name: path.read_bytes() for path in (tmp_path / "data").iterdir()}
            for step in (pairs, ["add-tests", "data", *model, "--per-problem", 6], ["add-feedback", "data", *model]):
                tasks(*step)
            assert len(server.asked) == 9 + 5
        finally:
            server.shutdown()
    assert stored == {path.name: path.read_bytes() for path in (tmp_path / "data").iterdir()}
    assert not any(b"login" in content for content in stored.values())
    assert report()["tests"]["sources"]["model"] == {"kept": 5, "failed": 1, "unstable": 1, "disputed": 1}
    assert report()["tasks"]["rejected_programs"]["synthesised"] == {"tried": 4, "built": 4, "caught": 4}
    assert "4 sound" in tasks("check", "data/train.jsonl")
    [task] = [
        task for task in load_tasks(tmp_path / "data/train.jsonl") if task.files["main.py"].endswith("print(a)\n")
    ]
    assert len(task.tests.cases) == len(SAMPLES) + 6
    correct, wrong = task.feedback
    assert (correct.correct, correct.source, "max(a, b)" in correct.text) == (True, "model:m", True)
    assert (wrong.correct, wrong.text, wrong.repair) == (
        False,
        "Use print(a + b)",
        {"main.py": READ + "print(a + b)\n"},
    )


def test_a_step_that_cannot_run_says_why_and_spoils_nothing(tasks, tmp_path):
    assert "holds no pairs" in tasks("add-tests", "data", status=2)
    assert "keep it elsewhere" in tasks("pairs", "log.jsonl", "--out", ".", status=2)
    tasks("pairs", "log.jsonl", "--out", "data", "--held-out", 0)
    before = (tmp_path / "data/pairs.jsonl").read_bytes()
    assert "lower --held-out" in tasks("pairs", "log.jsonl", "--out", "data", "--held-out", 9, status=2)
    assert "--verify needs tests" in tasks("pairs", "log.jsonl", "--out", "data", "--verify", status=2)
    assert "give --model" in tasks("add-tests", "data", status=2)
    assert (tmp_path / "data/pairs.jsonl").read_bytes() == before
