"""The stages that end with a policy and its evaluation: base, SFT, DPO, PPO, GRPO and RLlib's."""

import random
from abc import abstractmethod
from importlib.util import find_spec
from statistics import fmean
from typing import Any, TypeVar

from repairgym.actors import Demonstration, SftConfig
from repairgym.common import InputError, read_rows
from repairgym.envs import Env, RepairEnv, feedback_of
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.statistics import paired_gain
from repairgym.jobs.recipes.stages import BASE, DpoStage, RllibStage, RlStage, SftStage
from repairgym.jobs.store import PROMPTING_FILE, write_json
from repairgym.jobs.training.batches import DemonstrationSource, EpisodeSource
from repairgym.jobs.training.held_out import evaluate
from repairgym.jobs.training.stages.candidates import Candidates, read_candidates
from repairgym.jobs.training.stages.demonstrations import read_demonstrations, references
from repairgym.jobs.training.stages.runner import ScoredRunner, Stage, StageRunner
from repairgym.jobs.training.stages.trajectories import rehearse
from repairgym.tasks import Task, reference_of

Supervised = TypeVar("Supervised", SftStage, DpoStage)


class _Evaluating(StageRunner[Stage]):
    """Runs a stage that evaluates the policy that the rollout workers hold."""

    def evaluate(self, env: Env, parent: str | None = None) -> dict[str, Any]:
        """Scores the held-out tasks and each benchmark, with the gain over the `parent` stage."""
        summaries, sets = {}, self.data.sets
        for benchmark, tasks in [(None, sets.held_out), *sets.benchmarks.items()]:
            evaluation = evaluate(f"{self.name}, {benchmark or 'held-out'}", tasks, env, self.data.chat, self.workers)
            folder = self.folder.eval_folder(benchmark)
            evaluation.save(folder / f"{self.name}.jsonl")
            summary = summaries[benchmark] = evaluation.summary()
            if parent is not None:
                before = [row.fields["status"] == "passed" for row in read_rows(folder / f"{parent}.jsonl")]
                gain = paired_gain(before, evaluation.passes, [task.family for task in tasks])
                summary["gain"] = {"over": parent, **gain.as_json()}
        say(f"{self.name}: held-out pass@1 is {summaries[None]['pass_at_1']:.1%}")
        retrieval = env.config.retrieval if env.shows_code and any(task.repository for task in sets.all) else None
        reply_format = "feedback" if self.recipe.editor else "agent" if env.config.agent else env.config.reply_format
        return {**summaries.pop(None), "reply_format": reply_format, "retrieval": retrieval, "benchmarks": summaries}


class BaselineRunner(_Evaluating[None]):
    """Scores the untrained model, in the reply format that suits it best."""

    def run(self) -> dict[str, Any]:
        self.start_editor()
        self.workers.sample_from(self.model_of(BASE))
        config, base, data = self.recipe.env, self.recipe.base, self.data
        if self.recipe.editor or config.template is not None or config.entry_point or config.agent:
            return self.evaluate(data.env)
        envs = [RepairEnv(config.model_copy(update={"reply_format": each})) for each in base.formats]
        trial = random.Random(0).sample(data.trainable, min(base.trial_tasks, len(data.trainable)))

        def pass_rate(env: RepairEnv) -> float:
            title = f"base, trying {env.config.reply_format}"
            return fmean(evaluate(title, trial, env, data.chat, self.workers).passes)

        return self.evaluate(max(envs, key=pass_rate) if len(envs) > 1 else envs[0])


class _PolicyRunner(_Evaluating[Stage]):
    """Trains the policy, and evaluates it."""

    def run(self) -> dict[str, Any]:
        self.start_editor()
        training = self.train_policy()
        self.workers.weights.sync_weights()
        write_json(self.folder.model_of(self.name) / PROMPTING_FILE, self.recipe.env.prompting)
        left_out = {"training_prompts_too_long": len(self.data.sets.train) - len(self.data.trainable)}
        return {**self.evaluate(self.data.env, self.recipe.parent_of(self.name)), **training, **left_out}

    @abstractmethod
    def train_policy(self) -> dict[str, Any]:
        """Saves the trained model, leaves it in the learner, and returns figures of the training."""


