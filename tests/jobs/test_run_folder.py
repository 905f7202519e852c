import re
from pathlib import Path

import pytest
import yaml

from repairgym.common.errors import InputError
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.remote.packaging import RECIPE_FILE, pack
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.jobs.training.state import TrainState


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
    folder.adopt(folder.resumed(load_recipe("demo", ["seed=5"]), []), [])  # Nothing has been done yet.
    folder.finish("sft", {})
    folder.resumed(load_recipe("demo", ["seed=5", "stages.ppo.steps=99", "executor.workers=3"]), [])
    with pytest.raises(InputError, match="seed=5, not 1"):
        folder.resumed(load_recipe("demo", ["seed=1"]), [])
    with pytest.raises(InputError, match=r"stages.sft.lr=.*--stage sft --rerun"):
        folder.resumed(load_recipe("demo", ["seed=5", "stages.sft.lr=1"]), [])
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
    assert folder.resumed(load_recipe("boostapr", free), []) == load_recipe("boostapr", free)
    with pytest.raises(InputError, match="--stage demonstrations --rerun"):
        folder.resumed(load_recipe("boostapr", [f"{teacher}.model=another"]), [])


def test_a_stage_that_began_without_overlap_resumes_without_it(tmp_path):
    folder, shipped = RunFolder(tmp_path), load_recipe("boostapr-8gpu")
    folder.adopt(shipped.with_settings({"stages.ppo.max_staleness": 0}), [])
    assert folder.resumed(shipped, []).stages[-1].max_staleness == 2
    with folder.new_checkpoint("ppo", 1, {"step": 1}) as checkpoint:
        Path(checkpoint).mkdir(parents=True)
    folder.adopt(resumed := folder.resumed(shipped, []), [])
    assert resumed.stages[-1].max_staleness == 0
    with pytest.raises(InputError, match="max_staleness=0, not 3"):
        folder.adopt(folder.resumed(shipped.with_settings({"stages.ppo.max_staleness": 3}), []), [])


@pytest.mark.parametrize("stored_line", ["  strict: false\n", ""])
def test_a_stage_that_began_by_correcting_slips_resumes_so_until_it_is_run_again(tmp_path, stored_line):
    folder, recipe = RunFolder(tmp_path), load_recipe("demo")
    folder.adopt(recipe, [])
    folder.recipe.write_text(folder.recipe.read_text().replace("  strict: true\n", stored_line))
    with folder.new_checkpoint("ppo", 1, {"step": 1}) as checkpoint:
        Path(checkpoint).mkdir(parents=True)
    folder.adopt(resumed := folder.resumed(recipe, []), [])
    assert not resumed.stages[-1].strict and folder.resumed(recipe, ["ppo"]).stages[-1].strict


def test_a_shipped_recipe_that_now_names_its_credit_rule_resumes_a_run_from_before_that_setting(tmp_path):
    folder, recipe = RunFolder(tmp_path), load_recipe("coffee-small")
    folder.adopt(recipe, [])
    folder.recipe.write_text(re.sub(r" *credit_for: .*\n", "", folder.recipe.read_text()))
    with folder.new_checkpoint("ppo", 1, {"step": 1}) as checkpoint:
        Path(checkpoint).mkdir(parents=True)
    folder.adopt(resumed := folder.resumed(recipe, []), [])
    assert [each.named_stages["ppo"].rewards[0].credit_for for each in (recipe, resumed)] == ["fail_to_pass", "all"]


OWN_RECIPE = {
    "model": "m",
    "tasks": {"train": "builtin:micro:10"},
    "stages": [{"kind": "sft", "steps": 1}, {"kind": "ppo", "steps": 2}, {"kind": "grpo", "steps": 2}],
}


@pytest.fixture
def own_recipe(tmp_path):
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(OWN_RECIPE))
    return tmp_path / "own.yaml"


