"""`repairgym serve`, over HTTP, with real pools behind it."""

import base64
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from network import HUB, answers, http, network

from repairgym.rewards.trainers import compute_score, trl_reward
from repairgym.tasks.replies.fences import fence
from repairgym.tasks.sources import load_tasks
from support import COMMAND, random_reward_model, stdio_task, wait_for

pytestmark = pytest.mark.service
URL, SECRET = f"http://{HUB}:8000", "a-secret"
ADD = stdio_task("print(int(input()) - 1)\n", ("1\n", "2\n"), ("0\n", "1\n")).model_dump(mode="json")
FIXED = "print(int(input()) + 1)\n"
MANY_TESTS = "import pytest\n@pytest.mark.parametrize('n', range(300))\ndef test(n): pass"
HALF = "print(2)\n"


@pytest.fixture(scope="module")
def hub(tiny_model, tmp_path_factory):
    with network(0, REPAIRGYM_TOKEN=SECRET) as [hub]:
        options = ["--host", HUB, "--tasks", "builtin:micro:5", "--model", tiny_model, "--editor", tiny_model]
        options += ["--feedback-model", tiny_model]
        for kind in ("sequence_reward", "line_reward"):
            options += [f"--{kind.replace('_', '-')}", random_reward_model(tiny_model, hub.home / kind, kind)]
        settings = ["executor.slots=2", "max_requests=8", "queue_seconds=2", "max_body_mb=1", "max_reply_tokens=8"]
        settings += ["max_sessions=2", "session_idle_seconds=8", "session.max_seconds=3"]
        server = hub.start(
            *COMMAND, "serve", *options, *settings, "limits.memory_mb=256", "max_prompt_tokens=600", "upload_seconds=5"
        )
        wait_for(lambda: server.poll() is not None or answers(f"{URL}/v1/ping"), 400)
        assert server.poll() is None
        yield hub
        server.send_signal(signal.SIGTERM)
        assert server.wait(90) == 0
        wait_for(lambda: not (hub.find("raylet/raylet") or hub.find("Actor") or hub.find("bwrap")), 60)


@pytest.fixture
def post(hub):
    def post(route, status=200, token=SECRET, **body):
        reply = http().post(URL + route, json=body, headers={"Authorization": f"Bearer {token}"}, timeout=120)
        assert status in (None, reply.status_code), reply.text
        return reply.json() if status else reply.status_code

    return post


def test_repairs_are_graded_in_every_form(post):
    assert post("/v1/grade", task=ADD, files={"main.py": FIXED})["status"] == "passed"
    row = post("/v1/grade", task=ADD, completion=fence(HALF, "python"))
    assert (row["status"], row["passed"], row["total"]) == ("failed", 1, 2)
    row = post("/v1/grade?detail=status", task=ADD, files={"main.py": "print(1)\n"})
    assert ([test["status"] for test in row["tests"]], row["credit"]) == (["failed", "not_run"], 0)
    assert (
        post("/v1/grade", task=ADD, patch="--- a/other.py\n+++ b/other.py\n@@ -1 +1 @@\n-a\n+b\n")["status"]
        == "patch_error"
    )
    task = load_tasks("builtin:micro:5")[3]
    assert post("/v1/grade", task_id=task.id, files=task.reference)["status"] == "passed"
    assert "/v1/coffee-eval" in http().get(f"{URL}/openapi.json").json()["paths"]


