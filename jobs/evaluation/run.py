"""Evaluates a model on tasks, and writes its replies, their verdicts and a summary to a folder."""

import hashlib
from collections import ChainMap, Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repairgym.common.errors import InfrastructureError, InputError
from repairgym.common.rows import read_rows, write_rows
from repairgym.envs.config import EnvConfig
from repairgym.envs.episodes import NO_REPLY
from repairgym.envs.policy import Policy
from repairgym.envs.repair import repair_env
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.cached_policy import version_of
from repairgym.jobs.evaluation.grade import grade_to_file
from repairgym.jobs.evaluation.prompting import add_context
from repairgym.jobs.evaluation.replies import EvalConfig, collect_episodes
from repairgym.jobs.evaluation.statistics import pass_at_k, pass_rate
from repairgym.jobs.store.folders import exclusive_folder, read_json, write_json
from repairgym.sandbox.environments import Environments
from repairgym.tasks.diffs import write_diff
from repairgym.tasks.patch import Patch, PatchError
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Grader, Submission

_USUAL_KS = (1, 5, 10, 20, 50, 100)


def evaluate_model(
    config: EvalConfig, tasks: Sequence[Task], policy: Policy, grader: Grader, environments: Environments, out: Path
) -> dict[str, Any]:
    env = repair_env(config.env)
    with exclusive_folder(out, marker=".repairgym-eval", kind="an evaluation's folder"):
        _adopt(config, tasks, out)
        tasks = add_context(tasks, env, policy.count_tokens, environments)
        fitting = [task for task in tasks if env.fits(task, policy.count_tokens)]
        if num_long := len(tasks) - len(fitting):
            say(f"{num_long} prompts are longer than --max-prompt-tokens, and count as failed")
        episodes = collect_episodes(config, env, fitting, policy, out / "completions.jsonl")
        if too_long := {task_id for (task_id, _), episode in episodes.items() if not episode.turns}:
            say(f"{len(too_long)} prompts are longer than the server allows, and count as failed")
        if num_cut_off := sum(episode.attempt.was_cut_off for episode in episodes.values()):
            say(f"{num_cut_off} of {len(episodes)} replies ran out of tokens; --max-reply-tokens gives them more")

        def submission(task: Task, number: int) -> Submission:
            if (episode := episodes.get((task.id, number))) is None or task.id in too_long:
                return Submission(task, NO_REPLY.patch)
            patch = episode.attempt.reply.patch
            is_cut_short = patch.problem is not None and episode.attempt.was_cut_off
            return Submission(task, Patch(problem=f"it ran out of tokens: {patch.problem}") if is_cut_short else patch)

        width = config.samples + 1
        everything = (submission(task, number) for task in tasks for number in range(width))
        if num_failed := grade_to_file(everything, width * len(tasks), grader, out / "results.jsonl")["executor_error"]:
            raise InfrastructureError(f"{num_failed} repairs could not be run; see {out / 'results.jsonl'}")
        write_rows(out / "predictions.jsonl", (_prediction(config, submission(t, 0), environments) for t in tasks))
        statuses = [row.fields["status"] for row in read_rows(out / "results.jsonl")]
        summary = _summarise(config, tasks, [statuses[at : at + width] for at in range(0, len(statuses), width)])
        summary |= {"prompts_too_long": num_long + len(too_long), "replies_out_of_tokens": num_cut_off}
        write_json(out / "summary.json", summary)
        return summary


def _adopt(config: EvalConfig, tasks: Sequence[Task], out: Path) -> None:
    """More samples can be added later; other changes would mix replies that do not belong together."""
    digest = hashlib.sha256(ascii([vars(task) for task in tasks]).encode()).hexdigest()[:16]
    settings = {**config.model_dump(exclude={"samples", "env"}), **config.env.model_dump(), "tasks": digest}
    settings["version of the model"] = version_of(config.model)
    completions = out / "completions.jsonl"
    stored = read_json(out / "settings.json") if completions.exists() and completions.stat().st_size else None
    stored = EnvConfig().model_dump() | stored if stored else {}  # A setting that it lacks was at its default.
    if changed := next((key for key in stored if stored[key] != settings.get(key)), None):
        raise InputError(f"{out} holds an evaluation with another {changed}; choose another --out")
    write_json(out / "settings.json", settings)


def _prediction(config: EvalConfig, submission: Submission, environments: Environments) -> dict[str, Any]:
    """In the form that the SWE-bench harness reads. A repair that does not apply is an empty diff."""
    task = submission.task
    sources = ChainMap(task.files, environments.prepare(task).tree)  # type: ignore[arg-type]
    try:
        diff = write_diff(sources, submission.patch.apply(sources))
    except PatchError:
        diff = ""
    return {"instance_id": task.id, "model_name_or_path": config.model, "model_patch": diff}


def _summarise(config: EvalConfig, tasks: Sequence[Task], statuses: list[list[str]]) -> dict[str, Any]:
    def estimate(scores: list[float]) -> dict[str, Any]:
        rate = pass_rate(scores, [task.family for task in tasks])
        return {"value": rate.value, "interval": [rate.low, rate.high]}

    greedy = estimate([own[0] == "passed" for own in statuses])
    ks = [k for k in sorted({*_USUAL_KS, config.samples}) if 0 < k <= config.samples]
    num_passed = [own[1:].count("passed") for own in statuses]
    return {
        "model": config.model,
        "num_tasks": len(tasks),
        "pass_at_1": greedy["value"],
        "interval": greedy["interval"],
        "statuses": dict(Counter(own[0] for own in statuses)),
        "sampled": {
            f"pass_at_{k}": estimate([pass_at_k(config.samples, count, k) for count in num_passed]) for k in ks
        },
        "sampled_statuses": dict(Counter(status for own in statuses for status in own[1:])),
        "retrieval": config.env.retrieval if any(task.repository for task in tasks) else None,
    }
