"""Work that a released version stopped halfway goes on, and ends as that version ended it.

`tools/make_released.py` made each archive, with the release's own code.
"""

import fcntl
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
RELEASES = ["c228606", "4ad24b3"]


@pytest.fixture
def folder(release, tmp_path):
    with tarfile.open(Path(__file__).with_name("released") / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def repository(folder):
    """Stored trials name the repository's path, so only one process at a time can have it there."""
    path = Path(stored(folder, "commands")["mined"][2])
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(path, ignore_errors=True)
        yield shutil.copytree(folder / "repository", path)
        shutil.rmtree(path)


def command(folder, *arguments):
    result = run_command(*arguments, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stderr


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def expected_rows(folder, path):
    return list(map(json.loads, stored(folder, "expected")["texts"][path].splitlines()))


def whole_lines(path):
    return path.read_text().rpartition("\n")[0]


def resume(folder, run, half_done):
    """Ends the run, and checks that each of its models has the weights that the release gave it."""
    assert read_runs([str(folder / run)], 10)[run].samples
    said = command(folder, "train", f"{run}.yaml")
    assert [stage for stage in half_done if f"{stage}: resuming after step" in said] == half_done
    expected = {path: rows for path, rows in stored(folder, "expected")["weights"].items() if path.startswith(run)}
    weights = {path: load_file(folder / path)["model.layers.0.mlp.up_proj.weight"][:4] for path in expected}
    # A single step of any of these stages moves a weight by about 1e-3.
    torch.testing.assert_close(
        weights, {path: torch.tensor(rows) for path, rows in expected.items()}, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("release", ["c228606"])
@pytest.mark.parametrize(("run", "half_done"), [("plain", ["more", "ppo"]), ("boostapr", ["ppo"]), ("coffee", ["ppo"])])
def test_a_stopped_run_resumes_and_ends_with_the_same_weights(folder, run, half_done):
    resume(folder, run, half_done)


@pytest.mark.parametrize("release", ["4ad24b3"])
def test_a_run_with_validation_a_curriculum_and_refills_resumes(folder):
    resume(folder, "steered", ["grpo"])
    assert [step for step, _ in stored(folder, "steered/stages/grpo/result")["validations"]] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("release", ["4ad24b3"])
def test_an_agents_run_resumes_and_plays_no_demonstration_again(folder):
    rehearsals = folder / "agent/stages/again/rehearsals.jsonl"
    kept = whole_lines(rehearsals)
    resume(folder, "agent", ["ppo"])
    assert rehearsals.read_text().startswith(kept)
    assert len(read_lines(rehearsals)) == stored(folder, "agent/stages/again/result")["kept"] == 3


@pytest.mark.parametrize("release", ["c228606"])
@pytest.mark.parametrize("stage", ["sequence_reward", "line_reward"])
def test_a_reward_model_opens(folder, stage):
    ranking = Ranking("t", "", ("-a\n+b", "-    return 1\n+    return 2"), ())
    assert len(set(Scorer().rank(ranking, str(folder / "boostapr/stages" / stage / "model")))) == 2


@pytest.mark.parametrize(
    ("release", "name", "num_tasks"),
    [("c228606", "evaluation", 8), ("4ad24b3", "evaluation", 10), ("4ad24b3", "episodes", 4)],
)
def test_a_stopped_evaluation_keeps_its_replies(folder, name, num_tasks):
    completions = folder / name / "completions.jsonl"
    kept = whole_lines(completions)
    command(folder, *stored(folder, "commands")[name])
    assert completions.read_text().startswith(kept)
    assert len(read_lines(completions)) == num_tasks * 3
    assert read_lines(folder / name / "predictions.jsonl") == expected_rows(folder, f"{name}/predictions.jsonl")


@pytest.mark.parametrize("release", RELEASES)
def test_an_evaluation_in_rounds_asks_nothing_again(folder):
    before = (folder / "rounds/replies.jsonl").read_text()
    command(folder, *stored(folder, "commands")["rounds"])
    assert (folder / "rounds/replies.jsonl").read_text() == before
    assert read_lines(folder / "rounds/predictions.jsonl") == expected_rows(folder, "rounds/predictions.jsonl")


@pytest.mark.parametrize("release", RELEASES)
def test_half_done_mining_repeats_no_trial(folder, repository, release):
    command(folder, *stored(folder, "commands")["mined"], "--commit-messages")
    assert len(read_lines(folder / ".mined.jsonl.work/trials.jsonl")) == 3
    rows = read_lines(folder / "mined.jsonl")
    for row in rows:
        assert row["tests"].pop("whole_suite")
        if release == "c228606":
            assert row.pop("date")
            row.pop("suspects", None)
    assert rows == expected_rows(folder, "mined.jsonl")


@pytest.mark.parametrize("release", ["4ad24b3"])
def test_half_done_injection_keeps_its_trials_and_makes_the_same_tasks(folder, repository):
    trials = folder / ".injected.jsonl.work/trials.jsonl"
    kept = whole_lines(trials)
    command(folder, *stored(folder, "commands")["injected"])
    rows = read_lines(folder / "injected.jsonl")
    for row in rows:
        assert row["tests"].pop("whole_suite")
    assert rows == expected_rows(folder, "injected.jsonl")
    assert trials.read_text().startswith(kept)
    assert sum("fail_to_pass" in row["value"] for row in read_lines(trials)) == len(rows)
