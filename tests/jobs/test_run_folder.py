import re
from pathlib import Path

import pytest

from repairgym.common.errors import InputError
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.store.run_folder import RunFolder


def test_a_checkpoint_counts_only_once_its_manifest_is_written(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.new_checkpoint("ppo", 9, {"step": 9}) as good:
        Path(good).mkdir(parents=True)
    with pytest.raises(OSError), folder.new_checkpoint("ppo", 10, {"step": 10}) as broken:
        Path(broken).mkdir()
        raise OSError("no space left")
    assert folder.checkpoint("ppo") == (Path(good), {"step": 9})
    assert not Path(broken).exists()


def test_settings_that_stored_work_rests_on_cannot_change(tmp_path):
    folder = RunFolder(tmp_path)
    folder.adopt(load_recipe("demo"), [])
    folder.adopt(load_recipe("demo", ["seed=5"]), [])  # Nothing has been done yet.
    folder.finish("sft", {})
    folder.adopt(load_recipe("demo", ["seed=5", "stages.ppo.steps=99", "executor.workers=3"]), [])
    with pytest.raises(InputError, match="seed=5, not 0"):
        folder.adopt(load_recipe("demo"), [])
    with pytest.raises(InputError, match=r"stages.sft.lr=.*--stage sft --rerun"):
        folder.adopt(load_recipe("demo", ["seed=5", "stages.sft.lr=1"]), [])
    assert folder.result("sft") == {}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(InputError, match="another run"), RunFolder(tmp_path).locked():
        pass


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "stages/sft").mkdir(parents=True)
    (tmp_path / "stages/sft/result.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        RunFolder(tmp_path).result("sft")


def test_a_teachers_replies_bind_its_model_but_not_its_address_or_the_fallback(tmp_path):
    folder, teacher = RunFolder(tmp_path), "stages.demonstrations.teacher"
    folder.adopt(load_recipe("boostapr"), [])
    folder.stage_folder("demonstrations").mkdir(parents=True)
    (folder.stage_folder("demonstrations") / "replies.jsonl").write_text("{}\n")
    free = [f"{teacher}.endpoint=http://localhost:9/v1", "stages.demonstrations.references=true"]
    folder.adopt(load_recipe("boostapr", free), [])
    with pytest.raises(InputError, match="--stage demonstrations --rerun"):
        folder.adopt(load_recipe("boostapr", [f"{teacher}.model=another"]), [])


def test_a_stage_that_began_without_overlap_resumes_without_it(tmp_path):
    folder, shipped = RunFolder(tmp_path), load_recipe("boostapr-8gpu")
    folder.adopt(shipped.with_settings({"stages.ppo.max_staleness": 0}), [])
    assert folder.with_stored_rules(shipped, []).stages[-1].max_staleness == 2
    with folder.new_checkpoint("ppo", 1, {"step": 1}) as checkpoint:
        Path(checkpoint).mkdir(parents=True)
    folder.adopt(resumed := folder.with_stored_rules(shipped, []), [])
    assert resumed.stages[-1].max_staleness == 0
    with pytest.raises(InputError, match="max_staleness=0, not 3"):
        folder.adopt(folder.with_stored_rules(shipped.with_settings({"stages.ppo.max_staleness": 3}), []), [])


@pytest.mark.parametrize("stored_line", ["  strict: false\n", ""])
def test_a_stage_that_began_by_correcting_slips_resumes_so_until_it_is_run_again(tmp_path, stored_line):
    folder, recipe = RunFolder(tmp_path), load_recipe("demo")
    folder.adopt(recipe, [])
    folder.recipe.write_text(folder.recipe.read_text().replace("  strict: true\n", stored_line))
    with folder.new_checkpoint("ppo", 1, {"step": 1}) as checkpoint:
        Path(checkpoint).mkdir(parents=True)
    folder.adopt(resumed := folder.with_stored_rules(recipe, []), [])
    assert not resumed.stages[-1].strict and folder.with_stored_rules(recipe, ["ppo"]).stages[-1].strict


def test_a_shipped_recipe_that_now_names_its_credit_rule_resumes_a_run_from_before_that_setting(tmp_path):
    folder, recipe = RunFolder(tmp_path), load_recipe("coffee-small")
    folder.adopt(recipe, [])
    folder.recipe.write_text(re.sub(r" *credit_for: .*\n", "", folder.recipe.read_text()))
    with folder.new_checkpoint("ppo", 1, {"step": 1}) as checkpoint:
        Path(checkpoint).mkdir(parents=True)
    folder.adopt(resumed := folder.with_stored_rules(recipe, []), [])
    assert [each.named_stages["ppo"].rewards[0].credit_for for each in (recipe, resumed)] == ["fail_to_pass", "all"]
