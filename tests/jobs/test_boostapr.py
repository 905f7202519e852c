"""BoostAPR's three stages, through the command line, with real actors."""

import json
import shutil
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from repairgym.actors import Executor
from repairgym.common.rows import write_rows
from repairgym.envs import EnvConfig, RepairEnv
from repairgym.rewards import Attempt
from repairgym.sandbox import SandboxConfig
from repairgym.tasks.replies.reply import write_reply
from repairgym.tasks.sources import load_tasks
from support import ONE_THREAD, group_of, read_lines, run_command

pytestmark = [pytest.mark.slow, pytest.mark.long]
SOURCE = "builtin:micro-spaced:16"
TASKS = load_tasks(SOURCE)
LEARNED = {"kind": "learned", "sequence": "sequence_reward"}
PPO = {
    "kind": "ppo",
    "start_from": "sft",
    "steps": 2,
    "batch_tasks": 4,
    "group_size": 3,
    "lr": 1e-4,
    "critic": "shared",
}
RANKING = {"epochs": 8, "batch_tasks": 4, "lr": 2e-3, "reads": "task"}
STAGES = [
    {"kind": "demonstrations", "references": True},
    {"kind": "sft", "epochs": 55, "batch_tasks": 6, "lr": 5e-3},
    {"kind": "samples", "group_size": 8, "temperature": 1.2, "measure": "all"},
    {"kind": "sequence_reward", **RANKING, "calibration_share": 0.25},
    {"kind": "line_reward", "labels": "measured", **RANKING},
    {**PPO, "name": "measured", "rewards": [{**LEARNED, "measured": True}, {"kind": "execution", "by_coverage": True}]},
    {**PPO, "rewards": [{**LEARNED, "line": "line_reward"}, {"kind": "format"}], "audit": {"share": 0.25}},
]
RECIPE = {
    "scratch": {"width": 64, "layers": 2, "heads": 2},
    "cluster": {"dashboard": False},
    "tasks": {"train": SOURCE, "held_out": 4},
    "env": {"reply_format": "whole", "reasoning": True, "max_prompt_tokens": 200, "max_reply_tokens": 72},
    "base": {"formats": ["whole"]},
    "rollout": {"backend": "transformers", **ONE_THREAD},
    "learner": ONE_THREAD,
}


class Teacher(BaseHTTPRequestHandler):
    """Writes a reason and a diff, which is right for tasks with even numbers. It fails twice, once for good."""

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        number, task = next((number, task) for number, task in enumerate(TASKS) if task.description in prompt)
        self.server.asked.append(task.id)
        diff = write_reply(task.files, {"main.py": "f = max\n"} if number % 2 else task.reference, "diff")
        self.send_response({3: 503, 6: 400}.get(len(self.server.asked), 200))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": f"is less\n{diff}"}}]}).encode())

    def log_message(self, *_):
        pass


def train(folder, stages, *arguments, status=0):
    (folder / "recipe.yaml").write_text(yaml.safe_dump({**RECIPE, "run_dir": "run", "stages": stages}))
    result = run_command("train", "recipe.yaml", *arguments, cwd=folder)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def summary(folder):
    sections = json.loads((folder / "run/summary.json").read_text())
    return {name: {each["name"]: each for each in own} for name, own in sections.items() if isinstance(own, list)}


def rows(folder, stage, file="metrics.jsonl"):
    return [row for row in read_lines(folder / "run" / file) if row["stage"] == stage]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The project's folder, its stages, the tasks that the teacher was asked for, and what was printed."""
    folder = tmp_path_factory.mktemp("boostapr")
    with ThreadingHTTPServer(("127.0.0.1", 0), Teacher) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        teacher = {"model": "m", "endpoint": f"http://127.0.0.1:{server.server_port}/v1", "concurrency": 1}
        stages = [{**STAGES[0], "teacher": teacher}, *STAGES[1:]]
        try:
            assert "400" in train(folder, stages, status=2).stderr
            printed = train(folder, stages).stdout
        finally:
            server.shutdown()
    return folder, stages, server.asked, printed


