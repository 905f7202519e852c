import sys

import pytest
from pydantic import TypeAdapter

from repairgym.rewards.attempt import Attempt
from repairgym.rewards.registry import FunctionReward, RewardConfig, detail_of
from support import asserts_task


def test_a_users_file_is_not_shadowed_by_a_folder_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/__init__.py").touch()
    (tmp_path / "scores.py").write_text("def twice(attempt):\n    return 2 * len(attempt.text)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    attempts = [Attempt(asserts_task("x = 1"), text, None) for text in ("a", "ab")]
    assert FunctionReward(function="scores:twice").make()(attempts) == [2, 4]


@pytest.mark.parametrize(
    ("rewards", "detail"),
    [
        ([{"kind": "execution", "partial_credit": 0}, {"kind": "format"}], "status"),
        ([{"kind": "execution"}], "credit"),
        ([{"kind": "execution", "credit_for": "all"}], "tests"),
        ([{"kind": "execution", "partial_credit": 0, "measured": True}], "tests"),
        ([{"kind": "execution", "by_coverage": True}], "tests"),
        ([{"kind": "execution", "partial_credit": 0}, {"kind": "void"}], "tests"),
        ([], "tests"),
    ],
)
def test_a_run_goes_on_for_as_long_as_any_reward_reads_it(rewards, detail):
    assert detail_of(TypeAdapter(list[RewardConfig]).validate_python(rewards)) == detail
