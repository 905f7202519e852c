"""An `rllib` stage that is stopped, through the command line."""

import signal
import subprocess

import pytest
import torch
import yaml

from support import COMMAND, ONE_THREAD, read_lines, run_command, wait_for

RECIPE = {
    "scratch": {"width": 32, "layers": 1, "heads": 2},
    "run_dir": "run",
    "cluster": {"dashboard": False},
    "tasks": {"train": "builtin:micro:16", "held_out": 2},
    "env": {"reply_format": "whole", "max_prompt_tokens": 200, "max_reply_tokens": 16},
    "base": {"formats": ["whole"]},
    "rollout": {"backend": "transformers", **ONE_THREAD},
    "learner": ONE_THREAD,
    "stages": [{"kind": "rllib", "steps": 30, "batch_tasks": 4}],
}


def optimizer_steps(run):
    [saved] = run.glob("stages/rllib/checkpoints/*/*.pt")
    [optimizer] = torch.load(saved, weights_only=False)["learner_group"]["learner"]["optimizer"].values()
    return int(optimizer["state"]["state"][0]["step"])


@pytest.mark.slow
def test_a_stopped_stage_goes_on_with_its_optimizer_and_takes_no_step_twice(tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    metrics = tmp_path / "run/metrics.jsonl"
    with subprocess.Popen([*COMMAND, "train", "recipe.yaml"], cwd=tmp_path) as driver:
        wait_for(lambda: metrics.exists() and metrics.read_text(), 300)
        driver.send_signal(signal.SIGINT)
        assert driver.wait(120) == 130
    before = read_lines(metrics)
    assert optimizer_steps(tmp_path / "run") == len(before) < 30
    result = run_command("train", "recipe.yaml", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    after = read_lines(metrics)
    assert after[: len(before)] == before
    assert [row["step"] for row in after] == list(range(1, 31))
    assert optimizer_steps(tmp_path / "run") == 30
