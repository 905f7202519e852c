"""The parts that steer a run, each without Ray: the curriculum, the warnings, validation's state, and sweeps."""

from collections import Counter
from pathlib import Path

import pytest

from repairgym import Attempt, InputError, train
from repairgym.jobs.recipes.controls import CurriculumConfig
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.recipes.sweeps import sweep
from repairgym.jobs.store import RunFolder
from repairgym.jobs.training.inputs.task_sets import complete_task_sets, read_task_sets, store_task_sets
from repairgym.jobs.training.monitoring import health
from repairgym.jobs.training.schedule import follow_curriculum
from repairgym.jobs.training.state import TrainState
from repairgym.rewards.registry import CutOffReward
from repairgym.tasks import load_tasks

TASKS = load_tasks("builtin:micro:5")
RATES = {task.id: rate for task, rate in zip(TASKS, [0, 1, 0.5, 0.125], strict=False)}


def draws(**settings):
    config = CurriculumConfig(**settings)
    batches = (follow_curriculum([TASKS[seed % 5]], TASKS, RATES, config, str(seed)) for seed in range(4000))
    counts = Counter(task.id for [task] in batches)
    return [counts[task.id] / counts[TASKS[4].id] for task in TASKS]


def test_a_curriculum_draws_each_task_as_often_as_its_pass_rate_says():
    assert draws(retry_share=0) == pytest.approx([0, 0, 1, 1, 1], rel=0.1)
    assert draws(retry_share=0, min_pass_rate=0, max_pass_rate=0.2) == pytest.approx([1, 0, 0, 1, 1], rel=0.1)
    assert draws(weighting="variance") == pytest.approx([0.1, 0.1, 1, 0.44, 1], abs=0.08)


def test_a_curriculum_that_rules_out_every_task_keeps_the_batch():
    assert follow_curriculum(TASKS[:2], TASKS[:2], RATES, CurriculumConfig(retry_share=0), "") == TASKS[:2]


@pytest.mark.parametrize(
    ("late", "problems", "words"),
    [
        ({}, [], ""),
        ({"tied_groups": 0.9, "entropy": 0.02, "cut_off": 0.4}, [], ""),
        ({"tied_groups": 1, "pass_rate": 0}, ["no_signal"], "easier tasks"),
        ({"tied_groups": 1, "pass_rate": 1}, ["no_signal"], "harder tasks"),
        ({"well_formed": 0.45}, ["format_drift"], "from 70% to 45%"),
        ({"cut_off": 0.8}, ["cut_off"], "80% of the replies"),
        ({"entropy": 0.001}, ["entropy_collapse"], "from 0.4 to 0.001"),
    ],
)
def test_a_problem_is_named_once_it_has_lasted(late, problems, words):
    usual, history = {"tied_groups": 0.5, "entropy": 0.4, "cut_off": 0, "pass_rate": 0.3, "well_formed": 0.7}, {}
    for metrics in [usual] * 20 + [usual | late]:
        health.record(history, metrics)
    assert not list(health.find_problems(history))
    for _ in range(health.WINDOW):
        health.record(history, usual | late)
    found = dict(health.find_problems(history))
    assert list(found) == problems and words in "".join(found.values())


def validated(*outcomes):
    """Each text has a letter for each task: passed, failed, or a dash if it could not be prepared."""
    state = TrainState()
    for state.step, text in enumerate(outcomes, 1):
        passes = {str(number): letter == "p" for number, letter in enumerate(text) if letter != "-"}
        state.add_validation(text.count("p") / len(text), passes)
    return state


def test_a_tie_goes_to_the_later_step_but_patience_runs_from_the_first():
    state = validated("pff", "ppf", "fpp", "pff")
    assert state.best_step == 3
    assert [state.is_out_of_patience(patience) for patience in (2, 3, None)] == [True, False, False]


def test_checkpoints_are_compared_on_the_tasks_that_both_attempted():
    assert validated("pppf", "p---").is_out_of_patience(1)
    assert validated("pp--", "pfpp").best_step == 1
    assert validated("pfpp", "pp--").best_step == 2


