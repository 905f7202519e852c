"""The stages that end with a policy and its evaluation: base, SFT, DPO, PPO, GRPO and RLlib's."""

from abc import abstractmethod
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from repairgym.actors import Demonstration
from repairgym.common import InfrastructureError, InputError, read_rows, write_whole
from repairgym.envs import Env, RepairEnv, feedback_of
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.preparation import count_located_by_tests
from repairgym.jobs.evaluation.statistics import paired_gain
from repairgym.jobs.recipes.stages import BASE, DpoStage, RllibStage, RlStage, SftStage
from repairgym.jobs.store import PROMPTING_FILE, write_json
from repairgym.jobs.training.batches import DemonstrationSource, EpisodeSource
from repairgym.jobs.training.inputs.data import has_own_prompt
from repairgym.jobs.training.model_card import CARD_FILE, model_card
from repairgym.jobs.training.monitoring.held_out import Evaluation, evaluate
from repairgym.jobs.training.schedule import epoch_of, weighted
from repairgym.jobs.training.stages.candidates import Candidates, read_candidates
from repairgym.jobs.training.stages.demonstrations import read_demonstrations, references
from repairgym.jobs.training.stages.runner import Stage, StageRunner
from repairgym.jobs.training.stages.trajectories import rehearse
from repairgym.tasks import Task

Supervised = TypeVar("Supervised", SftStage, DpoStage)


class _Evaluating(StageRunner[Stage]):
    """Runs a stage that evaluates the policy that the rollout workers hold."""

    def evaluate(self, env: Env, parent: str | None = None) -> dict[str, Any]:
        """Scores the held-out tasks and each benchmark, with the gain over the `parent` stage."""
        summaries, sets = {}, self.data.sets
        for benchmark, tasks in sets.evaluated.items():
            title, preparer = f"{self.name}, {benchmark or 'held-out'}", self.data.preparers[benchmark]
            evaluation = evaluate(title, tasks, env, self.data.chat, self.workers, preparer)
            self.data.store()
            if not evaluation.tasks:
                problem = f"{title}: none of the tasks could be prepared, as when {min(evaluation.left_out.values())}"
                if benchmark is None:
                    raise InfrastructureError(problem)
                say(problem)
                continue
            if parent is None:
                preparer.report_hidden_repairs()
            folder = self.folder.eval_folder(benchmark)
            evaluation.save(folder / f"{self.name}.jsonl")
            summaries[benchmark] = evaluation.summary()
            summaries[benchmark]["located_by_tests"] = count_located_by_tests(evaluation.tasks, env)
            if parent is not None and (gain := _gain(evaluation, folder / f"{parent}.jsonl")):
                summaries[benchmark]["gain"] = {"over": parent, **gain}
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
        if has_own_prompt(self.recipe):
            return self.evaluate(data.env)
        envs = [RepairEnv(config.model_copy(update={"reply_format": each})) for each in base.formats]
        trial = data.choose_for_formats(self.recipe)

        def pass_rate(env: RepairEnv) -> float:
            title = f"base, trying {env.config.reply_format}"
            return fmean(evaluate(title, trial, env, data.chat, self.workers, data.preparer).passes or [0])

        return self.evaluate(max(envs, key=pass_rate) if trial else envs[0])


class _PolicyRunner(_Evaluating[Stage]):
    """Trains the policy, and evaluates it."""

    def run(self) -> dict[str, Any]:
        self.start_editor()
        training = self.train_policy()
        self.data.preparer.report_hidden_repairs()
        unused = {**self.data.preparer.left_out, **training.pop("left_out", {})}
        if unused:
            say(f"{self.name}: {len(unused)} training tasks were left out; its result.json lists them, with the causes")
        self.workers.weights.sync_weights()
        write_json(self.folder.model_of(self.name) / PROMPTING_FILE, self.recipe.env.prompting)
        num_long = len(self.data.sets.train) - len(self.data.trainable) + len(self.data.preparer.too_long)
        left_out = {"training_prompts_too_long": num_long, "training_tasks_left_out": unused}
        result = self.evaluate(self.data.env, self.recipe.parent_of(self.name))
        write_whole(self.folder.model_of(self.name) / CARD_FILE, [model_card(self.recipe, self.name, result)])
        return {**result, **training, **left_out}

    @abstractmethod
    def train_policy(self) -> dict[str, Any]:
        """Saves the trained model, leaves it in the learner, and returns figures of the training."""


