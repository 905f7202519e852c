"""`compare`, and `export` against a small server that speaks the Hub's protocol."""

import base64
import json
import os
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from repairgym import InputError
from repairgym.common import write_rows
from repairgym.jobs.report.comparison import compare
from repairgym.jobs.store import MARKER, write_json
from repairgym.tasks import Task, load_tasks, save_tasks
from support import run_command

TASKS = load_tasks("builtin:micro:40")


def results(passing, tasks):
    return [{"task_id": t.id, "status": "passed" if n in passing else "failed"} for n, t in enumerate(tasks)]


def stored_run(folder, tasks=TASKS, **stages):
    save_tasks(folder / "eval/tasks.jsonl", tasks)
    for name in (MARKER, "recipe.yaml"):
        (folder / name).touch()
    for name, passing in stages.items():
        write_rows(folder / f"eval/{name}.jsonl", results(passing, tasks))
    write_json(folder / "summary.json", {"stages": [{"name": name, "benchmarks": {}} for name in stages]})
    return str(folder)


def test_a_stage_that_fixes_eight_tasks_and_breaks_one_is_better(tmp_path):
    run = stored_run(tmp_path, sft=range(20), ppo=range(1, 28))
    found = compare(f"{run}:sft", run)
    # The changes are 8 times +1, once -1 and 31 times 0: a mean of 0.175, and p = 0.039 in the exact sign test.
    assert (found.gain.low, found.gain.value, found.gain.high) == pytest.approx((0.02, 0.175, 0.316), abs=1e-2)
    assert (found.num_better, found.num_worse, found.winner) == (8, 1, f"{run}:ppo")
    assert run_command("compare", run, f"{run}:sft").stdout.endswith(f"{run}:ppo is better.\n")


def test_seeds_that_disagree_widen_the_interval(tmp_path):
    before = stored_run(tmp_path / "before", ppo=range(10))
    for name, counts in {"steady": (20, 20, 20), "erratic": (8, 20, 32)}.items():
        for seed, count in enumerate(counts):
            stored_run(tmp_path / name / f"seed={seed}", ppo=range(count))
    steady, erratic = (compare(before, str(tmp_path / name)) for name in ("steady", "erratic"))
    assert steady.gain.value == pytest.approx(erratic.gain.value)
    assert steady.winner is not None and erratic.winner is None


def test_what_a_seed_does_to_both_sides_does_not_hide_a_steady_gain(tmp_path):
    for seed, count in enumerate((2, 15, 28)):
        stored_run(tmp_path / f"same/seed={seed}", sft=range(count), ppo=range(count + 10))
        stored_run(tmp_path / f"other/seed={seed + 3}", ppo=range(count + 10))
    paired, unpaired = (compare(f"{tmp_path}/same:sft", f"{tmp_path}/{name}") for name in ("same", "other"))
    assert [paired.gain.value, unpaired.gain.value] == pytest.approx([0.25, 0.25])
    assert paired.winner is not None and unpaired.winner is None


def test_an_evaluation_counts_its_greedy_replies_on_the_shared_tasks(tmp_path):
    rows = zip(results(range(5), TASKS[:30]), results(range(30), TASKS[:30]), strict=True)
    write_rows(tmp_path / "eval/results.jsonl", (row for pair in rows for row in pair))
    write_json(tmp_path / "eval/summary.json", {})
    found = compare(str(tmp_path / "eval"), stored_run(tmp_path / "run", ppo=range(35)))
    assert (found.rates, found.num_tasks, found.num_unshared) == (([5 / 30], [1]), 30, 10)


def test_what_cannot_be_compared_is_named(tmp_path):
    run = stored_run(tmp_path / "run", ppo=())
    other = stored_run(tmp_path / "other", load_tasks("builtin:micro:40:1"), ppo=())
    cases = {"different tasks with the id": other, "did you mean 'ppo'": f"{run}:pp", "no folder": f"{run}-none"}
    stored_run(tmp_path / "sweep/seed=0", sft=(), ppo=())
    stored_run(tmp_path / "sweep/seed-1", sft=())
    for message, second in (cases | {"different stages": str(tmp_path / "sweep")}).items():
        with pytest.raises(InputError, match=message):
            compare(run, second)
    with pytest.raises(InputError, match="no benchmark 'more'"):
        compare(run, run, "more")


