"""An external agent is trained through the proxy, with slow groups carrying over, while its workers are killed."""

import json
import os
import secrets
import subprocess

import psutil
import pytest
import requests
import yaml

from agent_cases import TASK
from repairgym.tasks import save_tasks
from support import COMMAND, ONE_THREAD, read_lines, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.long]
# It repairs the task between two turns, so an episode fails only if a failure of ours has been graded.
AGENT = """
import os, pathlib, time, ray, requests
def solve(session, url):
    messages = [{"role": "user", "content": "Go"}]
    def ask():
        reply = requests.post(f"{url}/chat/completions", json={"messages": messages}).json()["choices"][0]["message"]
        messages.extend([reply, {"role": "user", "content": "More"}])
    ask()
    for name in ("slow", "first", "second") if os.path.exists("run/stages/base/result.json") else ():
        try:
            os.rename(f"{name}.armed", f"{name}.port")
        except FileNotFoundError:
            continue
        [node] = ray.nodes()
        pathlib.Path(f"{name}.port").write_text(str(node["MetricsExportPort"]))
        os.rename(f"{name}.port", f"{name}.held")
        while os.path.exists(f"{name}.held"):
            time.sleep(0.05)
        break
    ask()
    session.run("echo a = 1 > a.py; echo b = 22 > b.py; echo \\\\# $RANDOM >> b.py")
def varied(attempt):
    return sum(map(ord, attempt.text)) % 7 / 7
"""


def test_the_run_finishes_with_exact_tokens_and_no_failure_becomes_a_reward(tmp_path, tiny_model):
    rewards = [{"kind": "execution"}, {"kind": "function", "function": "mine:varied"}]
    stage = {"kind": "grpo", "steps": 9, "batch_tasks": 2, "group_size": 2, "lr": 1e-3, "rewards": rewards}
    recipe = {
        "model": tiny_model,
        "run_dir": "run",
        "tasks": {"train": "tasks.jsonl", "held_out": 1},
        "env": {"agent": {"external": "mine:solve"}, "max_reply_tokens": 6},
        "cluster": {"dashboard": False},
        "rollout": {"backend": "transformers", **ONE_THREAD},
        "executor": {"sessions": 4},
        "learner": ONE_THREAD,
        "stages": [stage | {"max_staleness": 3, "carry_over": True}],
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "mine.py").write_text(AGENT)
    save_tasks(tmp_path / "tasks.jsonl", [TASK.model_copy(update={"id": str(number)}) for number in range(4)])
    metrics, family, token = tmp_path / "run/metrics.jsonl", set(), secrets.token_hex()

    def await_hold(name):
        wait_for((tmp_path / f"{name}.held").exists, 600)
        family.update(psutil.Process(driver.pid).children(recursive=True))

    def kill(*roles):
        for role in roles:
            [actor] = [each for each in family if each.is_running() and each.name().startswith(f"ray::{role}")]
            actor.kill()

    def shows_sessions():
        url = f"http://127.0.0.1:{(tmp_path / 'slow.held').read_text()}/metrics"
        text = requests.get(url, headers={"Authorization": f"Bearer {token}"}).text
        return any(float(row.split()[-1]) for row in text.splitlines() if row.startswith("ray_repairgym_sessions{"))

    (tmp_path / "slow.armed").touch()
    with (tmp_path / "log").open("w") as log:
        driver = subprocess.Popen(
            [*COMMAND, "train", "recipe.yaml"], cwd=tmp_path, stderr=log, env=os.environ | {"RAY_AUTH_TOKEN": token}
        )
    try:
        # Each hold is armed before the last one ends, and the run cannot finish while an episode is held.
        await_hold("slow")  # Its first turn was sampled before any step, so the fourth step must wait for it.
        wait_for(shows_sessions, 300)
        wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") == 3, 600)
        (tmp_path / "first.armed").touch()
        (tmp_path / "slow.held").unlink()
        await_hold("first")
        wait_for(lambda: metrics.read_text().count("\n") >= 4, 600)  # The slow group has been trained on.
        kill("Executor", "Rollout")
        (tmp_path / "second.armed").touch()
        (tmp_path / "first.held").unlink()  # Its next turn fails, so at least its own group starts again.
        await_hold("second")
        kill("Episode")
        assert driver.wait(600) == 0, (tmp_path / "log").read_text()
    finally:
        for held in tmp_path.glob("*.held"):
            held.unlink()
        driver.terminate()
    for role in ("executor", "rollout", "episode"):
        assert f"Lost one {role} worker" in (tmp_path / "log").read_text()
    steps = read_lines(metrics)
    assert [(row["pass_rate"], row["dropped"], row["turns"]) for row in steps] == [(1, 0, 2)] * 9
    assert any(row["carried_over"] for row in steps)
    assert steps[0]["logprob_gap"] < 1e-3 and all(row["probe_gap"] < 1e-3 for row in steps)
    assert sum(row["rollout_seconds"] for row in steps) > 0
    ages = [row["step"] - 1 - row["policy_version"] for row in read_lines(tmp_path / "run/samples.jsonl")]
    assert (len(ages), max(ages)) == (36, 3)
    assert json.loads((tmp_path / "run/summary.json").read_text())["stages"][-1]["pass_at_1"] == 1
    wait_for(lambda: not [each for each in family if each.is_running() and each.status() != "zombie"], 120)