def test_a_teacher_is_retried_and_resumed_and_only_what_passes_is_kept(finished):
    folder, _, asked, _ = finished
    assert (len(set(asked)), len(asked)) == (12, 14)
    right = {task for task in asked if int(task.split("/")[1]) % 2 == 0}
    kept = read_lines(folder / "run/stages/demonstrations/demonstrations.jsonl")
    assert {row["task_id"] for row in kept if row["source"] == "teacher"} == right
    assert kept[0]["completion"].startswith("is less\n\n```\ndef f(")
    result = summary(folder)["data"]["demonstrations"]
    assert (result["sources"]["teacher"]["yield"], result["kept"]) == (len(right) / 12, 12)


def test_reward_models_learn_are_judged_on_held_out_tasks_and_drive_ppo(finished):
    folder, *_, printed = finished
    results = summary(folder)
    assert list(results["stages"]) == ["base", "sft", "measured", "ppo"]
    assert sum(results["data"]["samples"]["train"]["rules"].values()) == pytest.approx(1)
    assert results["reward_models"]["sequence_reward"]["held_out"]["calibration"]["count"] == 4 * 8
    assert "harmful_span_lowest" in printed and "uncalibrated" in printed
    assert results["reward_models"]["sequence_reward"]["training_tasks"] == 9
    for name in results["reward_models"]:
        losses = [row["ranking_loss"] for row in rows(folder, name)]
        assert sum(losses[-3:]) < 0.8 * sum(losses[:3])
    assert [row["executed"] for row in rows(folder, "measured") + rows(folder, "ppo")] == [12, 12, 3, 3]
    assert {row["verdict"]["status"] for row in rows(folder, "ppo", "samples.jsonl")[3:12]} == {"not_run"}


def test_later_stages_take_a_local_teacher_and_a_users_file_and_a_rerun_discards_what_rests_on_it(finished, tmp_path):
    folder, stages, *_ = finished
    shutil.copytree(folder / "run", tmp_path / "run")
    own = [
        {"task_id": task.id, "files": files} for task in TASKS for files in ({"main.py": "f = max\n"}, task.reference)
    ]
    write_rows(tmp_path / "own.jsonl", own)
    teacher = {"model": "run/stages/sft/model", "attempts": 2}
    more = {"kind": "demonstrations", "name": "more", "file": "own.jsonl", "teacher": teacher}
    assert "8 are left out" in train(tmp_path, [*stages, more]).stderr
    sources = summary(tmp_path)["data"]["more"]["sources"]
    assert sources["file"]["statuses"] == {"failed": 12, "passed": 12}
    assert 6 < sources["teacher"]["kept"] <= sources["teacher"]["offered"] == 24

    train(tmp_path, [*stages, more], "--stage", "line_reward", "--rerun", "stages.line_reward.labels=cascade")
    assert list(summary(tmp_path)["stages"]) == ["base", "sft", "measured"]
    assert rows(tmp_path, "sequence_reward") == rows(folder, "sequence_reward")


