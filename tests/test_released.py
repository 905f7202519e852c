"""Work that a released version stopped halfway goes on, and ends as that version ended it.

`tools/make_released.py` made each archive, with the release's own code.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from repairgym.actors.scorer.worker import Scorer
from repairgym.jobs.report.readers.sources import read_runs
from repairgym.rewards.models.examples import Ranking
from support import read_lines, run_command

pytestmark = pytest.mark.slow


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).with_name("released").glob("*.tar.xz")), ids=lambda p: p.name
)
def folder(request, tmp_path_factory):
    with tarfile.open(request.param) as archive:
        archive.extractall(path := tmp_path_factory.mktemp("released"), filter="data")
    return path


def command(folder, *arguments):
    result = run_command(*arguments, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stderr


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize(("run", "half_done"), [("plain", ["more", "ppo"]), ("boostapr", ["ppo"]), ("coffee", ["ppo"])])
def test_a_stopped_run_resumes_and_ends_with_the_same_weights(folder, run, half_done):
    assert read_runs([str(folder / run)], 10)[run].samples
    said = command(folder, "train", f"{run}.yaml")
    assert [stage for stage in half_done if f"{stage}: resuming after step" in said] == half_done
    expected = {path: rows for path, rows in stored(folder, "expected")["weights"].items() if path.startswith(run)}
    weights = {path: load_file(folder / path)["model.layers.0.mlp.up_proj.weight"][:4] for path in expected}
    # A single step of any of these stages moves a weight by about 1e-3.
    torch.testing.assert_close(
        weights, {path: torch.tensor(rows) for path, rows in expected.items()}, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("stage", ["sequence_reward", "line_reward"])
def test_a_reward_model_opens(folder, stage):
    ranking = Ranking("t", "", ("-a\n+b", "-    return 1\n+    return 2"), ())
    assert len(set(Scorer().rank(ranking, str(folder / "boostapr/stages" / stage / "model")))) == 2


def test_a_stopped_evaluation_keeps_its_replies(folder):
    kept = (folder / "evaluation/completions.jsonl").read_text().rpartition("\n")[0]
    command(folder, *stored(folder, "commands")["evaluation"])
    assert (folder / "evaluation/completions.jsonl").read_text().startswith(kept)
    assert len(read_lines(folder / "evaluation/completions.jsonl")) == 8 * 3
    path = "evaluation/predictions.jsonl"
    assert (folder / path).read_text() == stored(folder, "expected")["texts"][path]


def test_an_evaluation_in_rounds_asks_nothing_again(folder):
    before = (folder / "rounds/replies.jsonl").read_text()
    command(folder, *stored(folder, "commands")["rounds"])
    assert (folder / "rounds/replies.jsonl").read_text() == before
    path = "rounds/predictions.jsonl"
    assert (folder / path).read_text() == stored(folder, "expected")["texts"][path]


def test_half_done_mining_repeats_no_trial(folder):
    arguments = stored(folder, "commands")["mined"]
    repository = shutil.copytree(folder / "repository", arguments[2], dirs_exist_ok=True)  # Trials name its path.
    try:
        command(folder, *arguments, "--commit-messages")
    finally:
        shutil.rmtree(repository)
    assert len(read_lines(folder / ".mined.jsonl.work/trials.jsonl")) == 3
    rows = read_lines(folder / "mined.jsonl")
    for row in rows:
        assert row.pop("date") and row["tests"].pop("whole_suite")
        row.pop("suspects", None)
    assert rows == list(map(json.loads, stored(folder, "expected")["texts"]["mined.jsonl"].splitlines()))
