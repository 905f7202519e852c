import re
import subprocess
import sys

import pytest

from repairgym.actors.learner.config import PpoConfig
from repairgym.common.errors import InputError
from repairgym.jobs.recipes.loading import load_recipe, shipped_recipes
from repairgym.jobs.store.run_folder import RunFolder
from support import run_command


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_loads_and_survives_being_stored(name, tmp_path):
    recipe = load_recipe(name, [f"run_dir={tmp_path}", "seed=3"])
    RunFolder(tmp_path).adopt(recipe, [])
    assert load_recipe(tmp_path / "recipe.yaml") == recipe
    assert recipe.seed == 3


def test_overrides_reach_stages_and_rewards_by_name():
    recipe = load_recipe("demo", ["stages.ppo.lr=3e-6", "stages.1.rewards.format.weight=0", "learner.lora.rank=2"])
    ppo = recipe.stages[1]
    assert (ppo.objective.lr, ppo.rewards[1].weight, recipe.learner.lora.rank) == (3e-6, 0, 2)


def test_an_objectives_settings_are_read_changed_and_written_as_the_stages_own():
    recipe = load_recipe("demo", ["stages=[{kind: ppo, steps: 7, lr: 0.5}]"])
    changed = recipe.with_settings({"stages.ppo.critic": "shared"})
    assert [each.is_set("stages.ppo.critic") for each in (recipe, changed)] == [False, True]
    [stage] = changed.stages
    assert stage.model_dump(exclude_unset=True) == {"kind": "ppo", "steps": 7, "lr": 0.5, "critic": "shared"}
    assert stage.model_dump(include={"lr", "batch_tasks"}) == {"lr": 0.5, "batch_tasks": 8}
    assert list(changed.as_stored()["stages"][0]) == stage.recipe_keys()
    assert stage.objective_for(99) == PpoConfig(steps=7, lr=0.5, critic="shared")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.ppo.stpes=3", "unknown key 'stpes'; did you mean 'steps'"),
        ("stages.pop.steps=3", "did you mean 'ppo'"),
        ("lerner.ranks=2", "did you mean 'learner'"),
        ("stages.ppo.top_p=0.9", "unknown key 'top_p'"),
        ("stages.ppo.lr=.nan", "stages.1.ppo.lr: .*finite"),
        ("stages.ppo.clip=yes", "clip: it cannot be true or false"),
        ("stages.ppo.policy_loss=gpso", "policy_loss: 'gpso' is neither built in nor .*; did you mean 'gspo'"),
        ("stages.ppo={kind: grpo, steps: 1, advantage: mine.py}", "advantage: .* of the form module:function"),
        ("stages.ppo.gama=1", "did you mean 'gamma'"),
        ("stages.ppo.objective.lr=1", "unknown key 'objective'"),
        ("stages.ppo={kind: ppo}", "steps: Field required"),
        ("stages.ppo.name=sft", "the name 'sft' is taken"),
        ("stages.sft.start_from=ppo", "no earlier stage"),
        ("learner={offload: all, zero_stage: 2}", "zero_stage of at least 3"),
        ("scratch.layers=2", "either `model` or `scratch`"),
        ("model.name=x", "single value"),
        ("seed", "expected key=value"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("demo", [override])


def test_one_mistake_gets_one_error():
    with pytest.raises(InputError, match=r"did you mean 'steps'\?$"):
        load_recipe("demo", ["stages=[{kind: sft, stpes: 3}]"])
    with pytest.raises(InputError, match="at least 1 item"):
        load_recipe("demo", ["stages=[]"])


def test_a_sampler_that_sleeps_cannot_run_ahead():
    with pytest.raises(InputError, match="sampling and learning take turns"):
        load_recipe("demo", ["rollout.sleep=true", "stages.ppo.max_staleness=1"])


def test_a_key_given_twice_is_refused(tmp_path):
    (tmp_path / "r.yaml").write_text("model: a\nseed: 1\nseed: 2\n")
    with pytest.raises(InputError, match=r"line 3.*'seed' is given twice"):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.slow
def test_errors_of_the_users_making_exit_2_without_a_traceback(tmp_path):
    result = run_command("train", "ppo-micor")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "did you mean 'ppo-micro'" in result.stderr
    (tmp_path / "recipe.yaml").write_text("mine")
    assert "not a run folder" in run_command("demo", f"run_dir={tmp_path}").stderr
    assert "has not finished" in run_command("train", "demo", "--stage", "ppo", cwd=tmp_path).stderr


def test_the_command_line_starts_without_heavy_imports():
    code = "import sys, repairgym.jobs.cli.main; print({'torch', 'ray', 'pydantic', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.ppo.start_from=line_reward", "no earlier stage with a policy"),
        ("stages.ppo.rewards.learned.sequence=line_reward", "not an earlier sequence_reward stage"),
        ("stages.ppo.rewards.learned.measured=true", "`line` or `measured`, not both"),
        ("stages.sequence_reward.data=sft", "'sft' is not an earlier samples stage"),
        ("stages.ppo={kind: ppo, steps: 1, carry_over: true}", "needs a max_staleness of at least 2"),
        ("stages.sft.data=samples", "not an earlier demonstrations stage"),
        ("stages.sft.epochs=null", "give `steps` or `epochs`"),
        ("stages.line_reward.labels=measured", "needs stages.samples.measure=all"),
        ("learner={gpus: 0.5, ranks: 2}", "two ranks cannot be on one GPU"),
        ("rollout={sleep: true, gpus: 1}", "give `gpus` below 1"),
    ],
)
def test_stages_that_cannot_work_together_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("boostapr", [override])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("editor=null", "`editor` is for feedback, and needs the recipe's `editor`"),
        ("editor.env.template=Fix it.", "must show {{ feedback }}"),
        ("editor.rollout={sleep: true}", "only the policy's workers can sleep"),
        ("editor.model=sft", "'sft' is not an editor stage"),
        ("stages.sft.start_from=editor", "no earlier stage with a policy"),
        ("stages.0={kind: sft, name: first, steps: 1}", "editor stages come before all others"),
        ("stages.ppo={kind: samples}", "`samples` is for patches"),
        ("stages.ppo={kind: dpo, steps: 1}", "needs an earlier candidates stage"),
        ("stages.ppo={kind: dpo, steps: 1, pairs: correct_wrong, data: sft}", "learns from the tasks' own feedback"),
    ],
)
def test_feedback_stages_that_cannot_work_together_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("coffee-micro", [override])


KEEPING = "{kind: grpo, steps: 1, audit: {keep_samples: true}}"


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (
            "{kind: samples}, {kind: grpo, steps: 1}, {kind: line_reward, steps: 1, data: grpo}",
            "grpo.audit.keep_samples",
        ),
        (f"{KEEPING}, {{kind: sequence_reward, steps: 1, data: grpo}}", "also needs an earlier samples stage"),
        (
            f"{{kind: samples}}, {KEEPING}, {{kind: line_reward, steps: 1, data: grpo, labels: measured}}",
            "measured: true",
        ),
        ("{kind: samples}, {kind: sequence_reward, steps: 1, keep_head: true}", "an earlier sequence_reward stage"),
        ("{kind: grpo, steps: 1, self_distillation: 1}", "env.template must show {{ feedback }}"),
    ],
)
def test_learning_from_test_results_says_what_it_lacks(stages, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe("credit-micro", [f"stages=[{stages}]"])
