"""`gpus: auto`, the memory estimate and `--dry-run`. They need only the models' configurations."""

import contextlib
from pathlib import Path

import pytest
import yaml
from published_models import save_configurations

from repairgym.actors.weight_sync import choose_transfer
from repairgym.cluster.errors import ClusterError, DoesNotFit, OutOfMemory
from repairgym.cluster.placement import pack
from repairgym.cluster.plan import Allocation, make_plan
from repairgym.jobs.recipes.loading import load_recipe, shipped_recipes
from repairgym.jobs.resources.auto import gpus_wanted, resolve
from repairgym.jobs.resources.fit import count_gpus, shortfalls
from repairgym.jobs.resources.machine import GIB, Gpu, Machine
from repairgym.jobs.resources.planning import after_out_of_memory, dry_run, idle_gpus
from repairgym.jobs.resources.sizes import size_of
from support import run_command

GPU_RECIPES = [name for name in shipped_recipes() if load_recipe(name).cluster.expected_gpus]


@pytest.fixture(scope="module", autouse=True)
def models(tmp_path_factory):
    save_configurations(folder := tmp_path_factory.mktemp("models"))
    with contextlib.chdir(folder):
        yield folder


def machine(gpus, gib=80, has_bfloat16=True):
    return Machine((8,) * (gpus // 8) + (gpus % 8,) * bool(gpus % 8), Gpu("GPU", gib * GIB, has_bfloat16))


def with_vllm(name, *overrides):
    return load_recipe(name, ["rollout.backend=vllm", *overrides])


@pytest.mark.parametrize(
    ("model", "billions"), [("Qwen/Qwen2.5-Coder-1.5B-Instruct", 1.54), ("Qwen/Qwen2.5-Coder-7B-Instruct", 7.62)]
)
def test_a_models_parameters_are_counted_from_its_configuration(model, billions):
    assert round(size_of(model).parameters / 1e9, 2) == billions


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_every_shipped_gpu_recipe_fits_the_gpus_that_it_expects(name, capsys):
    dry_run(recipe := load_recipe(name))
    report = capsys.readouterr().out
    assert f"The plan is for {recipe.cluster.expected_gpus} GPU" in report
    assert report.endswith("Everything should fit.\n")
    resolved = resolve(recipe, machine(recipe.cluster.expected_gpus))
    assert count_gpus(resolved) == recipe.cluster.expected_gpus
    assert resolved.rollout.max_samples >= 16


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_the_shipped_pods_hold_every_shipped_recipe(name):
    cluster = yaml.safe_load((Path(__file__).parents[2] / "k8s/cluster/raycluster.yaml").read_text())
    nodes = []
    for group in cluster["spec"]["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        offered = {"CPU": limits["cpu"], "GPU": limits.get("nvidia.com/gpu", 0)} | group.get("resources", {})
        nodes += [{resource: int(amount) for resource, amount in offered.items()}] * group["maxReplicas"]
    recipe = load_recipe(name, ["cluster.wait_seconds=1800"])
    demands = resolve(recipe, Machine().with_at_least(gpus_wanted(recipe, Machine()), None)).demands
    assert make_plan(demands, nodes)["executor"].dedicated
    with pytest.raises(DoesNotFit, match="GPUs"):
        make_plan(demands, [node | {"GPU": 0} for node in nodes])


@pytest.mark.parametrize(("gpus", "gib"), [(1, 80), (1, 24), (2, 40), (3, 80), (8, 80), (16, 141)])
@pytest.mark.parametrize("name", ["boostapr-1gpu", "coffee-1gpu"])
def test_auto_uses_every_gpu_and_overfills_none(name, gpus, gib):
    recipe = with_vllm(name)
    resolved = resolve(recipe, found := machine(gpus, gib))
    assert count_gpus(resolved) == gpus
    assert idle_gpus(recipe, resolved, found) is None
    assert not shortfalls(resolved, found) or gib == 24
    plan = make_plan(resolved.demands, [{"CPU": 64, "GPU": count} for count in found.gpus_by_node])
    assert len(set(pack({role: share for role, share in plan.items() if share.gpus})[1]["learner"])) == (
        resolved.learner.ranks
    )


def test_auto_keeps_what_the_recipe_sets():
    recipe = with_vllm("boostapr-1gpu", "rollout.gpus=1", "rollout.workers=3", "learner.micro_batch_tokens=100")
    resolved = resolve(recipe, machine(8))
    assert (resolved.rollout.gpus, resolved.rollout.workers, resolved.learner.token_budget) == (1, 3, 100)
    assert count_gpus(resolved) == 8


def test_batches_grow_with_the_gpu():
    recipe = with_vllm("boostapr-8gpu", "learner.ranks=4", "learner.gradient_checkpointing=true")
    small, large = (resolve(recipe, machine(8, gib)) for gib in (48, 141))
    assert small.learner.token_budget < large.learner.token_budget
    assert small.rollout.max_samples < large.rollout.max_samples


def test_auto_takes_the_cpu_without_a_gpu_and_float32_on_an_old_one():
    recipe = load_recipe("ppo-micro")
    assert count_gpus(resolve(recipe, Machine((0,)))) == 0
    old = resolve(recipe, machine(1, 16, has_bfloat16=False))
    assert (count_gpus(old), old.learner.dtype, old.rollout.dtype) == (1, "float32", "float32")


def test_a_run_that_leaves_a_gpu_idle_says_so():
    recipe = load_recipe("ppo-micro", ["gpus=null"])
    assert "leaves 2 of 2 GPUs idle: gpus=auto" in idle_gpus(recipe, resolve(recipe, machine(2)), machine(2))
    recipe = load_recipe("ppo-micro")
    assert "leaves 1 of 2 GPUs idle: gpus=2" in idle_gpus(recipe, resolve(recipe, machine(2)), machine(2))
    assert "torch cannot use them" in idle_gpus(recipe, resolve(recipe, Machine((1,))), Machine((1,)))


def test_the_setting_that_a_dry_run_names_makes_the_run_fit(capsys):
    fixed = ["learner={gpus: 1, gradient_checkpointing: false, micro_batch_tokens: 32768, lora: {rank: 8}}", "gpus=2"]
    with pytest.raises(DoesNotFit):
        dry_run(with_vllm("boostapr-1gpu", *fixed))
    report = capsys.readouterr().out
    assert "The learner would need" in report
    advice = [line.split("It would fit with ")[1].rstrip(".") for line in report.splitlines() if "would fit" in line]
    assert "learner.gradient_checkpointing=true" in advice
    for settings in advice:
        dry_run(with_vllm("boostapr-1gpu", *fixed, *settings.split()))


@pytest.mark.slow
def test_a_dry_run_writes_nothing_and_fails_if_the_run_cannot_fit(models):
    before = sorted(models.rglob("*"))
    result = run_command("train", "boostapr", "--dry-run", "cluster.expected_gpus=1", "cluster.gpu_memory_gib=24")
    assert (result.returncode, "No one setting is enough" in result.stdout) == (2, True), result.stderr
    assert sorted(models.rglob("*")) == before


def test_running_out_of_memory_halves_a_batch_unless_the_user_chose_it():
    recipe = with_vllm("boostapr-1gpu")
    resolved, error = resolve(recipe, machine(1)), OutOfMemory("learner", "step", "")
    assert after_out_of_memory(recipe, resolved, error).learner.token_budget == resolved.learner.token_budget // 2
    lowered = after_out_of_memory(recipe, resolved, OutOfMemory("rollout", "roll_out", ""))
    assert lowered.rollout.max_samples == resolved.rollout.max_samples // 2
    with pytest.raises(ClusterError, match="gradient_checkpointing, zero_stage"):
        after_out_of_memory(recipe, resolved, OutOfMemory("learner", "begin", ""))
    chosen = with_vllm("boostapr-1gpu", "learner.micro_batch_tokens=9000")
    with pytest.raises(ClusterError, match=r"lower learner\.micro_batch_tokens, which is 9000"):
        after_out_of_memory(chosen, resolve(chosen, machine(1)), error)


@pytest.mark.parametrize(
    ("rollout", "learner", "expected"),
    [
        ((1, 0.3), (1, 0.7), "ipc"),
        ((2, 0.3), (2, 0.7), "ipc"),
        ((1, 1), (1, 1), "nccl"),
        ((2, 2), (4, 1), "nccl"),
        ((1, 1), (1, 0), None),
    ],
)
def test_weights_go_from_device_to_device_in_the_way_that_the_layout_allows(rollout, learner, expected):
    plan = {
        role: Allocation(role, n, 1, gpus, 1) for role, (n, gpus) in {"rollout": rollout, "learner": learner}.items()
    }
    indices = pack(plan)[1]
    placed = [Allocation(**vars(share) | {"bundle_indices": indices[role]}) for role, share in plan.items()]
    assert choose_transfer(with_vllm("boostapr-1gpu").rollout, *placed) == expected


def test_on_a_cpu_micro_batches_shrink_only_if_the_host_has_no_room():
    recipe = load_recipe("boostapr-1gpu", ["env.max_prompt_tokens=512", "env.max_reply_tokens=128"])
    budgets = [resolve(recipe, Machine(host_memory=gib * GIB)).learner.token_budget for gib in (512, 80)]
    assert budgets[1] < budgets[0] == 4096
