"""Times one RL step of 64 agent episodes of 20 turns, whose commands have a long tail, in several checkouts in turn.

Most commands take about a tenth of a second. One in each episode, at a random turn, stands for a run of the tests and
takes one to two minutes. The commands are `sleep`s in real sessions, and every checkout gets the same ones. The model
is tiny, so the step is nearly all waiting. The slowest episode is the one whose own commands add up to most: no step
can be shorter than that.

With transformers, a synchronous run keeps its episodes in lock step so as to be repeatable. The stage therefore allows
stale samples, which changes nothing else in a run of one step. With vLLM, `--set stages.grpo.max_staleness=0` does too.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from random_model import save_random_model

GROUPS, GROUP_SIZE, TURNS = 8, 8, 20
AGENT = """
import json, pathlib, requests
COMMANDS = json.loads(pathlib.Path("commands.json").read_text())
def solve(session, url):
    messages = [{"role": "user", "content": "Go"}]
    for seconds in COMMANDS[session.task.id].pop() if session.task.id in COMMANDS else [0]:
        reply = requests.post(f"{url}/chat/completions", json={"messages": messages}).json()["choices"][0]["message"]
        result = session.run(f"sleep {seconds}", seconds=3600)
        assert result.exit_code == 0, result.describe()
        messages += [reply, {"role": "user", "content": result.describe()}]
"""
RECIPE = {
    "model": "model",
    "run_dir": "run",
    "tasks": {"train": "train.jsonl", "held_out": "held-out.jsonl"},
    "env": {"agent": {"external": "sleeper:solve", "tools": ["submit"]}, "max_turns": TURNS, "max_reply_tokens": 4},
    "cluster": {"dashboard": False},
    "rollout": {"cpus": 0.5},  # A second thread only slows a tiny model down.
    "learner": {"cpus": 0.5},
    "executor": {"slots": GROUPS * GROUP_SIZE},  # A sleep needs no core.
    "stages": [{"kind": "grpo", "steps": 1, "batch_tasks": GROUPS, "group_size": GROUP_SIZE, "max_staleness": 1}],
}


def draw_commands(rng: random.Random, test_seconds: float) -> list[float]:
    seconds = [0.1 * rng.lognormvariate(0, 1) for _ in range(TURNS)]
    seconds[rng.randrange(TURNS)] = rng.uniform(test_seconds / 2, test_seconds)
    return [round(each, 2) for each in seconds]


def time_step(checkout: Path, folder: Path, overrides: list[str]) -> dict[str, float]:
    """Trains with the checkout, in a run folder of its own, and returns the step's metrics."""
    imports = Path(tempfile.mkdtemp(dir=folder))
    (imports / "repairgym").symlink_to(checkout.resolve(strict=True))
    command = [sys.executable, "-m", "repairgym.jobs.cli.main", "train", "recipe.yaml", f"run_dir={imports}/run"]
    variables = os.environ | {"PYTHONPATH": str(imports), "REPAIRGYM_CACHE": str(imports / "cache")}
    result = subprocess.run([*command, *overrides], cwd=folder, env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{checkout} did not finish its run:\n{result.stderr}")
    step = json.loads((imports / "run/metrics.jsonl").read_text())
    if step["turns"] != TURNS or step["dropped"]:
        sys.exit(f"{checkout} did not play every episode to its end: {step}")
    return step


def main(checkouts: list[Path], test_seconds: float, overrides: list[str]) -> None:
    for checkout in checkouts:
        if not (checkout / "__init__.py").is_file():  # Python would take the installed package in its place.
            sys.exit(f"{checkout} is not the root of a checkout of RepairGym")
    rng = random.Random(0)
    commands = {str(task): [draw_commands(rng, test_seconds) for _ in range(GROUP_SIZE)] for task in range(GROUPS)}
    slowest = max(sum(episode) for group in commands.values() for episode in group)
    task = {"files": {"main.py": "a = 0\n"}, "tests": {"kind": "asserts", "cases": ["assert a == 1"]}}
    with tempfile.TemporaryDirectory(prefix="repairgym-episodes-") as name:
        folder = Path(name)
        save_random_model("micro", folder / "model")
        for file, ids in {"train.jsonl": commands, "held-out.jsonl": ["held-out"]}.items():
            (folder / file).write_text("".join(json.dumps({"id": each, **task}) + "\n" for each in ids))
        (folder / "commands.json").write_text(json.dumps(commands))
        (folder / "recipe.yaml").write_text(json.dumps(RECIPE))
        (folder / "sleeper.py").write_text(AGENT)
        steps = [time_step(checkout, folder, overrides) for checkout in checkouts]

    print(f"The slowest episode's commands take {slowest:.1f} s.\n")
    print("| Checkout | Step, s | Times the slowest episode | Times as fast as the first | Of which the learner, s |")
    print("|---|---|---|---|---|")
    for checkout, step in zip(checkouts, steps, strict=True):
        seconds, first = step["step_seconds"], steps[0]["step_seconds"]
        cells = f"{seconds:.1f} | {seconds / slowest:.2f} | {first / seconds:.1f} | {step['learner_seconds']:.1f}"
        print(f"| {checkout} | {cells} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs="*", default=[Path(__file__).parents[1]], help="the oldest first")
    parser.add_argument("--test-seconds", type=float, default=120, help="the longest that a run of the tests takes")
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE", help="a setting")
    main(**vars(parser.parse_args()))