class RlRunner(_PolicyRunner[RlStage]):
    """Runs PPO or GRPO."""

    def train_policy(self) -> dict[str, Any]:
        stage = self.with_reward_folders(self.stage)
        return self.train(stage, epoch_of(self.data.trainable), EpisodeSource(stage, self.data, self.workers))


class _SupervisedRunner(_PolicyRunner[Supervised]):
    """Trains the policy on stored replies."""

    def check(self) -> None:
        is_quick = not any(task.has_environment for task in self.data.trainable)
        if self.recipe.data_of(self.name) is None and self.recipe.env.agent is None and is_quick:
            self._examples(None)

    def train_policy(self) -> dict[str, Any]:
        source = DemonstrationSource(self.data.env, self.data.chat, self.workers.scorer)
        examples = self._examples(self.recipe.data_of(self.name))
        return self.train(self.stage, weighted(examples, [each.task.weight for each in examples]), source)

    @abstractmethod
    def _examples(self, source: str | None) -> list[Demonstration]:
        """Reads the examples from the stage `source`, or else makes them from the tasks."""


class SftRunner(_SupervisedRunner[SftStage]):
    """Runs SFT on a stage's demonstrations or best candidates, or else on the tasks' references."""

    def _examples(self, source: str | None) -> list[Demonstration]:
        data, count, least = self.data, self.stage.demonstrations, self.stage.min_reward
        if source is None and self.recipe.env.agent is not None:
            tasks = data.ready(data.choose_with_references(count), self.name)
            shown = rehearse(self, f"{self.name}, scripting", [(task, None) for task in tasks])[0]
            if not shown:
                raise InputError(f"{self.name}: no task's `reference` gave a trajectory that passes within the limits")
            return shown
        if source is None:
            tasks = data.trainable
            if any(task.repository for task in tasks) and not self.recipe.editor:
                # Their references are whole files only once their code has been chosen.
                chosen = {task.id for task in data.choose_with_references(count)}
                tasks = [task for task in tasks if task.id in chosen]
            shown = references(data.env, data.with_code(tasks, self.name))
            if not shown:
                wanted = "correct `feedback`" if self.recipe.editor else "a `reference`"
                raise InputError(f"an sft stage needs tasks with {wanted}, and there are none")
            return data.choose(shown, count)
        if self.recipe.named_stages[source].kind == "demonstrations":
            return read_demonstrations(self.folder, source, data.by_id)[:count]
        best = ((data.by_id[own.task_id], own.best) for own in read_candidates(self.folder, source))
        kept = [Demonstration(task, own.completion) for task, own in best if own and own.reward >= least]
        if not kept:
            raise InputError(f"no sample of {source} has a reward of {least:g}; lower the sft stage's min_reward")
        return kept[:count]


class DpoRunner(_SupervisedRunner[DpoStage]):
    """Runs DPO, on pairs of the kind that the stage names."""

    def _examples(self, source: str | None) -> list[Demonstration]:
        if source is None:
            found = list(map(_correct_against_wrong, self.data.with_code(self.data.trainable, self.name)))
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
        self.workers.sample_from(self.model_of(self.name))
        return training


def _gain(evaluation: Evaluation, earlier: Path) -> dict[str, Any] | None:
    """The gain over an earlier stage's stored attempts, on the tasks that both were evaluated on."""
    before = {row.fields["task_id"]: row.fields["status"] for row in read_rows(earlier)} if earlier.exists() else {}
    pairs = zip(evaluation.tasks, evaluation.passes, strict=True)
    both = [(before[task.id] == "passed", passed, task.family) for task, passed in pairs if task.id in before]
    return paired_gain(*map(list, zip(*both, strict=True))).as_json() if both else None


def _correct_against_wrong(task: Task) -> Demonstration | None:
    correct, wrong = feedback_of(task, correct=True), feedback_of(task, correct=False)
    return Demonstration(task, correct.text, wrong.text) if correct and wrong else None


def _best_against_worst(task: Task, own: Candidates) -> Demonstration | None:
    best, worst = own.best, min(own.samples, key=lambda each: each.reward)
    is_better = best is not None and best.reward > worst.reward and best.completion != worst.completion
    return Demonstration(task, best.completion, worst.completion) if best and is_better else None
