"""Coffee-Gym through the command line, with real actors: an editor, and every way to train a feedback model."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from repairgym.jobs.recipes.loading import load_recipe
from repairgym.tasks.replies.fences import fence
from repairgym.tasks.sources import load_tasks, save_tasks
from support import ONE_THREAD, read_lines, run_command

pytestmark = pytest.mark.slow
TASKS = load_tasks("builtin:micro-feedback:4")
DPO = {"kind": "dpo", "start_from": "sft", "steps": 3, "batch_tasks": 4, "lr": 3e-4}
PPO = {"kind": "ppo", "start_from": "sft", "steps": 2, "batch_tasks": 4, "group_size": 4, "temperature": 1.5}
STAGES = [
    {"kind": "editor", "name": "with-keywords", "keywords": True, "steps": 60, "lr": 5e-3},
    {"kind": "editor", "steps": 90, "lr": 5e-3, "final_lr_share": 0.1},
    {"kind": "sft", "steps": 50, "batch_tasks": 4, "lr": 5e-3},
    {"kind": "candidates", "temperature": 1.8},
    {"kind": "sft", "name": "rejection", "steps": 2},
    *({**DPO, "name": pairs, "pairs": pairs} for pairs in ("best_worst", "teacher_student", "correct_wrong")),
    {"kind": "rllib", "start_from": "sft", "steps": 2, "batch_tasks": 16, "temperature": 1.8, "lr": 1e-4},
    {**PPO, "rewards": [{"kind": "execution"}, {"kind": "leak"}]},
]
RECIPE = load_recipe("coffee-micro").model_dump(mode="json", include={"env", "editor"}) | {
    "run_dir": "run",
    "scratch": {"width": 64, "layers": 2, "heads": 2},
    "cluster": {"dashboard": False},
    "tasks": {"train": "tasks.jsonl", "held_out": "twins.jsonl"},
    "rollout": {"backend": "transformers", **ONE_THREAD},
    "learner": ONE_THREAD,
    "stages": STAGES,
}
RECIPE["editor"]["rollout"] |= ONE_THREAD


def command(folder, *arguments, status=0):
    result = run_command(*arguments, cwd=folder)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
    return result


def stored(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The models are too small to generalise, so they are judged on copies of the tasks that they learn by heart."""
    folder = tmp_path_factory.mktemp("coffee")
    save_tasks(folder / "tasks.jsonl", TASKS)
    save_tasks(folder / "twins.jsonl", [task.model_copy(update={"id": f"twin-{task.id}"}) for task in TASKS])
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    assert "Its feedback: Use" in command(folder, "train", "recipe.yaml", "editor.edits=2").stdout
    return folder


