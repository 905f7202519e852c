"""`repairgym train`, through the command line, with real actors."""

import json
import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support import COMMAND, ONE_THREAD, manuals_advantage, read_lines, run_command, wait_for

pytestmark = pytest.mark.slow
REWARDS = [{"kind": "execution"}, {"kind": "function", "function": "rewards:length"}]
RL = {"steps": 6, "batch_tasks": 4, "group_size": 3, "lr": 1e-3, "temperature": 0.8, "rewards": REWARDS}
RECIPE = {
    "scratch": {"width": 64, "layers": 2, "heads": 2},
    "cluster": {"dashboard": False},
    "tasks": {"train": "builtin:micro:16", "held_out": 4},  # An epoch is three steps.
    "env": {"reply_format": "whole", "max_prompt_tokens": 200, "max_reply_tokens": 56},
    "base": {"formats": ["whole"]},
    # With several threads on a busy machine, a resumed step has been seen to round differently.
    "rollout": {"backend": "transformers", **ONE_THREAD},
    "learner": ONE_THREAD,
    "stages": [
        {"kind": "sft", "steps": 90, "batch_tasks": 6, "lr": 5e-3},
        {"kind": "ppo", "epochs": 2, "minibatches": 2, **RL},
    ],
}
# At the given call, the reward holds its step until the test has sent a signal.
USER_REWARDS = """
import os, pathlib, time
calls = 0
def length(attempt):
    global calls
    calls += 1
    if calls == int(os.environ.get("PAUSE_AT_CALL", -1)):
        pathlib.Path("paused").touch()
        while pathlib.Path("paused").exists():
            time.sleep(0.05)
    return len(attempt.text) % 7 / 7
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    (folder / "rewards.py").write_text(USER_REWARDS)
    return folder


def train(project, *arguments, status=0, **options):
    result = run_command("train", "recipe.yaml", *arguments, cwd=project, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture(scope="module")
def unbroken(project):
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    result = train(project, "run_dir=unbroken", "logging.wandb_project=test", env=env)
    assert "Resource plan" in result.stderr
    assert "95% interval" in result.stdout
    return project / "unbroken"


def rows(run, stage):
    return [row for row in read_lines(run / "metrics.jsonl") if row["stage"] == stage]


def stop_in_step(project, run_dir, call, number, *changes):
    """Returns the exit status, and the processes that the run had."""
    env = os.environ | {"PAUSE_AT_CALL": str(call)}
    command = [*COMMAND, "train", "recipe.yaml", f"run_dir={run_dir}", "stages.ppo.checkpoint_every=2", *changes]
    with subprocess.Popen(command, cwd=project, env=env, start_new_session=True) as driver:
        wait_for((project / "paused").exists, 300)
        family = psutil.Process(driver.pid).children(recursive=True)
        assert any("bwrap" in process.name() for process in family)
        os.killpg(driver.pid, number) if number == signal.SIGTERM else driver.send_signal(number)
        time.sleep(0.5)
        (project / "paused").unlink()
        return driver.wait(90), family


def have_ended(processes):
    return not [process for process in processes if process.is_running() and process.status() != "zombie"]


def test_a_run_folder_holds_all_that_it_promises(unbroken):
    stages = json.loads((unbroken / "summary.json").read_text())["stages"]
    assert [stage["name"] for stage in stages] == ["base", "sft", "ppo"]
    assert all(0 <= stage["interval"][0] <= stage["pass_at_1"] <= stage["interval"][1] <= 1 for stage in stages)
    assert len(read_lines(unbroken / "eval/ppo.jsonl")) == len(read_lines(unbroken / "eval/tasks.jsonl")) == 4
    sft, ppo = rows(unbroken, "sft"), rows(unbroken, "ppo")
    assert sft[-1]["loss"] < sft[0]["loss"] / 10
    assert [row["step"] for row in ppo] == [1, 2, 3, 4, 5, 6]
    assert ppo[0]["pass_rate"] > 0
    for row in ppo:
        assert row["logprob_gap"] < 1e-3
        assert row["reward"] == pytest.approx(row["reward/execution"] + row["reward/function"])
        assert min(row[f"{role}_seconds"] for role in ("rollout", "executor", "scorer", "learner")) > 0
    assert ppo[-1]["kl"] != 0
    assert AutoModelForCausalLM.from_pretrained(unbroken / "model").config.hidden_size == 64
    assert list(unbroken.glob("wandb/offline-run-*"))


def test_tensorboard_reads_the_metrics(unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    points = EventAccumulator(str(unbroken / "tensorboard/ppo")).Reload().Scalars("reward")
    assert [point.value for point in points] == pytest.approx([row["reward"] for row in rows(unbroken, "ppo")])


def test_each_task_is_trained_on_once_an_epoch(unbroken):
    first_samples = read_lines(unbroken / "samples.jsonl")[::3]
    epochs = [[row["task_id"] for row in first_samples[start : start + 12]] for start in (0, 12)]
    assert len(set(epochs[0])) == 12
    assert sorted(epochs[0]) == sorted(epochs[1])
    assert epochs[0] != epochs[1]


@pytest.fixture(scope="module")
def broken(project):
    """The folder of a run that was interrupted, killed and finished, and the processes that it had when killed."""
    run = project / "broken"
    # SIGTERM to the process group in step 3, the last of an epoch: the step finishes and is saved.
    status, family = stop_in_step(project, "broken", call=2 * 12 + 1, number=signal.SIGTERM)
    assert status == 130
    wait_for(lambda: have_ended(family))
    assert [path.name for path in (run / "stages/ppo/checkpoints").iterdir()] == ["step-00000003"]
    # A kill in step 6: step 5 was logged but not saved, and is done again.
    _, family = stop_in_step(project, "broken", call=2 * 12 + 1, number=signal.SIGKILL)
    assert "resuming after step 4" in train(project, "run_dir=broken").stderr
    return run, family


def test_a_run_that_is_interrupted_and_then_killed_ends_with_the_same_weights(broken, unbroken):
    run, _ = broken
    weights = [load_file(folder / "model/model.safetensors") for folder in (run, unbroken)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    for name in ("step", "reward", "kl_coefficient", "logprob_gap"):
        assert [row[name] for row in rows(run, "ppo")] == [row[name] for row in rows(unbroken, "ppo")]


@pytest.fixture(scope="module")
def overlapped(project, unbroken):
    """PPO again, with LoRA and sampling ahead. It is killed with later steps' groups in flight, and resumed."""
    subprocess.run(["cp", "-r", unbroken, project / "again"], check=True)
    assert "Nothing is left" in train(project, "run_dir=again").stderr
    changes = ["stages.ppo.max_staleness=1", "learner.lora.rank=4"]
    assert "--stage ppo --rerun" in train(project, "run_dir=again", *changes, status=2).stderr
    stop_in_step(project, "again", 4 * 12 + 1, signal.SIGKILL, *changes, "--stage", "ppo", "--rerun")
    assert "resuming after step" in train(project, "run_dir=again", *changes).stderr
    return project / "again"