def test_a_session_keeps_its_files_within_the_servers_bounds(post):
    def request(method, route):
        return http().request(method, URL + route, headers={"Authorization": f"Bearer {SECRET}"}, timeout=60)

    post("/v1/sessions", 401, token="wrong", task=ADD)
    post("/v1/sessions", 422, task=ADD | {"image": "debian"})
    first, second = (f"/v1/sessions/{post('/v1/sessions', task=ADD)['session']}" for _ in range(2))
    assert "all 2 sessions" in post("/v1/sessions", 504, task=ADD)["detail"]
    post(f"{first}/run", command="cat > main.py", stdin=FIXED)
    assert post(f"{second}/run", command="echo 1 | python3 main.py")["output"] == "0\n"
    post(f"{first}/run", 422, command="true", seconds=61)
    stopped = post(f"{first}/run", command="sleep 9")
    assert (stopped["exit_code"], stopped["limit"], stopped["spent"]) == (None, "timeout", "max_seconds")
    post(f"{first}/run", 409, command="true")
    assert post("/v1/grade", task=ADD, **request("GET", f"{first}/diff").json())["status"] == "passed"
    assert request("DELETE", first).status_code == 200
    post(f"{first}/run", 404, command="true")
    post("/v1/sessions", task=ADD)
    wait_for(lambda: post("/v1/sessions", None, task=ADD) == 200, 30)  # The second has expired.
    post(f"{second}/run", 404, command="true")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"task": ADD | {"image": "debian"}}, "no `repository` or `image`"),
        (
            {"task": ADD | {"repository": {"path": "."}, "tests": {"kind": "command", "command": "true"}}},
            "no `repository`",
        ),
        ({"task": ADD | {"limits": {"memory_mb": 512}}}, "limits.memory_mb: the server allows at most 256"),
        ({"task": ADD | {"limits": {"wall_seconds": 600}}}, "limits.wall_seconds"),
        ({"task": ADD | {"tests": {"kind": "asserts", "cases": ["1"] * 257}}}, "at most 256"),
        ({"task": ADD | {"files": {"../x.py": ""}}}, "not inside"),
        ({"task_id": "micro/33"}, "did you mean 'micro/3'"),
        ({"task_id": "\ud800"}, "task_id"),
        ({}, "exactly one of `task` and `task_id`"),
    ],
)
def test_a_request_stays_within_the_servers_bounds(post, body, message):
    assert message in post("/v1/grade", 422, **body, patch="")["detail"]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ({"kind": "pytest", "patch": "--- a/gone.py\n+++ b/gone.py\n@@ -1 +1 @@\n-a\n+b\n"}, "patch does not apply"),
        ({"kind": "command", "command": "true", "log_parser": "absent"}, "no parser called absent"),
        ({"kind": "asserts", "cases": ["'\ud800'"]}, "half of a surrogate pair"),
        ({"kind": "pytest", "files": {"test_a.py": MANY_TESTS}}, "more than 256 tests"),
    ],
)
def test_a_task_that_can_never_run_is_not_worth_another_try(post, tests, message):
    assert message in post("/v1/grade", 422, task=ADD | {"tests": tests}, files={"main.py": FIXED})["detail"]


def test_an_upload_that_stalls_times_out(hub):
    head = f"POST /v1/grade HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {SECRET}\r\nContent-Length: 9\r\n\r\n{{"
    code = (
        f"import socket; s = socket.create_connection(({HUB!r}, 8000), 60); s.send({head.encode()}); print(s.recv(99))"
    )
    assert "HTTP/1.1 408" in hub.run(sys.executable, "-c", code)


def test_the_servers_limits_hold_where_a_request_names_none(post):
    assert (
        post("/v1/grade", task=ADD, files={"main.py": "x = bytearray(600 << 20)\n" + FIXED})["status"]
        == "out_of_memory"
    )


def test_a_token_is_needed_and_may_be_in_the_url(hub, post):
    post("/run_code", 401, token="wrong", code="", language="python")
    assert http().post(f"{URL}/run_code", json={}).status_code == 401
    reply = http().post(f"http://verl:{SECRET}@{HUB}:8000/run_code", json={"code": "", "language": "python"})
    assert reply.json()["status"] == "Success"
    said = hub.repairgym("serve", "--host", HUB, status=2, env=hub.env | {"REPAIRGYM_TOKEN": ""})
    assert "needs a token" in said
    assert "cannot listen" in hub.repairgym("serve", "--host", HUB, status=2)


def test_a_large_body_is_refused_with_or_without_a_length(post):
    post("/run_code", 413, code="#" * (2 << 20), language="python")
    headers = {"Authorization": f"Bearer {SECRET}", "Content-Type": "application/json"}
    assert http().post(f"{URL}/run_code", data=iter([b" " * (1 << 19)] * 3), headers=headers).status_code == 413


