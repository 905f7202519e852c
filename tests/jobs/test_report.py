"""`repairgym report`: what it reads from folders. The page itself is tested in `test_report_page.py`."""

import json
import socket
from dataclasses import replace

import pytest
import yaml

from repairgym.common.rows import write_rows
from repairgym.jobs.report.diffs import credited_diff, show_patch
from repairgym.jobs.report.readers.settings import read_settings
from repairgym.jobs.report.readers.sources import read_runs
from repairgym.jobs.report.stored import StoredReply
from repairgym.jobs.store.folders import write_json
from repairgym.rewards.attempt import Credit
from repairgym.rewards.spans.placement import spread
from repairgym.tasks.replies.reply import write_reply
from repairgym.tasks.task import Task
from report_cases import FIX, TASK, UNFIT, attempt_of, evaluate, make_audited_run, make_run, numbered_tasks, rewrite
from support import asserts_task, read_lines, run_command


def read(path, max_samples=1000):
    [run] = read_runs([str(path)], max_samples).values()
    return run


def trained_stage(run):
    [stage] = [stage for stage in run.stages if stage.step is not None]
    return stage


@pytest.mark.parametrize("reply_format", ["edits", "diff", "whole"])
def test_each_span_shows_the_credit_that_it_was_given(reply_format):
    attempt = attempt_of(write_reply(TASK.files, FIX, reply_format))
    credits = [Credit(0, 0, 9.0), *spread(attempt, [0.75, 0.25]), *spread(attempt, [0.5, -0.5], is_bonus=True)]
    assert [tuple(vars(line).values()) for line in credited_diff(attempt, credits)] == [
        ("@", "main.py:1", None, None),
        ("-", "a = 1", 0.75, 0.5),
        ("+", "a = 5", 0.75, 0.5),
        (" ", "b = 2", None, None),
        ("-", "c = 3", 0.25, -0.5),
        ("+", "c = 4", 0.25, -0.5),
    ]


def test_a_removal_keeps_the_line_after_it_and_distant_spans_are_parted():
    lines = [f"x{number} = 0\n" for number in range(1, 13)]
    attempt = attempt_of(f"```\n{''.join(lines[1:11])}y = 0\n```")
    diff = credited_diff(replace(attempt, task=asserts_task("".join(lines))), [])
    assert "".join(line.sign for line in diff) == "@-   @   -+"
    assert [line.text for line in diff if line.sign == "@"] == ["main.py:1", "main.py:8"]


def test_a_run_in_progress_is_read_up_to_its_torn_line_and_left_as_it_is(tmp_path):
    folder = make_run(tmp_path / "run")
    for name in ("metrics.jsonl", "samples.jsonl"):
        (folder / name).write_text((folder / name).read_text()[:-20])
    before = (folder / "samples.jsonl").read_bytes()
    run = read(folder)
    stage = trained_stage(run)
    assert (stage.step, stage.is_finished, stage.seconds) == (11, False, {"step": 22, "rollout": 5.5})
    assert (len(run.samples), run.rates) == (23, [])
    assert (folder / "samples.jsonl").read_bytes() == before


def test_a_long_run_keeps_whole_groups_from_all_its_length_and_its_figures_use_everything(tmp_path):
    run = read(make_run(tmp_path / "run", 400), max_samples=8)
    assert [sample.step for sample in run.samples] == [100, 100, 200, 200, 300, 300, 400, 400]
    stage = trained_stage(run)
    assert (run.num_samples, stage.curves["learned_reward"].steps[:2]) == (800, [1.5, 3.5])
    assert [sum(each.num_samples for each in half.bins) for half in stage.calibrations] == [400, 400]
    worst, *_, best = stage.calibrations[1].bins
    assert (worst.reward, worst.pass_rate.value, best.reward, best.pass_rate.value) == pytest.approx((-2, 0, 0.75, 1))


