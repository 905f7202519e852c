"""Prints the results of a run or an evaluation as tables."""

from collections import Counter
from pathlib import Path
from typing import Any

from rich.syntax import Syntax
from rich.table import Table

from repairgym.common import read_rows
from repairgym.jobs.console import output, show
from repairgym.jobs.evaluation.grade import describe
from repairgym.jobs.store import RunFolder
from repairgym.tasks import load_tasks, read_reply, write_diff


def show_run(folder: RunFolder, summary: dict[str, Any]) -> None:
    stages = summary["stages"]
    for result in summary["data"]:
        show(_describe_data(result))
    if summary["reward_models"]:
        output.print(_reward_model_table(summary["reward_models"]))
    if summary["editors"]:
        output.print(_editor_table(summary["editors"]))
    if not stages:
        return
    output.print(_pass_rate_table("Held-out", stages, stages))
    _show_how_code_was_chosen(stages[-1])
    if "leak" in stages[-1]:
        shares = ", ".join(f"{stage['name']} {stage['leak']:.1%}" for stage in stages if "leak" in stage)
        show(f"The share of the fix that the feedback gave away: {shares}")
    for benchmark in dict.fromkeys(name for stage in stages for name in stage["benchmarks"]):
        scored = [stage for stage in stages if benchmark in stage["benchmarks"]]
        output.print(_pass_rate_table(benchmark, scored, [stage["benchmarks"][benchmark] for stage in scored]))
        _show_how_code_was_chosen(scored[-1]["benchmarks"][benchmark])
    for note in summary.get("split", {}).get("notes", []):
        show(note)
    if len(stages) > 1:
        _show_repair(folder, stages[-1]["name"])
        show(f"The model is in {folder.location}/model")


def show_evaluation(summary: dict[str, Any], out: Path) -> None:
    title = _describe_tasks(summary, summary["retrieval"])
    table = Table("Measure", "Rate", "95% interval", title=title)
    rows = {"greedy pass@1": {"value": summary["pass_at_1"], "interval": summary["interval"]}}
    rows |= {f"sampled {name.replace('_at_', '@')}": row for name, row in summary["sampled"].items()}
    for name, row in rows.items():
        table.add_row(name, f"{row['value']:.1%}", _interval(row))
    output.print(table)
    _show_how_code_was_chosen(summary)
    show(f"Greedy replies: {describe(Counter(summary['statuses']))}")
    if left_out := summary["left_out"]:
        show(f"{len(left_out)} of the tasks could not be prepared, and count as not passed; summary.json says why")
    if caveats := summary["expected_to_fail"]:
        show(f"These count, though the sandbox is expected to fail them: {', '.join(caveats)}")
    if "endings" in summary:
        show(f"Episodes' endings: {describe(Counter(summary['endings']))}")
    show(f"Replies, results and predictions are in {out}")


def show_rounds(summary: dict[str, Any], out: Path) -> None:
    title = f"{summary['num_tasks']} tasks, feedback: {summary['feedback']}"
    table = Table("Round", "pass@1 so far", "95% interval", "Given feedback", "Fix given away", title=title)
    for row in summary["rounds"]:
        rates = f"{row['pass_at_1']:.1%}", _interval(row)
        table.add_row(str(row["round"]), *rates, str(row["with_feedback"]), f"{row['leak']:.1%}")
    output.print(table, f"Feedback, edits and predictions are in {out}")


def show_reward_accuracy(summary: dict[str, Any], out: Path) -> None:
    scorers = summary["scorers"]
    labels = [f"{each['kind']} {number}" for number, each in enumerate(scorers, 1)]
    table = Table("Measure", *labels, title=f"Correct and wrong feedback on {summary['num_tasks']} tasks")
    for measure in (name for name in scorers[0] if name not in ("kind", "model")):
        table.add_row(measure, *("undefined" if each[measure] is None else f"{each[measure]:.3f}" for each in scorers))
    output.print(table)
    for label, each in zip(labels, scorers, strict=True):
        show(f"{label}: {each['model']}")
    show(f"The figures are in {out / 'summary.json'}")


