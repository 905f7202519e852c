"""Plans and shows a run's resources, also for `--dry-run`, and lowers batch sizes if a role runs out of memory."""

import os

from rich.table import Table

from repairgym.cluster.errors import ClusterError, DoesNotFit, OutOfMemory
from repairgym.cluster.plan import Allocation, check_free, make_plan, node_resources
from repairgym.cluster.session import ray_session
from repairgym.common import InputError
from repairgym.jobs.console import console, output, say
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources import memory
from repairgym.jobs.resources.auto import gpus_wanted, resolve
from repairgym.jobs.resources.fit import count_gpus, footprints, host_memory, remedies, shortfalls
from repairgym.jobs.resources.machine import GIB, Machine, ray_cluster, this_machine

_LEAST_TOKEN_BUDGET = 256


def plan_run(recipe: Recipe, pending: list[str], name: str) -> tuple[Recipe, dict[str, Allocation]]:
    """The recipe with its devices and batch sizes decided, and what each role gets."""
    found = ray_cluster()
    wanted = gpus_wanted(recipe, found)
    if recipe.gpus is not None and wanted > found.num_gpus and not recipe.cluster.wait_seconds:
        raise DoesNotFit(
            f"the job needs {wanted} GPUs; the cluster has {found.num_gpus}. cluster.wait_seconds waits for an "
            "autoscaler, and --dry-run shows the plan without them"
        )
    machine = found.with_at_least(wanted, recipe.cluster.gpu_memory_gib)
    resolved = resolve(recipe, machine)
    pools = {resolved.section(key) for key in resolved.rollout_keys("teacher") if key.split(".")[1] in pending}
    if len(pools) > 1:
        raise InputError("teachers that run in one command need the same `rollout` settings; use --stage for each")
    demands = [demand for demand in resolved.demands if demand.role != "teacher"]
    demands += [pool.demand("teacher") for pool in pools]
    plan = make_plan(demands, node_resources(), name, recipe.cluster.wait_seconds)
    if not recipe.cluster.wait_seconds:
        check_free(plan)
    table = Table("Role", "Workers", "CPUs each", "Threads", "GPUs each", "Runs on", title="Resource plan")
    for role, share in plan.items():
        numbers = (share.workers, share.cpus, share.threads, share.gpus)
        engine = engine_of(resolved, role) + ", on sandbox nodes" * share.dedicated
        table.add_row(role, *(f"{number:g}" for number in numbers), engine)
    console.print(table)
    if note := idle_gpus(recipe, resolved, found):
        say(note)
    for shortfall in shortfalls(resolved, machine) if count_gpus(resolved) or resolved.model else ():
        say(f"Warning, from an estimate: {shortfall} {remedies(resolved, machine, shortfall)[0]}.")
    return resolved, plan


def engine_of(recipe: Recipe, role: str) -> str:
    """What the role runs on, in a few words."""
    learner, rollout = recipe.learner, recipe.rollout
    if role == "rollout":
        return ("vLLM" if rollout.uses_vllm else "transformers") + ", sleeping" * rollout.sleep
    if role == "learner":
        lora = learner.lora and ("LoRA" if learner.lora.quantization == "none" else "QLoRA")
        parts = [lora, learner.gradient_checkpointing and "checkpointing", learner.offload != "none" and "offload"]
        return ", ".join([f"DeepSpeed ZeRO-{learner.zero_stage}", *map(str, filter(None, parts))])
    return recipe.executor.backend if role in ("executor", "agent") else ""


def idle_gpus(recipe: Recipe, resolved: Recipe, machine: Machine) -> str | None:
    """A note for the user, if the run leaves some of the machine's GPUs unused."""
    if (idle := machine.num_gpus - count_gpus(resolved)) <= 0:
        return None
    if machine.gpu is None:
        remedy = "torch cannot use them; `repairgym doctor` says why"
    elif recipe.gpus == "auto":
        remedy = f"gpus={machine.num_gpus} gives them to the roles whose `gpus` is not set"
    else:
        remedy = "gpus=auto gives them to the roles whose `gpus` is not set"
    return f"This run leaves {idle} of {machine.num_gpus} GPUs idle: {remedy}."