def test_an_evaluation_that_is_resumed_with_more_samples_is_unfinished(tmp_path):
    write_json(tmp_path / "summary.json", {"model": "m", "pass_at_1": 1, "interval": [0.2, 1]})
    write_rows(tmp_path / "results.jsonl", [{"task_id": "t", "status": "passed"}])
    for num_replies, is_finished in [(1, True), (2, False)]:
        write_rows(tmp_path / "completions.jsonl", [{"task_id": "t", "sample": n} for n in range(num_replies)])
        assert [stage.is_finished for stage in read(tmp_path).stages] == [is_finished]


def test_the_replies_of_a_stage_that_is_being_run_again_are_left_out(tmp_path):
    folder = make_run(tmp_path / "a", 0)
    for stage in ("base", "sft"):
        evaluate(folder, stage, numbered_tasks(2), {0})
    (folder / "stages/sft/result.json").unlink()
    assert [each.stage for each in read(folder).evaluations] == ["base"]


def test_training_samples_take_the_room_that_evaluated_replies_leave(tmp_path):
    folder = make_run(tmp_path / "a", 50)
    evaluate(folder, "base", numbered_tasks(6), {0})
    sources = [sample.source for sample in read(folder, max_samples=26).samples]
    assert (sources.count("held-out"), sources.count("training")) == (6, 20)


@pytest.mark.parametrize(
    ("files", "status", "headings", "unmatched"),
    [
        ({}, "passed", ["big.py, as written"], None),
        ({}, "not_run", ["big.py, as written"], None),
        ({}, "patch_error", ["big.py, as written, not applied"], ["big.py"]),
        ({"big.py": "pass\n" * 89 + "x = 1\n"}, "passed", ["big.py:87"], None),
    ],
)
def test_lines_are_not_numbered_by_their_place_in_an_excerpt(files, status, headings, unmatched):
    fields = {"repository": {"path": "project"}, "tests": {"kind": "command", "command": "true"}}
    task = Task(id="t", files=files, context={"big.py": "[... line 90 ...]\nx = 1\n"}, **fields)
    reply = "big.py\n<<<<<<< SEARCH\nx = 1\n=======\nx = 2\n>>>>>>> REPLACE"
    shown = show_patch(task, StoredReply(task_id="t", completion=reply, status=status))
    assert ([line.text for line in shown.lines if line.sign == "@"], shown.unmatched) == (headings, unmatched)


def test_a_patch_that_was_never_tested_is_still_known_not_to_apply_and_keeps_its_credit():
    shown = show_patch(TASK, StoredReply(task_id="t", completion=UNFIT), credits=spread(attempt_of(UNFIT), [-0.5]))
    assert shown.problem == "main.py: change 1 does not match the file"
    assert [(line.sign, line.reward) for line in shown.lines] == [("@", None), (" ", None), ("-", -0.5), ("+", -0.5)]


def test_a_slip_that_training_corrects_is_not_drawn_as_applied_where_it_was_refused():
    reply = "<<<<<<< SEARCH\n  a = 1\n=======\n  a = 5\n>>>>>>> REPLACE"
    corrected, refused = (
        show_patch(TASK, StoredReply(task_id="t", completion=reply, status=each)) for each in ("passed", "patch_error")
    )
    assert (corrected.lines[0].text, refused.lines) == ("main.py:1", [])
    assert "indentation is off" in refused.problem


def test_sections_without_names_keep_their_own_settings(tmp_path):
    write_json(path := tmp_path / "settings.json", {"train": [{"source": "a", "weight": w} for w in (1, 2)]})
    assert [value for key, value in read_settings(path).items() if key.endswith("weight")] == ["1", "2"]


def test_a_metric_that_only_ends_in_seconds_is_no_role(tmp_path):
    folder = make_run(tmp_path / "a", 1)
    rewrite(folder / "metrics.jsonl", lambda row: row | {"ending/max_seconds": 0.5})
    assert list(trained_stage(read(folder)).seconds) == ["step", "rollout"]


