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
    try:
        os.rename("armed", "taken")
    except FileNotFoundError:
        pass
    else:
        [node] = ray.nodes()
        pathlib.Path("port").write_text(str(node["MetricsExportPort"]))
        os.rename("port", "paused")
        while os.path.exists("paused"):
            time.sleep(0.05)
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
    metrics, paused, family = tmp_path / "run/metrics.jsonl", tmp_path / "paused", set()

    token = secrets.token_hex()

    def hold_an_episode():
        (tmp_path / "armed").touch()
        wait_for(paused.exists, 120)
        family.update(psutil.Process(driver.pid).children(recursive=True))

    def kill_and_go_on(*roles):
        for role in roles:
            [actor] = [each for each in family if each.is_running() and each.name().startswith(f"ray::{role}")]
            actor.kill()
        paused.unlink()

    def shows_sessions():
        text = requests.get(
            f"http://127.0.0.1:{paused.read_text()}/metrics", headers={"Authorization": f"Bearer {token}"}
        ).text
        return any(float(row.split()[-1]) for row in text.splitlines() if row.startswith("ray_repairgym_sessions{"))

    with (tmp_path / "log").open("w") as log:
        driver = subprocess.Popen(
            [*COMMAND, "train", "recipe.yaml"], cwd=tmp_path, stderr=log, env=os.environ | {"RAY_AUTH_TOKEN": token}
        )
    try:
        wait_for(lambda: metrics.exists() and metrics.read_text(), 300)
        hold_an_episode()
        wait_for(shows_sessions, 90)
        kill_and_go_on("Executor", "Rollout")
        hold_an_episode()
        kill_and_go_on("Agent")
        assert driver.wait(300) == 0, (tmp_path / "log").read_text()
    finally:
        paused.unlink(missing_ok=True)
        driver.terminate()
    for role in ("executor", "rollout", "agent"):
        assert f"Lost one {role} worker" in (tmp_path / "log").read_text()
    steps = read_lines(metrics)
    assert [(row["pass_rate"], row["dropped"], row["turns"]) for row in steps] == [(1, 0, 2)] * 9
    assert any(row["carried_over"] for row in steps)
    probed = [row["probe_gap"] for row in steps if "probe_gap" in row]  # While its worker is down, a step logs none.
    assert len(probed) >= 6 and max(steps[0]["logprob_gap"], *probed) < 1e-3
    ages = [row["step"] - 1 - row["policy_version"] for row in read_lines(tmp_path / "run/samples.jsonl")]
    assert len(ages) == 36 and 1 <= max(ages) <= 3
    assert json.loads((tmp_path / "run/summary.json").read_text())["stages"][-1]["pass_at_1"] == 1
    wait_for(lambda: not [each for each in family if each.is_running() and each.status() != "zombie"], 120)