def test_the_three_splits_share_no_task_and_are_stored(tmp_path):
    settings = ["tasks={train: 'builtin:micro:30', held_out: 5}"]
    plain, config = (load_recipe("ppo-micro", settings + more).tasks for more in ([], ["tasks.validation=4"]))
    folder = RunFolder(tmp_path)
    without, sets = (complete_task_sets(read_task_sets(each, folder), each, None) for each in (plain, config))
    assert (len(sets.train), len(sets.validation), len({task.id for task in sets.all})) == (21, 4, 30)
    assert sets.held_out == without.held_out
    store_task_sets(sets, folder)
    assert read_task_sets(config, folder).validation == sets.validation


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages.ppo.group_size": 1}, "centering a group of one erases its reward"),
        ({"stages.ppo.validation.every": 5}, "set tasks.validation"),
        ({"stages.ppo.group_size": 1, "stages.ppo.max_refills": 1}, "always tied"),
        ({"tasks.train": "builtin:micro:9", "tasks.validation": "builtin:micro:4"}, "tasks.train and tasks.validation"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_starts(overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train("ppo-micro", {"run_dir": str(tmp_path), **overrides})


def test_a_stage_keeps_its_own_settings_over_its_presets():
    [stage] = load_recipe("demo", ["stages=[{kind: grpo, steps: 1, preset: dapo, max_refills: 1}]"]).stages
    assert (stage.objective.clip_high, stage.max_refills) == (0.28, 1)


def test_a_stage_that_began_before_its_shipped_recipe_had_a_critic_warm_up_goes_on_without(tmp_path):
    folder, shipped = RunFolder(tmp_path), load_recipe("boostapr")
    old = ["stages.ppo.critic_warmup_steps=0", "stages.ppo.gae_horizon=null"]
    folder.adopt(load_recipe("boostapr", old), [])
    assert folder.resumed(shipped, []).section("stages.ppo.critic_warmup_steps") == 10
    with folder.new_checkpoint("ppo", 1, {"step": 1}) as place:
        Path(place).mkdir(parents=True)
    for _ in range(2):
        folder.adopt(resumed := folder.resumed(shipped, []), [])
        objective = resumed.named_stages["ppo"].objective
        assert (objective.critic_warmup_steps, objective.gae_horizon) == (0, None)
    assert folder.resumed(shipped, ["ppo"]).section("stages.ppo.gae_horizon") == 1


def test_a_reward_model_that_began_before_its_shipped_recipe_was_calibrated_stays_uncalibrated(tmp_path):
    folder, shipped, name = RunFolder(tmp_path), load_recipe("boostapr-micro"), "sequence_reward"
    old = [f"stages.{name}.calibration_share=0", f"stages.{name}.calibrate_in_sample=false"]
    folder.adopt(stored := load_recipe("boostapr-micro", old), [])
    with folder.new_checkpoint(name, 1, {"step": 1}) as place:
        Path(place).mkdir(parents=True)
    folder.adopt(resumed := folder.resumed(shipped, []), [])
    assert resumed.named_stages[name].model_dump() == stored.named_stages[name].model_dump()
    assert folder.resumed(shipped, [name]).named_stages[name].calibration_share == 0.05


def test_the_length_penalty_grows_over_its_ramp():
    attempts = [Attempt(TASKS[0], "", None, tokens_left=left, was_cut_off=left == 0) for left in (9, 4, 1, 0, None)]
    assert CutOffReward(ramp_tokens=4).make()(attempts) == [0, 0, -0.75, -1, 0]
    assert CutOffReward().make()(attempts) == [0, 0, 0, -1, 0]


def test_a_sweep_has_a_folder_for_each_combination_with_the_seeds_innermost():
    recipes = sweep("ppo-micro", ["run_dir=s3://bucket/try"], ["seed=3,4", "stages.ppo.lr=1e-4, 3.0e-5"])
    assert [(each.run_dir, each.seed, each.stages[1].objective.lr) for each in recipes] == [
        (f"s3://bucket/try/stages.ppo.lr={lr}/seed={seed}", seed, float(lr))
        for lr in ("1e-4", "3e-05")
        for seed in (3, 4)
    ]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (["seed"], "as in seed=0,1,2"),
        (["seed=1,1"], "share the folder"),
        (["seed=1", "seed=2"], "twice"),
        (["seed=0,-1"], "seed"),
    ],
)
def test_a_bad_sweep_is_refused_whole(axes, message):
    with pytest.raises(InputError, match=message):
        sweep("ppo-micro", [], axes)
