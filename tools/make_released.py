"""Makes an archive in tests/released: work that an earlier release stopped halfway, and how that release ends it.

Usage: python tools/make_released.py COMMIT

Each release has its entry in RELEASES, which holds what it was the first to store.
"""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parent.parent
REPAIRGYM = [sys.executable, "-m", "repairgym.jobs.cli.main"]
REPOSITORY = Path("/tmp/repairgym-released")
"""The stored trials of `tasks mine` are keyed by the repository's path, so the tests put it here too."""
REWARDS = """\
def reward(attempt):
    return sum(map(ord, attempt.text)) % 7 / 7


def agent_reward(attempt):
    return reward(attempt) + attempt.tokens_left % 5 / 5 - attempt.tool_uses["invalid"] / 4
"""
"""They give a model that repairs nothing something to learn from."""
ONE_THREAD = {"cpus": 0.1}
SHARED = {
    "cluster": {"dashboard": False},
    "logging": {"tensorboard": False, "groups_per_step": 1},
    "tasks": {"train": "builtin:micro:10", "held_out": 2},
    "env": {"reply_format": "whole", "max_prompt_tokens": 200, "max_reply_tokens": 56},
    "base": {"formats": ["whole"]},
    "rollout": {"backend": "transformers", **ONE_THREAD},
    "learner": ONE_THREAD,
}
SCRATCH = {"width": 32, "layers": 1, "heads": 2, "vocabulary": 330}
VARIED = {"kind": "function", "function": "varied:reward"}
RL = {"start_from": "sft", "steps": 6, "batch_tasks": 4, "group_size": 3, "lr": 1e-3, "temperature": 1.4}
RANKING = {"steps": 4, "batch_tasks": 4, "lr": 2e-3}
EDITOR_ENV = {"template": "{{ code }}\n{{ feedback }}\n", "max_prompt_tokens": 200, "max_reply_tokens": 56}
FIRST_RECIPES = {
    "plain": {
        "scratch": SCRATCH,
        "stages": [
            {"kind": "sft", "steps": 60, "lr": 1e-2},
            {"kind": "sft", "name": "more", "steps": 60, "lr": 1e-3},
            {"kind": "ppo", **RL, "epochs": 2, "minibatches": 2, "rewards": [{"kind": "execution"}, VARIED]},
            {"kind": "grpo", **RL, "steps": 3, "skip_tied_groups": True, "rewards": [{"kind": "execution"}, VARIED]},
        ],
    },
    "boostapr": {
        "model": "plain/stages/sft/model",
        "learner": {**ONE_THREAD, "lora": {"rank": 2}},
        "stages": [
            {"kind": "demonstrations"},
            {"kind": "sft", "steps": 2, "lr": 1e-3},
            {"kind": "samples", "group_size": 6, "temperature": 1.3},
            {"kind": "sequence_reward", **RANKING},
            {"kind": "line_reward", **RANKING},
            {
                "kind": "ppo",
                **RL,
                "critic": "shared",
                "center": "group",
                "rewards": [
                    {"kind": "learned", "sequence": "sequence_reward", "line": "line_reward", "credit": "advantage"}
                ],
            },
            {"kind": "samples", "name": "again", "start_from": "sft", "temperature": 1.3},
            {"kind": "sequence_reward", "name": "ranker", "start_from": "sft", **RANKING},
        ],
    },
    "coffee": {
        "scratch": SCRATCH,
        "tasks": {"train": "builtin:micro-feedback:6", "held_out": 2},
        "env": {"template": "{{ code }}\n", "max_prompt_tokens": 200, "max_reply_tokens": 16},
        "editor": {"model": "editor", "env": EDITOR_ENV, "rollout": SHARED["rollout"]},
        "stages": [
            {"kind": "editor", "steps": 80, "lr": 1e-2},
            {"kind": "sft", "steps": 60, "lr": 1e-2},
            {"kind": "ppo", **RL, "rewards": [{"kind": "execution"}, VARIED]},
            {"kind": "candidates", "start_from": "sft", "temperature": 1.8, "rewards": [VARIED]},
            {"kind": "dpo", "start_from": "sft", "steps": 3, "batch_tasks": 4, "lr": 1e-3},
        ],
    },
}
AGENT_REWARD = {"kind": "function", "function": "varied:agent_reward"}
AGENT_TASKS = [
    {
        "id": name,
        "description": "Two are wrong.",
        "files": {"main.py": f"from a import a\nfrom b import b\n{name} = 1\n", "a.py": "a = 0\n", "b.py": "b = 0\n"},
        "reference": {"a.py": "a = 1\n", "b.py": "b = 2\n"},
        "tests": {"kind": "asserts", "cases": ["assert a == 1", "assert b == 2"], "held_back": [1]},
        "date": f"2025-01-0{day}",
    }
    for day, name in enumerate(["north", "east", "south", "west"], 1)
]
SECOND_RECIPES = {
    "steered": {
        "scratch": {**SCRATCH, "width": 16},
        "tasks": {"train": "builtin:micro:14", "held_out": 2, "validation": 2},
        "stages": [
            {"kind": "sft", "steps": 80, "lr": 2e-2},
            {
                "kind": "grpo",
                **RL,
                "preset": "dapo",
                "max_refills": 1,
                "curriculum": {"retry_share": 0.5},
                "validation": {"every": 1, "final_model": "last"},
                "rewards": [{"kind": "execution"}, VARIED],
            },
        ],
    },
    "agent": {
        "scratch": SCRATCH,
        "tasks": {"train": "projects.jsonl", "held_out": 1},
        "env": {
            "agent": {"tools": ["edit", "submit"]},
            "template": "{{ description }}",
            "max_turns": 4,
            "max_prompt_tokens": 200,
            "max_reply_tokens": 32,
        },
        "stages": [
            {"kind": "demonstrations"},
            {"kind": "sft", "steps": 100, "batch_tasks": 1, "lr": 1e-2},
            {
                "kind": "ppo",
                **RL,
                "steps": 5,
                "batch_tasks": 2,
                "temperature": 1.0,
                "critic": "shared",
                "critic_warmup_steps": 1,
                "rewards": [{"kind": "execution"}, AGENT_REWARD],
            },
            {"kind": "demonstrations", "name": "again"},
        ],
    },
}


