"""Plans the resources of a run, shows the plan, and lowers its batch sizes if a role runs out of memory."""

from rich.table import Table

from repairgym.cluster.errors import ClusterError, DoesNotFit, OutOfMemory
from repairgym.cluster.plan import Allocation, check_free, make_plan, node_resources
from repairgym.common.errors import InputError
from repairgym.jobs.console import console, say
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources.auto import gpus_wanted, resolve
from repairgym.jobs.resources.fit import count_gpus, remedies, shortfalls
from repairgym.jobs.resources.machine import Machine, ray_cluster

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
    return recipe.executor.backend if role == "executor" else ""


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
