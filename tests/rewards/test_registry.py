import sys

from repairgym.rewards.attempt import Attempt
from repairgym.rewards.registry import FunctionReward, make_reward
from support import asserts_task


def test_a_users_file_is_not_shadowed_by_a_folder_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/__init__.py").touch()
    (tmp_path / "scores.py").write_text("def twice(attempt):\n    return 2 * len(attempt.text)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    attempts = [Attempt(asserts_task("x = 1"), text, None) for text in ("a", "ab")]
    assert make_reward(FunctionReward(function="scores:twice"))(attempts) == [2, 4]
