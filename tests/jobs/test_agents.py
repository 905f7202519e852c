"""Agents through the command line: `eval`, `train` and the report's data, and mini-swe-agent in our sessions."""

import asyncio
import json
import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from fastapi import FastAPI
from fastapi.testclient import TestClient

from repairgym.actors import Demonstration, GroupRequest
from repairgym.actors.episodes.worker import EpisodeWorker
from repairgym.actors.scorer.worker import Scorer
from repairgym.envs import EnvConfig, repair_env
from repairgym.envs.prompts.chat import Chat
from repairgym.jobs.api.backend import Backend
from repairgym.jobs.api.config import ServiceConfig
from repairgym.jobs.api.routes import own_routes
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.report.readers.sources import read_runs
from repairgym.jobs.store import trained_env
from repairgym.jobs.trajectories.reading import read_trajectories
from repairgym.jobs.trajectories.replies import replies_of
from repairgym.sandbox import SandboxConfig
from repairgym.tasks import Task, load_tasks, read_diff, save_tasks
from support import ONE_THREAD, read_lines, run_command, wait_for

pytestmark = pytest.mark.slow
MANUAL = (Path(__file__).parents[2] / "docs/agents.md").read_text()
FILES = {"main.py": "from a import a\nfrom b import b\n", "a.py": "a = 0\n", "b.py": "b = 0\n"}
REFERENCE = {"a.py": "a = 1\n", "b.py": "b = 2\n"}
TESTS = {"kind": "asserts", "cases": ["assert a == 1", "assert b == 2"]}
COMMANDS = ["echo a = 1 > a.py", "echo b = 2 > b.py"]
SFT = {"kind": "sft", "steps": 1}
OWN_AGENT = """
import json, re, urllib.request

def solve(session, url):
    messages = [{"role": "user", "content": f"Mine: {session.task.description}"}]
    while True:
        body, headers = json.dumps({"model": "m", "messages": messages}).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{url}/chat/completions", body, headers)) as response:
            reply = json.load(response)["choices"][0]["message"]["content"]
        if not (found := re.fullmatch("<shell>(.*)</shell>", reply)):
            return
        result = session.run(found[1]).describe()
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
"""


def is_helpful(feedback):
    return len(feedback.strip()) % 2 == 1


