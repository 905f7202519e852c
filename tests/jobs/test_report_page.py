"""The page of `repairgym report`, in Chromium. The main tests also run in Firefox."""

import json
import re
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urljoin

import pytest
import requests
from playwright.sync_api import expect

from browsers import in_both_browsers, launch, visit, watching  # noqa: F401
from repairgym.common.rows import write_rows
from repairgym.jobs.report.page import write_page
from repairgym.jobs.report.readers.sources import read_runs
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.tasks.replies.reply import read_reply
from repairgym.tasks.sources import save_tasks
from report_cases import (
    MARKUP,
    SHOWN,
    TASK,
    UNFIT,
    evaluate,
    finish,
    make_audited_run,
    make_run,
    numbered_tasks,
    recipe_of,
    rewrite,
    running,
    store_evaluation,
    take_steps,
)
from support import grade, read_lines, run_command

pytestmark = pytest.mark.slow
NO_MATCH = "Not applied: main.py: change 1 does not match the file"


def report_of(*folders, max_samples=1000):
    write_page(read_runs(list(map(str, folders)), max_samples), out := folders[0].parent / "report.html")
    return out


def expect_found(page, number):
    expect(page.locator("#samples output")).to_have_text(re.compile(rf"with {number} samples?$"))


def top_of(locator):
    return locator.evaluate("node => node.getBoundingClientRect().top")


def heights_of(line):
    return [float(point.split(",")[1]) for point in line.get_attribute("points").split()]


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    finish(make_run(folder / "<i>first/run"))
    make_run(folder / "second/run", 3, ["stages.ppo.lr=0.5", f"env.system_prompt='{SHOWN[:40]}'"])
    result = run_command("report", "<i>first/run", "second/run/", cwd=folder)
    assert result.stderr == "Wrote report.html, with 31 samples\n"
    return folder / "report.html"


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """Two runs on 30 tasks. In the first, PPO breaks tasks 0 and 1, and fixes 10 to 24."""
    folder, tasks = tmp_path_factory.mktemp("evaluated"), numbered_tasks(30)
    evaluate(first := make_run(folder / "a"), "base", tasks, ())
    evaluate(first, "sft", tasks, range(10), "base")
    evaluate(first, "ppo", tasks, range(2, 25), "sft")
    other = tasks[2].model_copy(update={"files": {"main.py": "a = 1\nb = 0\nc = 3\n"}})
    evaluate(second := make_run(folder / "b", 0), "ppo", [*tasks[:2], other, *tasks[3:29]], range(4, 26))
    return first, second


@in_both_browsers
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
    rewards.get_by_role("img").hover()
    expect(rewards.locator(".readout > *")).to_contain_text(["<i>first/run · ppo: -0.625 at "])
    expect(rewards.locator("polyline")).to_have_count(1)
    page.get_by_label("every metric").check()
    expect(page.locator("#curves figcaption", has_text="well_formed")).to_be_visible()
    expect(page.locator("#learned-reward figure")).to_have_count(4)
    expect(page.locator("#time-by-role tbody tr")).to_contain_text(["1224 s6.0 s", "3, unfinished6.0 s1.5 s"])
    expect(page.locator("#settings > div tbody td:first-child")).to_have_text(["env.system_prompt", "stages.ppo.lr"])


@in_both_browsers
def test_markup_stays_text(visit, two_runs):
    page = visit(two_runs)
    failing = page.locator("article").nth(1)
    for part in (".added code", ".tests pre", ".statement", "details pre"):
        expect(failing.locator(part)).to_contain_text(SHOWN)
    page.get_by_label("From").select_option("held-out")
    expect(page.locator(".feedback")).to_contain_text(f"Try {SHOWN}")
    assert page.locator("img").count() == page.locator("b", has_text="bold").count() == 0
    assert "<i>first/run, second/run" in page.title()
    page = visit(two_runs, "#samples?status=<img src=x>&sample=<img src=y>&order=constructor&page=many&down=far")
    expect(page.locator("#samples .warning")).to_contain_text("The linked sample, <img src=y>, is not among")
    assert page.locator("img").count() == 0


