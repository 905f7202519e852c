"""Evaluates a model on tasks, and writes its replies, their verdicts and a summary to a folder."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from repairgym.common import InfrastructureError, InputError, read_rows, write_rows
from repairgym.common.schema import Record
from repairgym.envs import Env, EnvConfig, Policy, Turn, repair_env
from repairgym.envs.episodes import NO_REPLY, Adviser, Episode, EpisodeRequest, replay, run_episodes, sample_seeds
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.cached_policy import version_of
from repairgym.jobs.evaluation.grade import grade_to_file
from repairgym.jobs.evaluation.prompting import add_context
from repairgym.jobs.evaluation.statistics import pass_at_k, pass_rate
from repairgym.jobs.store import JsonlStore, Row, exclusive_folder, read_json, write_json
from repairgym.rewards import Attempt
from repairgym.sandbox import Environments, LocalGrader
from repairgym.tasks import Grader, Patch, PatchError, Submission, Task, write_diff

_USUAL_KS = (1, 5, 10, 20, 50, 100)
Key = tuple[str, int]
"""A task's id and the number of a sample. Sample 0 is the greedy one."""


class EvalConfig(Record):
    """The model under evaluation, and how it is sampled."""

    model: str
    endpoint: str | None = None
    env: EnvConfig
    samples: int = Field(default=0, ge=0)
    """How many replies are sampled for pass@k, beside the greedy one."""
    temperature: float = Field(default=0.2, gt=0)
    seed: int = 0
    feedback: str | None = None
    """The model that speaks between an agent's turns."""


def evaluate_model(
    config: EvalConfig,
    tasks: Sequence[Task],
    policy: Policy,
    grader: Grader,
    environments: Environments,
    out: Path,
    adviser: Adviser | None = None,
) -> dict[str, Any]:
    env = repair_env(config.env)
    env = env.in_sandbox(grader) if isinstance(grader, LocalGrader) else env
    with exclusive_folder(out, marker=".repairgym-eval", kind="an evaluation's folder"):
        _store_settings(config, tasks, out)
        tasks = add_context(tasks, env, policy.count_tokens, environments)
        fitting = [task for task in tasks if env.fits(task, policy.count_tokens)]
        if num_long := len(tasks) - len(fitting):
            say(f"{num_long} prompts are longer than --max-prompt-tokens, and count as failed")
        episodes = collect_episodes(config, env, fitting, policy, out / "completions.jsonl", adviser)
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
        if config.env.agent is not None:
            summary["endings"] = dict(Counter(episode.ending for episode in episodes.values()))
        write_json(out / "summary.json", summary)
        return summary


def _store_settings(config: EvalConfig, tasks: Sequence[Task], out: Path) -> None:
    """Stores the settings. Only `samples` may differ from stored ones, or unrelated replies would be mixed."""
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
    """A prediction as the SWE-bench harness reads it. A repair that does not apply is an empty diff."""
    task = submission.task
    sources = task.sources(environments.prepare(task).tree)
    try:
        diff = write_diff(sources, submission.patch.apply(sources))
    except PatchError:
        diff = ""
    return {"instance_id": task.id, "model_name_or_path": config.model, "model_patch": diff}


def _summarise(config: EvalConfig, tasks: Sequence[Task], statuses: list[list[str]]) -> dict[str, Any]:
    families = [task.family for task in tasks]
    ks = [k for k in sorted({*_USUAL_KS, config.samples}) if 0 < k <= config.samples]
    num_passed = [own[1:].count("passed") for own in statuses]
    scores = {k: [pass_at_k(config.samples, count, k) for count in num_passed] for k in ks}
    return {
        "model": config.model,
        "num_tasks": len(tasks),
        **pass_rate([own[0] == "passed" for own in statuses], families).as_json("pass_at_1"),
        "statuses": dict(Counter(own[0] for own in statuses)),
        "sampled": {f"pass_at_{k}": pass_rate(scores[k], families).as_json() for k in ks},
        "sampled_statuses": dict(Counter(status for own in statuses for status in own[1:])),
        "retrieval": config.env.retrieval if not config.env.agent and any(task.repository for task in tasks) else None,
    }


def collect_episodes(
    config: EvalConfig, env: Env, tasks: list[Task], policy: Policy, path: Path, adviser: Adviser | None = None
) -> dict[Key, Episode]:
    """Samples episodes into a file from which an interrupted run resumes, and rebuilds each from its replies."""
    requests = {
        (task.id, number): EpisodeRequest(task, seed, config.temperature if number else 0)
        for task in tasks
        for number, seed in enumerate(sample_seeds(str(config.seed), 0, 0, task, config.samples + 1))
    }

    def sample(keys: list[Key]) -> Iterator[Row]:
        for index, episode in run_episodes(env, [requests[key] for key in keys], policy, adviser=adviser):
            yield {"task_id": keys[index][0], "sample": keys[index][1], **_row(episode)}

    (store := JsonlStore(path, "task_id", "sample")).fill("sampling", {key: key for key in requests}, sample)
    return {key: _episode(env, request, store.rows[key]) for key, request in requests.items()}


def _row(episode: Episode) -> Row:
    if not episode.turns:
        return {"completion": "", "unfinished": "prompt_too_long"}
    if episode.attempt.authors is not None:
        return {"completion": episode.attempt.text, "ending": episode.ending, "transcript": episode.transcript}
    *earlier, last = episode.turns
    row: Row = {"completion": last.text} | ({"unfinished": "out_of_tokens"} if last.stop_reason == "length" else {})
    return row | ({"earlier_replies": [turn.text for turn in earlier]} if earlier else {})


def _episode(env: Env, request: EpisodeRequest, row: Row) -> Episode:
    """Replays the stored replies. An agent's commands are never run again, so its row holds the diff."""
    text, reason = row["completion"], row.get("unfinished")
    if reason == "prompt_too_long":
        return Episode((), reason, Attempt(request.task, "", NO_REPLY))
    if "transcript" in row:
        turns = tuple(Turn(message["content"]) for message in row["transcript"] if message["role"] == "assistant")
        return Episode(turns, row["ending"], Attempt(request.task, text, env.read(request.task, text)))
    return replay(
        env, request, [*map(Turn, row.get("earlier_replies", ())), Turn(text, "length" if reason else "stop")]
    )
