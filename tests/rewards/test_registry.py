import sys

from repairgym.rewards.registry import FunctionReward, make_reward


def test_a_users_file_is_not_shadowed_by_a_folder_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/__init__.py").touch()
    (tmp_path / "scores.py").write_text("def twice(attempt):\n    return 2 * attempt\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert make_reward(FunctionReward(function="scores:twice"))([1, 2]) == [2, 4]
