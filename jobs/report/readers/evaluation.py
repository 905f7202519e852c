"""Reads the folder of `repairgym eval`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from repairgym.jobs.report import stored
from repairgym.jobs.report.content import Rate, RunReport, Stage
from repairgym.jobs.report.diffs import ShownPatch, diff_lines, show_patch
from repairgym.jobs.report.readers.settings import read_settings, short_name
from repairgym.jobs.report.samples import Replies
from repairgym.jobs.report.selection import Allowance
from repairgym.jobs.report.stored import StoredReply, read_document, read_log
from repairgym.jobs.store import migrations
from repairgym.tasks import Prediction, Task, find_spans, read_diff

_SOURCE = "evaluation"
_REPLY_FIELDS = ("completion", "sample", "ending", "transcript")


def reply_files(folder: Path) -> list[Path]:
    """The file of the evaluation's replies. One with feedback keeps them with their results."""
    return [folder / ("completions.jsonl" if (folder / "completions.jsonl").exists() else "results.jsonl")]


def read_evaluation(folder: Path, allowance: Allowance) -> RunReport:
    settings, env, rates = {}, stored.StoredEnv(), []
    if (path := folder / "settings.json").exists():
        settings, env = read_settings(path), read_document(path, stored.StoredEnv)
    if is_finished := (folder / "summary.json").exists():
        summary = read_document(folder / "summary.json", stored.EvaluationSummary)
        settings |= {"model": summary.model} | ({"feedback": summary.feedback} if summary.feedback else {})
        rates = _rates(summary)
    if (completions := folder / "completions.jsonl").exists():
        rows, prefix = _with_results(completions, folder / "results.jsonl"), env.reply_prefix
        predictions = migrations.diffs_in_place_of_tasks(folder)
        diffs = {row.task_id: row.patch or "" for row in read_log(predictions, Prediction)} if predictions else {}
    else:
        rows, prefix, diffs = read_log(folder / "results.jsonl", StoredReply), "", {}

    def show(task: Task | None, row: StoredReply) -> ShownPatch:
        if row.task_id in diffs and not row.sample:
            return ShownPatch(diff_lines(find_spans(read_diff(diffs[row.task_id]), {})))
        return show_patch(task, row, prefix)

    def staged() -> Iterator[tuple[str, StoredReply]]:
        for row in rows:
            (ungraded if row.status == "not_run" else graded).add(row.task_id)
            yield f"round {row.round}" if row.round else "sampled" if row.sample else "greedy", row

    replies, graded, ungraded = Replies(allowance), set[str](), set[str]()
    replies.add_evaluated(_SOURCE, folder, staged(), show)
    title = f"evaluation of {short_name(settings['model'])}" if "model" in settings else _SOURCE
    # While it is resumed with more samples, the summary is still the earlier one.
    return replies.report(title, settings, rates, [Stage(_SOURCE, is_finished and not graded & ungraded)])


def _with_results(completions: Path, results: Path) -> Iterator[StoredReply]:
    """Joins replies to their results, which are in the order of each task's samples. Ungraded replies have none."""
    counts: Counter[str] = Counter()
    verdicts = {}
    for row in read_log(results, StoredReply):
        verdicts[row.task_id, counts[row.task_id]] = row
        counts[row.task_id] += 1
    for reply in read_log(completions, StoredReply):
        verdict = verdicts.get((reply.task_id, reply.sample), reply)
        yield verdict.model_copy(update={name: getattr(reply, name) for name in _REPLY_FIELDS})


def _rates(summary: stored.EvaluationSummary) -> list[Rate]:
    greedy = {f"round {number}": score for number, score in enumerate(summary.rounds, 1)} or {"greedy": summary}
    sampled = {f"sampled {name.replace('_at_', '@')}": estimate for name, estimate in summary.sampled.items()}
    rate = partial(Rate, _SOURCE, num_tasks=summary.num_tasks, num_unprepared=len(summary.left_out))
    return [
        *(rate(name, score.pass_at_1, score.interval) for name, score in greedy.items()),
        *(rate(name, score.value, score.interval) for name, score in sampled.items()),
    ]
