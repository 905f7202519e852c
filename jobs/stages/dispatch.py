"""Runs a stage of any kind."""

from importlib.util import find_spec

from repairgym.jobs.stages.candidates import preferences, sample_candidates
from repairgym.jobs.stages.demonstrations import demonstrations_for, gather_demonstrations, read_own
from repairgym.jobs.stages.editor import train_editor
from repairgym.jobs.stages.kinds import (
    CandidatesStage,
    DemonstrationsStage,
    DpoStage,
    EditorStage,
    LineRewardStage,
    RllibStage,
    SamplesStage,
    SequenceRewardStage,
    SftStage,
)
from repairgym.jobs.stages.policy import score_base, train_policy
from repairgym.jobs.stages.reward_models import train_reward_model
from repairgym.jobs.stages.run import Run
from repairgym.jobs.stages.samples import sample_patches
from repairgym.tasks.errors import InputError


def check_stage(run: Run, name: str) -> None:
    """Raises now what would otherwise wait for the stage's turn."""
    stage = run.recipe.named_stages.get(name)
    if isinstance(stage, SftStage) and run.recipe.data_of(name) is None:
        demonstrations_for(run, name, stage)
    if isinstance(stage, DemonstrationsStage) and stage.file is not None:
        read_own(run, stage.file)
    if isinstance(stage, RllibStage) and not all(map(find_spec, ("tree", "lz4", "scipy", "tensorboardX"))):
        raise InputError(f"{name} needs the `rllib` extra: pip install '.[rllib]'")
    if isinstance(stage, DpoStage) and stage.pairs == "correct_wrong":
        preferences(run, name, stage)


def run_stage(run: Run, name: str) -> None:
    stage = run.recipe.named_stages.get(name)
    if run.recipe.editor is not None and not isinstance(stage, EditorStage):
        run.start_editor()
    match stage:
        case None:
            result = score_base(run)
        case DemonstrationsStage():
            result = gather_demonstrations(run, name, stage)
        case EditorStage():
            result = train_editor(run, name, stage)
        case CandidatesStage():
            result = sample_candidates(run, name, stage)
        case SamplesStage():
            result = sample_patches(run, name, stage)
        case SequenceRewardStage() | LineRewardStage():
            result = train_reward_model(run, name, stage)
        case _:
            result = train_policy(run, name, stage)
    run.folder.finish(name, {"name": name, "kind": stage.kind if stage else name, **result})
