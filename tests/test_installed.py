"""RepairGym as pip installs it, away from the checkout. Only its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import git_repository, read_lines

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
INSTALLED = ("__init__.py", "py.typed", "actors", "cluster", "common", "envs", "jobs", "rewards", "sandbox", "tasks")
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
USER_REWARDS = """
from repairgym import Attempt, Credit

def opening(attempt: Attempt):
    return [Credit(0, 1, 0.25)]
"""


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    variables["PATH"] = "/usr/local/bin:/usr/bin:/bin"
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def sources(*within):
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *within, cwd=ROOT).split("\0")
    return {name for name in names if (ROOT / name).is_file() and not name.startswith(".typing")}


def new_environment(folder):
    """It sees our packages as a plain folder, so the hook of an editable install does not run."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin", packages


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in sources():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return git_repository(folder, {"my-recipe.yaml": "seed: 1\n", "my_rewards.py": ""})


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, clone, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_source_and_data_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {f"repairgym/{name}" for name in sources(*INSTALLED)}


def test_a_git_url_installs_the_same_files(clone, tmp_path):
    programs, packages = new_environment(tmp_path / "venv")
    run(programs / "python", "-m", "pip", "install", *OFFLINE, "--no-compile", f"git+file://{clone}", cwd=tmp_path)
    installed = packages / "repairgym"
    assert {str(path.relative_to(installed)) for path in installed.rglob("*") if path.is_file()} == sources(*INSTALLED)
    assert "demo" in run(programs / "repairgym", "--help", cwd=tmp_path)


def test_the_demo_runs_among_the_users_own_modules(wheel, tiny_model, tmp_path):
    programs, packages = new_environment(tmp_path / "venv")
    run(programs / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", wheel, cwd=tmp_path)
    (tmp_path / "rewards.py").write_text(USER_REWARDS)
    for name in set(INSTALLED[2:]) - {"rewards"}:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('this module is the user\\'s')")
    assert run(programs / "python", "-c", "import repairgym; print(repairgym.__file__)", cwd=tmp_path).startswith(
        str(packages)
    )
    overrides = [
        f"model={tiny_model}",
        "tasks={train: 'builtin:micro:12', held_out: 2}",
        "env={max_prompt_tokens: 512, max_reply_tokens: 8}",
        "base.trial_tasks=1",
        "cluster.dashboard=false",
        "stages.sft.steps=1",
        "stages.ppo.steps=1",
        "stages.ppo.rewards=[{kind: execution}, {kind: function, function: 'rewards:opening', weight: 2}]",
    ]
    assert "The model is in" in run(programs / "repairgym", "demo", *overrides, cwd=tmp_path)
    sample = read_lines(tmp_path / "runs/demo/samples.jsonl")[0]
    assert (sample["rewards"]["function"], sample["credits"][0]["value"]) == (0.5, 0.5)
    run(programs / "repairgym", "report", "runs/demo", cwd=tmp_path)
    assert (tmp_path / "report.html").exists()
