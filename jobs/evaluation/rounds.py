"""Evaluates an editor that is given feedback, and tries again on what still fails."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from repairgym.actors import split_source
from repairgym.common import FORMAT_VERSION, write_rows
from repairgym.envs import GREEDY, Editor, EditRequest, EpisodeRequest, FeedbackEnv, in_order, run_episodes
from repairgym.envs.agents.visible_tests import describe_failure
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.cached_policy import CachedPolicy, open_cached
from repairgym.jobs.evaluation.grade import grade_all
from repairgym.jobs.evaluation.run import EvalConfig
from repairgym.jobs.evaluation.statistics import pass_rate
from repairgym.jobs.store import exclusive_folder, trained_env, verdict_row, write_json
from repairgym.rewards import Attempt, leak_of
from repairgym.tasks import Grader, Patch, PatchError, Submission, Task, Verdict, save_tasks


def evaluate_editor(
    config: EvalConfig, source: str, num_rounds: int, concurrency: int, tasks: Sequence[Task], grader: Grader, out: Path
) -> dict[str, Any]:
    """Writes the results to `out`, and returns the summary. `source` is none, execution, self, or a model."""
    env = config.env
    num_loaded = 1 if source in ("none", "execution", "self") else 2
    model = open_cached(config.model, config.endpoint, concurrency, env, out, num_loaded)
    feedback: str | CachedPolicy = source
    if source == "self":  # Its own template asks for code.
        feedback = replace(model, env=env.model_copy(update={"template": None}))
    elif source not in ("none", "execution"):
        own = trained_env(source, max_prompt_tokens=env.max_prompt_tokens, max_reply_tokens=env.max_reply_tokens)
        feedback = open_cached(*split_source(source), concurrency, own, out, num_loaded)
    with exclusive_folder(out, marker=".repairgym-rounds", kind="the folder of an evaluation with feedback"):
        rounds = _run_rounds(tasks, Editor(model, env), feedback, num_rounds, grader, out)
        settings = {"model": config.model, "endpoint": config.endpoint, "feedback": source, "rounds": num_rounds}
        write_json(out / "settings.json", settings | env.model_dump())
        save_tasks(out / "tasks.jsonl", tasks)
        final = {name: rounds[-1][name] for name in ("pass_at_1", "interval")}
        summary = {"model": config.model, "feedback": source, "num_tasks": len(tasks), **final, "rounds": rounds}
        write_json(out / "summary.json", summary)
    return summary


def _run_rounds(
    tasks: Sequence[Task], editor: Editor, source: str | CachedPolicy, num_rounds: int, grader: Grader, out: Path
) -> list[dict[str, Any]]:
    """Edits the tasks that still fail, round after round. Each round's pass rate includes the earlier rounds."""
    as_given = grade_all([Submission(task, Patch()) for task in tasks], grader, "running the bugs")
    # For each task, its latest files that could be tested, and their verdict.
    drafts = {task.id: (task, verdict) for task, verdict in zip(tasks, as_given, strict=True)}
    waiting, rows, rounds = list(tasks), [], []
    for number in range(1, num_rounds + 1):
        current = [drafts[task.id] for task in waiting]
        requests = list(map(EditRequest, (task for task, _ in current), _feedback(source, current)))
        edits = [edit for [edit] in editor.edit(requests, GREEDY)]
        patches = [_whole_patch(edit) for edit in edits]
        verdicts = grade_all(list(map(Submission, waiting, patches)), grader, f"round {number}")
        for each, edit, verdict in zip(requests, edits, verdicts, strict=True):
            if verdict.status != "patch_error":
                drafts[each.task.id] = _edited(edit), verdict
            texts = {"feedback": each.feedback, "completion": edit.text}
            draft = {"draft": each.task.files} if number > 1 else {}
            rows.append({"task_id": each.task.id, "round": number, **draft, **texts, **verdict_row(verdict)})
        waiting = [task for task, verdict in zip(waiting, verdicts, strict=True) if verdict.status != "passed"]
        failing = {task.id for task in waiting}
        rate = pass_rate([task.id not in failing for task in tasks], [task.family for task in tasks])
        pairs = zip(requests, edits, strict=True)
        leaks = [leak_of(Attempt(each.task, each.feedback, edit.reply)) for each, edit in pairs if each.feedback]
        figures = {"round": number, **rate.as_json("pass_at_1")}
        statuses = dict(Counter(verdict.status for verdict in verdicts))
        rounds.append({**figures, "with_feedback": len(leaks), "leak": fmean(leaks or [0]), "statuses": statuses})
        say(f"round {number}: {rate.value:.1%} pass")
    write_rows(out / "results.jsonl", ({"version": FORMAT_VERSION, **row} for row in rows))
    final = ({"version": FORMAT_VERSION, "task_id": name, "files": task.files} for name, (task, _) in drafts.items())
    write_rows(out / "predictions.jsonl", final)
    return rounds


def _feedback(source: str | CachedPolicy, drafts: Sequence[tuple[Task, Verdict]]) -> list[str | None]:
    """Returns feedback on each draft. `execution` quotes the first failing test, which no other source sees."""
    if isinstance(source, str):
        return [describe_failure(*draft) if source == "execution" else None for draft in drafts]
    episodes = run_episodes(FeedbackEnv(source.env), [EpisodeRequest(task) for task, _ in drafts], source)
    return [episode.attempt.text if episode.turns else None for episode in in_order(episodes)]


def _edited(edit: Attempt) -> Task:
    files = {**edit.task.files, **edit.reply.patch.apply(edit.task.files)}
    return edit.task.model_copy(update={"files": {path: text or "" for path, text in files.items()}})


def _whole_patch(edit: Attempt) -> Patch:
    """The patch against the original task, so that its tests stay protected in every round."""
    with suppress(PatchError):
        return Patch.from_files(_edited(edit).files)
    return Patch(problem=edit.reply.patch.problem or "the edit does not apply")