@in_both_browsers
def test_the_learned_reward_is_drawn_from_the_tested_samples_with_the_audits_finding(visit, tmp_path):
    healthy = make_audited_run(tmp_path / "healthy", is_exploited=False)
    exploited = make_audited_run(tmp_path / "exploited", is_exploited=True)
    short = make_audited_run(tmp_path / "short", is_exploited=True, num_steps=3)
    page = visit(report_of(healthy, exploited, short))
    alarm = RunFolder(exploited).checkpoint("ppo")[1]["parted_at_step"]
    expect(page.locator(".finding")).to_contain_text(
        [
            "no divergence. At step 12, the pass rate had gained 0.0 points",
            f"diverged at step {alarm}. At step 12, the pass rate had gained 50.0 points less than the reward predicts",
            "no finding. It needs 16 tested samples, and has 6.",
        ]
    )
    expect(page.locator(".finding.warning")).to_have_count(1)
    level, parting, _ = page.locator(".audit figure:first-child").all()
    expect(level.locator("figcaption")).to_contain_text("24 tested samples")
    expect(level.locator("text.left")).to_have_text(["0%", "20%", "40%", "60%", "80%", "100%"])
    expect(level.locator("text.right")).to_have_text(["-1", "-0.2", "0.6", "1.4", "2.2", "3"])
    rate, reward = map(heights_of, level.locator("polyline").all())
    assert reward == pytest.approx(rate)
    rate, reward = map(heights_of, parting.locator("polyline").all())
    assert reward[-1] < rate[-1] - 50


def test_a_setting_a_reward_or_a_stage_that_only_one_run_has_is_a_difference(visit, tmp_path):
    def differences(name, *overrides):
        page = visit(report_of(plain, make_run(tmp_path / name, 0, overrides)))
        rows = page.locator("#settings > div tbody tr").all_inner_texts()
        return {key: values for key, *values in (row.split("\t") for row in rows)}

    plain = make_run(tmp_path / "plain", 0)
    assert differences("same") == {}
    assert differences("lora", "learner.lora.rank=4")["learner.lora.rank"] == ["absent", "4"]
    rewards = differences("reward", "stages.ppo.rewards=[{kind: format}, {kind: execution}]")
    assert rewards["stages.ppo.rewards"] == ["learned, format, cut_off", "format, execution"]
    assert rewards["stages.ppo.rewards.execution.weight"] == ["absent", "1.0"]
    stages = differences("stage", "stages=[{kind: grpo, steps: 7}]")
    assert (stages["stages.grpo.steps"], stages["stages.ppo.steps"]) == (["absent", "7"], ["60", "absent"])


@in_both_browsers
def test_a_held_out_patch_that_did_not_apply_has_its_reason_and_the_file(visit, tmp_path):
    with LocalGrader(SandboxConfig(slots=1)) as grader:
        replies = [(UNFIT, grade(grader, TASK, read_reply(UNFIT, TASK.files).patch))]
    folder = make_run(tmp_path / "a", 0)
    for stage in ("base", "sft"):
        store_evaluation(folder, stage, [TASK], replies)
    assert "does not match" in read_lines(folder / "eval/sft.jsonl")[0]["message"]
    # The first release stored only the status.
    rewrite(folder / "eval/base.jsonl", lambda row: {name: row[name] for name in ("task_id", "completion", "status")})
    cards = visit(report_of(folder)).locator("article")
    expect(cards.locator(".problem")).to_have_text([NO_MATCH] * 2)
    for card in cards.all():
        expect(card.locator(".diff .line")).to_have_text(
            ["main.py, as written, not applied", "b = 2", "-c = 9", "+c = 4"]
        )
        expect(card.locator(".listing .line")).to_have_text(["main.py", "1a = 1", "2b = 2", "3c = 3"])
        expect(card.locator(".listing")).to_be_visible()


class Model(BaseHTTPRequestHandler):
    """Raises `a` from 1 to 4, and then to 5. Asked about task 1, it writes a patch that does not fit."""

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        old, new = (4, 5) if "a = 4" in prompt else (1, 4)
        edit = f"<<<<<<< SEARCH\na = {old}\n=======\na = {new}\n>>>>>>> REPLACE"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        message = {"content": UNFIT if "wheel1" in prompt else edit}
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, *_):
        pass


