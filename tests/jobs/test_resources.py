"""`gpus: auto`, the memory estimate and `--dry-run`. They need only the models' configurations."""

import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from published_models import save_configurations

from repairgym.actors.weight_sync import choose_transfer
from repairgym.cluster.errors import ClusterError, DoesNotFit, OutOfMemory
from repairgym.cluster.placement import pack
from repairgym.cluster.plan import Allocation, make_plan
from repairgym.common import InputError
from repairgym.jobs.recipes.loading import load_recipe, shipped_recipes
from repairgym.jobs.resources import memory
from repairgym.jobs.resources.auto import gpus_wanted, resolve
from repairgym.jobs.resources.fit import count_gpus, host_memory, shortfalls
from repairgym.jobs.resources.machine import GIB, Gpu, Machine
from repairgym.jobs.resources.planning import after_out_of_memory, dry_run, idle_gpus
from repairgym.jobs.resources.sizes import check_model, size_of
from repairgym.jobs.resources.timing import StepEstimate, seconds_per_test
from repairgym.jobs.resources.workload import sampling_loads
from repairgym.jobs.store.run_folder import RunFolder
from support import run_command

GPU_RECIPES = [name for name in shipped_recipes() if load_recipe(name).cluster.expected_gpus]


@pytest.fixture(scope="module", autouse=True)
def models(tmp_path_factory):
    save_configurations(folder := tmp_path_factory.mktemp("models"))
    with contextlib.chdir(folder):
        yield folder


def machine(gpus, gib=80, has_bfloat16=True):
    return Machine((8,) * (gpus // 8) + (gpus % 8,) * bool(gpus % 8), Gpu("GPU", gib * GIB, has_bfloat16))


def step_of(recipe, found):
    resolved = resolve(recipe, found)
    return StepEstimate(resolved, resolved.rl_stages[-1], found)


def with_vllm(name, *overrides):
    return load_recipe(name, ["rollout.backend=vllm", *overrides])


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("Qwen/Qwen2.5-Coder-1.5B-Instruct", 1.54),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", 7.62),
        ("Qwen/Qwen3-8B", 8.19),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", 30.53),
    ],
)
def test_a_models_parameters_are_counted_from_its_configuration(model, billions):
    assert round(size_of(model).parameters / 1e9, 2) == billions


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_every_shipped_gpu_recipe_fits_its_gpus_and_none_waits_for_over_a_quarter_of_a_step(name, capsys):
    dry_run(recipe := load_recipe(name))
    report = capsys.readouterr().out
    assert f"The plan is for {recipe.cluster.expected_gpus} GPU" in report
    assert report.endswith("Everything should fit.\n")
    resolved = resolve(recipe, machine(recipe.cluster.expected_gpus))
    assert count_gpus(resolved) == recipe.cluster.expected_gpus
    assert resolved.rollout.max_samples >= 16
    waits = [int(share) for share in re.findall(r"waits for (\d+)% of the step", report)]
    assert waits and max(waits) <= 25
    needed, present = map(int, re.search(r"about (\d+) executor cores to keep pace, and have (\d+)", report).groups())
    assert needed <= present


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


@pytest.mark.parametrize(("gpus", "gib"), [(1, 80), (1, 24), (1, 21), (2, 40), (3, 80), (8, 80), (16, 141)])
@pytest.mark.parametrize("name", ["boostapr-1gpu", "coffee-1gpu"])
def test_auto_uses_every_gpu_and_overfills_none(name, gpus, gib):
    recipe = with_vllm(name)
    resolved = resolve(recipe, found := machine(gpus, gib))
    assert count_gpus(resolved) == gpus
    assert idle_gpus(recipe, resolved, found) is None
    assert not shortfalls(resolved, found)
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
    recipe = with_vllm("boostapr-8gpu", "learner.ranks=4", "learner.gpus=1")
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
    with pytest.raises(ClusterError, match="zero_stage, offload or lora"):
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


def test_an_agents_episodes_share_no_context():
    limits = ["env.max_prompt_tokens=30720", "rollout.gpus=1", "stages.grpo.group_size=8"]
    agent, single = (load_recipe("agent-8gpu", [*limits, *more]) for more in ([], ["env.agent=null"]))
    token = 36 * 2 * 1024 * 2
    assert memory.cache_bytes(sampling_loads(agent)["rollout"], 16) == 16 * 32768 * token == 72 * GIB
    assert memory.cache_bytes(sampling_loads(single)["rollout"], 16) == (2 * 30720 + 16 * 2048) * token
    assert memory.learner_loads(agent)[0].step_tokens(agent.learner) == 16 * 8 * 32768


