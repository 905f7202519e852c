import os
import re

import pytest

from repairgym.jobs.cli.doctor import namespace_advice
from support import run_command


def test_a_working_machine():
    result = run_command("doctor")
    assert result.returncode == 0
    assert "ran a test, isolated" in result.stdout


def test_without_a_sandbox_nothing_runs_and_the_remedy_is_given(tmp_path):
    bare = os.environ | {"PATH": str(tmp_path)}
    result = run_command("doctor", env=bare)
    assert result.returncode == 3
    assert "apt-get install bubblewrap" in result.stdout
    result = run_command("tasks", "inject", "builtin:programs", "--out", tmp_path / "out", env=bare)
    assert (result.returncode, (tmp_path / "out").exists()) == (3, False)
    assert "never run unisolated" in result.stderr


def test_ubuntus_restriction_is_explained(tmp_path):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    assert "AppArmor" in namespace_advice(tmp_path)


@pytest.mark.slow
def test_the_gpu_check_takes_a_step_with_a_sleeping_sampler_and_leaves_nothing(tmp_path):
    on_cpus = ["rollout.gpus=0", "learner.gpus=0", "rollout.sleep=true"]
    result = run_command("doctor", "--gpu", *on_cpus, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"ok   Weight transfer .* by (\S+) nats", result.stdout)[1]) < 1e-3
    assert not list(tmp_path.iterdir())
