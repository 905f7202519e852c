"""The stages that end with a policy and its evaluation: base, SFT, DPO, PPO, GRPO and RLlib's."""

import random
from statistics import fmean
from typing import Any

from repairgym.envs.feedback import Env
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import say
from repairgym.jobs.feeds import DemonstrationFeed, SampleFeed
from repairgym.jobs.folders import write_json
from repairgym.jobs.held_out import evaluate
from repairgym.jobs.loop import Feed
from repairgym.jobs.recipe import BASE
from repairgym.jobs.run_folder import PROMPTING_FILE
from repairgym.jobs.stages.candidates import preferences
from repairgym.jobs.stages.demonstrations import demonstrations_for
from repairgym.jobs.stages.kinds import DpoStage, PolicyStage, RllibStage, RlStage, SftStage
from repairgym.jobs.stages.run import Run
from repairgym.jobs.statistics import paired_gain
from repairgym.tasks.rows import read_rows


def score_base(run: Run) -> dict[str, Any]:
    run.sample_from(BASE)
    if run.recipe.editor is not None or run.recipe.env.template is not None:
        return _evaluate(run, BASE, run.env)
    envs = [RepairEnv(run.recipe.env.model_copy(update={"reply_format": f})) for f in run.recipe.base.formats]
    trial = random.Random(0).sample(run.trainable, min(run.recipe.base.trial_tasks, len(run.trainable)))

    def merit(env: RepairEnv) -> float:
        return fmean(evaluate(f"base, trying {env.config.reply_format}", trial, env, run.chat, run.roles).passes)

    return _evaluate(run, BASE, max(envs, key=merit) if len(envs) > 1 else envs[0])


def train_policy(run: Run, name: str, stage: PolicyStage) -> dict[str, Any]:
    if isinstance(stage, RllibStage):
        from repairgym.jobs.stages.rllib import train_with_rllib

        training = train_with_rllib(run, name, stage)
        run.sample_from(name)
    else:
        training = run.train(name, stage, run.model_of(run.recipe.parent_of(name)), _feed(run, name, stage))
        run.roles.send_weights()
    write_json(run.folder.model_of(name) / PROMPTING_FILE, run.recipe.env.prompting)
    left_out = {"training_prompts_too_long": len(run.sets.train) - len(run.trainable)}
    return {**_evaluate(run, name, run.env, run.recipe.parent_of(name)), **training, **left_out}


def _feed(run: Run, name: str, stage: SftStage | DpoStage | RlStage) -> Feed:
    seed = f"{run.recipe.seed}/{name}"
    if isinstance(stage, RlStage):
        located = stage.model_copy(update={"rewards": run.with_folders(stage.rewards)})
        return SampleFeed(run.trainable, located, seed, run.env, run.roles)
    shown = demonstrations_for(run, name, stage) if isinstance(stage, SftStage) else preferences(run, name, stage)
    return DemonstrationFeed(shown, stage.batch_tasks, seed, run.env, run.roles)


def _evaluate(run: Run, name: str, env: Env, parent: str | None = None) -> dict[str, Any]:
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
    prompting = {
        "reply_format": env.config.reply_format if isinstance(env, RepairEnv) else "feedback",
        "retrieval": retrieval,
    }
    return {**summaries.pop(None), **prompting, "benchmarks": summaries}