class Model(BaseHTTPRequestHandler):
    """Repairs the task `easy` in two turns and submits. With any other task, it lists the files for ever.

    As `listener`, it runs the tests, and then repairs any task if the feedback is helpful. `tester` needs none.
    """

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        command = [*COMMANDS, ""][turn] if "easy" in str(request["messages"]) else "ls"
        name, arguments = ("shell", {"command": command}) if command else ("submit", {})
        if request["model"] == "listener":
            feedback = request["messages"][-1]["content"].partition("Feedback: ")[2]
            name, command = ("test", "shell", "submit")[turn], "; ".join(COMMANDS) * is_helpful(feedback)
        if request["model"] == "tester":
            name, command = ("test", "shell", "submit")[turn], ("", "; ".join(COMMANDS), "")[turn]
        call = {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        native, text = {"content": None, "tool_calls": [call]}, {"content": f"<{name}>{command}</{name}>"}
        native["reasoning_content"] = f"Thought {turn}."
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": native if "tools" in request else text}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as started:
        started.requests, started.url = [], f"http://127.0.0.1:{started.server_port}/v1"
        threading.Thread(target=started.serve_forever).start()
        yield started
        started.shutdown()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    for file, names in {"tasks.jsonl": ["easy", "hard", "recorded"], "held.jsonl": ["held"]}.items():
        tasks = [Task(id=name, description=name, files=FILES, reference=REFERENCE, tests=TESTS) for name in names]
        save_tasks(tmp_path / file, tasks)
    return tmp_path


@pytest.fixture
def trajectory(project, monkeypatch):
    """What mini-swe-agent saves after it has run, with the manual's settings and a scripted model."""
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(project / "settings"))
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments import get_environment
    from minisweagent.models.test_models import DeterministicModel, make_output

    settings = yaml.safe_load(re.search(r"```yaml\n(environment:.*?)```", MANUAL, re.S)[1])["environment"]
    environment = get_environment(settings | {"task_id": "recorded"})
    commands = [*COMMANDS, "git diff --stat", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
    model = DeterministicModel(outputs=[make_output("Next.", [{"command": each}], cost=0) for each in commands])
    path = project / "trajectories/recorded/recorded.traj.json"
    DefaultAgent(model, environment, system_template="Repair.", instance_template="{{task}}", output_path=path).run(
        "Go"
    )
    environment.cleanup()
    return path


def test_mini_swe_agent_submits_the_diff_of_a_session(trajectory):
    saved = json.loads(trajectory.read_text())
    assert "2 files changed" in saved["messages"][-3]["content"]
    assert saved["info"]["exit_status"] == "Submitted"
    assert re.findall(r"(?m)^\+(\w.*)", saved["info"]["submission"]) == ["a = 1", "b = 2"]


def test_an_endpoint_is_evaluated_with_its_own_tool_calls(project, server):
    options = ["--endpoint", server.url, "--tool-format", "hermes", "--max-turns", 4, "--out", "out"]
    result = run_command("eval", "m", "tasks.jsonl", *options)
    assert result.returncode == 0, result.stderr
    assert json.loads((project / "out/summary.json").read_text())["pass_at_1"] == pytest.approx(1 / 3)
    *_, call, answer = next(
        each["messages"] for each in server.requests if "main.py" in each["messages"][-1]["content"]
    )
    assert (answer["role"], answer["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])
    [run] = read_runs(["out"], 10).values()
    episodes = {sample.task_id: (sample.status, sample.ending, len(sample.turns)) for sample in run.samples}
    assert (episodes["easy"], episodes["hard"][1:]) == (("passed", "done", 3), ("max_turns", 4))
    [easy] = (each.trajectory for each in read_trajectories(project / "out") if each.task_id == "easy")
    steps = [(step.reasoning_content, step.tool_calls[0].function_name) for step in easy.replies]
    assert steps == [("Thought 0.", "shell"), ("Thought 1.", "shell"), ("Thought 2.", "submit")]
    assert easy.agent.tool_definitions == server.requests[0]["tools"]


def test_an_external_agents_evaluation_becomes_sft_data_with_its_own_prompts(project, server, tiny_model, monkeypatch):
    (project / "own_prompts.py").write_text(OWN_AGENT)
    monkeypatch.syspath_prepend(project)
    options = ["--endpoint", server.url, "--external-agent", "own_prompts:solve", "--max-turns", 4, "--out", "out"]
    assert run_command("eval", "m", "tasks.jsonl", *options).returncode == 0
    result = run_command("trajectories", "out", "--out", "sft.jsonl")
    assert result.stdout.startswith("Wrote 1 of 3 episodes to sft.jsonl"), result.stderr
    assert "2 left out because it did not pass" in result.stdout
    [found] = read_trajectories(project / "sft.jsonl")
    assert found.trajectory.steps[0].message == "Mine: easy"

    config = EnvConfig(agent={"external": "own_prompts:solve"})
    env, chat, task = repair_env(config), Chat(str(tiny_model), config), load_tasks("tasks.jsonl")[0]
    with closing(EpisodeWorker(SandboxConfig())) as worker:
        status, transcript = worker.rehearse(task, env, replies_of(found.trajectory, config.agent))
    assert status == "passed"
    [experience] = Scorer().tokenize([Demonstration(task, "", transcript=transcript)], env, lambda: chat)
    assert tuple(experience.prompt_ids) == chat.prompt_ids([{"role": "user", "content": "Mine: easy"}])
    [own] = experience.trajectories
    replies = [*(f"<shell>{command}</shell>" for command in COMMANDS), "<submit></submit>"]
    assert own.token_ids[own.is_action].tolist() == [token for each in replies for token in chat.reply_ids(each)]


@pytest.mark.parametrize("stage", [SFT, {"kind": "demonstrations", "file": "a", "references": True}])
def test_an_external_agent_imitates_episodes_but_no_references(stage):
    recipe = {
        "model": "m",
        "run_dir": "run",
        "tasks": {"train": "tasks.jsonl"},
        "env": {"agent": {"external": "own_prompts:solve"}},
    }
    Recipe.model_validate(recipe | {"stages": [{"kind": "demonstrations", "file": "a"}, SFT]})
    with pytest.raises(ValueError, match="cannot imitate the tasks' references"):
        Recipe.model_validate(recipe | {"stages": [stage, SFT | {"name": "last"}]})


def test_an_agent_imitates_three_sources_and_is_then_trained_on_its_own_episodes(
    project, server, trajectory, tiny_model
):
    sources = {"file": "trajectories", "teacher": {"endpoint": server.url, "model": "m"}, "references": True}
    recipe = {
        "model": str(tiny_model),
        "run_dir": "run",
        "tasks": {"train": "tasks.jsonl", "held_out": "held.jsonl"},
        "env": {"agent": {}, "template": "{{ description }}", "max_turns": 6, "max_reply_tokens": 64},
        "cluster": {"dashboard": False},
        "rollout": {"backend": "transformers", **ONE_THREAD},
        "learner": ONE_THREAD,
        "stages": [
            {"kind": "demonstrations", **sources},
            {"kind": "sft", "steps": 40, "batch_tasks": 3, "lr": 5e-3},
            {"kind": "grpo", "steps": 2, "batch_tasks": 2, "group_size": 4},
        ],
    }
    (project / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = run_command("train", "recipe.yaml")
    assert result.returncode == 0, result.stderr
    found = json.loads((project / "run/stages/demonstrations/result.json").read_text())["sources"]
    counts = {name: (source["offered"], source["kept"]) for name, source in found.items()}
    assert counts == {"file": (1, 1), "teacher": (3, 1), "references": (1, 1)}
    steps = [row for row in read_lines(project / "run/metrics.jsonl") if row["stage"] == "grpo"]
    assert len(steps) == 2
    assert all(row["turns"] > 1 and row["logprob_gap"] < 1e-3 and row["rollout_seconds"] > 0 for row in steps)
    trained = trained_env("run/model")
    assert (trained.agent.tool_format, trained.max_turns, trained.max_reply_tokens) == ("text", 6, 64)
    [run] = read_runs(["run"], 100).values()
    assert all(sample.turns and sample.ending for sample in run.samples if sample.stage == "grpo")
    assert {sample.source for sample in run.samples if sample.stage == "grpo"} == {"training", "held-out"}


@pytest.mark.long
def test_reward_models_learn_from_an_agents_diffs_and_credit_goes_to_the_turns_that_edited(project, tiny_model):
    ranking = {"steps": 2, "batch_tasks": 2, "regression": 1}
    learned = {"kind": "learned", "sequence": "sequence_reward", "line": "line_reward"}
    recipe = {
        "model": str(tiny_model),
        "run_dir": "run",
        "tasks": {"train": "tasks.jsonl", "held_out": "held.jsonl"},
        "env": {"agent": {"tools": ["edit", "submit"]}, "template": "Go.", "max_turns": 4, "max_reply_tokens": 64},
        "cluster": {"dashboard": False},
        "rollout": {"backend": "transformers", **ONE_THREAD},
        "learner": ONE_THREAD,
        "stages": [
            {"kind": "sft", "steps": 120, "batch_tasks": 1, "lr": 5e-3},
            {"kind": "samples", "group_size": 6, "temperature": 0.7},
            {"kind": "sequence_reward", **ranking},
            {"kind": "line_reward", **ranking},
            {"kind": "ppo", "steps": 1, "batch_tasks": 3, "group_size": 4, "temperature": 0.3, "rewards": [learned]},
        ],
    }
    (project / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = run_command("train", "recipe.yaml")
    assert result.returncode == 0, result.stderr
    samples = [row for row in read_lines(project / "run/samples.jsonl") if row["completion"].count("\n@@") == 2]
    assert samples
    for row in samples:
        turns = [message["content"] for message in row["transcript"] if message["role"] == "assistant"]
        rewards = [reward for reward, _ in row["turn_credits"]]
        assert [reward != 0 for reward in rewards] == ["<edit>" in turn for turn in turns]
        assert sum(rewards) == pytest.approx(row["rewards"]["learned"])


@pytest.mark.long
def test_a_feedback_model_is_trained_on_what_an_agent_then_achieves_and_speaks_in_eval(project, server, tiny_model):
    recipe = {
        "model": str(tiny_model),
        "run_dir": "run",
        "tasks": {"train": "tasks.jsonl", "held_out": "held.jsonl"},
        "env": {"max_reply_tokens": 6},
        "editor": {"endpoint": server.url, "model": "listener", "env": {"agent": {}}},
        "cluster": {"dashboard": False},
        "rollout": {"backend": "transformers", **ONE_THREAD},
        "learner": ONE_THREAD,
        "stages": [{"kind": "grpo", "steps": 2, "batch_tasks": 2, "group_size": 4}],
    }
    (project / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = run_command("train", "recipe.yaml")
    assert result.returncode == 0, result.stderr
    samples = read_lines(project / "run/samples.jsonl")
    assert {(is_helpful(row["completion"]), row["rewards"]["execution"]) for row in samples} == {(True, 1), (False, 0)}
    assert all(row["logprob_gap"] < 1e-3 for row in read_lines(project / "run/metrics.jsonl"))

    options = ["--endpoint", server.url, "--agent", "--feedback", f"adviser@{server.url}", "--out", "out"]
    result = run_command("eval", "listener", "held.jsonl", *options)
    assert result.returncode == 0, result.stderr
    [episode], [verdict] = (read_lines(project / "out" / name) for name in ("completions.jsonl", "results.jsonl"))
    assert episode["transcript"][1]["content"].endswith("Feedback: <shell>ls</shell>")
    assert verdict["status"] == "passed"


@pytest.mark.long
def test_an_agent_is_trained_while_a_frozen_model_advises_it(project, server, tiny_model):
    recipe = {
        "model": str(tiny_model),
        "run_dir": "run",
        "tasks": {"train": "tasks.jsonl", "held_out": "held.jsonl"},
        "env": {"agent": {"tools": ["test", "shell", "submit"]}, "template": "Go.", "max_turns": 4},
        "adviser": {"endpoint": server.url, "model": "adviser"},
        "cluster": {"dashboard": False},
        "rollout": {"backend": "transformers", **ONE_THREAD},
        "learner": ONE_THREAD,
        "stages": [
            {"kind": "demonstrations", "teacher": {"endpoint": server.url, "model": "tester"}},
            {"kind": "sft", "steps": 60, "batch_tasks": 1, "lr": 5e-3},
            {"kind": "grpo", "steps": 1, "batch_tasks": 2, "group_size": 2, "temperature": 0.2},
        ],
    }
    recipe["env"]["max_reply_tokens"] = 64
    (project / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = run_command("train", "recipe.yaml")
    assert result.returncode == 0, result.stderr
    samples = read_lines(project / "run/samples.jsonl")
    assert len(samples) == 4
    assert all("\n\nFeedback: <shell>" in row["transcript"][1]["content"] for row in samples)
    step = read_lines(project / "run/metrics.jsonl")[-1]
    assert step["logprob_gap"] < 1e-3 and step["adviser_seconds"] > 0
    assert "adviser.model" in run_command("train", "recipe.yaml", "adviser.model=another").stderr
    assert "needs that tool" in run_command("train", "recipe.yaml", "env.agent.tools=[shell]").stderr


@pytest.mark.usefixtures("cluster")
def test_the_api_runs_an_agent(server):
    config = ServiceConfig(repair={"model": "m", "endpoint": server.url}, agent={}, max_turns=4)
    with closing(Backend(config)) as backend:
        app = FastAPI()
        app.include_router(own_routes(backend))

        def repair(name):
            task = {"id": name, "description": name, "files": FILES, "tests": TESTS}
            return TestClient(app).post("/v1/repair", json={"task": task, "samples": 2}).json()["repairs"]

        easy, hard = repair("easy"), repair("hard")
    assert [(row["status"], row["ending"], len(row["transcript"])) for row in easy] == [("passed", "done", 5)] * 2
    assert read_diff(easy[0]["patch"]).apply(FILES) == REFERENCE
    assert [(row["patch"], row["ending"]) for row in hard] == [(None, "max_turns")] * 2


@pytest.mark.usefixtures("cluster")
def test_the_api_drops_the_waiting_requests_of_clients_that_have_left(server, monkeypatch):
    gate, answer = threading.Event(), Model.do_POST
    monkeypatch.setattr(Model, "do_POST", lambda handler: gate.wait(300) and answer(handler))
    task = Task(id="t", files=FILES, tests=TESTS)

    async def leave_and_ask_again(backend):
        load = backend.pool("episode").load
        for seeds in (range(4), range(4, 8)):  # The second clients find the calls of the first still under way.
            clients = [asyncio.create_task(backend.play("repair", GroupRequest(task, (seed,)), 1)) for seed in seeds]
            await asyncio.to_thread(wait_for, lambda: load().running >= 2 and not load().queued, 300)
            for client in clients:
                client.cancel()
            await asyncio.wait(clients)
        gate.set()
        await backend.play("repair", GroupRequest(task, (8, 9, 10)), 1)
        await asyncio.to_thread(wait_for, lambda: not load().running, 300)

    with closing(Backend(ServiceConfig(repair={"model": "m", "endpoint": server.url, "concurrency": 1}))) as backend:
        asyncio.run(leave_and_ask_again(backend))
    assert sorted(request["seed"] for request in server.requests) == [0, 1, 8, 9, 10]
