import os

from repairgym.jobs.doctor import namespace_advice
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