@dataclass(frozen=True)
class Release:
    """The work to have a release begin, and where to stop it."""

    recipes: dict[str, dict]
    stopped_stages: dict[str, list[str]]
    """For each run, the training stages that are stopped by Ctrl-C."""
    cut_stages: list[str]
    """For each stage that makes data, the file that a kill leaves unfinished. The stage keeps no other."""
    commands: dict[str, list[str]]
    """The other commands, by the name of their output."""
    cut_files: dict[str, int]
    """How many whole lines a kill leaves in the files of those commands."""
    task_files: dict[str, list[dict]] = field(default_factory=dict)


def evaluations(run_dir: str) -> dict[str, list[str]]:
    model = [f"{run_dir}/stages/sft/model", f"{run_dir}/tasks.jsonl", "--max-reply-tokens", "56"]
    return {
        "evaluation": ["eval", *model, "--samples", "2", "--temperature", "1", "--out", "evaluation"],
        "rounds": ["eval", *model, "--feedback", "self", "--rounds", "2", "--out", "rounds"],
    }


MINE = ["tasks", "mine", str(REPOSITORY), "--out", "mined.jsonl"]
INJECT = ["tasks", "inject", str(REPOSITORY), "--out", "injected.jsonl"]
EVAL_AGENT = ["eval", "agent/stages/sft/model", "projects.jsonl", "--samples", "2", "--temperature", "1"]
RELEASES = {
    "c228606": Release(
        FIRST_RECIPES,
        stopped_stages={"plain": ["more", "ppo"], "boostapr": ["ppo"], "coffee": ["ppo"]},
        cut_stages=["boostapr/stages/again/train.jsonl", "coffee/stages/candidates/candidates.jsonl"],
        commands={**evaluations("plain"), "mined": MINE},
        cut_files={"evaluation/completions.jsonl": 9, ".mined.jsonl.work/trials.jsonl": 2},
    ),
    "4ad24b3": Release(
        SECOND_RECIPES,
        stopped_stages={"steered": ["grpo"], "agent": ["ppo"]},
        cut_stages=["agent/stages/again/rehearsals.jsonl"],
        commands={
            **evaluations("steered"),
            "episodes": [*EVAL_AGENT, "--out", "episodes"],
            "mined": MINE,
            "injected": INJECT,
        },
        cut_files={
            "evaluation/completions.jsonl": 9,
            "episodes/completions.jsonl": 5,
            ".mined.jsonl.work/trials.jsonl": 2,
            ".injected.jsonl.work/trials.jsonl": 2,
        },
        task_files={"projects.jsonl": AGENT_TASKS},
    ),
}
OUTPUTS = ("*/predictions.jsonl", "mined.jsonl", "injected.jsonl")


def run(*arguments: str) -> None:
    subprocess.run([*REPAIRGYM, *arguments], check=True)


