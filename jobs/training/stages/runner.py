"""The base classes of the runners, each of which does the work of one kind of stage."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from repairgym.actors import FrozenModel, resolve_model_path
from repairgym.common import InfrastructureError
from repairgym.jobs.console import say
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.recipes.stages import BASE, CandidatesStage, OwnModelStage, RlStage, TrainedStage
from repairgym.jobs.store import PROMPTING_FILE, RunFolder, write_json
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.batches import BatchSource
from repairgym.jobs.training.inputs.data import TrainingData
from repairgym.jobs.training.loop import Loop
from repairgym.jobs.training.monitoring.held_out import Evaluation, evaluate
from repairgym.jobs.training.state import TrainState
from repairgym.jobs.training.workers import WorkerGroups
from repairgym.rewards import RewardConfig

Stage = TypeVar("Stage")
Scored = TypeVar("Scored", RlStage, CandidatesStage)


@dataclass(frozen=True)
class StageRunner(ABC, Generic[Stage]):
    """Does the work of one stage. Each kind of stage has a subclass."""

    name: str
    stage: Stage
    recipe: Recipe
    data: TrainingData
    workers: WorkerGroups
    folder: RunFolder
    log: RunLog

    def check(self) -> None:
        """Raises, before any stage has run, if the tasks lack what this stage needs."""

    @abstractmethod
    def run(self) -> dict[str, Any]:
        """Does or resumes the work, and returns the content of the stage's `result.json`."""

    @property
    def seed(self) -> str:
        return f"{self.recipe.seed}/{self.name}"

    @property
    def start_model(self) -> str:
        if isinstance(self.stage, OwnModelStage) and self.stage.model:
            return self.stage.model
        return self.model_of(self.recipe.parent_of(self.name))

    def model_of(self, stage: str) -> str:
        """Where any node finds the model that a stage ends with."""
        return self.workers.rollout.source.path if stage == BASE else self.folder.where(self.folder.model_of(stage))

    def with_reward_folders(self, stage: Scored) -> Scored:
        """The stage, in whose rewards a model that is named by its stage has that stage's folder."""

        def folders(reward: RewardConfig) -> dict[str, str]:
            return {role: self.model_of(n) for role, n in reward.models.items() if n in self.recipe.named_stages}

        rewards = tuple(reward.model_copy(update=folders(reward)) for reward in stage.rewards)
        return stage.model_copy(update={"rewards": rewards})

    def start_editor(self, stage: str | None = None) -> None:
        """Starts an editor stage's model, or else the recipe's editor if it has one."""
        config, ours = self.recipe.editor, stage or self.recipe.editor_stage
        if config is None or self.workers.editor is None:
            return
        model = FrozenModel.model_validate(config.model_dump(include=set(FrozenModel.model_fields)))
        if ours or config.endpoint is None:
            path = resolve_model_path(self.model_of(ours) if ours else config.model)
            model = FrozenModel(model=path, rollout=config.rollout)
        self.workers.editor.start(model)

    def train(self, stage: TrainedStage, items: Sequence[Any], source: BatchSource) -> dict[str, Any]:
        """Runs the training loop, from the stage's checkpoint if it has one, and saves the model."""
        ranks, objective, state = self.workers.learner.ranks, stage.objective_for(len(items)), TrainState()
        for note in self.workers.begin(self.start_model, objective, self.recipe.seed):
            say(note)
        if checkpoint := self.folder.checkpoint(self.name):
            ranks.load_checkpoint(self.folder.where(checkpoint[0]))
            state = TrainState(**checkpoint[1])
            say(f"{self.name}: resuming after step {state.step}")
        self.log.begin(self.name, state.step)
        Loop(stage, items, self.seed, source, state, self.workers, self.folder, self.log, self._validate).run()
        if source.alarm is not None:
            raise InfrastructureError(f"{source.alarm}. {self._save_last_good(state)}")
        self._save_final_model(stage, state, objective.steps)
        return state.as_result()

    def _validate(self) -> Evaluation:
        data, title = self.data, f"{self.name}, validation"
        self.workers.weights.sync_weights()
        evaluation = evaluate(title, data.sets.validation, data.env, data.chat, self.workers, data.validation_preparer)
        data.validation_preparer.raise_unless_any(evaluation.tasks)
        return evaluation

    def _save_final_model(self, stage: TrainedStage, state: TrainState, num_steps: int) -> None:
        """Saves the weights that the stage ends with, and leaves them in the learner."""
        final = held = state.step
        best = state.best_step
        if stage.validated_by is not None and best is not None:
            if stage.validated_by.final_model == "best":
                final = best
            outcome = f"validation pass@1 was best at step {best}: {dict(state.validations)[best]:.1%}"
            if state.step < num_steps:
                outcome = f"stopped early at step {state.step}; {outcome}"
            say(f"{self.name}: {outcome}")
        if state.parted_at_step is not None:
            say(self._save_last_good(state))
            held = state.last_good_step or held
        if final != held:
            self._restore(final)
        for folder in (self.folder.model_of(self.name), self.folder.adapter_of(self.name)):
            self.folder.remove(folder)  # Its files may be linked from `model/`.
        self.workers.learner.ranks.save_model(self.model_of(self.name))
        if self.recipe.learner.lora is not None:
            self.workers.learner.ranks.save_adapter(self.folder.where(self.folder.adapter_of(self.name)))

    def _save_last_good(self, state: TrainState) -> str:
        """Saves the policy as it was before its reward and its tests diverged, and says where that is."""
        if state.last_good_step is None:
            return f"No checkpoint is from before that, so the last good policy is {self.start_model}"
        folder = self.folder.stage_folder(self.name) / "last-good"
        self.folder.remove(folder)
        self._restore(state.last_good_step)
        self.workers.learner.ranks.save_model(self.folder.where(folder))
        write_json(folder / PROMPTING_FILE, self.recipe.env.prompting)
        return f"The last good policy, of step {state.last_good_step}, is in {self.folder.where(folder)}"

    def _restore(self, step: int) -> None:
        with self.workers.weights.sleep_for_training():
            self.workers.learner.ranks.load_checkpoint(self.folder.where(self.folder.checkpoint_at(self.name, step)))