@pytest.mark.long
def test_one_stage_can_be_run_again_with_other_settings(overlapped, unbroken):
    assert rows(overlapped, "sft") == rows(unbroken, "sft")
    assert [row["step"] for row in rows(overlapped, "ppo")] == [1, 2, 3, 4, 5, 6]
    versions = {(row["step"], row["policy_version"]) for row in read_lines(overlapped / "samples.jsonl")}
    assert all(0 <= step - 1 - version <= 1 for step, version in versions)
    assert (2, 0) in versions


@pytest.mark.long
def test_an_overlapped_run_that_is_killed_loses_no_task_in_flight_and_repeats_none(overlapped, unbroken):
    ours, in_step = ([row["task_id"] for row in read_lines(run / "samples.jsonl")] for run in (overlapped, unbroken))
    assert ours == in_step
    assert len(set(ours[:36])) == len(set(ours[36:])) == 12
    assert [row["groups_trained"] for row in rows(overlapped, "ppo")] == [4] * 6


def test_a_killed_run_leaves_no_process(broken):
    """Ray's agents take a minute to notice, which the tests above have filled."""
    wait_for(lambda: have_ended(broken[1]), 120)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner.cpus=4096", "needs 4096.3 CPUs"),
        ("stages.ppo.rewards.function.function=rewards:nothing", "cannot import the reward rewards:nothing"),
        ("stages.ppo.policy_loss=rewards:length", "the policy loss rewards:length failed at"),
    ],
)
def test_a_run_that_cannot_work_says_why_before_it_trains(project, tmp_path, override, message):
    assert message in train(project, f"run_dir={tmp_path}/run", override, status=2).stderr
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_run_trains_with_the_manuals_advantage(project, tmp_path):
    (project / "median.py").write_text(manuals_advantage())
    stage = {"kind": "grpo", **RL, "steps": 2, "advantage": "median:advantage"}
    train(project, f"run_dir={tmp_path}/run", f"stages=[{json.dumps(stage)}]")
    samples = read_lines(tmp_path / "run/samples.jsonl")
    steps = rows(tmp_path / "run", "grpo")
    assert len(steps) == 2
    for step in steps:
        own = [row for row in samples if row["step"] == step["step"]]
        rewards = torch.tensor([sum(row["rewards"].values()) for row in own]).view(4, 3)
        lengths = torch.tensor([row["num_tokens"] for row in own]).view(4, 3)
        above = rewards - rewards.median(1, keepdim=True).values
        advantages = torch.where(above > 0, above * lengths.amin(1, keepdim=True) / lengths, above)
        # In a step's only update every ratio is 1, so the loss is minus the tokens' mean advantage.
        assert step["policy_loss"] == pytest.approx(
            -(advantages * lengths).sum().item() / lengths.sum().item(), abs=1e-4
        )
        assert step["grad_norm"] > 0
    assert max(abs(step["policy_loss"]) for step in steps) > 1e-3