def stop_in(name: str, stage: str, *options: str) -> None:
    """Presses Ctrl-C as soon as the stage has logged its second step."""
    metrics = Path(name, "metrics.jsonl")
    with subprocess.Popen([*REPAIRGYM, "train", f"{name}.yaml", *options]) as driver:
        while not metrics.exists() or f'"stage": "{stage}", "step": 2,' not in metrics.read_text():
            assert driver.poll() is None
            time.sleep(0.01)
        driver.send_signal(signal.SIGINT)
    assert not Path(name, "stages", stage, "result.json").exists()


def cut(path: Path, num_lines: int) -> None:
    """Leaves a file as a kill would: some whole lines, and half of the next."""
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:num_lines]) + lines[num_lines][:20])


def make_repository() -> None:
    shutil.rmtree(REPOSITORY, ignore_errors=True)
    REPOSITORY.mkdir()
    git = ["git", "-C", str(REPOSITORY), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q", "--template="], check=True)
    for count in range(1, 5):
        (REPOSITORY / "shop.py").write_text(f"def stock():\n    return 2 * {count} - {count}\n")
        (REPOSITORY / "test_shop.py").write_text(
            f"import shop\ndef test_stock():\n    assert shop.stock() == {count}\n"
        )
        subprocess.run([*git, "add", "-A"], check=True)
        subprocess.run([*git, "commit", "-qm", f"Stock {count}"], check=True)


def stop_runs(release: Release) -> None:
    Path("varied.py").write_text(REWARDS)
    for name, tasks in release.task_files.items():
        Path(name).write_text("".join(json.dumps(task) + "\n" for task in tasks))
    for name, recipe in release.recipes.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump({**SHARED, **recipe, "run_dir": name}))
        first, *others = release.stopped_stages[name]
        stop_in(name, first)
        for stage in others:
            stop_in(name, stage, "--stage", stage)
    for file in map(Path, release.cut_stages):
        run("train", f"{file.parts[0]}.yaml", "--stage", file.parent.name)
        cut(file, 2)
        for path in set(file.parent.iterdir()) - {file}:
            path.unlink()
    for result in Path().glob("*/stages/*/result.json"):
        shutil.rmtree(result.with_name("checkpoints"), ignore_errors=True)
    for weights in Path().glob("*/stages/sft/model/model.safetensors"):
        os.utime(weights, (0, 0))  # An evaluation knows its model by this time, and an archive keeps no nanoseconds.


def stop_commands(release: Release) -> dict[str, str]:
    """Runs each command to its end, and then cuts its work back. Returns the outputs that the tests compare."""
    Path("commands.json").write_text(json.dumps(release.commands))
    make_repository()
    for name, command in release.commands.items():
        run(*command)
        Path(name, "summary.json").unlink(missing_ok=True)
    texts = {str(path): path.read_text() for each in (*OUTPUTS, "*/completions.jsonl") for path in Path().glob(each)}
    for name, num_lines in release.cut_files.items():
        cut(Path(name), num_lines)
    for pattern in (*OUTPUTS, "*/results.jsonl"):
        for path in Path().glob(pattern):
            path.unlink()
    shutil.move(REPOSITORY, "repository")
    return texts


def finish_runs(release: Release) -> dict[str, list]:
    """Lets the release end its runs, and returns some weights of each model."""
    for name in release.recipes:
        run("train", f"{name}.yaml")
    weights = {str(path): load_file(path) for path in Path().glob("*/stages/*/model/model.safetensors")}
    return {path: own["model.layers.0.mlp.up_proj.weight"][:4].tolist() for path, own in weights.items()}


def pack(folder: Path, target: Path) -> None:
    """Writes the archive, unless a file names a folder of this machine."""
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    own_folders = [str(folder.parent), str(ROOT), str(Path.home()), sys.prefix]
    for path in filter(Path.is_file, folder.rglob("*")):
        for own in own_folders:
            if f"{own}/".encode() in path.read_bytes():
                sys.exit(f"{path} holds the path {own}")
    with tarfile.open(target, "w:xz") as archive:
        archive.add(folder, ".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))


def main(commit: str) -> None:
    release = RELEASES[commit]
    with tempfile.TemporaryDirectory() as scratch:
        source, stopped, finished = (Path(scratch, name) for name in ("source", "stopped", "finished"))
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as archive:
            archive.extractall(source / "repairgym", filter="data")
        os.environ.update(PYTHONPATH=str(source), REPAIRGYM_CACHE=f"{scratch}/cache")
        stopped.mkdir()
        os.chdir(stopped)
        stop_runs(release)
        texts = stop_commands(release)
        os.chdir(shutil.copytree(stopped, finished))
        (stopped / "expected.json").write_text(json.dumps({"weights": finish_runs(release), "texts": texts}))
        pack(stopped, ROOT / "tests" / "released" / f"{commit}.tar.xz")


if __name__ == "__main__":
    main(sys.argv[1])
