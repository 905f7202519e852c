"""The stages that end with a policy and its evaluation: base, SFT, PPO and GRPO."""

import random
from statistics import fmean
from typing import Any

from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import say
from repairgym.jobs.feeds import DemonstrationFeed, SampleFeed
from repairgym.jobs.folders import write_json
from repairgym.jobs.held_out import evaluate
from repairgym.jobs.loop import Feed
from repairgym.jobs.recipe import BASE
from repairgym.jobs.run_folder import PROMPTING_FILE
from repairgym.jobs.stages.demonstrations import demonstrations_for
from repairgym.jobs.stages.kinds import PolicyStage, SftStage
from repairgym.jobs.stages.run import Run
from repairgym.jobs.statistics import paired_gain
from repairgym.rewards.registry import LearnedReward, RewardConfig
from repairgym.tasks.rows import read_rows


def score_base(run: Run) -> dict[str, Any]:
    run.sample_from(BASE)
    envs = [RepairEnv(run.recipe.env.model_copy(update={"reply_format": f})) for f in run.recipe.base.formats]
    trial = random.Random(0).sample(run.trainable, min(run.recipe.base.trial_tasks, len(run.trainable)))

    def merit(env: RepairEnv) -> float:
        return fmean(evaluate(f"base, trying {env.config.reply_format}", trial, env, run.chat, run.roles).passes)

    return _evaluate(run, BASE, max(envs, key=merit) if len(envs) > 1 else envs[0])


def train_policy(run: Run, name: str, stage: PolicyStage) -> dict[str, Any]:
    parent, seed = run.recipe.parent_of(name), f"{run.recipe.seed}/{name}"
    feed: Feed
    if isinstance(stage, SftStage):
        feed = DemonstrationFeed(demonstrations_for(run, name, stage), stage.batch_tasks, seed, run.env, run.roles)
    else:
        rewards = tuple(_with_folders(run, reward) for reward in stage.rewards)
        feed = SampleFeed(run.trainable, stage.model_copy(update={"rewards": rewards}), seed, run.env, run.roles)
    training = run.train(name, stage, run.model_of(parent), feed)
    prompting = run.recipe.env.model_dump(include={"reply_format", "reasoning", "system_prompt"})
    write_json(run.folder.model_of(name) / PROMPTING_FILE, prompting)
    run.roles.send_weights()
    left_out = {"training_prompts_too_long": len(run.sets.train) - len(run.trainable)}
    return {**_evaluate(run, name, run.env, parent), **training, **left_out}


def _with_folders(run: Run, reward: RewardConfig) -> RewardConfig:
    if not isinstance(reward, LearnedReward):
        return reward
    stages = {role: name for role, name in reward.models.items() if name in run.recipe.named_stages}
    return reward.model_copy(update={role: run.model_of(name) for role, name in stages.items()})


def _evaluate(run: Run, name: str, env: RepairEnv, parent: str | None = None) -> dict[str, Any]:
    summaries = {}
    for benchmark, tasks in [(None, run.sets.held_out), *run.sets.benchmarks.items()]:
        evaluation = evaluate(f"{name}, {benchmark or 'held-out'}", tasks, env, run.chat, run.roles)
        folder = run.folder.eval_folder(benchmark)
        evaluation.save(folder / f"{name}.jsonl")
        summary = summaries[benchmark] = evaluation.summary()
        if parent is not None:
            before = [row.fields["status"] == "passed" for row in read_rows(folder / f"{parent}.jsonl")]
            gain = paired_gain(before, evaluation.passes, [task.family for task in tasks])
            summary["gain"] = {"over": parent, "value": gain.value, "interval": [gain.low, gain.high]}
    say(f"{name}: held-out pass@1 is {summaries[None]['pass_at_1']:.1%}")
    retrieval = env.config.retrieval if any(task.repository for task in run.sets.all) else None
    prompting = {"reply_format": env.config.reply_format, "retrieval": retrieval}
    return {**summaries.pop(None), **prompting, "benchmarks": summaries}