def test_two_tasks_give_no_winner(tmp_path):
    run = stored_run(tmp_path, TASKS[:2], sft=(), ppo=range(2))
    said = run_command("compare", f"{run}:sft", run).stdout
    assert "-100.0 to +100.0" in said and "at least 6 programs" in said and said.endswith("could be chance.\n")


IN_REPOSITORY = {"repository": {"path": "/a", "commit": "1"}, "tests": {"kind": "command", "command": "true"}}
SHOWN = {"context": {}, "files": {"a.py": "bug", "b.py": "as committed"}, "reference": {"a.py": "", "b.py": ""}}


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"files": {"a.py": "another bug"}}, False),
        ({"files": {"b.py": "bug"}}, False),
        ({"repository": {"path": "/a", "commit": "2"}}, False),
        ({"repository": {"path": "/a", "commit": "1", "patch": "a diff"}}, False),
        ({"repository": None}, False),
        ({"repository": {"path": "/elsewhere", "commit": "1"}}, True),
        (SHOWN, True),
    ],
)
def test_tasks_are_paired_only_if_their_code_is_the_same(tmp_path, change, is_same):
    fields = {"id": "t", "files": {"a.py": "bug"}, **IN_REPOSITORY}
    runs = [stored_run(tmp_path / str(n), [Task(**own)], ppo=()) for n, own in enumerate([fields, fields | change])]
    with nullcontext() if is_same else pytest.raises(InputError, match="the code is not the same"):
        assert compare(*runs).num_tasks == 1


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == "Bearer secret"
        self.answer(200 if is_known else 401, {"id": "team/fixer", "private": self.server.is_private})

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        url = f"http://127.0.0.1:{hub.server_port}/team/fixer"
        if self.headers["Authorization"] != "Bearer secret":
            self.answer(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            is_private = asked.get("private", asked.get("visibility") == "private")
            hub.is_private = is_private if hub.is_private is None else hub.is_private
            self.answer(200, {"url": url})
        elif "/preupload/" in self.path:
            paths = (each["path"] for each in json.loads(body)["files"])
            self.answer(200, {"files": [{"path": p, "uploadMode": "regular", "shouldIgnore": False} for p in paths]})
        else:
            sent = (line["value"] for line in map(json.loads, body.splitlines()) if line.get("key") == "file")
            hub.files |= {each["path"]: base64.b64decode(each["content"]) for each in sent}
            self.answer(200, {"commitUrl": f"{url}/commit/1", "commitOid": "1"})

    def answer(self, status, fields):
        self.send_response(status)
        self.send_header("Content-Length", len(body := json.dumps(fields).encode()))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.is_private = {}, None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}

        def export(*arguments, token="secret"):
            return run_command("export", arguments[0], "team/fixer", *arguments[1:], env=env | {"HF_TOKEN": token})

        server.export = export
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_runs_model_is_pushed_privately_and_nothing_else_of_the_run(hub, tmp_path):
    run, files = stored_run(tmp_path / "run", ppo=()), {"config.json": b"{}", "model.safetensors": b"\0\1"}
    assert "no finished model" in hub.export(run).stderr
    (tmp_path / "run/model").mkdir()
    for name, content in files.items():
        (tmp_path / "run/model" / name).write_bytes(content)
    refused = hub.export(run, token="wrong")
    assert refused.returncode == 2 and "hf auth login" in refused.stderr
    assert hub.export(run).stdout.endswith("/team/fixer\n")
    assert (hub.files, hub.is_private) == (files, True)


@pytest.mark.slow
def test_an_adapter_needs_a_base_on_the_hub_and_a_public_repository_needs_the_flag(hub, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text('{"base_model_name_or_path": "/runs/sft/model"}')
    arguments = (tmp_path / "adapter", "--base-model", "team/base")
    hub.is_private = True
    assert "exists and is private" in hub.export(*arguments, "--public").stderr
    hub.is_private = False
    assert "--base-model" in hub.export(arguments[0]).stderr
    assert "add --public" in hub.export(*arguments).stderr and not hub.files
    assert hub.export(*arguments, "--public").returncode == 0
    assert json.loads(hub.files["adapter_config.json"]) == {"base_model_name_or_path": "team/base"}