def after_out_of_memory(recipe: Recipe, resolved: Recipe, error: OutOfMemory) -> Recipe:
    """Halves the batch that was too large, unless the user chose it. Otherwise it raises, and names the settings."""
    if error.role == "learner":
        key, size, least = "learner.micro_batch_tokens", resolved.learner.token_budget, _LEAST_TOKEN_BUDGET
        advice = "set learner.gradient_checkpointing, zero_stage, offload or lora, or lower rollout.gpu_memory_share"
    elif error.role == "scorer":
        raise ClusterError(f"{error}; give the scorer a GPU of its own with scorer.gpus=1, or none with 0") from None
    else:
        section = recipe.rollout_keys(error.role)[0]
        key, size, least = f"{section}.batch_samples", resolved.section(section).max_samples, 1
        advice = "give it more GPUs, or lower env.max_prompt_tokens"
    is_loading = error.method in ("start", "begin", "load_weights", "load_checkpoint")
    if is_loading or size // 2 < least:
        raise ClusterError(f"{error}; {advice}. --dry-run estimates what would fit") from None
    if recipe.is_set(key):
        raise ClusterError(f"{error}; lower {key}, which is {size}, or leave it unset") from None
    say(f"Starting again from the last checkpoint with {key}={size // 2}, because {error}")
    return resolved.with_settings({key: size // 2})


def dry_run(recipe: Recipe) -> None:
    """Shows the plan and memory estimates, without GPUs, weights or tasks. Then raises DoesNotFit if it must."""
    found = _hardware(recipe)
    machine = found.with_at_least(gpus_wanted(recipe, found), recipe.cluster.gpu_memory_gib)
    resolved = resolve(recipe, machine)
    if machine.gpu is None or not count_gpus(resolved):
        _print("The plan uses no GPU. To plan for some that are not here, add gpus=N cluster.gpu_memory_gib=SIZE.")
    else:
        absent = f", though there are {found.num_gpus} here" if machine.num_gpus > found.num_gpus else ""
        gpus = f"{machine.num_gpus} GPU{'s' * (machine.num_gpus != 1)}"
        _print(f"The plan is for {gpus} of {machine.gpu.memory / GIB:.0f} GiB{absent}.")
    output.print(_memory_table(resolved))
    batches = f"learner.micro_batch_tokens={resolved.learner.token_budget}"
    _print(f"Batches: {batches}, rollout.batch_samples={resolved.rollout.max_samples}.")
    for role, load in memory.sampling_loads(resolved).items():
        if load.config.gpus and load.config.uses_vllm and machine.gpu is not None:
            taken = load.config.gpu_memory_share * machine.gpu.memory
            _print(f"The {role}'s vLLM takes {_gib(taken)} GiB, and fills the rest with cache.")
    _print(f"All processes together need about {host_memory(resolved) / GIB:.1f} GiB of host memory.")
    if note := idle_gpus(recipe, resolved, found):
        _print(note)
    if not (problems := shortfalls(resolved, machine)):
        _print("Everything should fit.")
        return
    for shortfall in problems:
        _print("\n  ".join([str(shortfall), *(f"{advice}." for advice in remedies(resolved, machine, shortfall))]))
    raise DoesNotFit("by this estimate, the run will not fit")


def _hardware(recipe: Recipe) -> Machine:
    if not (recipe.cluster.address or os.environ.get("RAY_ADDRESS")):
        return this_machine()
    with ray_session(recipe.cluster.address):
        return ray_cluster()


def _memory_table(recipe: Recipe) -> Table:
    headings = ("Role", "Workers", "GPUs each", "Per GPU", "Host", "Of which")
    table, needs = Table(*headings, title="Estimated peak memory of each worker, in GiB"), footprints(recipe)
    for demand in recipe.demands:
        if need := needs.get(demand.role):
            on_gpu, on_host = (_gib(need.peak), need.host) if demand.gpus else ("", need.host + need.peak)
            role = "\n".join(filter(None, [demand.role, engine_of(recipe, demand.role)]))
            table.add_row(role, str(demand.workers), f"{demand.gpus:g}", on_gpu, _gib(on_host), _parts(need.parts))
    shared = memory.shared_host_memory(recipe)
    table.add_row("the rest", "", "", "", _gib(sum(shared.values())), _parts(shared))
    return table


def _parts(parts: dict[str, float]) -> str:
    return ", ".join(f"{name}\N{NO-BREAK SPACE}{_gib(size)}" for name, size in parts.items() if size >= 0.05 * GIB)


def _gib(size: float) -> str:
    return f"{size / GIB:.1f}"


def _print(text: str) -> None:
    output.print(text, soft_wrap=True)