def test_evaluations_keep_their_tasks_so_that_every_reply_is_drawn_against_its_code(visit, tmp_path):
    save_tasks(tmp_path / "tasks.jsonl", numbered_tasks(2))
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["eval", "m", "tasks.jsonl", "--endpoint", f"http://127.0.0.1:{server.server_port}/v1"]
        for out, *more in [("once", "--samples", 1), ("twice", "--rounds", 2)]:
            result = run_command(*command, "--out", out, *more, cwd=tmp_path)
            assert result.returncode == 0, result.stderr
        server.shutdown()
    page = visit(report_of(tmp_path / "once", tmp_path / "twice"), "#samples?stage=sampled&status=patch_error")
    expect(page.locator("article .problem")).to_have_text(NO_MATCH)
    expect(page.locator("article .listing")).to_contain_text("3c = 3")
    page.get_by_label("Status").select_option("failed")
    expect(page.locator("article .added")).to_have_text("+a = 4")
    expect(page.locator(".tally")).to_contain_text("Of 2 tasks: 0 broken, 1 fixed, 1 still failing")
    expect(page.locator(".pair .removed")).to_have_text(["-a = 1", "-a = 4"])
    expect(page.locator(".pair .diff .place")).to_have_text(["main.py:1"] * 2)


def test_an_unfinished_run_says_so_at_the_top_and_the_title_says_what_was_trained(visit, tmp_path):
    folder = make_run(tmp_path / "trial/run")
    evaluate(folder, "base", [TASK], ())
    page = visit(report_of(folder))
    title = "trial/run: ppo from scratch on builtin:micro-spaced:5000 · RepairGym"
    assert page.title() == f"Unfinished · {title}"
    expect(page.locator("h1 .badge")).to_have_text("Unfinished")
    expect(page.locator(".run.warning")).to_be_in_viewport()
    expect(page.locator(".run li")).to_contain_text(["base", "sft: not finished", "ppo: step 12 of 60"])
    page = visit(report_of(finish(folder)))
    assert page.title() == title
    expect(page.locator("h1 .badge, .run .badge")).to_have_text(["Finished"])


@in_both_browsers
def test_the_tasks_that_a_stage_fixed_or_broke_are_listed_with_both_replies(visit, evaluated):
    page = visit(report_of(evaluated[0]))
    changes, pairs = page.locator("#changes"), page.locator(".pair")
    expect(page.locator(".tally")).to_have_text("Of 30 tasks: 2 broken, 15 fixed, 5 still failing, 8 still passing.")
    expect(pairs.locator(".head")).to_contain_text(["brokenbug/0", "brokenbug/1", "fixedbug/10"])
    before, after = pairs.first.locator(".sides > div").all()
    expect(before).to_contain_text(re.compile("sftpassed.*a = 5"))
    expect(after).to_contain_text(re.compile("ppofailed.*a = 7.*a is 7", re.DOTALL))
    assert top_of(before) == top_of(after)
    changes.get_by_label("Show").select_option("still failing")
    expect(pairs.locator(".task")).to_have_text([f"bug/{number}" for number in range(25, 30)])
    page.get_by_role("link", name="10 fixed, 0 broken").click()
    expect(changes.get_by_label("Before")).to_have_value("base")
    expect(pairs.first).to_be_in_viewport()
    pairs.nth(7).get_by_role("link", name="Link").click()
    page.wait_for_url(re.compile("task=bug"))
    linked = visit(page.url).locator(".pair.linked")
    expect(linked.locator(".task")).to_have_text("bug/7")
    expect(linked).to_be_in_viewport()


def test_two_runs_are_compared_on_the_tasks_that_are_the_same_in_both(visit, evaluated):
    page = visit(report_of(*evaluated))
    expect(page.locator(".pair .head")).to_have_text(["brokenbug/3Link", "fixedbug/25Link"])
    expect(page.locator(".pair").first.locator(".author")).to_have_text(["a · ppopassed", "b · ppofailed"])
    expect(page.locator(".tally")).to_contain_text("1 task with the same id but other code or tests")
    expect(page.locator(".tally")).to_contain_text("1 task without a verdict in both")


def test_a_page_that_is_cut_keeps_the_same_tasks_for_every_stage_and_counts_them_all(visit, evaluated):
    page = visit(report_of(*evaluated, max_samples=48), "#samples?source=held-out")
    held = []
    for run, stage in [("a", "base"), ("a", "sft"), ("a", "ppo"), ("b", "ppo")]:
        page.get_by_label("Run", exact=True).select_option(run)
        page.get_by_label("Stage").select_option(stage)
        held.append(page.locator("article .task").all_inner_texts())
    assert held == [held[0]] * 4
    assert len(held[0]) == 6
    page.get_by_label("Before").select_option("a · base")
    expect(page.locator(".tally")).to_contain_text("0 broken, 22 fixed")
    expect(page.locator(".pair").first.locator(".diff")).to_have_count(2)
    expect(page.locator(".pair").last).to_contain_text("A higher --max-samples would show this reply")


