"""Makes the archive in tests/released: work that an earlier release stopped halfway, and how that release ends it.

Usage: python tools/make_released.py COMMIT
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
from pathlib import Path

import yaml
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parent.parent
REPOSITORY = Path("/tmp/repairgym-released")
"""The stored trials of `tasks mine` are keyed by the repository's path, so the tests put it here too."""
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
RECIPES = {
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
HALF_DONE = {"plain": ["more", "ppo"], "boostapr": ["ppo"], "coffee": ["ppo"]}
MODEL = ["plain/stages/sft/model", "plain/tasks.jsonl", "--max-reply-tokens", "56"]
COMMANDS = {
    "evaluation": ["eval", *MODEL, "--samples", "2", "--temperature", "1", "--out", "evaluation"],
    "rounds": ["eval", *MODEL, "--feedback", "self", "--rounds", "2", "--out", "rounds"],
    "mined": ["tasks", "mine", str(REPOSITORY), "--out", "mined.jsonl"],
}
REPAIRGYM = [sys.executable, "-m", "repairgym.jobs.cli.main"]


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


def cut(path: str, num_lines: int) -> None:
    """Leaves a file as a kill would: some whole lines, and half of the next."""
    lines = Path(path).read_text().splitlines(keepends=True)
    Path(path).write_text("".join(lines[:num_lines]) + lines[num_lines][:20])


def make_repository() -> None:
    shutil.rmtree(REPOSITORY, ignore_errors=True)
    REPOSITORY.mkdir()
    git = ["git", "-C", str(REPOSITORY), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q", "--template="], check=True)
    for count in range(1, 5):
        (REPOSITORY / "shop.py").write_text(f"def stock():\n    return {count}\n")
        (REPOSITORY / "test_shop.py").write_text(
            f"import shop\ndef test_stock():\n    assert shop.stock() == {count}\n"
        )
        subprocess.run([*git, "add", "-A"], check=True)
        subprocess.run([*git, "commit", "-qm", f"Stock {count}"], check=True)


def stop_everything() -> None:
    Path("varied.py").write_text("def reward(attempt):\n    return sum(map(ord, attempt.text)) % 7 / 7\n")
    Path("commands.json").write_text(json.dumps(COMMANDS))
    for name, recipe in RECIPES.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump({**SHARED, **recipe, "run_dir": name}))
        for number, stage in enumerate(HALF_DONE[name]):
            stop_in(name, stage, *["--stage", stage] * (number > 0))
    for name, stage, file in [("boostapr", "again", "train"), ("coffee", "candidates", "candidates")]:
        run("train", f"{name}.yaml", "--stage", stage)
        cut(f"{name}/stages/{stage}/{file}.jsonl", 2)
        for path in Path(name, "stages", stage).iterdir():
            if path.stem != file:
                path.unlink()
    for result in Path().glob("*/stages/*/result.json"):
        shutil.rmtree(result.with_name("checkpoints"), ignore_errors=True)
    os.utime("plain/stages/sft/model/model.safetensors", (0, 0))  # An archive keeps no nanoseconds.
    make_repository()
    for command in COMMANDS.values():
        run(*command)
    cut("evaluation/completions.jsonl", 9)
    cut(".mined.jsonl.work/trials.jsonl", 2)
    for result in ("*/predictions.jsonl", "*/results.jsonl", "evaluation/summary.json", "rounds/summary.json"):
        for path in Path().glob(result):
            path.unlink()
    Path("mined.jsonl").unlink()
    shutil.move(REPOSITORY, "repository")


def finish_everything() -> dict:
    shutil.copytree("repository", REPOSITORY)
    for command in [*(["train", f"{name}.yaml"] for name in RECIPES), *COMMANDS.values()]:
        run(*command)
    shutil.rmtree(REPOSITORY)
    weights = {str(path): load_file(path) for path in Path().glob("*/stages/*/model/model.safetensors")}
    texts = ["evaluation/predictions.jsonl", "rounds/predictions.jsonl", "mined.jsonl"]
    return {
        "weights": {path: own["model.layers.0.mlp.up_proj.weight"][:4].tolist() for path, own in weights.items()},
        "texts": {path: Path(path).read_text() for path in texts},
    }


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in entry.name else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    commit = sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        source = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(source)) as archive:
            archive.extractall(f"{scratch}/source/repairgym", filter="data")
        os.environ["PYTHONPATH"] = f"{scratch}/source"
        os.mkdir(stopped := f"{scratch}/stopped")
        os.chdir(stopped)
        stop_everything()
        os.chdir(shutil.copytree(stopped, f"{scratch}/finished"))
        Path(stopped, "expected.json").write_text(json.dumps(finish_everything()))
        with tarfile.open(ROOT / "tests" / "released" / f"{commit}.tar.xz", "w:xz") as archive:
            archive.add(stopped, ".", filter=anonymous)
