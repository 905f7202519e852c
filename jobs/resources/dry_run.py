"""`train --dry-run`: shows the plan and each role's estimated memory. It needs no GPU, no weights and no tasks."""

import os

from rich.table import Table

from repairgym.cluster.errors import DoesNotFit
from repairgym.cluster.session import ray_session
from repairgym.jobs.console import output
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources import memory
from repairgym.jobs.resources.auto import gpus_wanted, resolve
from repairgym.jobs.resources.fit import count_gpus, footprints, host_memory, remedies, shortfalls
from repairgym.jobs.resources.machine import GIB, Machine, ray_cluster, this_machine
from repairgym.jobs.resources.planning import engine_of, idle_gpus


def dry_run(recipe: Recipe) -> None:
    """Raises DoesNotFit after the report, if something will not fit."""
    found = _hardware(recipe)
    machine = found.with_at_least(gpus_wanted(recipe, found), recipe.cluster.gpu_memory_gib)
    resolved = resolve(recipe, machine)
    if machine.gpu is None or not count_gpus(resolved):
        _print("The plan uses no GPU. To plan for some that are not here, add gpus=N cluster.gpu_memory_gib=SIZE.")
    else:
        absent = f", though there are {found.num_gpus} here" if machine.num_gpus > found.num_gpus else ""
        _print(f"The plan is for {_count(machine.num_gpus, 'GPU')} of {machine.gpu.memory / GIB:.0f} GiB{absent}.")
    output.print(_table(resolved))
    batches = f"learner.micro_batch_tokens={resolved.learner.token_budget}"
    _print(f"Batches: {batches}, rollout.batch_samples={resolved.rollout.max_samples}.")
    for role, load in memory.sampling_loads(resolved).items():
        if load.config.gpus and load.config.uses_vllm and machine.gpu is not None:
            share = load.config.gpu_memory_share
            _print(
                f"The {role}'s vLLM takes {share * machine.gpu.memory / GIB:.1f} GiB, and fills the rest with cache."
            )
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


def _table(recipe: Recipe) -> Table:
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


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _print(text: str) -> None:
    output.print(text, soft_wrap=True)
