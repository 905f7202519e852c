"""Prepares the environments that a run's pending stages will use, before it reserves its GPUs."""

from collections.abc import Hashable, Iterator, Sequence

from repairgym.jobs.console import say
from repairgym.jobs.evaluation.preparation import Preparer
from repairgym.jobs.recipes import stages
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.store import RunFolder
from repairgym.jobs.training.inputs.data import TrainingData
from repairgym.jobs.training.schedule import batch_at, epoch_of
from repairgym.tasks import Task

Use = tuple[Preparer, Sequence[Task]]
"""Some tasks of one set, with that set's preparer."""


def prepare_ahead(pending: Sequence[str], recipe: Recipe, data: TrainingData, folder: RunFolder) -> None:
    """Goes in the order of use, and stops where the disk is full: more would evict what is needed first."""
    held: set[Hashable] = set()
    seen: set[tuple[Preparer, str]] = set()
    for name in pending:
        for preparer, tasks in _upcoming_tasks(name, recipe, data, folder):
            new = [task for task in tasks if (preparer, task.id) not in seen]
            seen.update((preparer, task.id) for task in new)
            if new and not preparer.fill_disk(new, name, held):
                say(f"Prepared {len(held)} environments, which fill the disk budget. The others follow during the run")
                return
    say(f"Prepared {len(held)} environments")


def _upcoming_tasks(name: str, recipe: Recipe, data: TrainingData, folder: RunFolder) -> Iterator[Use]:
    """The tasks whose environments the stage has yet to use, in the order in which it first does."""
    stage, held_out = recipe.named_stages.get(name), data.preparers[None]
    match stage:
        case None:
            yield data.preparer, data.choose_for_formats(recipe)
        case stages.DemonstrationsStage():
            yield data.preparer, data.trainable if stage.file else data.choose(data.trainable, stage.tasks)
        case stages.SamplesStage():
            yield held_out, data.sets.held_out
            yield data.preparer, data.choose_unseen(stage.tasks)
        case stages.CandidatesStage():
            yield data.preparer, data.choose_unseen(stage.tasks)
        case stages.EditorStage():
            yield data.preparer, data.preparer.lacking_code(data.sets.train)
            yield held_out, data.sets.held_out
        case stages.SftStage() if recipe.data_of(name) is None:
            chosen = data.trainable if recipe.editor else data.choose_with_references(stage.demonstrations)
            yield data.preparer, chosen if recipe.env.agent else data.preparer.lacking_code(chosen)
        case stages.DpoStage() if recipe.data_of(name) is None:
            yield data.preparer, data.preparer.lacking_code(data.trainable)
        case stages.RlStage():
            yield data.preparer, _remaining_steps(stage, f"{recipe.seed}/{name}", data, folder)
        case stages.RllibStage():
            yield data.preparer, data.trainable
    if stage is not None and stage.validated_by is not None:
        yield data.validation_preparer, data.sets.validation
    if stage is None or stage.output == "policy":
        yield from ((data.preparers[benchmark], tasks) for benchmark, tasks in data.sets.evaluated.items())


def _remaining_steps(stage: stages.RlStage, seed: str, data: TrainingData, folder: RunFolder) -> list[Task]:
    """The tasks of the steps after the latest checkpoint. A curriculum or a refill may then draw any other."""
    items = epoch_of(data.trainable)
    checkpoint = folder.checkpoint(stage.label)
    first = checkpoint[1]["step"] if checkpoint else 0
    found: dict[str, Task] = {}
    for step in range(first, stage.steps):
        found |= {task.id: task for task in batch_at(items, stage.batch_tasks, step, seed)}
        if len(found) == len(data.trainable):
            break
    if first < stage.steps and (stage.curriculum or stage.max_refills):
        found |= {task.id: task for task in data.trainable}
    return list(found.values())