@in_both_browsers
def test_the_address_keeps_the_filters_the_search_the_page_and_the_place(visit, evaluated):
    page = visit(report_of(evaluated[0]), "#samples")
    samples = page.locator("#samples")
    assert top_of(samples) == pytest.approx(48, abs=2)
    page.get_by_label("Status").select_option("any failure")
    page.get_by_label("Order").select_option("lowest reward")
    page.get_by_label("Search").fill('"a = 7" mend ')
    samples.get_by_role("button", name="Next").click()
    card = page.locator("article").nth(4)
    card.evaluate("node => scrollBy(0, node.getBoundingClientRect().top + 30)")
    page.wait_for_url(re.compile("at=sample"))
    shown = page.locator("article .head").all_inner_texts()
    copy = visit(page.url)
    page.reload()
    for each in (page, copy):
        expect(each.get_by_label("Status")).to_have_value("any failure")
        expect(each.get_by_label("Order")).to_have_value("lowest reward")
        expect(each.get_by_label("Search")).to_have_value('"a = 7" mend ')
        expect(each.locator("#samples").get_by_label("Page")).to_have_value("2")
        assert each.locator("article .head").all_inner_texts() == shown
        assert top_of(each.locator("article").nth(4)) == pytest.approx(-30, abs=2)
    copy.get_by_role("link", name="Curves").click()
    expect(copy.locator("#curves h2")).to_be_in_viewport()
    copy.go_back()
    expect(copy.locator("article").nth(4)).to_be_in_viewport()


def test_a_link_finds_its_sample_even_after_the_run_has_grown(visit, tmp_path):
    with running(tmp_path / "a b#%&", recipe_of()) as (folder, log):
        take_steps(log, range(1, 5))
        page = visit(report_of(folder.path), "#samples?order=latest+step")
        address = page.locator("article").nth(3).get_by_role("link", name="Link").get_attribute("href")
        take_steps(log, range(5, 20))
    linked = visit(report_of(folder.path), address).locator("article.linked")
    expect(linked.locator(".head")).to_contain_text("failedtppo · step 3")
    expect(linked.locator(".head")).to_be_in_viewport()


def test_search_takes_words_phrases_and_ids_and_one_filter_gives_every_failure(visit, evaluated, tmp_path):
    page = visit(report_of(evaluated[0]), "#samples?stage=sft")
    for query, number in [
        ("WHEEL17", 1),
        ("  wheel17 ", 1),
        ("wheel17 mend", 1),
        ('"wheel17 mend"', 0),
        ('"the wheel17', 1),
        ("bug/1", 11),
        ("id:bug/1", 1),
        ('id:bug/1 id:"bug/12"', 2),
        ('wheel1 "a is 7"', 10),
        ('"assert a == 5"', 30),
    ]:
        page.get_by_label("Search").fill(query)
        expect_found(page, number)
    page.locator("article .task").nth(1).click()
    expect(page.locator("article .task")).to_have_text(["bug/1"] * 3)
    statuses = iter(["passed", "failed", "timeout", "patch_error", "build_error", "not_run"])
    folder = make_run(tmp_path / "a", 3)
    rewrite(folder / "samples.jsonl", lambda row: row | {"verdict": {"status": next(statuses)}})
    page = visit(report_of(folder))
    page.get_by_label("Status").select_option("any failure")
    expect(page.locator("article .head .badge")).to_have_text(["failed", "timeout", "patch error", "build error"])