def test_run_code_speaks_sandbox_fusion(post):
    def run(code, language="python", **more):
        return post("/run_code", code=code, language=language, **more)

    files = {"in.bin": base64.b64encode(b"\xff\x00").decode()}
    code = "print(input()); open('out', 'wb').write(open('in.bin', 'rb').read())"
    reply = run(code, stdin="hi\n", files=files, fetch_files=["out", "absent"], memory_limit_MB=-1)
    assert (reply["status"], reply["run_result"]["stdout"], reply["files"]) == (
        "Success",
        "hi\n",
        {"out": files["in.bin"]},
    )
    for code, cause in (("1 / 0", "ZeroDivisionError"), ("def", "SyntaxError")):
        result = run(code)["run_result"]
        assert (result["status"], result["return_code"]) == ("Finished", 1)
        assert cause in result["stderr"]
    assert run("while True: pass", run_timeout=0.3)["run_result"]["status"] == "TimeLimitExceeded"
    assert run("x = bytearray(600 << 20)", memory_limit_MB=4096)["status"] == "Failed"
    assert "secret" not in run("import os; print(os.environ)")["run_result"]["stdout"]
    broken = run("int main() { return x; }", "cpp")
    assert (broken["status"], broken["compile_result"]["return_code"], broken["run_result"]) == ("Failed", 1, None)
    assert run("int main() { return 3; }", "c")["run_result"]["return_code"] == 3
    assert run("console.log(1 + 1)", "nodejs")["run_result"]["stdout"] == "2\n"
    java = "public class Main { public static void main(String[] a) { System.out.println(7); } }"
    assert run(java, "java")["run_result"]["stdout"] == "7\n"


def test_openrlhf_gets_the_reply_graded_and_not_the_prompt(post):
    prompt = f"<|im_start|>user\n{fence(FIXED, 'python')}<|im_end|>\n<|im_start|>assistant\n"
    replies = [fence(FIXED, "python"), fence(HALF, "python"), "No idea."]
    queries = [f"<pad>{prompt}{reply.strip()}<|im_end|><pad>" for reply in replies]
    reply = post("/get_reward", query=queries, prompts=[prompt] * 3, labels=[json.dumps(ADD)] * 3)
    assert (reply["rewards"], reply["scores"]) == ([1, 0.5, 0], [1, 0, 0])
    assert post("/get_reward", query=[], prompts=[], labels=[])["rewards"] == []


def test_models_score_repair_and_give_feedback(post):
    scores = post("/v1/score", task=ADD, files={"main.py": FIXED})
    assert scores["sequence"] != post("/v1/score", task=ADD, files={"main.py": HALF})["sequence"]
    assert FIXED.strip() in scores["spans"][0]["diff"]
    repairs = post("/v1/repair", task=ADD, samples=3, temperature=1)["repairs"]
    assert len({repair["completion"] for repair in repairs}) == 3
    assert {repair["status"] for repair in repairs} == {"patch_error"}  # The model's weights are random.
    assert len(post("/v1/feedback", task=ADD, samples=2, temperature=1)["feedback"]) == 2
    judged = post("/v1/coffee-eval", task=ADD, feedback="Add one.")
    assert (judged["score"], len(judged["edits"])) == (0, 1)
    assert "max_prompt_tokens is 600" in post("/v1/repair", 422, task=ADD | {"description": "word " * 900})["detail"]


def test_overload_is_answered_with_504_and_a_dead_executor_with_a_retry(hub, post):
    def sleep(_):
        return post("/run_code", None, code="import time; time.sleep(3)", language="python")

    with ThreadPoolExecutor(16) as threads:
        statuses = list(threads.map(sleep, range(16)))
    assert set(statuses) == {200, 504}
    hub.find("ray::ExecutorActor")[0].kill()
    url = URL.replace("//", f"//user:{SECRET}@")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        assert compute_score("", fence(HALF, "python"), json.dumps(ADD), url=url) == {"score": 0.5, "acc": 0}
        assert trl_reward(url=url)(completions=["No idea."], task=["micro/0"]) == [0]


def test_the_services_pool_can_be_resized(hub):
    assert "serve has 2 executors" in hub.repairgym("scale", "executors", 2)