def test_when_a_micro_batch_cannot_be_split_other_savings_follow_and_then_an_error():
    recipe = load_recipe("agent-8gpu", ["gpus=null", "learner.gpus=1", "learner.ranks=4", "learner.zero_stage=2"])
    error, tried = OutOfMemory("learner", "step", ""), [recipe]
    with pytest.raises(ClusterError, match=r"cannot be made smaller, so lower env\.max_prompt_tokens"):
        for _ in range(10):
            tried.append(after_out_of_memory(recipe, tried[-1], error))
    changed = {name: value for name, value in tried[-1].learner if value != getattr(recipe.learner, name)}
    savings = {"gradient_checkpointing": True, "mlp_tile_tokens": 4096, "offload_activations": True}
    assert changed == savings | {"sequence_parallel": 4}
    peaks = [memory.footprints(each)["learner"].peak for each in tried]
    assert peaks == sorted(set(peaks), reverse=True)


def test_a_saving_that_the_recipe_rules_out_is_named_and_not_made():
    given = "learner={gpus: 1, gradient_checkpointing: false, mlp_tile_tokens: 512}"
    recipe = load_recipe("agent-8gpu", ["gpus=null", given])
    with pytest.raises(ClusterError, match=r"learner\.gradient_checkpointing=true would help"):
        after_out_of_memory(recipe, recipe, OutOfMemory("learner", "step", ""))


def test_a_dry_run_for_gpus_that_are_not_here_plans_vllm(capsys):
    dry_run(load_recipe("agent-8gpu", ["rollout.backend=auto"]))
    report = capsys.readouterr().out
    assert "The rollout's vLLM takes" in report and "transformers" not in report
    assert "96 GiB of host memory for each" in report


def test_host_memory_is_checked_on_each_node():
    offloaded = "learner={gpus: 1, ranks: 8, offload: all, gradient_checkpointing: true, sequence_parallel: 8}"
    rollout = "rollout={backend: vllm, gpus: 2, workers: 4, weight_transfer: object_store}"
    recipe = load_recipe("agent-16gpu", [offloaded, rollout, "gpus=null"])
    first, second = (sum(node.values()) / GIB for node in host_memory(recipe, machine(16)))
    assert first > 18 * 30.5e9 / GIB > 10 * second  # The learner's state is all on the first node.
    [shortfall] = shortfalls(recipe, machine(16))
    assert (shortfall.place, shortfall.roles[0]) == ("the host memory of a node", "learner")
    assert not shortfalls(recipe, replace(machine(16), host_memory=1024 * GIB))


def test_auto_offloads_only_what_the_host_can_hold():
    recipe = load_recipe("agent-8gpu", ["cluster.expected_gpus=2"])
    large, small = (replace(machine(2, 48), host_memory=gib * GIB) for gib in (512, 48))
    assert resolve(recipe, large).learner.offload_activations
    assert not shortfalls(resolve(recipe, large), large)
    assert shortfalls(resolve(recipe, small), small)


def test_auto_makes_no_saving_that_is_not_needed():
    learner = resolve(load_recipe("boostapr-1gpu"), machine(8)).learner
    assert (learner.zero_stage, learner.sequence_parallel, learner.mlp_tile_tokens) == (2, 1, None)
    assert not learner.gradient_checkpointing


@pytest.mark.parametrize(
    "given",
    [
        {"sequence_parallel": 1},
        {"sequence_parallel": 2, "mlp_tile_tokens": None},
        {"expert_parallel": 1, "offload_activations": False},
        {"expert_parallel": 8},
        {"zero_stage": 3, "mlp_tile_tokens": 1000},
    ],
)
def test_auto_finds_other_savings_than_those_that_the_recipe_sets(given):
    settings = [f"learner.{name}={json.dumps(value)}" for name, value in given.items()]
    resolved = resolve(load_recipe("agent-16gpu", ["learner.ranks=8", *settings]), machine(16))
    assert {name: getattr(resolved.learner, name) for name in given} == given
    assert (count_gpus(resolved), shortfalls(resolved, machine(16))) == (16, [])


def test_auto_divides_a_mixtures_experts_and_gathers_within_a_node():
    assert resolve(load_recipe("agent-16gpu"), machine(16)).learner.expert_parallel > 1
    learner = resolve(load_recipe("boostapr"), machine(32)).learner
    assert (learner.ranks > 8, learner.zero_stage, learner.gather_ranks) == (True, 3, 8)