@in_both_browsers
def test_samples_are_coloured_by_credit_filtered_and_paged(visit, two_runs):
    page = visit(two_runs)
    cards, place = page.locator("article"), page.locator("output")
    expect(cards.first.locator(".added .credit")).to_have_text(["reward +1.00", "reward \u22120.25"])
    expect(cards.first.locator(".removed .credit")).to_have_count(0)
    expect(cards.first.locator(".tests")).to_contain_text("passedassert a == 5")
    backgrounds = "all => all.map(e => getComputedStyle(e).backgroundColor)"
    shades = cards.first.locator(".added").evaluate_all(backgrounds)
    (red, _, blue, opacity), (next_red, _, next_blue, next_opacity) = (
        map(float, shade.removeprefix("color(srgb").strip(")").replace("/", "").split()) for shade in shades
    )
    assert (blue > red, next_red > next_blue, opacity > next_opacity) == (True, True, True)
    expect(page.locator(".legend .swatch")).to_have_text(["above 0", "below 0", "added", "removed"])
    assert page.locator(".legend .swatch").evaluate_all(backgrounds)[0] == shades[0]
    page.get_by_label("Status").select_option("failed")
    expect(place).to_have_text("of 2, with 15 samples")
    page.get_by_role("button", name="Next").click()
    expect(cards).to_have_count(5)
    page.get_by_label("Status").select_option("any")
    page.get_by_label("Order").select_option("lowest reward")
    expect(cards.first.locator(".head")).to_contain_text("learned \u22122.00")
    page.get_by_label("Search").fill("ONERROR")
    expect(place).to_have_text("of 4, with 31 samples")
    page.get_by_label("with line credit").check()
    expect(place).to_have_text("of 2, with 15 samples")


def test_credit_of_zero_is_no_credit_and_a_small_one_does_not_read_as_zero(visit, tmp_path):
    with running(tmp_path / "a", recipe_of()) as (folder, log):
        take_steps(log, [1], credits=(0, 0))
        take_steps(log, [2], credits=(0.0006, 0))
    page = visit(report_of(folder.path))
    page.get_by_label("with line credit").check()
    expect(page.locator("article .head")).to_contain_text("step 2")
    expect(page.locator("article .credit")).to_have_text(["reward +0.0012"])


def test_a_run_has_one_colour_in_every_section(visit, tmp_path):
    first, second = make_run(tmp_path / "first"), make_run(tmp_path / "second")
    rewrite(first / "metrics.jsonl", lambda row: row | {"stage": "sft"} if row["step"] < 5 else row)
    evaluate(first, "ppo", [TASK], ())
    evaluate(second, "ppo", [TASK], {0})
    page = visit(report_of(first, second), "#samples?run=second")

    def colours(selector, part):
        return page.locator(selector).evaluate_all(f"all => all.map(e => getComputedStyle(e).{part})")

    own = colours(".run .key i", "backgroundColor")
    assert len(set(own)) == 2
    assert colours("#pass-rates .point", "backgroundColor") == colours(".author i", "backgroundColor") == own
    assert colours(".audit figure:first-child g:first-of-type", "stroke") == own
    assert colours("#curves figure:first-child polyline", "stroke") == [own[0], *own]
    sft, ppo, other_ppo = colours("#curves figure:first-child polyline", "strokeDasharray")
    assert sft != ppo == other_ppo
    assert set(colours("article .key i", "backgroundColor")) == {own[1]}


@in_both_browsers
def test_ticks_differ_from_each_other_and_fit_in_their_chart(visit, tmp_path):
    def stretched(row):
        at = row["step"]
        narrow = {"narrow": 0.02 + at * 1e-6, "near_a_million": 1e6 + at, "flat": 0.02}
        return row | narrow | {"step": at * 25_000, "tiny": -at * 1.25e-9, "huge": at * 3e14, "negative": -at * 12_345}

    rewrite((folder := make_run(tmp_path / "a")) / "metrics.jsonl", stretched)
    page = visit(report_of(folder), "#curves?metrics=all")
    boxes = """node => [node, ...node.querySelectorAll('text')].map(
        e => [e.classList[0], e.textContent, e.getBoundingClientRect().toJSON()])"""
    charts = page.locator("figure > svg").all()
    assert len(charts) > 10
    for chart in charts:
        (_, _, frame), *ticks = chart.evaluate(boxes)
        assert len({(side, text) for side, text, _ in ticks}) == len(ticks) > 4
        for _, text, box in ticks:
            assert frame["left"] <= box["left"] < box["right"] <= frame["right"], text
            assert frame["top"] <= box["top"] < box["bottom"] <= frame["bottom"], text
        edges = [box[edge] for side, _, box in ticks if side == "below" for edge in ("left", "right")]
        assert edges == sorted(edges)


def test_the_page_says_what_it_lacks(visit, tmp_path):
    page = visit(report_of(make_run(tmp_path / "long"), make_run(tmp_path / "just-begun", 0), max_samples=12))
    expect(page.locator("#samples > .note")).to_contain_text("holds 12 of the 24")
    expect(page.locator("#pass-rates")).to_contain_text("Nothing has been evaluated yet")