def _describe_tasks(score: dict[str, Any], retrieval: str | None) -> str:
    tasks, num_located = f"{score['num_tasks']} tasks", score.get("located_by_tests")
    if retrieval is None:
        return tasks
    if retrieval == "tests" or num_located == score["num_tasks"]:
        return f"{tasks}, tests retrieval"
    return f"{tasks}, {retrieval} retrieval" + (f", tests for {num_located}" if num_located else "")


def _show_how_code_was_chosen(score: dict[str, Any]) -> None:
    if count := score.get("located_by_tests"):
        caveat = "so the score does not measure finding the bug unaided"
        show(f"For {count} tasks, the failing tests chose the code in the prompt, {caveat}")


def _interval(row: dict[str, Any]) -> str:
    return "{:.1%} to {:.1%}".format(*row["interval"])


def _pass_rate_table(title: str, stages: list[dict[str, Any]], scores: list[dict[str, Any]]) -> Table:
    title = f"{title} pass@1, greedy, on {_describe_tasks(scores[-1], stages[0]['retrieval'])}"
    table = Table("Stage", "Format", "pass@1", "95% interval", "Gain in points (95% interval)", title=title)
    for stage, score in zip(stages, scores, strict=True):
        change = ""
        if gain := score.get("gain"):
            low, high = (100 * bound for bound in gain["interval"])
            change = f"{100 * gain['value']:+.1f} ({low:+.1f} to {high:+.1f}) over {gain['over']}"
        name = stage["name"]
        if left_out := score.get("left_out"):
            name += f" ({len(left_out)} not prepared)"
        table.add_row(name, stage["reply_format"], f"{score['pass_at_1']:.1%}", _interval(score), change)
    return table


def _describe_data(result: dict[str, Any]) -> str:
    if result["kind"] == "demonstrations":
        sources = (f"{own['kept']} of {own['offered']} from the {name}" for name, own in result["sources"].items())
        return f"{result['name']}: passed the tests: {', '.join(sources)}"
    if result["kind"] == "candidates":
        mean, best = result["mean_reward"], result["best_reward"]
        return f"{result['name']}: the mean reward is {mean:.3f}, and of each task's best {best:.3f}"
    rules = ", ".join(f"{rule} {share:.1%}" for rule, share in result["train"]["rules"].items())
    return f"{result['name']}: {result['train']['num_patches']} training patches, labelled by: {rules}"


def _editor_table(results: list[dict[str, Any]]) -> Table:
    table = Table("Stage", "Feedback", "pass@1", "95% interval", "Tasks", title="Editors, on held-out tasks")
    for result in results:
        for number, (kind, row) in enumerate(result["held_out"].items()):
            figures = f"{row['pass_at_1']:.1%}", _interval(row), str(row["num_tasks"])
            table.add_row("" if number else result["name"], kind, *figures)
    return table


def _reward_model_table(results: list[dict[str, Any]]) -> Table:
    table = Table("Stage", "Reads", "Measure", "Value", "Chance", "Count", title="Reward models, on held-out tasks")
    for result in results:
        for number, (measure, row) in enumerate(result["held_out"].items()):
            figures = ("" if row.get(key) is None else f"{row[key]:.3f}" for key in ("value", "chance"))
            names = ("", "") if number else (result["name"], result["reads"])
            table.add_row(*names, measure, *figures, str(row["count"]))
    return table


def _show_repair(folder: RunFolder, stage: str) -> None:
    """Prints one held-out repair that passed, preferring a task that the untrained model failed."""
    held_out = folder.eval_folder()
    before, after = ([row.fields for row in read_rows(held_out / f"{name}.jsonl")] for name in ("base", stage))
    repaired = [number for number, row in enumerate(after) if row["status"] == "passed"]
    if repaired:
        easy = {row["task_id"] for row in before if row["status"] == "passed"}
        number = min(repaired, key=lambda number: after[number]["task_id"] in easy)
        task = next(each for each in load_tasks(held_out / "tasks.jsonl") if each.id == after[number]["task_id"])
        output.print(f"A held-out repair by {stage}, which passes its tests. {task.id}: {task.description}")
        if feedback := after[number].get("feedback"):
            output.print(f"Its feedback: {feedback}")
        if task.repository is None:
            changes = read_reply(after[number]["completion"], task.files).patch.apply(task.files)
            output.print(Syntax(write_diff(task.files, changes).rstrip(), "diff", background_color="default"))
