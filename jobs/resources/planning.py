"""Plans a run's resources, also for `--dry-run`, and saves more memory if a role runs out of it."""

import os

from repairgym.actors.learner.layout import check_layout
from repairgym.cluster.errors import ClusterError, DoesNotFit, OutOfMemory
from repairgym.cluster.plan import Allocation, check_free, make_plan, node_resources
from repairgym.cluster.session import ray_session
from repairgym.common import InputError, as_input_error
from repairgym.common.schema import validating
from repairgym.jobs.console import say, show
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources import display, memory
from repairgym.jobs.resources.auto import gpus_wanted, resolve
from repairgym.jobs.resources.fit import as_overrides, count_gpus, remedies, shortfalls
from repairgym.jobs.resources.layouts import free_roles
from repairgym.jobs.resources.machine import Machine, ray_cluster, this_machine
from repairgym.jobs.resources.savings import further_savings
from repairgym.jobs.resources.sizes import check_model
from repairgym.jobs.resources.workload import sampling_loads

_LOADING = ("start", "begin", "load_weights", "load_checkpoint")


def plan_run(recipe: Recipe, pending: list[str], name: str) -> tuple[Recipe, dict[str, Allocation]]:
    """The recipe with its devices and batch sizes decided, and what each role gets."""
    found = ray_cluster()
    wanted = gpus_wanted(recipe, found)
    if recipe.gpus is not None and wanted > found.num_gpus and not recipe.cluster.wait_seconds:
        raise DoesNotFit(
            f"the job needs {wanted} GPUs; the cluster has {found.num_gpus}. cluster.wait_seconds waits for an "
            "autoscaler, and --dry-run shows the plan without them"
        )
    _check_layout(recipe)
    machine = found.with_at_least(wanted, recipe.cluster.gpu_memory_gib)
    resolved = resolve(recipe, machine)
    pools = {resolved.section(key) for key in resolved.keys_of("teacher") if key.split(".")[1] in pending}
    if len(pools) > 1:
        raise InputError("teachers that run in one command need the same `rollout` settings; use --stage for each")
    demands = [demand for demand in resolved.demands if demand.role != "teacher"]
    demands += [pool.demand("teacher") for pool in pools]
    plan = make_plan(demands, node_resources(), name, recipe.cluster.wait_seconds)
    if not recipe.cluster.wait_seconds:
        check_free(plan)
    display.show_allocations(resolved, plan)
    if note := idle_gpus(recipe, resolved, found):
        say(note)
    for shortfall in shortfalls(resolved, machine) if count_gpus(resolved) or resolved.model else ():
        say(f"Warning, from an estimate: {shortfall} {remedies(resolved, machine, shortfall)[0]}.")
    return resolved, plan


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
    """Makes the cheapest saving that can help and that the user has not ruled out. Without one, it raises."""
    if error.role == "scorer":
        raise ClusterError(f"{error}; give the scorer a GPU of its own with scorer.gpus=1, or none with 0") from None
    if error.role == "learner":
        possible = list(further_savings(resolved))
        advice = "set learner.zero_stage, offload or lora, lower rollout.gpu_memory_share, or give it more GPUs"
        if error.method not in _LOADING:
            advice = f"its micro-batches cannot be made smaller, so lower env.max_prompt_tokens, {advice}"
    else:
        section = recipe.keys_of(error.role)[0]
        size = resolved.section(section).max_samples
        possible = [{f"{section}.batch_samples": size // 2}] if size > 1 else []
        advice = "give it more GPUs, or lower env.max_prompt_tokens"
    if error.method in _LOADING or not possible:
        raise ClusterError(f"{error}; {advice}. --dry-run estimates what would fit") from None
    for changes in possible:
        if not any(recipe.is_set(key) and recipe.section(key) != value for key, value in changes.items()):
            say(f"Starting again from the last checkpoint with {as_overrides(changes)}, because {error}")
            return resolved.with_settings(changes)
        if (key := next(iter(changes))).endswith(("micro_batch_tokens", "batch_samples")):
            raise ClusterError(f"{error}; lower {key}, which is {recipe.section(key)}, or leave it unset") from None
    raise ClusterError(f"{error}; {as_overrides(possible[0])} would help, but the recipe sets that otherwise") from None


def dry_run(recipe: Recipe) -> None:
    """Shows the plan and its estimates, without GPUs, weights or tasks. Then raises DoesNotFit if it must."""
    if recipe.model is not None:
        max_tokens = recipe.env.max_prompt_tokens + recipe.env.max_reply_tokens
        check_model(recipe.model, max_tokens, is_trained=True, context_tokens=recipe.context_tokens)
    _check_layout(recipe)
    found = _hardware(recipe)
    machine = found.with_at_least(gpus_wanted(recipe, found), recipe.cluster.gpu_memory_gib)
    resolved = resolve(_with_vllm(recipe) if found.gpu is None and machine.num_gpus else recipe, machine)
    display.show_estimates(resolved, machine, found)
    if note := idle_gpus(recipe, resolved, found):
        show(note)
    if not (problems := shortfalls(resolved, machine)):
        show("Everything should fit.")
        return
    for shortfall in problems:
        show("\n  ".join([str(shortfall), *(f"{each}." for each in remedies(resolved, machine, shortfall))]))
    raise DoesNotFit("by this estimate, the run will not fit")


def _check_layout(recipe: Recipe) -> None:
    """Raises if one of the run's models cannot be divided between ranks as the recipe asks."""
    learner = recipe.learner
    if learner.sequence_parallel > 1 or learner.expert_parallel > 1 or learner.mlp_tile_tokens is not None:
        for load in memory.learner_loads(recipe):
            with as_input_error(load.size.config.name_or_path or "scratch", ValueError):
                check_layout(learner, load.size.config)


def _with_vllm(recipe: Recipe) -> Recipe:
    """The recipe as a GPU machine will run it, where the set-up installs vLLM whether or not it is installed here."""
    free = free_roles(recipe) if recipe.gpus else []
    roles = [role for role, load in sampling_loads(recipe).items() if load.config.gpus or role in free]
    keys = [key for role in roles for key in recipe.keys_of(role) if recipe.section(key).backend == "auto"]
    with validating("with vLLM"):
        return recipe.with_settings({f"{key}.backend": "vllm" for key in keys})


def _hardware(recipe: Recipe) -> Machine:
    if not (recipe.cluster.address or os.environ.get("RAY_ADDRESS")):
        return this_machine()
    with ray_session(recipe.cluster.address):
        return ray_cluster()