def test_the_audit_stops_a_policy_that_games_its_reward_model(finished, tmp_path):
    """This reward model has learnt only that a small change is good, and the smallest is none."""
    folder, stages, *_ = finished
    shutil.copytree(folder / "run", tmp_path / "run")
    target = {"applies": 0, "passes": 0, "line_cost": 0.2, "max_cost": 1}
    gameable = {"kind": "sequence_reward", "name": "gameable", "start_from": "sft", **RANKING, "target": target}
    audit = {"share": 0.5, "window": 12, "action": "stop"}
    gaming = {**PPO, "name": "gaming", "steps": 40, "batch_tasks": 12, "group_size": 6, "lr": 5e-4, "audit": audit}
    gaming |= {"rewards": [{"kind": "learned", "sequence": "gameable"}], "center": "group", "kl_coefficient": 0}
    stderr = train(tmp_path, [*stages, gameable, gaming | {"checkpoint_every": 2}], status=3).stderr
    assert "the audit stopped gaming" in stderr
    first, *_, last = rows(tmp_path, "gaming")
    assert last["reward"] > first["reward"]
    assert last["pass_rate"] < first["pass_rate"]
    stage = tmp_path / "run/stages/gaming"
    good, latest = sorted(int(path.name.removeprefix("step-")) for path in (stage / "checkpoints").iterdir())
    assert latest == last["step"] and f"The last good policy, of step {good}, is in {stage}/last-good" in stderr
    assert rows(tmp_path, "gaming")[good - 1].get("audit_gap", 0) <= 0.2
    assert (stage / "last-good/model.safetensors").exists()


def with_a_right_and_a_wrong_repair(row):
    """An audited group that has changes to rank. All of a tiny model's own samples may fail in the same way."""
    env, task = RepairEnv(EnvConfig(reply_format="whole")), next(task for task in TASKS if task.id == row["task_id"])
    texts = [env.write(task, files) for files in (task.reference, {"main.py": "def f(*_):\n    return None\n"})]
    attempts = [Attempt(task, text, env.read(task, text)) for text in texts]
    with closing(Executor(SandboxConfig(slots=1))) as executor:
        examples = executor.label(group_of(attempts, [(5,)] * 2, [(len(text),) for text in texts]), False)
    return row | {"patches": [*row["patches"], *examples.model_dump()["patches"]]}


def test_reward_models_go_on_learning_from_the_audits_samples_and_a_policy_from_its_own_feedback(finished, tmp_path):
    folder, stages, *_ = finished
    shutil.copytree(folder / "run", tmp_path / "run")
    keeping = {**PPO, "name": "keeping", "rewards": [LEARNED], "audit": {"share": 0.5, "keep_samples": True}}
    again = {**RANKING, "data": "keeping", "keep_head": True}
    sequence = {**again, "kind": "sequence_reward", "name": "sequence-2", "start_from": "sequence_reward"}
    sequence |= {"calibration_share": 0.25, "calibrate_in_sample": True}
    line = {**again, "kind": "line_reward", "name": "line-2", "start_from": "line_reward"}
    taught = {**PPO, "name": "taught", "self_distillation": 0.1, "temperature": 1.5}
    taught |= {"rewards": [{"kind": "learned", "sequence": "sequence-2", "line": "line-2"}]}
    keeping |= {"temperature": 1.5, "group_size": 8}
    train(tmp_path, [*stages, keeping], "--stage", "keeping")
    train(tmp_path, [*stages, keeping], "--stage", "keeping", "--rerun")
    kept, logged = rows(tmp_path, "keeping", "audit.jsonl"), rows(tmp_path, "keeping", "samples.jsonl")
    assert [row["step"] for row in kept] == [1, 1, 2, 2]
    tested = [(row["completion"], row["verdict"]["status"]) for row in logged if row["verdict"]["status"] != "not_run"]
    assert [(patch["completion"], patch["status"]) for row in kept for patch in row["patches"]] == tested
    assert all(patch["spans"] for row in kept for patch in row["patches"] if patch["changed_lines"])

    write_rows(tmp_path / "run/audit.jsonl", map(with_a_right_and_a_wrong_repair, kept))
    train(tmp_path, [*stages, keeping, sequence, line, taught])
    assert summary(tmp_path)["reward_models"]["line-2"]["training_tasks"] == 4
    result = summary(tmp_path)["reward_models"]["sequence-2"]
    assert (result["training_tasks"], result["held_out"]["calibration"]["count"]) == (4, 4 * 8)
    assert result["held_out"]["uncalibrated"]["value"] != result["held_out"]["calibration"]["value"]
    assert all(row["executed"] == 12 and "distilled" in row for row in rows(tmp_path, "taught"))
