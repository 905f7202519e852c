"""Reads the folder of `repairgym eval`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from repairgym.jobs.report import stored
from repairgym.jobs.report.content import Rate, RunReport
from repairgym.jobs.report.diffs import diff_lines
from repairgym.jobs.report.samples import Selection, make_sample
from repairgym.jobs.report.stored import StoredReply, read_document, read_log, read_settings
from repairgym.tasks import Prediction, find_spans, read_diff

_SOURCE = "evaluation"
_REPLY_FIELDS = ("completion", "sample", "ending", "transcript")


def read_evaluation(folder: Path, max_samples: int, max_bytes: int) -> RunReport:
    """Reads the folder. It has no tasks, so only greedy replies, which it also stores as diffs, are shown as diffs."""
    settings = read_settings(folder / "settings.json") if (folder / "settings.json").exists() else {}
    rates = []
    if (folder / "summary.json").exists():
        summary = read_document(folder / "summary.json", stored.EvaluationSummary)
        settings |= {"model": summary.model} | ({"feedback": summary.feedback} if summary.feedback else {})
        rates = _rates(summary)
    if (completions := folder / "completions.jsonl").exists():
        replies, rows = completions, _with_results(completions, folder / "results.jsonl")
        predictions = read_log(folder / "predictions.jsonl", Prediction)
        diffs = {row.task_id: row.patch or "" for row in predictions}
    else:
        replies, rows, diffs = folder / "results.jsonl", read_log(folder / "results.jsonl", StoredReply), {}
    selection, samples = Selection([replies], max_samples, max_bytes), []
    for row in selection.choose(rows):
        stage = f"round {row.round}" if row.round else "sampled" if row.sample else "greedy"
        spans = [] if row.sample else find_spans(read_diff(diffs.get(row.task_id, "")), {})
        samples.append(make_sample(row, _SOURCE, stage, diff_lines(spans)))
    return RunReport(settings, rates, [], samples, selection.num_seen, {})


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
    return [
        *(Rate(_SOURCE, name, s.pass_at_1, s.interval, summary.num_tasks) for name, s in greedy.items()),
        *(Rate(_SOURCE, name, s.value, s.interval, summary.num_tasks) for name, s in sampled.items()),
    ]