class Server(BaseHTTPRequestHandler):
    """As `editor` it repairs only when told of a failing test twice. As `judge` it knows the correct feedback."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.get("prompt") or body["messages"][0]["content"]
        self.server.asked.append(body)
        task = next(task for task in TASKS if task.description in prompt)
        is_told = task.feedback[0].text in prompt or ("# again" in prompt and "assert f(" in prompt)
        text = fence(task.reference["main.py"] if is_told else task.files["main.py"] + "# again\n")
        text = text if body["model"] == "editor" else f"Rating: {5 if is_told else 2}"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        choice = {"message": {"content": text}} if "chat" in self.path else {"text": text}
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.long
def test_the_editor_is_faithful_and_feedback_is_scored_by_its_edit(finished):
    summary = stored(finished / "run/summary.json")
    rates = {kind: row["pass_at_1"] for kind, row in summary["editors"][1]["held_out"].items()}
    assert (rates["correct"], rates["wrong"]) == (1, 0)
    stages = {stage["name"]: stage["pass_at_1"] for stage in summary["stages"]}
    assert list(stages) == [
        "base",
        "sft",
        "rejection",
        "best_worst",
        "teacher_student",
        "correct_wrong",
        "rllib",
        "ppo",
    ]
    assert stages["sft"] == 1
    command(finished, "grade", "run/eval/tasks.jsonl", "run/eval/sft.jsonl", "--out", "results.jsonl")
    assert [row["status"] for row in read_lines(finished / "results.jsonl")] == ["passed"] * 4
    assert [row["feedback"] for row in read_lines(finished / "run/eval/sft.jsonl")] == [
        t.feedback[0].text for t in TASKS
    ]
    metrics = read_lines(finished / "run/metrics.jsonl")
    for name in ("best_worst", "teacher_student", "correct_wrong"):
        first, *_, last = (row["loss"] for row in metrics if row["stage"] == name)
        assert last < first == pytest.approx(0.6931, abs=1e-3)
    assert [0 < row["reward"] < 1 for row in metrics if row["stage"] == "rllib"] == [True, True]
    assert metrics[-1]["editor_seconds"] > 0
    assert 0 < metrics[-1]["reward/execution"] <= 1
    assert all(
        row["edit"] and row["rewards"]["leak"] == -row["leak"] for row in read_lines(finished / "run/samples.jsonl")
    )


@pytest.mark.long
def test_rerunning_the_editor_discards_every_score_that_it_gave(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    assert "editor.edits=2, not 1" in command(tmp_path, "train", "recipe.yaml", status=2).stderr
    command(tmp_path, "train", "recipe.yaml", "editor.edits=2", "stages.editor.steps=1", "--stage", "editor", "--rerun")
    summary = stored(tmp_path / "run/summary.json")
    assert (summary["stages"], [editor["step"] for editor in summary["editors"]]) == ([], [60, 1])


@pytest.mark.long
def test_an_endpoint_can_be_the_editor(finished, server, tmp_path):
    editor = {"model": "editor", "endpoint": server.url, "env": RECIPE["editor"]["env"] | {"chat": False}}
    changes = {"scratch": None, "model": "run/stages/sft/model", "editor": editor, "run_dir": str(tmp_path / "run")}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE | changes | {"stages": [PPO | {"start_from": None}]}))
    command(finished, "train", tmp_path / "recipe.yaml")
    assert stored(tmp_path / "run/summary.json")["stages"][0]["pass_at_1"] == 1
    assert {(body["temperature"], body.get("top_p")) for body in server.asked} == {(0, 0.95), (0.4, 0.95)}


@pytest.mark.long
def test_reward_accuracy_compares_editors_and_judges_and_asks_nothing_twice(finished, server, tmp_path):
    editors = ["--editor", "run/stages/editor/model", "--editor", "run/stages/base/model", "--temperature", 0]
    arguments = ["reward-accuracy", "twins.jsonl", *editors, "--max-reply-tokens", 60, "--out", tmp_path]
    for _ in range(2):
        command(finished, *arguments, "--judge", f"judge@{server.url}")
    trained, untrained, judge = stored(tmp_path / "summary.json")["scorers"]
    assert (trained["f1"], untrained["f1"], untrained["unusable"], untrained["precision"]) == (1, 0, 1, None)
    assert (judge["f1"], judge["mse"], len(server.asked)) == (1, 0.25**2 / 2, 8)


@pytest.mark.long
def test_eval_gives_an_editor_a_models_feedback(finished, tmp_path):
    editor, feedback = "run/stages/editor/model", "run/stages/sft/model"
    command(
        finished, "eval", editor, "twins.jsonl", "--feedback", feedback, "--max-reply-tokens", 60, "--out", tmp_path
    )
    assert stored(tmp_path / "summary.json")["pass_at_1"] == 1
    assert [row["feedback"] for row in read_lines(tmp_path / "results.jsonl")] == [t.feedback[0].text for t in TASKS]


@pytest.mark.parametrize(
    ("source", "rates", "num_asked"), [("none", [0] * 3, 8), ("execution", [0, 1, 1], 8), ("self", [0] * 3, 16)]
)
def test_each_round_edits_the_latest_attempt_of_what_still_fails(source, rates, num_asked, server, tmp_path):
    save_tasks(tmp_path / "tasks.jsonl", TASKS)
    settings = ["--endpoint", server.url, "--feedback", source, "--rounds", 3, "--out", "out"]
    command(tmp_path, "eval", "editor", "tasks.jsonl", *settings)
    assert [row["pass_at_1"] for row in stored(tmp_path / "out/summary.json")["rounds"]] == rates
    assert len(server.asked) == num_asked
    command(tmp_path, "grade", "tasks.jsonl", "out/predictions.jsonl", "--out", "results.jsonl")
    assert sum(row["status"] == "passed" for row in read_lines(tmp_path / "results.jsonl")) == 4 * rates[-1]
