"""The tiny agent against SFT alone, against credit for turns, and against a single turn with the same prompt budget.

It prints Markdown tables. Run again, it resumes.
"""

import json
import random
import time
from pathlib import Path
from statistics import fmean

from arms import parse_options, print_table, repairgym, train_stages

from repairgym.common import read_rows
from repairgym.envs import AgentEnv, Chat
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.tasks import Task, load_tasks, save_tasks

RECIPE = "agent-micro"
ARMS = {
    "sft": "Agent, SFT on 120 scripted episodes",
    "ppo": "Agent, then PPO",
    "turn-credit": "Agent, then PPO with credit for turns",
    "single-sft": "Single turn, SFT on every usable task",
    "single-ppo": "Single turn, then PPO",
    "single-limit": "Single turn, if it repaired every bug that it is shown",
}


def train_agent(run_dir: Path, seed: int, overrides: list[str]) -> dict[str, float]:
    """Trains and times the recipe as it is shipped, and grades its held-out diffs again."""
    sft, ppo = (stage.model_dump(mode="json") for stage in load_recipe(RECIPE, overrides).stages)
    if not (timing := run_dir.with_suffix(".json")).exists():
        began = time.monotonic()
        train_stages(RECIPE, [sft, ppo], run_dir, seed, overrides)
        timing.write_text(json.dumps({"minutes": (time.monotonic() - began) / 60}))
    rewards = [each | {"measured": True} if each["kind"] == "execution" else each for each in ppo["rewards"]]
    credit = ppo | {"name": "turn-credit", "start_from": "sft", "rewards": rewards}
    rates, _ = train_stages(RECIPE, [sft, ppo, credit], run_dir, seed, overrides)
    regraded = run_dir.with_name(f"{run_dir.name}-regraded.jsonl")
    repairgym("grade", run_dir / "eval/tasks.jsonl", run_dir / "eval/ppo.jsonl", "--out", regraded)
    again = 100 * fmean(row.fields["status"] == "passed" for row in read_rows(regraded))
    return rates | json.loads(timing.read_text()) | {"regraded": again}


def with_files(task: Task, env: AgentEnv, chat: Chat) -> Task:
    """Puts as many modules in the description as fit. Nothing tells which has the bug, so their order is random."""
    paths = [path for path, text in task.files.items() if text]
    for path in random.Random(task.id).sample(paths, len(paths)):
        longer = task.model_copy(update={"description": f"{task.description}\n{path}\n{task.files[path]}"})
        task = longer if env.fits(longer, chat.count_tokens) else task
    return task


def shows_the_bug(task: Task) -> bool:
    return all(f"\n{path}\n" in task.description for path in task.reference)


def train_single_turn(agent_dir: Path, seed: int, overrides: list[str]) -> dict[str, float]:
    """The agent's untrained model and tokenizer, with one reply. It trains only on tasks that it can repair."""
    run_dir, model = agent_dir.with_name(f"{agent_dir.name}-single"), agent_dir.resolve() / "stages/base/model"
    overrides = [*overrides, "scratch=null", f"model={model}", "env.agent.tools=[edit]", "env.max_turns=1"]
    recipe = load_recipe(RECIPE, overrides)
    env, chat = AgentEnv(recipe.env), Chat(str(model), recipe.env)
    train, held_out = (
        [with_files(task, env, chat) for task in load_tasks(agent_dir / name)]
        for name in ("tasks.jsonl", "eval/tasks.jsonl")
    )
    for name, tasks in {"train": list(filter(shows_the_bug, train)), "held_out": held_out}.items():
        save_tasks(path := run_dir.with_name(f"{run_dir.name}-{name}.jsonl"), tasks)
        overrides.append(f"tasks.{name}={path}")
    sft, ppo = (stage.model_dump(mode="json") for stage in recipe.stages)
    rates, _ = train_stages(RECIPE, [sft | {"demonstrations": None}, ppo], run_dir, seed, overrides)
    limit = 100 * fmean(map(shows_the_bug, held_out))
    return {"single-sft": rates["sft"], "single-ppo": rates["ppo"], "single-limit": limit}


if __name__ == "__main__":
    options = parse_options(__doc__, "runs/bench-agents")
    runs = {seed: options.out / f"seed-{seed}" for seed in options.seeds}
    results = [train_agent(run, s, options.set) | train_single_turn(run, s, options.set) for s, run in runs.items()]
    print_table(ARMS, options.seeds, results)
    for seed, result in zip(options.seeds, results, strict=True):
        print(f"Seed {seed} took {result['minutes']:.1f} minutes. Graded again, PPO passes {result['regraded']:.1f}.")
