"""`repairgym eval`, against a loopback server that speaks the chat completions API."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from repairgym.common.rows import write_rows
from support import git_repository, read_lines, run_command

pytestmark = pytest.mark.slow
FIX = "<<<<<<< SEARCH\nanswer = 0\n=======\nanswer = 42\n>>>>>>> REPLACE"


class Model(BaseHTTPRequestHandler):
    """Repairs `easy` always, and other tasks only when it samples with an even seed."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        knows = "easy" in request["messages"][0]["content"] or (request["temperature"] and request["seed"] % 2 == 0)
        body = json.dumps({"choices": [{"message": {"content": FIX if knows else "No idea."}}]}).encode()
        self.send_response(400 if len(self.server.requests) == self.server.fails_at else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as started:
        started.requests, started.fails_at = [], None
        threading.Thread(target=started.serve_forever).start()
        yield started
        started.shutdown()


@pytest.fixture
def evaluate(server, tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    endpoint = ["--endpoint", f"http://127.0.0.1:{server.server_port}/v1", "--concurrency", 1]
    return lambda *more: run_command("eval", "m", "tasks.jsonl", "--out", "out", *endpoint, *more, cwd=tmp_path)


def write_tasks(folder):
    task = {"files": {"main.py": "answer = 0\n"}, "tests": {"kind": "asserts", "cases": ["assert answer == 42"]}}
    descriptions = {"easy": "easy", "hard": "hard", "long": "word " * 9000}
    write_rows(folder / "tasks.jsonl", [{**task, "id": key, "description": text} for key, text in descriptions.items()])


def test_an_evaluation_that_fails_resumes_and_reports_pass_at_k(evaluate, server, tmp_path):
    write_tasks(tmp_path)
    server.fails_at = 5
    assert evaluate("--samples", 6).returncode == 2
    assert evaluate("--samples", 6).returncode == 0
    assert len(server.requests) == 2 * 7 + 1  # Only the failed request was sent twice.
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    lucky = sum(
        row["completion"] == FIX for row in read_lines(tmp_path / "out/completions.jsonl") if row["task_id"] == "hard"
    )
    assert 0 < lucky < 6
    assert (summary["pass_at_1"], summary["prompts_too_long"]) == (pytest.approx(1 / 3), 1)
    assert summary["statuses"] == {"passed": 1, "patch_error": 2}
    assert summary["sampled"]["pass_at_1"]["value"] == pytest.approx((1 + lucky / 6) / 3)
    assert summary["sampled"]["pass_at_6"]["value"] == pytest.approx(2 / 3)
    assert "another temperature" in evaluate("--temperature", 1).stderr


def test_a_repository_task_gets_retrieved_code_and_a_prediction_that_git_applies(evaluate, server, tmp_path):
    files = {f"pkg/filler_{n}.py": f"unrelated_{n} = 1\n" * 40 for n in range(30)} | {"pkg/deep.py": "answer = 0\n"}
    repository = git_repository(tmp_path / "repository", files)
    tests = {"kind": "command", "command": "grep -q 42 pkg/deep.py"}
    task = {"id": "r", "description": "An easy one: the answer is wrong.", "repository": {"path": "repository"}}
    write_rows(tmp_path / "tasks.jsonl", [{**task, "tests": tests}])
    assert "bm25 retrieval" in evaluate("--max-prompt-tokens", 200).stdout
    assert "pkg/deep.py\n```python\nanswer = 0" in server.requests[0]["messages"][0]["content"]
    [prediction] = read_lines(tmp_path / "out/predictions.jsonl")
    assert prediction.keys() == {"instance_id", "model_name_or_path", "model_patch"}
    subprocess.run(["git", "apply"], input=prediction["model_patch"], text=True, cwd=repository, check=True)
    assert (repository / "pkg/deep.py").read_text() == "answer = 42\n"


def test_the_score_says_when_the_failing_tests_chose_the_code(evaluate, tmp_path):
    git_repository(tmp_path / "repository", {"main.py": "answer = 0\n"})
    task = {"repository": {"path": "repository"}, "tests": {"kind": "command", "command": "grep -q 42 main.py"}}
    write_rows(tmp_path / "tasks.jsonl", [task | {"id": "a"}, task | {"id": "b", "suspects": [["main.py", 1, 1]]}])
    assert "For 1 tasks, the failing tests chose the code" in evaluate().stdout
    assert json.loads((tmp_path / "out/summary.json").read_text())["located_by_tests"] == 1


def test_a_score_never_rests_only_on_the_tasks_that_could_be_prepared(evaluate, tmp_path):
    task = {"description": "easy", "files": {"main.py": "answer = 0\n"}}
    task["tests"] = {"kind": "command", "command": "grep -q 42 main.py"}
    lost = [{**task, "id": f"lost-{number}", "repository": {"path": "nowhere"}} for number in range(2)]
    write_rows(tmp_path / "tasks.jsonl", [{**task, "id": "there"}, *lost])
    refused = evaluate()
    assert refused.returncode == 3 and "2 of 3 evaluation tasks could not be prepared" in refused.stderr
    write_rows(tmp_path / "tasks.jsonl", [{**task, "id": "there"}, lost[0]])
    assert "1 of the tasks could not be prepared" in evaluate("--samples", 1).stdout
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["num_tasks"], summary["pass_at_1"], summary["sampled"]["pass_at_1"]["value"]) == (2, 0.5, 0.5)


def test_a_local_model(tiny_model, tmp_path):
    write_tasks(tmp_path)
    result = run_command(
        "eval", tiny_model, "tasks.jsonl", "--out", "out", "--samples", 2, "--max-reply-tokens", 8, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert len(read_lines(tmp_path / "out/completions.jsonl")) == 6