def stopped_in_ppo(path, recipe):
    folder = RunFolder(path)
    path.mkdir()
    folder.adopt(recipe, [])
    folder.finish("sft", {})
    with folder.new_checkpoint("ppo", 1, {"step": 1}) as checkpoint:
        Path(checkpoint).mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.max_reply_tokens", 77),
        ("stages.sft.weight_decay", 0.25),
        ("stages.ppo.clip", 0.125),
        ("stages.ppo.audit.window", 9),
        ("stages.ppo.rewards.execution.partial_credit", 0.25),
    ],
)
@pytest.mark.parametrize("is_shipped", [False, True])
@pytest.mark.parametrize("is_submitted", [False, True])
def test_any_default_that_stored_work_rests_on_comes_from_the_stored_recipe(
    key, value, is_shipped, is_submitted, own_recipe, tmp_path, capsys
):
    recipe = load_recipe("ppo-micro" if is_shipped else own_recipe)
    folder = stopped_in_ppo(tmp_path / "run", recipe.with_settings({key: value}))
    if is_submitted:
        pack(recipe, [], tmp_path)
        recipe = load_recipe(tmp_path / RECIPE_FILE)
    resumed = folder.resumed(recipe, [])
    folder.adopt(resumed, [])
    assert resumed.section(key) == value != recipe.section(key)
    assert f"began with {key}={value}, and keeps to that" in capsys.readouterr().err
    with pytest.raises(InputError, match=f"holds a run with {key}={value}, not 3"):
        folder.resumed(recipe.with_settings({key: 3}, validate=False), [])


def test_the_learners_layout_is_kept_only_while_a_checkpoint_needs_it(own_recipe, tmp_path):
    folder = stopped_in_ppo(tmp_path / "run", load_recipe(own_recipe, ["learner.lora.rank=2"]))
    assert folder.resumed(load_recipe(own_recipe), []).learner.lora.rank == 2
    folder.finish("ppo", {})
    assert folder.resumed(load_recipe(own_recipe), []).learner.lora is None


def test_what_no_stored_work_rests_on_has_todays_defaults(own_recipe, tmp_path):
    earlier = ["stages.grpo.clip=0.125", "stages.ppo.checkpoint_every=7", "executor.workers=3"]
    folder = stopped_in_ppo(tmp_path / "run", load_recipe(own_recipe, earlier))
    assert folder.resumed(load_recipe(own_recipe), []) == load_recipe(own_recipe)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=0", "seed=5, not 0"),
        ("stages.ppo.curriculum=null", r"stages.ppo.curriculum=\{.*\}, not None"),
        ("stages.ppo.start_from=base", "stages.ppo.start_from=sft, not base"),
        ("stages.ppo.rewards=[{kind: format}]", "stages.ppo.rewards=.*execution.*, not .*format"),
        ("stages=[{kind: sft, steps: 1}]", "stages.ppo.kind=ppo, not None; choose another"),
    ],
)
def test_a_setting_that_is_given_is_never_replaced_by_the_stored_one(override, message, own_recipe, tmp_path):
    folder = stopped_in_ppo(tmp_path / "run", load_recipe(own_recipe, ["seed=5", "stages.ppo.curriculum={}"]))
    with pytest.raises(InputError, match=message):
        folder.resumed(load_recipe(own_recipe, [override]), [])


def test_another_shipped_recipe_does_not_take_over_a_run(tmp_path):
    folder = stopped_in_ppo(tmp_path / "run", load_recipe("ppo-micro"))
    with pytest.raises(InputError, match="holds a run with model=None"):
        folder.resumed(load_recipe("demo"), [])


@pytest.mark.parametrize("text", ["", "stages: 3", "stages: [{steps: 1}]", "stages: []"])
def test_a_damaged_stored_recipe_is_named(text, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=r"recipe\.yaml"):
        RunFolder(tmp_path).resumed(load_recipe("demo"), [])


def test_a_released_manifest_keeps_the_best_checkpoint_that_it_has(tmp_path):
    folder = RunFolder(tmp_path)

    def stored_and_read(manifest):
        with folder.new_checkpoint("ppo", manifest["step"], manifest) as checkpoint:
            Path(checkpoint).mkdir(parents=True)
        return TrainState(**folder.checkpoint("ppo")[1])

    state = stored_and_read({"step": 6, "validations": [[2, 0.5], [4, 0.5], [6, 0.4]]})
    assert state.best_step == 2 and state.is_out_of_patience(2)
    state.step = 8
    state.add_validation(0.5, {"a": True, "b": False})
    assert stored_and_read(vars(state)).best_step == 8