def test_a_run_without_the_audits_metrics_is_drawn_from_its_stored_samples_alike(tmp_path):
    folder = make_audited_run(tmp_path / "a", is_exploited=True)
    logged = trained_stage(read(folder)).audit
    added = ("audit_reward", "audit_scale", "audit_limit")
    rewrite(folder / "metrics.jsonl", lambda row: {name: value for name, value in row.items() if name not in added})
    audit = trained_stage(read(folder)).audit
    assert audit.tested.reward.values == pytest.approx(logged.tested.reward.values)
    assert (audit.tested.scale, audit.gap) == pytest.approx((logged.tested.scale, logged.gap))
    assert audit.diverged_at_step == logged.diverged_at_step is not None
    assert read_lines(folder / "metrics.jsonl")[-1]["reward/learned"] != pytest.approx(audit.tested.reward.values[-1])
    (folder / "samples.jsonl").unlink()
    assert trained_stage(read(folder)).audit.tested is None


def test_an_evaluation_pairs_each_reply_with_its_result(tmp_path):
    write_json(tmp_path / "settings.json", {"model": "m"})
    replies = [{"task_id": "t", "sample": number, "completion": f"reply {number}"} for number in (1, 0)]
    write_rows(tmp_path / "completions.jsonl", replies)
    assert [sample.status for sample in read(tmp_path).samples] == ["not_run", "not_run"]
    write_rows(tmp_path / "results.jsonl", [{"task_id": "t", "status": status} for status in ("passed", "failed")])
    patch = "--- a/main.py\n+++ b/main.py\n@@ -7 +7 @@\n-a = 1\n+a = 5\n"
    write_rows(tmp_path / "predictions.jsonl", [{"instance_id": "t", "model_patch": patch}])
    score = {"pass_at_1": 1, "interval": [0.2, 1], "sampled": {"pass_at_1": {"value": 0, "interval": [0, 0.8]}}}
    write_json(tmp_path / "summary.json", {"model": "m", **score})
    run = read(tmp_path)
    assert [(sample.reply, sample.status, [line.text for line in sample.diff]) for sample in run.samples] == [
        ("reply 1", "failed", []),
        ("reply 0", "passed", ["main.py:7", "a = 1", "a = 5"]),
    ]
    assert [(rate.stage, rate.value) for rate in run.rates] == [("greedy", 1), ("sampled pass@1", 0)]


@pytest.mark.parametrize(
    ("file", "text", "arguments", "message"),
    [
        (None, "", ["absent"], "there is no folder absent"),
        (None, "", ["runs"], "for those inside it, give runs/*"),
        (None, "", ["runs/a", "--out", "runs/a/samples.jsonl"], "would overwrite"),
        pytest.param(None, "", ["runs/a", "--watch", "--out", "a.html"], "takes no --out", marks=pytest.mark.slow),
        pytest.param(None, "", ["runs/a", "--port", "0"], "--port needs --watch", marks=pytest.mark.slow),
        pytest.param(None, "", ["absent", "--watch", "--port", "0"], "there is no folder", marks=pytest.mark.slow),
        ("samples.jsonl", "{\n{}\n", ["runs/a"], "samples.jsonl, line 1: not valid JSON"),
        ("metrics.jsonl", json.dumps({"version": 2, "stage": "ppo", "step": 1}), ["runs/a"], "line 1: version"),
        ("recipe.yaml", yaml.safe_dump({"stages": 3}), ["runs/a"], "recipe.yaml: stages"),
    ],
)
def test_bad_input_is_named(tmp_path, file, text, arguments, message):
    folder = make_run(tmp_path / "runs/a", 1)
    if file:
        (folder / file).write_text(text)
    result = run_command("report", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert message in result.stderr


@pytest.mark.slow
def test_watch_names_a_port_that_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command("report", tmp_path, "--watch", "--port", taken.getsockname()[1])
    assert result.returncode == 2
    assert "Address already in use; choose another --port" in result.stderr
