"""Shows a run's plan, and the estimates of `--dry-run`."""

from collections.abc import Mapping

from rich.table import Table

from repairgym.actors import LearnerConfig
from repairgym.cluster.plan import Allocation
from repairgym.jobs.console import console, output, show
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.recipes.stages import RlStage
from repairgym.jobs.resources import memory, speed
from repairgym.jobs.resources.fit import USUAL_HOST_MEMORY, count_gpus, host_memory
from repairgym.jobs.resources.machine import GIB, Machine
from repairgym.jobs.resources.timing import TESTING_TURNS, StepEstimate
from repairgym.jobs.resources.workload import SAMPLED_SHARE, sampling_loads

_PARTS = {"executor": "tests", "tools": "agent's tools", "weights": "sending of weights"}


def show_allocations(recipe: Recipe, plan: Mapping[str, Allocation]) -> None:
    table = Table("Role", "Workers", "CPUs each", "Threads", "GPUs each", "Runs on", title="Resource plan")
    for role, allocation in plan.items():
        numbers = (allocation.workers, allocation.cpus, allocation.threads, allocation.gpus)
        engine = _engine_of(recipe, role) + (", on sandbox nodes" if allocation.dedicated else "")
        table.add_row(role, *(f"{number:g}" for number in numbers), engine)
    console.print(table)


def show_estimates(recipe: Recipe, machine: Machine, found: Machine) -> None:
    """`machine` is what the plan is for, and `found` is what is there."""
    gpu = machine.gpu if count_gpus(recipe) else None
    if gpu is None:
        show("The plan uses no GPU. To plan for some that are not here, add gpus=N cluster.gpu_memory_gib=SIZE.")
    else:
        absent = f", though there are {found.num_gpus} here" if machine.num_gpus > found.num_gpus else ""
        gpus = "1 GPU" if machine.num_gpus == 1 else f"{machine.num_gpus} GPUs"
        show(f"The plan is for {gpus} of {gpu.memory / GIB:.0f} GiB{absent}.")
    output.print(_memory_table(recipe))
    batches = f"learner.micro_batch_tokens={recipe.learner.token_budget}"
    show(f"Batches: {batches}, rollout.batch_samples={recipe.rollout.max_samples}.")
    for role, load in sampling_loads(recipe).items():
        if gpu is not None and load.config.gpus and load.config.uses_vllm:
            taken, held = _gib(load.config.gpu_memory_share * gpu.memory), memory.cached_episodes(load, gpu.memory)
            show(f"The {role}'s vLLM takes {taken} GiB of a GPU. Episodes of full length in its cache: {int(held)}.")
    _show_host_memory(recipe, machine)
    for stage in recipe.rl_stages if gpu is not None else ():
        _show_step(recipe, stage, machine)


def _engine_of(recipe: Recipe, role: str) -> str:
    """What the role runs on, in a few words."""
    if role == "rollout":
        return ("vLLM" if recipe.rollout.uses_vllm else "transformers") + (", sleeping" if recipe.rollout.sleep else "")
    if role == "learner":
        return _describe_learner(recipe.learner)
    return recipe.executor.backend if role == "executor" or (role == "episode" and recipe.has_agent) else ""


def _describe_learner(config: LearnerConfig) -> str:
    parts = {
        f"DeepSpeed ZeRO-{config.zero_stage}": True,
        f"gathers within {config.gather_ranks}": config.gather_ranks is not None,
        "QLoRA" if config.lora and config.lora.quantization != "none" else "LoRA": config.lora is not None,
        "checkpointing": config.gradient_checkpointing,
        "offload": config.offload != "none",
        "activations on the host": config.offload_activations,
        "MLP tiles": config.mlp_tile_tokens is not None,
        f"sequence parallel {config.sequence_parallel}": config.sequence_parallel > 1,
        f"expert parallel {config.expert_parallel}": config.expert_parallel > 1,
    }
    return ", ".join(name for name, is_used in parts.items() if is_used)


def _memory_table(recipe: Recipe) -> Table:
    headings = ("Role", "Workers", "GPUs each", "Per GPU", "Host", "Of which")
    table, needs = Table(*headings, title="Estimated peak memory of each worker, in GiB"), memory.footprints(recipe)
    for demand in recipe.demands:
        if need := needs.get(demand.role):
            on_gpu, on_host = (_gib(need.peak), need.host) if demand.gpus else ("", need.host + need.peak)
            role = "\n".join(filter(None, [demand.role, _engine_of(recipe, demand.role)]))
            table.add_row(role, str(demand.workers), f"{demand.gpus:g}", on_gpu, _gib(on_host), _parts(need.parts))
    shared = memory.shared_host_memory(recipe)
    table.add_row("the rest", "", "", "", _gib(sum(shared.values())), _parts(shared))
    return table


def _show_host_memory(recipe: Recipe, machine: Machine) -> None:
    totals = [sum(node.values()) for node in host_memory(recipe, machine)]
    if len(totals) == 1:
        show(f"All processes together need about {_gib(totals[0])} GiB of host memory.")
    else:
        show(f"The fullest of the {len(totals)} nodes needs about {_gib(max(totals))} GiB of host memory.")
    if machine.gpu is not None and machine.host_memory is None:
        show(f"A node is taken to have up to 8 GPUs, and {USUAL_HOST_MEMORY / GIB:.0f} GiB of host memory for each.")


def _show_step(recipe: Recipe, stage: RlStage, machine: Machine) -> None:
    step = StepEstimate(recipe, stage, machine)
    table = Table("Part", "Seconds", "Share", title=f"A step of {stage.label}: {step.seconds:,.0f} s")
    for name, seconds in step.work.items():
        table.add_row(name, f"{seconds:.1f}", f"{seconds / step.seconds:.0%}")
    output.print(table)
    if stage.max_staleness:
        show(f"With max_staleness={stage.max_staleness}, the parts of different steps overlap.")
    for roles, share in step.waiting.items():
        names, cause = " and the ".join(dict.fromkeys(roles)), step.waits_for(roles)
        show(f"A GPU of the {names} waits for {share:.0%} of the step, most of all for the {_PARTS.get(cause, cause)}.")
    show(f"The tests need about {step.cores_needed} executor cores to keep pace, and have {step.executor_cores}.")
    if step.evicted_share:
        show(f"In {step.evicted_share:.0%} of the turns, the cache has lost context, which is computed again.")
    rates = f"{speed.GPU.flops / 1e12:.0f} TFLOP/s and {speed.GPU.memory_bytes / 1e12:g} TB/s"
    show(f"The times assume GPUs that sustain {rates}, and {step.test_seconds:g} s for one run of a task's tests.")
    if any(load.episodes.turns > 1 for load in sampling_loads(recipe).values()):
        writes, tests = f"{SAMPLED_SHARE:.0%} of its conversation", f"{TESTING_TURNS:.0%} of its turns"
        show(f"An agent is taken to write {writes}, and to run the tests in {tests}.")


def _parts(parts: dict[str, float]) -> str:
    return ", ".join(f"{name}\N{NO-BREAK SPACE}{_gib(size)}" for name, size in parts.items() if size >= 0.05 * GIB)


def _gib(size: float) -> str:
    return f"{size / GIB:.1f}"