class RlRunner(_PolicyRunner[RlStage], ScoredRunner[RlStage]):
    """Runs PPO or GRPO."""

    def train_policy(self) -> dict[str, Any]:
        stage = self.stage.model_copy(update={"rewards": self.rewards})
        return self.train(stage, self.data.trainable, EpisodeSource(stage, self.data.env, self.workers))


class _SupervisedRunner(_PolicyRunner[Supervised]):
    """Trains the policy on stored replies."""

    def check(self) -> None:
        if self.recipe.data_of(self.name) is None and self.recipe.env.agent is None:
            self._examples(None)

    def train_policy(self) -> dict[str, Any]:
        source = DemonstrationSource(self.data.env, self.data.chat, self.workers.scorer)
        return self.train(self.stage, self._examples(self.recipe.data_of(self.name)), source)

    @abstractmethod
    def _examples(self, source: str | None) -> list[Demonstration]:
        """Reads the examples from the stage `source`, or else makes them from the tasks."""


class SftRunner(_SupervisedRunner[SftStage]):
    """Runs SFT on a stage's demonstrations or best candidates, or else on the tasks' references."""

    def _examples(self, source: str | None) -> list[Demonstration]:
        data, count, least = self.data, self.stage.demonstrations, self.stage.min_reward
        if source is None and self.recipe.env.agent is not None:
            tasks = data.choose([task for task in data.trainable if reference_of(task)], count)
            if not (shown := rehearse(self, f"{self.name}, scripting", [(task, None) for task in tasks])[0]):
                raise InputError(f"{self.name}: no task's `reference` gave a trajectory that passes within the limits")
            return shown
        if source is None:
            if not (shown := references(data.env, data.trainable)):
                wanted = "correct `feedback`" if self.recipe.editor else "a `reference`"
                raise InputError(f"an sft stage needs tasks with {wanted}, and there are none")
            return data.choose(shown, count)
        if self.recipe.named_stages[source].kind == "demonstrations":
            return read_demonstrations(self.folder, source, data.by_id)[:count]
        best = ((data.by_id[own.task_id], own.best) for own in read_candidates(self.folder, source))
        if not (kept := [Demonstration(task, own.completion) for task, own in best if own and own.reward >= least]):
            raise InputError(f"no sample of {source} has a reward of {least:g}; lower the sft stage's min_reward")
        return kept[:count]


class DpoRunner(_SupervisedRunner[DpoStage]):
    """Runs DPO, on pairs of the kind that the stage names."""

    def _examples(self, source: str | None) -> list[Demonstration]:
        if source is None:
            found = list(map(_correct_against_wrong, self.data.trainable))
        else:
            choose = _best_against_worst if self.stage.pairs == "best_worst" else self._teacher_against_student
            found = [choose(self.data.by_id[own.task_id], own) for own in read_candidates(self.folder, source)]
        if not any(found):
            raise InputError(f"{self.name}: no task has two different replies to pair as {self.stage.pairs}")
        return list(filter(None, found))

    def _teacher_against_student(self, task: Task, own: Candidates) -> Demonstration | None:
        """The rejected reply is the student's first sample, whatever its reward."""
        student, teacher = own.samples[0].completion, self.data.env.demonstration(task)
        return None if teacher is None or teacher == student else Demonstration(task, teacher, student)


class RllibRunner(_PolicyRunner[RllibStage]):
    """Runs RLlib's PPO."""

    def check(self) -> None:
        if not all(map(find_spec, ("tree", "lz4", "scipy", "tensorboardX"))):
            raise InputError(f"{self.name} needs the `rllib` extra: pip install '.[rllib]'")

    def train_policy(self) -> dict[str, Any]:
        from repairgym.jobs.training.stages.rllib import train_with_rllib

        training = train_with_rllib(self)
        self.workers.begin(self.model_of(self.name), SftConfig(steps=1), 0)
        return training


def _correct_against_wrong(task: Task) -> Demonstration | None:
    correct, wrong = feedback_of(task, correct=True), feedback_of(task, correct=False)
    return Demonstration(task, correct.text, wrong.text) if correct and wrong else None


def _best_against_worst(task: Task, own: Candidates) -> Demonstration | None:
    best, worst = own.best, min(own.samples, key=lambda each: each.reward)
    is_better = best is not None and best.reward > worst.reward and best.completion != worst.completion
    return Demonstration(task, best.completion, worst.completion) if best and is_better else None