@pytest.mark.vllm
@pytest.mark.docker
def test_ppo_and_grpo_through_vllm_docker_and_two_deepspeed_ranks(project):
    import docker

    before = set(docker.from_env().containers.list(all=True, sparse=True))
    result = train(
        project,
        "run_dir=whole",
        "rollout={backend: vllm, cpus: null}",
        f"executor={{backend: docker, image: {os.environ['REPAIRGYM_TEST_IMAGE']}}}",
        "learner={ranks: 2, zero_stage: 2, cpus: null}",
        f"stages={json.dumps([*RECIPE['stages'], {'kind': 'grpo', **RL, 'steps': 2}])}",
    )
    assert "vLLM" in result.stderr
    run = project / "whole"
    ppo = rows(run, "ppo")
    print("logprob_gap:", [row["logprob_gap"] for row in ppo + rows(run, "grpo")])
    assert all(row["logprob_gap"] < 1e-3 for row in ppo + rows(run, "grpo"))
    assert ppo[0]["pass_rate"] > 0
    assert abs(ppo[-1]["kl"]) > 1e-3  # The weights did change, by more than the gap.
    wait_for(lambda: set(docker.from_env().containers.list(all=True, sparse=True)) <= before)

    # vLLM loads the saved model, and gives the replies that it gave with the weights it was sent.
    again = run_command(
        "eval", run / "model", run / "eval/tasks.jsonl", "--out", run / "again", "--max-reply-tokens", 56
    )
    assert again.returncode == 0, again.stderr
    files = [run / "again/completions.jsonl", run / "eval/grpo.jsonl"]
    loaded, sent = ({row["task_id"]: row["completion"] for row in read_lines(file)} for file in files)
    assert loaded == sent


@pytest.mark.vllm
def test_a_longer_context_reaches_vllm_with_drafts_two_sequence_parallel_ranks_and_the_saved_model(
    project, tiny_model, tmp_path
):
    shutil.copytree(tiny_model, model := tmp_path / "short")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    settings = [
        f"run_dir={tmp_path / 'run'}",
        "scratch=null",
        f"model={model}",
        "env.max_prompt_tokens=328",
        "rollout={backend: vllm, cpus: null, draft_tokens: 4}",
        "learner={ranks: 2, sequence_parallel: 2, cpus: null}",
        f"stages={json.dumps([RECIPE['stages'][0] | {'steps': 40}, {'kind': 'grpo', **RL, 'steps': 2}])}",
    ]
    train(project, *settings, "context_tokens=384")
    assert [row["logprob_gap"] < 1e-3 for row in rows(tmp_path / "run", "grpo")] == [True, True]
    saved = json.loads((tmp_path / "run/model/config.json").read_text())
    assert (saved["max_position_embeddings"], saved["rope_parameters"]["factor"]) == (384, 6)
    assert "context_tokens" in train(project, *settings, "context_tokens=512", status=2).stderr
