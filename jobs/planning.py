"""Plans the resources of a run, and shows the plan."""

from rich.table import Table

from repairgym.cluster.plan import Allocation, Demand, check_free, make_plan, node_resources
from repairgym.jobs.console import console
from repairgym.jobs.recipe import Recipe
from repairgym.jobs.stages.kinds import DemonstrationsStage
from repairgym.tasks.errors import InputError


def plan_run(recipe: Recipe, pending: list[str], name: str) -> dict[str, Allocation]:
    stages = [recipe.named_stages.get(each) for each in pending]
    rollout, executor, learner = recipe.rollout, recipe.executor, recipe.learner
    teachers = [stage.teacher for stage in stages if isinstance(stage, DemonstrationsStage) and stage.teacher]
    pools = {teacher.rollout for teacher in teachers if teacher.endpoint is None}
    if len(pools) > 1:
        raise InputError("teachers that run in one command need the same `rollout` settings; use --stage for each")
    demands = recipe.demands + [Demand("teacher", pool.workers, pool.cpus, pool.gpus) for pool in pools]
    plan = make_plan(demands, node_resources(), name, recipe.cluster.wait_seconds)
    if not recipe.cluster.wait_seconds:
        check_free(plan)
    engines = {
        "rollout": "vLLM" if rollout.uses_vllm else "transformers",
        "executor": executor.backend + ", on sandbox nodes" * plan["executor"].dedicated,
        "learner": f"DeepSpeed ZeRO-{learner.zero_stage}{', LoRA' if learner.lora else ''}",
    }
    table = Table("Role", "Workers", "CPUs each", "Threads", "GPUs each", "Runs on", title="Resource plan")
    for role, share in plan.items():
        numbers = (share.workers, share.cpus, share.threads, share.gpus)
        table.add_row(role, *(f"{number:g}" for number in numbers), engines.get(role, ""))
    console.print(table)
    return plan
