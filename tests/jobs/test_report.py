"""`repairgym report`: what it reads from folders, and the page in a real browser."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from repairgym.actors.scorer.worker import Scorer
from repairgym.common.rows import write_rows
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.report.diffs import credited_diff
from repairgym.jobs.report.page import write_page
from repairgym.jobs.report.sources import read_runs
from repairgym.jobs.store.folders import write_json
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.jobs.store.run_log import RunLog
from repairgym.rewards.attempt import Attempt, Credit
from repairgym.rewards.placement import spread
from repairgym.rewards.registry import LearnedReward
from repairgym.tasks import verdict
from repairgym.tasks.replies import read_reply, write_reply
from repairgym.tasks.sources import save_tasks
from support import asserts_task, group_of, read_lines, run_command

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><b>bold</b><!-- {{ 6 * 7 }} &amp; \ud83d"
SHOWN = MARKUP[:-2]
TASK = asserts_task("a = 1\nb = 2\nc = 3\n", "assert a == 5").model_copy(update={"description": f"Say {SHOWN}"})
FIX = {"main.py": "a = 5\nb = 2\nc = 4\n"}
BROWSER_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def attempt_of(text, status="passed", message=""):
    judged = verdict.Verdict.of([verdict.TestResult("0", status, message=message)])
    return Attempt(TASK, text, read_reply(text, TASK.shown), judged)


def make_run(path, num_steps=12, overrides=()):
    """As the scorer and the log write it. Each step has a repair that passes, and one with markup that fails."""
    recipe = load_recipe("boostapr-micro", ["logging.tensorboard=false", *overrides])
    folder, reward, scorer = RunFolder(path), LearnedReward(sequence="any", weight=2), Scorer()
    attempts = (attempt_of(write_reply(TASK.files, FIX, "edits")), attempt_of(f"```\n{MARKUP}\n```", "failed", MARKUP))
    scorer._rewards[reward] = lambda _: [spread(attempts[0], [0.5, -0.125]), -1.0]
    action_ids = [tuple(range(len(attempt.text))) for attempt in attempts]
    ends = tuple(tuple(range(1, len(attempt.text) + 1)) for attempt in attempts)
    _, summary, reports = scorer.score(group_of(attempts, action_ids, ends), [reward])
    with folder.locked(), closing(RunLog(folder, recipe)) as log:
        folder.adopt(recipe, [])
        save_tasks(folder.training_tasks, [TASK])
        for step in range(1, num_steps + 1):
            metrics = {"step_seconds": 2.0, "rollout_seconds": 0.5, "kl": float("nan")}
            log.step("ppo", step, metrics, [summary], [(TASK.id, report) for report in reports])
    return path


def finish(path):
    save_tasks(path / "eval/tasks.jsonl", [TASK])
    reply = {"task_id": "t", "completion": "```\na = 5\n```", "status": "passed", "feedback": f"Try {MARKUP}"}
    write_rows(path / "eval/ppo.jsonl", [reply])
    score = {"pass_at_1": 0.5, "interval": [0.25, 0.75], "num_tasks": 12}
    gain = {"over": "sft", "value": 0.1, "interval": [-0.05, 0.25]}
    result = {"name": "ppo", **score, "gain": gain, "benchmarks": {"quixbugs": score | {"pass_at_1": 0.375}}}
    write_json(path / "stages/ppo/result.json", result)
    write_json(path / "summary.json", {"stages": [result]})
    return path


def read(path, max_samples=1000):
    [run] = read_runs([str(path)], max_samples).values()
    return run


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
    [stage] = run.stages
    assert (stage.num_steps, stage.is_finished, stage.seconds) == (11, False, {"step": 22, "rollout": 5.5})
    assert (len(run.samples), run.rates) == (23, [])
    assert (folder / "samples.jsonl").read_bytes() == before


def test_a_long_run_keeps_whole_groups_from_all_its_length_and_its_figures_use_everything(tmp_path):
    run = read(make_run(tmp_path / "run", 400), max_samples=8)
    assert [sample.step for sample in run.samples] == [100, 100, 200, 200, 300, 300, 400, 400]
    [stage] = run.stages
    assert (run.num_samples, stage.curves["learned_reward"].steps[:2]) == (800, [1.5, 3.5])
    assert [sum(each.num_samples for each in half.bins) for half in stage.calibrations] == [400, 400]
    worst, *_, best = stage.calibrations[1].bins
    assert (worst.reward, worst.pass_rate.value, best.reward, best.pass_rate.value) == pytest.approx((-2, 0, 0.75, 1))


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


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("put chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=BROWSER_FLAGS.split())


@pytest.fixture
def visit(browser):
    """Fails the test if the page has an error, or asks for anything but itself."""
    troubles = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", troubles.append)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))

        def go(path: Path):
            page.goto(path.as_uri())
            page.wait_for_selector("section")
            return page

        yield go
    assert troubles == []


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    finish(make_run(folder / "<i>first/run"))
    make_run(folder / "second/run", 3, ["stages.ppo.lr=0.5", f"env.system_prompt='{SHOWN[:40]}'"])
    result = run_command("report", "<i>first/run", "second/run/", cwd=folder)
    assert result.stderr == "Wrote report.html, with 31 samples\n"
    return folder / "report.html"


@pytest.mark.slow
def test_the_page_shows_rates_curves_time_and_what_differs(visit, two_runs):
    page = visit(two_runs)
    held_out, benchmark = page.locator("#pass-rates tbody tr").all()
    expect(held_out).to_contain_text("50.0%25.0% to 75.0%12+10.0 (\u22125.0 to +25.0) over sft")
    expect(benchmark).to_contain_text("37.5%")
    scale, interval = (held_out.locator(part).bounding_box() for part in (".scale", ".range"))
    assert interval["x"] - scale["x"] == pytest.approx(scale["width"] / 4, abs=1)
    rewards = page.locator("#curves figure", has=page.get_by_text("reward", exact=True))
    expect(rewards.locator("polyline")).to_have_count(2)
    page.get_by_label("second/run · ppo", exact=True).uncheck()
    rewards.locator("svg").hover()
    expect(rewards.locator(".readout > *")).to_contain_text(["<i>first/run · ppo: -0.625 at "])
    expect(rewards.locator("polyline")).to_have_count(1)
    page.get_by_label("every metric").check()
    expect(page.locator("#curves figcaption", has_text="well_formed")).to_be_visible()
    expect(page.locator("#learned-reward figure")).to_have_count(4)
    expect(page.locator("#time-by-role tbody tr")).to_contain_text(["1224 s6.0 s", "3, unfinished6.0 s1.5 s"])
    expect(page.locator("#settings > div tbody td:first-child")).to_have_text(["env.system_prompt", "stages.ppo.lr"])


@pytest.mark.slow
def test_markup_stays_text(visit, two_runs):
    page = visit(two_runs)
    failing = page.locator("article").nth(1)
    for part in (".added code", ".tests pre", ".statement", "details pre"):
        expect(failing.locator(part)).to_contain_text(SHOWN)
    page.get_by_label("From").select_option("held-out")
    expect(page.locator(".feedback")).to_contain_text(f"Try {SHOWN}")
    assert page.locator("img").count() == page.locator("b", has_text="bold").count() == 0
    assert page.title() == "<i>first/run, second/run · RepairGym"


@pytest.mark.slow
def test_samples_are_coloured_by_credit_filtered_and_paged(visit, two_runs):
    page = visit(two_runs)
    cards, place = page.locator("article"), page.locator("output")
    expect(cards.first.locator(".credit")).to_have_text(["reward +1.00", "reward \u22120.25"])
    expect(cards.first.locator(".tests")).to_contain_text("passedassert a == 5")
    shades = cards.first.locator(".added").evaluate_all("all => all.map(e => getComputedStyle(e).backgroundColor)")
    (red, _, blue, opacity), (next_red, _, next_blue, next_opacity) = (
        map(float, shade.removeprefix("color(srgb").strip(")").replace("/", "").split()) for shade in shades
    )
    assert (blue > red, next_red > next_blue, opacity > next_opacity) == (True, True, True)
    page.get_by_label("Status").select_option("failed")
    expect(place).to_have_text("of 2, with 15 samples")
    page.get_by_role("button", name="Next").click()
    expect(cards).to_have_count(5)
    page.get_by_label("Status").select_option("any")
    page.get_by_label("Order").select_option("lowest reward")
    expect(cards.first.locator(".head")).to_contain_text("learned \u22122.00")
    page.get_by_label("Search").fill("ONERROR")
    expect(place).to_have_text("of 2, with 16 samples")
    page.get_by_label("with line credit").check()
    expect(cards).to_have_count(0)


@pytest.mark.slow
def test_the_page_says_what_it_lacks(visit, tmp_path):
    folders = [str(make_run(tmp_path / "long")), str(make_run(tmp_path / "just-begun", 0))]
    write_page(read_runs(folders, max_samples=12), tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    expect(page.locator("#samples .note")).to_contain_text("holds 6 of the 24")
    expect(page.locator("#pass-rates")).to_contain_text("Nothing has been evaluated yet")


@pytest.mark.slow
def test_an_agents_episode_is_shown_turn_by_turn(visit, tmp_path):
    run = make_run(tmp_path / "run", 1)
    said = [("assistant", "<view>main.py</view>"), ("user", MARKUP), ("assistant", "<submit></submit>")]
    episode = {"ending": "done", "turn_credits": [[0, 0], [0.5, -0.25]]}
    episode["transcript"] = [{"role": role, "content": content} for role, content in said]
    rows = read_lines(run / "samples.jsonl")
    write_rows(run / "samples.jsonl", [rows[0] | episode])
    assert run_command("report", "run", cwd=tmp_path).returncode == 0
    page = visit(tmp_path / "report.html")
    expect(page.locator(".turn h4")).to_have_text(["Turn 1", "Turn 2 · reward +0.50 · bonus \u22120.25"])
    expect(page.locator(".turn .observation")).to_contain_text(SHOWN)