@pytest.mark.parametrize("name", ["agent-8gpu", "agent-16gpu"])
def test_full_training_of_the_agents_fits_but_not_on_a_quarter_of_the_gpus(name):
    recipe = load_recipe(name, ["learner.lora=null"])
    dry_run(recipe)
    with pytest.raises(DoesNotFit):
        dry_run(recipe.with_settings({"gpus": recipe.cluster.expected_gpus // 4, "cluster.gpu_memory_gib": 48}))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner={ranks: 2, expert_parallel: 2}", "this model has none"),
        ("context_tokens=null", "takes 40960.*context_tokens=131072"),
        ("context_tokens=65536", "takes 65536.*context_tokens=131072"),
    ],
)
def test_a_dry_run_refuses_what_the_model_cannot_do(override, message):
    with pytest.raises(InputError, match=message):
        dry_run(load_recipe("agent-8gpu", [override]))


def test_checking_an_extended_context_returns_the_models_own_configuration():
    config = json.loads(check_model("Qwen/Qwen3-8B", 65536, context_tokens=65536))
    assert config["max_position_embeddings"] == 40960


def test_a_gpu_waits_while_the_tests_run():
    in_turns = step_of(load_recipe("boostapr-8gpu", ["stages.ppo.max_staleness=0"]), machine(8))
    assert in_turns.seconds == pytest.approx(sum(in_turns.work.values()))
    for roles, share in in_turns.waiting.items():
        assert share >= 60 / in_turns.seconds > 0.5
        assert in_turns.waits_for(roles) == "executor"


def test_overlap_does_not_hide_a_lack_of_executors():
    few = step_of(load_recipe("boostapr-8gpu", ["executor={workers: 1, cpus: 4}"]), machine(8))
    assert few.seconds == 16 * 60 / 4  # The audit tests an eighth of 128 samples.
    assert min(few.waiting.values()) > 0.75
    enough = [f"executor={{workers: {few.cores_needed}, cpus: 1}}"]
    assert max(step_of(load_recipe("boostapr-8gpu", enough), machine(8)).waiting.values()) < 0.25


def test_roles_that_take_turns_on_separate_gpus_wait_for_each_other():
    apart = ["rollout={backend: vllm, gpus: 1}", "scorer.gpus=1", "learner.gpus=1", "gpus=null"]
    step = step_of(load_recipe("boostapr-1gpu", apart), machine(3))
    assert sum(1 - share for share in step.waiting.values()) < 1
    assert step.waits_for(("rollout",)) == "learner"


def test_an_agents_gpu_waits_for_its_tools_unless_other_episodes_are_under_way():
    one_each = ["stages=[{kind: ppo, steps: 1, batch_tasks: 8, group_size: 1}]"]
    alone, many = (step_of(load_recipe("agent-8gpu", settings), machine(8)) for settings in (one_each, []))
    assert alone.work["tools"] == pytest.approx(40 * (0.1 + 0.1 * 60))
    assert max(alone.waiting.values()) > 0.25 > max(many.waiting.values())


def test_auto_finds_room_for_an_adviser():
    recipe = load_recipe("agent-8gpu", ["adviser.model=Qwen/Qwen3-8B"])
    resolved = resolve(recipe, machine(8))
    assert resolved.adviser.rollout.gpus > 0 and count_gpus(resolved) == 8
    assert not shortfalls(resolved, machine(8))


def test_a_files_first_task_says_how_long_tests_take(tmp_path):
    (tmp_path / "mined.jsonl").write_text('{"repository": {"path": "."}}\n')
    (tmp_path / "sweep.jsonl").write_text('{"files": {}}\n')
    sources = [tmp_path / "mined.jsonl", tmp_path / "sweep.jsonl", "SWE-Gym/SWE-Gym", "builtin:micro"]
    assert [seconds_per_test(load_recipe("demo", [f"tasks.train={each}"])) for each in sources] == [60, 0.1, 60, 0.1]


@pytest.mark.parametrize("stored", [{}, {"expert_parallel": 4}])
def test_auto_keeps_to_the_layout_of_a_checkpoint(stored, tmp_path):
    """The first is as runs were stored before there was an `expert_parallel`."""
    recipe, folder = load_recipe("agent-16gpu"), RunFolder(tmp_path)
    data = resolve(recipe, machine(16)).as_stored()
    data["learner"] = {
        "ranks": 8,
        "gpus": 1,
        "zero_stage": 2 if stored else 3,
        "lora": data["learner"]["lora"],
        **stored,
    }
    folder.recipe.write_text(yaml.safe_dump(data))
    with folder.new_checkpoint("grpo", 1, {"step": 1}) as checkpoint:
        Path(checkpoint).mkdir(parents=True)
    for _ in range(2):  # The second start follows one that stopped before it had made a plan.
        folder.adopt(resumed := folder.resumed(recipe, []), [])
        learner = resolve(resumed, machine(16)).learner
        assert (learner.ranks, learner.zero_stage) == (8, data["learner"]["zero_stage"])
        assert learner.expert_parallel == stored.get("expert_parallel", 1)
    with pytest.raises(InputError, match=r"holds a run with learner\."):
        folder.resumed(recipe.with_settings({"learner.expert_parallel": 2}, validate=False), [])
