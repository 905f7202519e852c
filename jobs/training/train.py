"""Runs a recipe: decides what is left to do, starts the roles, and goes through the stages."""

from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from repairgym.actors import resolve_model_path
from repairgym.cluster.errors import ActorLost, OutOfMemory, WorkLost
from repairgym.cluster.session import job_id
from repairgym.common import InputError
from repairgym.common.schema import suggest
from repairgym.jobs.console import say
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.recipes.stages import BASE, PpoStage
from repairgym.jobs.store import FOLDER_LINE, RunFolder, read_json, write_json
from repairgym.jobs.training.inputs.leaks import SPLIT_FILE, notes_on

_SECTIONS = {"policy": "stages", "data": "data", "editor": "editors", "reward model": "reward_models"}
"""The part of the summary that lists the stages with each output."""


def train(recipe: Recipe, *, stage: str | None = None, rerun: bool = False, may_fork: bool = False) -> dict[str, Any]:
    """Runs the unfinished stages, or only `stage`, and returns the summary.

    `rerun` first discards that stage, and those that rest on it. `may_fork` lets the roles start as forks of this
    process, which is for our own commands: a user's program may hold state that the roles must not inherit.
    """
    folder, names = RunFolder(recipe.run_dir), recipe.order
    if stage is not None and stage not in names:
        raise InputError(f"the recipe has no stage {stage!r}; {suggest(stage, names)}")
    if rerun and stage is None:
        raise InputError("say which stage to run again: --stage NAME")
    wanted = names if stage is None else [name for name in names[: names.index(stage) + 1] if name in (BASE, stage)]
    discarded = _descendants(recipe, str(stage)) if rerun else []
    with folder.locked():
        for needed in recipe.inputs_of(stage) if stage else ():
            if needed != BASE and not folder.result(needed):
                raise InputError(f"{stage} needs {needed}, which has not finished; run that first")
        say(f"{FOLDER_LINE}{folder.location}")
        recipe = folder.resumed(recipe, discarded)
        for name in wanted:
            is_new = name in discarded or not (folder.checkpoint(name) or folder.result(name))
            if isinstance(own := recipe.named_stages.get(name), PpoStage) and is_new:
                own.check_signal()
        folder.adopt(recipe, discarded)
        pending = [name for name in wanted if folder.result(name) is None]
        if discarded:
            _summarise(recipe, folder)
        if pending:
            _run_stages(recipe, folder, pending, may_fork)
        else:
            say(f"Nothing is left to run in {folder.location}")
        return _summarise(recipe, folder)


def _descendants(recipe: Recipe, stage: str) -> list[str]:
    found = [stage]
    for name in recipe.order[recipe.order.index(stage) + 1 :]:
        if set(recipe.inputs_of(name)) & set(found):
            found.append(name)
    return found


def _run_stages(recipe: Recipe, folder: RunFolder, wanted: list[str], may_fork: bool) -> None:
    """Runs the stages. If the learner is lost or memory runs out, every role restarts from the run folder."""
    from repairgym.jobs.training.inputs.task_sets import read_task_sets
    from repairgym.jobs.training.libraries import training_session

    sets = read_task_sets(recipe.tasks, folder)
    with ExitStack() as stack:
        say("Starting Ray and loading the libraries")
        stack.enter_context(training_session(recipe.cluster, may_fork=may_fork))
        # Ray reads its settings as it is imported, so the session comes before these.
        from repairgym.actors.executor.actor import scaler_for
        from repairgym.cluster import metrics
        from repairgym.jobs.resources.planning import after_out_of_memory, plan_run
        from repairgym.jobs.store.run_log import RunLog
        from repairgym.jobs.training.startup import start_run

        name = job_id() or Path(folder.location).name
        given, (recipe, plan) = recipe, plan_run(recipe, wanted, name)
        folder.store_recipe(recipe)
        recipe = recipe.model_copy(update={"model": recipe.model and resolve_model_path(recipe.model)})
        log = stack.enter_context(closing(RunLog(folder, recipe)))
        stack.callback(metrics.report(lambda: log.export(name)))
        scaler = stack.enter_context(closing(scaler_for(recipe.executor, name)))
        losses: Counter[object] = Counter()
        while pending := [stage for stage in wanted if folder.result(stage) is None]:
            try:
                with ExitStack() as workers:
                    for runner in start_run(recipe, pending, sets, plan, scaler, folder, log, workers):
                        kind = runner.stage.kind if runner.stage else BASE
                        folder.finish(runner.name, {"name": runner.name, "kind": kind, **runner.run()})
                        _summarise(recipe, folder)
            except OutOfMemory as error:
                recipe = after_out_of_memory(given, recipe, error)
                sets = read_task_sets(recipe.tasks, folder)
            except (ActorLost, WorkLost) as error:
                stage = next(stage for stage in pending if folder.result(stage) is None)
                checkpoint = (stage, str(folder.checkpoint(stage)))
                losses[checkpoint] += 1
                if losses[checkpoint] > recipe.cluster.max_restarts:
                    raise
                say(f"Starting the roles again, from the last checkpoint, because {error}")
                metrics.count("restarts", 1, run=name, role="learner")
                sets = read_task_sets(recipe.tasks, folder)


def _summarise(recipe: Recipe, folder: RunFolder) -> dict[str, Any]:
    summary: dict[str, Any] = {section: [] for section in _SECTIONS.values()}
    for name, output in [(BASE, "policy"), *((stage.label, stage.output) for stage in recipe.stages)]:
        if result := folder.result(name):
            summary[_SECTIONS[output]].append(result)
    if leaks := read_json(folder.path / SPLIT_FILE):
        summary["split"] = {"sets": leaks, "notes": notes_on(leaks, has_agent=recipe.has_agent)}
    if len(summary["stages"]) > 1:
        folder.publish_model(summary["stages"][-1]["name"])
    write_json(folder.summary, summary)
    return summary