def test_an_agents_episode_is_shown_turn_by_turn(visit, tmp_path):
    run = make_run(tmp_path / "a", 1)
    said = [("assistant", "<view>main.py</view>"), ("user", MARKUP), ("assistant", "<submit></submit>")]
    episode = {"ending": "done", "turn_credits": [[0, 0], [0.5, -0.25]]}
    episode["transcript"] = [{"role": role, "content": content} for role, content in said]
    write_rows(run / "samples.jsonl", [read_lines(run / "samples.jsonl")[0] | episode])
    page = visit(report_of(run))
    expect(page.locator(".turn h4")).to_have_text(["Turn 1", "Turn 2 · reward +0.50 · bonus \u22120.25"])
    expect(page.locator(".turn .observation")).to_contain_text(SHOWN)


def visit_released(visit, release, names, folder):
    with tarfile.open(Path(__file__).parents[1] / "released" / f"{release}.tar.xz") as files:
        files.extractall(folder, filter="data")
    page = visit(report_of(*(folder / name for name in names)))
    expect(page.locator(".run.warning b")).to_have_text(names)
    return page


def test_an_agents_folders_of_a_released_version_open(visit, tmp_path):
    page = visit_released(visit, "4ad24b3", ["steered", "agent", "evaluation", "episodes", "rounds"], tmp_path)
    page.get_by_label("Run", exact=True).select_option("episodes")
    expect_found(page, (tmp_path / "episodes/completions.jsonl").read_text().count("\n"))


def test_the_folders_of_a_released_version_open(visit, tmp_path):
    page = visit_released(visit, "c228606", ["plain", "boostapr", "coffee", "evaluation", "rounds"], tmp_path)
    expect(page.locator(".audit h3")).to_have_text("boostapr · ppo")
    expect(page.locator(".audit figure").first.locator("polyline")).to_have_count(2)
    page.get_by_label("Before").select_option("plain · base · held-out")
    page.get_by_label("After").select_option("plain · sft · held-out")
    expect(page.locator(".tally")).to_contain_text(f"Of {len(read_lines(tmp_path / 'plain/eval/sft.jsonl'))} tasks")
    page.get_by_label("Run", exact=True).select_option("evaluation")
    expect_found(page, (tmp_path / "evaluation/completions.jsonl").read_text().count("\n"))


@in_both_browsers
def test_watch_keeps_the_page_current_and_the_reader_in_place(visit, tmp_path):
    with running(tmp_path / "a", recipe_of()) as (folder, log), watching(folder.path) as address:
        page = visit(address)
        take_steps(log, range(1, 7))
        expect(page.locator(".run li").last).to_have_text("ppo: step 6 of 60")
        page.get_by_label("Status").select_option("passed")
        card = page.locator("article").nth(1)
        page.get_by_label("Search").fill("say ")
        card.get_by_text("The task's code").click()
        page.get_by_label("Search").focus()
        top = top_of(card)
        take_steps(log, range(7, 10))
        expect_found(page, 9)
        expect(card.locator(".listing")).to_be_visible()
        expect(page.get_by_label("Search")).to_be_focused()
        assert top_of(card) == pytest.approx(top, abs=2)
        finish(folder.path)
        expect(page.locator(".run .badge")).to_have_text("Finished")
    expect(page.locator(".live")).to_contain_text("Not current: the server does not answer")


def test_watch_outlasts_a_damaged_file_and_serves_only_the_page_to_this_machine(visit, tmp_path):
    folder = make_run(tmp_path / "a", 2)
    with watching(folder) as address, requests.Session() as client:
        page, whole = visit(address), (folder / "metrics.jsonl").read_text()
        (folder / "metrics.jsonl").write_text("{\n")
        expect(page.locator(".live")).to_contain_text(re.compile("Not current: .*metrics.jsonl, line 1"))
        expect(page.locator(".run li").last).to_have_text("ppo: step 2 of 60")
        (folder / "metrics.jsonl").write_text(whole.partition("\n")[0])
        expect(page.locator(".run li").last).to_have_text("ppo: step 1 of 60")
        expect(page.locator(".live")).to_have_text("Live")
        client.trust_env = False
        assert client.get(address, headers={"Host": "elsewhere.invalid"}, timeout=30).status_code == 400
        assert client.get(f"{address}recipe.yaml", timeout=30).status_code == 404
        without_secret = [urljoin(address, path) for path in ("/", "/content", "/guess/content")]
        assert [client.get(each, timeout=30).status_code for each in without_secret] == [403, 404, 404]
