"""The OpenAI-compatible client, against a loopback server that answers as it is told to."""

import json
import math
import signal
import subprocess
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from repairgym.common.errors import InfrastructureError, InputError
from repairgym.envs import endpoint
from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import GenerationRequest, Turn
from repairgym.tasks.sources import save_tasks
from support import COMMAND, asserts_task, read_lines, run_command, wait_for


def choice(content, ending="stop"):
    return 200, json.dumps({"choices": [{"message": {"content": content}, "finish_reason": ending}]})


def refusal(message):
    return 400, json.dumps({"error": {"message": message}})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        status, body, *headers = self.server.answer(request)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(endpoint, "_PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as started:
        started.requests, started.url = [], f"http://127.0.0.1:{started.server_port}/v1"
        started.released = threading.Event()
        threading.Thread(target=started.serve_forever, args=(0.01,)).start()
        yield started
        started.released.set()
        started.shutdown()


def ask(server, *answers, count=1, **env):
    if answers:
        server.answer = lambda _: answers[min(len(server.requests), len(answers)) - 1]
    policy = endpoint.EndpointPolicy(server.url, "m", EnvConfig(**env), 1)
    return [turn for _, turn in policy.generate([GenerationRequest([{"role": "user", "content": "?"}], 0, 1)] * count)]


def test_a_reasoning_models_parameters_are_learnt_once(server):
    def answer(request):
        refused = next((name for name in ("max_tokens", "temperature") if name in request), None)
        return refusal(f"Unsupported parameter: '{refused}'") if refused else choice("yes")

    server.answer = answer
    assert ask(server, count=2, endpoint_parameters={"reasoning_effort": "low", "seed": None}) == [Turn("yes")] * 2
    assert len(server.requests) == 4
    assert server.requests[-1].keys() == {"model", "messages", "max_completion_tokens", "reasoning_effort"}


def test_a_users_own_parameter_is_never_dropped(server):
    with pytest.raises(InputError, match="Unsupported value"):
        ask(server, refusal("Unsupported value: 'temperature'"), endpoint_parameters={"temperature": 2})


SIGNED = {"id": "own", "type": "function", "function": {"name": "test", "arguments": "{}"}, "extra_content": {"a": "b"}}
REASONED = {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [SIGNED]}


def second_request(server, refuses_reasoning=False):
    def answer(request):
        if refuses_reasoning and any("reasoning_content" in each for each in request["messages"]):
            return refusal("property 'reasoning_content' is unsupported")
        usage = {"prompt_tokens": 9, "completion_tokens": 3}
        return 200, json.dumps({"choices": [{"message": REASONED | {"refusal": None}}], "usage": usage})

    server.answer, messages = answer, [{"role": "user", "content": "?"}]
    policy = endpoint.EndpointPolicy(server.url, "m", EnvConfig(agent={"tool_format": "hermes"}), 1)
    [(_, turn)] = policy.generate([GenerationRequest(messages, 0, 1)])
    assert turn.api_usage == (9, 3)
    messages += [{"role": "assistant", "content": turn.text}, {"role": "tool", "content": "Passed."}]
    list(policy.generate([GenerationRequest(messages, 0, 1, history=(turn,))]))
    return server.requests[-1]["messages"][1:]


def test_a_server_gets_its_reasoning_and_its_calls_ids_and_signatures_back(server):
    assert second_request(server) == [REASONED, {"role": "tool", "content": "Passed.", "tool_call_id": "own"}]


def test_a_server_that_refuses_its_own_reasoning_is_asked_without_it(server):
    reply, _ = second_request(server, refuses_reasoning=True)
    assert reply == {"role": "assistant", "content": None, "tool_calls": [SIGNED]}


def test_content_may_be_null_or_a_list_of_parts(server):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    empty, joined, cut = ask(server, choice(None), choice(parts), choice(None, "length"), count=3)
    assert (empty, joined, cut) == (Turn(""), Turn("ab"), Turn("", "length"))


@pytest.mark.parametrize(
    "failure",
    [
        (500, "{}"),
        (429, "{}"),
        (200, choice("half")[1][:30]),
        (200, '{"error": "busy"}'),
        choice(None, "error"),
        choice("ha", "abort"),
    ],
)
def test_a_servers_failure_is_retried_and_never_a_reply(server, failure):
    assert ask(server, failure, choice("yes")) == [Turn("yes")]
    with pytest.raises(InfrastructureError, match="failed 3 times"):
        ask(server, failure)


@pytest.mark.parametrize("header", [("Retry-After", "0.2"), ("Retry-After-Ms", "200"), ("Retry-After", "a date")])
def test_a_wait_that_the_server_asks_for_is_made_and_is_not_one_of_the_tries(server, header):
    times, date = [], math.ceil(time.time()) + 1
    refusals = [(429, "{}", header)] * 3
    if header[1] == "a date":
        refusals = [(503, "{}", ("Retry-After", formatdate(date, usegmt=True)))]
    server.answer = lambda _: times.append(time.time()) or (refusals.pop() if refusals else choice("yes"))
    assert ask(server) == [Turn("yes")]
    assert all(later - earlier >= 0.2 for earlier, later in pairwise(times))
    assert header[1] != "a date" or times[-1] >= date


@pytest.mark.parametrize(("value", "message"), [("86400", "asks us to wait 86400 s"), ("soon", "failed 3 times")])
def test_a_wait_that_is_too_long_or_unreadable_is_not_made(server, value, message):
    with pytest.raises(InfrastructureError, match=message):
        ask(server, (429, "{}", ("Retry-After", value)))


def test_a_hung_server_is_reported(server, monkeypatch, caplog):
    monkeypatch.setattr(endpoint, "_NOTICE_SECONDS", 0.1)
    monkeypatch.setattr(endpoint, "_REPLY_SECONDS", 1)
    server.answer = lambda _: server.released.wait() and choice("late")
    with pytest.raises(InfrastructureError, match="gave no reply within 1 s"):
        ask(server)
    assert "has answered nothing for" in caplog.text


@pytest.fixture
def evaluation(server, tmp_path):
    tasks = [asserts_task("x = 1\n", "assert x == 2") for _ in range(3)]
    named = (
        task.model_copy(update={"id": n, "description": n})
        for task, n in zip(tasks, ["LONG", "CUT", "OK"], strict=True)
    )
    save_tasks(tmp_path / "tasks.jsonl", named)
    return ["eval", "m", tmp_path / "tasks.jsonl", "--out", tmp_path / "out", "--endpoint", server.url]


@pytest.mark.slow
def test_a_long_prompt_fails_alone_and_replies_out_of_tokens_are_named(server, evaluation, tmp_path):
    answers = {"LONG": refusal("The maximum context length is 8"), "CUT": choice("<think>So", "length")}
    answers["OK"] = choice("```\nx = 2\n```")
    server.answer = lambda request: next(own for name, own in answers.items() if name in str(request["messages"]))
    for _ in range(2):
        result = run_command(*evaluation, "--parameter", "top_k=5")
        assert (result.returncode, "1 of 3 replies ran out of tokens" in result.stderr) == (0, True), result.stderr
    assert [request["top_k"] for request in server.requests] == [5] * 3
    messages = [row.get("message", "")[:20] for row in read_lines(tmp_path / "out/results.jsonl")]
    assert messages == ["the prompt is too lo", "it ran out of tokens", ""]
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["prompts_too_long"], summary["replies_out_of_tokens"]) == (1, 1)


@pytest.mark.slow
def test_one_ctrl_c_ends_the_wait_for_a_hung_server(server, evaluation):
    server.answer = lambda _: server.released.wait() and choice("late")
    with subprocess.Popen([*COMMAND, *map(str, evaluation)]) as process:
        wait_for(lambda: len(server.requests) == 3, 120)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
