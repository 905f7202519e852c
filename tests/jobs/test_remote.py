"""What `submit` carries, and where a job's folder goes."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.common.errors import InputError
from repairgym.jobs.api.peers import reply_in
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.remote.packaging import RECIPE_FILE, pack
from repairgym.jobs.store.run_folder import locate
from repairgym.sandbox import LocalGrader
from repairgym.tasks import Git
from repairgym.tasks.sources import load_tasks, save_tasks
from repairgym.tasks.task import Task, host_path
from support import git_repository, grade

OWN_REWARD = "stages.ppo.rewards=[{kind: function, function: 'rewards:mine'}]"


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "rewards.py": "import os, helpers.text",
        "helpers/text.py": "from deep import x",
        "deep.py": "import rewards",
    }
    for name, text in (files | {"unrelated.py": "", "words.txt": "a", "model/config.json": "{}"}).items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    save_tasks(tmp_path / "tasks.jsonl", load_tasks("builtin:micro:6"))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path


def packed(folder, *overrides, includes=()):
    folder.mkdir()
    pack(load_recipe("ppo-micro", ["tasks.train=../tasks.jsonl", *overrides]), includes, folder)
    return load_recipe(folder / RECIPE_FILE)


def test_a_job_carries_its_tasks_and_the_code_that_its_reward_imports(project):
    recipe = packed(job := project / "job", OWN_REWARD, "scratch=null", "model=model", includes=[Path("words.txt")])
    assert load_tasks(job / recipe.tasks.train) == load_tasks(project / "tasks.jsonl")
    carried = {str(path.relative_to(job)) for path in job.rglob("*.*") if path.parent.name != "carried"}
    assert carried == {"rewards.py", "helpers/text.py", "deep.py", "words.txt"}
    assert recipe.model == str(project / "project/model")


def test_a_job_carries_its_own_advantage_and_loss_but_no_file_with_the_name_of_a_built_in_one(project):
    Path("gspo.py").touch()
    own = "{kind: grpo, name: own, steps: 1, advantage: 'unrelated:f', policy_loss: 'deep:f'}"
    packed(job := project / "job", f"stages=[{own}, {{kind: grpo, steps: 1, policy_loss: gspo}}]")
    assert {path.name for path in job.glob("*.py")} == {"unrelated.py", "deep.py", "rewards.py"}


@pytest.mark.parametrize("agent", ["{tools: [view, submit, 'unrelated:f']}", "{external: 'unrelated:f'}"])
def test_a_job_carries_the_code_of_its_agent_but_no_file_with_the_name_of_a_built_in_tool(project, agent):
    Path("view.py").touch()
    (job := project / "job").mkdir()
    settings = ["tasks.train=../tasks.jsonl", "stages=[{kind: grpo, steps: 1}]", "scratch=null", "model=model"]
    pack(load_recipe("ppo-micro", [*settings, f"env={{agent: {agent}}}"]), (), job)
    assert [path.name for path in job.glob("*.py")] == ["unrelated.py"]


def test_the_same_tasks_get_the_same_name_and_others_another(project):
    first, again = (packed(project / name).tasks.train for name in ("first", "again"))
    save_tasks(project / "tasks.jsonl", load_tasks("builtin:micro:7"))
    assert first == again != packed(project / "changed").tasks.train


def test_a_job_carries_the_commits_that_its_tasks_use_and_no_others(project, monkeypatch):
    for text in ("first", "buggy", "fixed"):
        git_repository(project / "repository", {"a.txt": text})
    tests = {"kind": "command", "command": "grep buggy a.txt"}
    task = Task(id="t", repository={"path": "repository", "commit": "HEAD~1"}, tests=tests)
    save_tasks(project / "tasks.jsonl", [task])
    recipe = packed(project / "job")
    shutil.rmtree(project / "repository")
    monkeypatch.chdir((project / "job").rename(project / "on-a-node"))
    monkeypatch.setenv("REPAIRGYM_CACHE", str(project / "cache"))
    [carried] = load_tasks(recipe.tasks.train)
    with LocalGrader() as grader:
        assert grade(grader, carried).status == "passed"
    assert len(Git(host_path(carried.repository.path)).log(carried.repository.commit)) == 1


def test_bad_input_is_reported_before_anything_is_sent(project):
    with pytest.raises(InputError, match="inside the working directory"):
        packed(project / "outside", includes=[Path("../tasks.jsonl")])
    (project / "tasks.jsonl").write_text("{oops")
    with pytest.raises(InputError, match="line 1: not valid JSON"):
        packed(project / "damaged")


def test_only_in_a_job_does_a_relative_folder_go_to_the_clusters_storage(monkeypatch):
    monkeypatch.setenv("REPAIRGYM_STORAGE", "s3://bucket/team/")
    assert locate(Path("runs/a")) == str(Path.cwd() / "runs/a")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "a"}}))
    assert [locate(each) for each in ("runs/a", "/data/a", "gs://b/a/")] == [
        "s3://bucket/team/runs/a",
        "/data/a",
        "gs://b/a",
    ]
    assert load_recipe("demo", ["run_dir=s3://bucket/a"]).run_dir == "s3://bucket/a"


@given(st.text("ab \n", min_size=1).map("Q{}:".format), st.text("ab \n`"), st.integers(0, 40))
def test_a_querys_reply_is_what_follows_its_prompt_however_that_was_respaced(prompt, reply, num_pads):
    assert reply_in(f"<s> {prompt.replace(' ', '')}{reply}<|im_end|>\n{'<pad>' * num_pads}", prompt) == reply
