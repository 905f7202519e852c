"""Evaluates a model on tasks, and writes the tasks, its replies, their verdicts and a summary to a folder."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field

from repairgym.common import InfrastructureError, InputError, write_rows
from repairgym.common.schema import Record, validating
from repairgym.envs import Env, EnvConfig, Messages, Policy, Turn, repair_env
from repairgym.envs.episodes import NO_REPLY, Adviser, Episode, EpisodeRequest, replay, run_episodes, sample_seeds
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.cached_policy import version_of
from repairgym.jobs.evaluation.grade import graded_rows
from repairgym.jobs.evaluation.preparation import NeededSet, Preparer, count_located_by_tests
from repairgym.jobs.evaluation.statistics import Estimate, pass_at_k, pass_rate
from repairgym.jobs.store import JsonlStore, Row, exclusive_folder, migrations, read_json, write_json
from repairgym.rewards import Attempt
from repairgym.sandbox import LocalGrader, Sandbox
from repairgym.tasks import Detail, Grader, Patch, PatchError, Submission, Task, save_tasks, write_diff
from repairgym.tasks.fingerprints import digest_of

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
    sandbox: Sandbox,
    grader: Grader,
    out: Path,
    adviser: Adviser | None = None,
    detail: Detail = "tests",
) -> dict[str, Any]:
    """Goes through the tasks a window at a time, so that each environment is used up before it is evicted.

    The `sandbox` prepares the tasks, and the `grader` tests the repairs in it.
    """
    env = repair_env(config.env)
    env = env.in_sandbox(sandbox) if isinstance(sandbox, LocalGrader) else env
    preparer = Preparer(sandbox, env, policy.count_tokens, NeededSet("evaluation", len(tasks)))
    statuses, predictions, endings, counts = dict[str, list[str]](), list[Row](), Counter[str](), Counter[str]()

    def results(window: list[Task]) -> Iterator[Row]:
        fitting = [task for task in window if env.fits(task, policy.count_tokens)]
        episodes = collect_episodes(config, env, fitting, policy, out / "completions.jsonl", adviser)
        too_long = {task_id for (task_id, _), episode in episodes.items() if not episode.turns}
        counts.update(over_our_limit=len(window) - len(fitting), over_server_limit=len(too_long))
        counts["cut_off"] += sum(episode.attempt.was_cut_off for episode in episodes.values())
        endings.update(episode.ending for episode in episodes.values())

        def patch(task: Task, number: int) -> Patch:
            episode = episodes.get((task.id, number))
            if episode is None or task.id in too_long:
                return NO_REPLY.patch
            own = episode.attempt.reply.patch
            is_cut_short = own.problem is not None and episode.attempt.was_cut_off
            return Patch(problem=f"it ran out of tokens: {own.problem}") if is_cut_short else own

        width = config.samples + 1
        everything = (
            Submission(task, patch(task, number), detail=detail) for task in window for number in range(width)
        )
        for row in graded_rows(everything, width * len(window), grader):
            statuses.setdefault(row["task_id"], []).append(row["status"])
            yield row
        diffs = [
            sandbox.inspect(_diff, t, patch(t, 0)) if t.repository else partial(_diff, None, t, patch(t, 0))
            for t in window
        ]
        for task, diff in zip(window, diffs, strict=True):
            predictions.append({"instance_id": task.id, "model_name_or_path": config.model, "model_patch": diff()})

    with exclusive_folder(out, marker=".repairgym-eval", kind="an evaluation's folder"):
        _store_settings(config, tasks, out)
        save_tasks(out / "tasks.jsonl", tasks)
        write_rows(out / "results.jsonl", (row for each in preparer.windows(tasks, "tasks") for row in results(each)))
        shown = [preparer.shown.get(task.id, task) for task in tasks]
        if preparer.shown:  # A repository task now has the code that its prompt showed.
            save_tasks(out / "tasks.jsonl", shown)
        preparer.report_hidden_repairs()
        _report_limits(counts, endings.total())
        num_failed = sum(own.count("executor_error") for own in statuses.values())
        if num_failed:
            raise InfrastructureError(f"{num_failed} repairs could not be run; see {out / 'results.jsonl'}")
        write_rows(out / "predictions.jsonl", predictions)
        summary, tried = _summarise(config, tasks, statuses), [task for task in shown if task.id in statuses]
        summary["prompts_too_long"] = counts["over_our_limit"] + counts["over_server_limit"]
        summary |= {"replies_out_of_tokens": counts["cut_off"], "left_out": preparer.left_out}
        summary["located_by_tests"] = count_located_by_tests(tried, env)
        summary["expected_to_fail"] = {task.id: task.caveat for task in tried if task.caveat}
        if config.env.agent is not None:
            summary["endings"] = dict(endings)
        write_json(out / "summary.json", summary)
        return summary


def _report_limits(counts: Counter[str], num_replies: int) -> None:
    if counts["over_our_limit"]:
        say(f"{counts['over_our_limit']} prompts are longer than --max-prompt-tokens, and count as failed")
    if counts["over_server_limit"]:
        say(f"{counts['over_server_limit']} prompts are longer than the server allows, and count as failed")
    if counts["cut_off"]:
        say(f"{counts['cut_off']} of {num_replies} replies ran out of tokens; --max-reply-tokens gives them more")


def _store_settings(config: EvalConfig, tasks: Sequence[Task], out: Path) -> None:
    """Stores the settings. Only `samples` may differ from stored ones, or unrelated replies would be mixed."""
    settings = config.model_dump(mode="json", exclude={"samples", "env"}) | config.env.model_dump(mode="json")
    settings |= {"tasks": digest_of(tasks), "version of the model": version_of(config.model)}
    path, completions = out / "settings.json", out / "completions.jsonl"
    stored = read_json(path) if completions.exists() and completions.stat().st_size else None
    if stored:
        with validating(path):
            stored = migrations.upgrade_evaluation(stored, tasks)
        for key, value in stored.items():
            if value != settings.get(key):
                raise InputError(f"{out} holds an evaluation with another {key}; choose another --out")
    write_json(path, settings)


def _diff(sandbox: LocalGrader | None, task: Task, patch: Patch) -> str:
    """A repair as the SWE-bench harness reads it. One that does not apply is an empty diff."""
    sources = task.sources(sandbox.tree_of(task) if sandbox else {})
    try:
        changes = patch.apply(sources)
        is_plain = all(edit.data is None and edit.mode is None for edit in patch.edits)
        return write_diff(sources, changes) if is_plain or patch.diff is None else patch.diff
    except PatchError:
        return ""


def _summarise(config: EvalConfig, tasks: Sequence[Task], statuses: Mapping[str, list[str]]) -> dict[str, Any]:
    """Scores all the tasks. Those that could not be prepared have no `statuses`."""

    def rate(samples: slice, k: int) -> Estimate:
        tried = {task_id: own[samples] for task_id, own in statuses.items()}
        scores = {task_id: pass_at_k(len(own), own.count("passed"), k) for task_id, own in tried.items()}
        return pass_rate([scores.get(task.id) for task in tasks], [task.family for task in tasks])

    ks = [k for k in sorted({*_USUAL_KS, config.samples}) if 0 < k <= config.samples]
    return {
        "model": config.model,
        "num_tasks": len(tasks),
        **rate(slice(1), 1).as_json("pass_at_1"),
        "statuses": dict(Counter(own[0] for own in statuses.values())),
        "sampled": {f"pass_at_{k}": rate(slice(1, None), k).as_json() for k in ks},
        "sampled_statuses": dict(Counter(status for own in statuses.values() for status in own[1:])),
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

    store = JsonlStore(path, "task_id", "sample")
    store.fill("sampling", {key: key for key in requests}, sample)
    return {key: _episode(env, request, store[key]) for key, request in requests.items()}


def _row(episode: Episode) -> Row:
    if not episode.turns:
        return {"completion": "", "unfinished": "prompt_too_long"}
    if episode.attempt.authors is not None:
        conversation = {"prompt": episode.prompt, "tools": episode.tools, "transcript": _with_reasoning(episode)}
        return {"completion": episode.attempt.text, "ending": episode.ending, **conversation}
    *earlier, last = episode.turns
    row: Row = {"completion": last.text}
    if last.stop_reason == "length":
        row["unfinished"] = "out_of_tokens"
    if earlier:
        row["earlier_replies"] = [turn.text for turn in earlier]
    return row


def _with_reasoning(episode: Episode) -> Messages:
    """The transcript, with the thinking that an endpoint sent beside each reply."""
    transcript = [dict(message) for message in episode.transcript]
    replies = (message for message in transcript if message["role"] == "assistant")
    for reply, turn in zip(replies, episode.turns, strict=False):
        sent = turn.api_message or {}
        reasoning = sent.get("reasoning_content") or sent.get("reasoning")
        if reasoning and isinstance(reasoning, str):
            reply["reasoning_content"] = reasoning
    return transcript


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
