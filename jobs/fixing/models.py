"""The models that `fix` asks: for repairs, for feedback, and for a ranking."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repairgym.actors import open_policy, split_source
from repairgym.common import InputError, local_copy
from repairgym.common.schema import Record
from repairgym.envs import EnvConfig, EpisodeRequest, FeedbackEnv, Policy, RepairEnv, in_order, run_episodes
from repairgym.jobs.store import PROMPTING_FILE, trained_env
from repairgym.rewards import Attempt, ModelCard, change_of, preamble_of
from repairgym.tasks import ReplyFormat, Task

DEMO_MODEL = "runs/demo/model"


class ModelsConfig(Record):
    """The options of `fix` that choose its models, their prompts and how they are sampled."""

    model: str | None
    endpoint: str | None
    concurrency: int
    feedback: str | None
    """none, execution, self or a model. The default is execution, but a model trained here gets none in round 1."""
    reward_model: str | None
    reply_format: ReplyFormat | None
    max_prompt_tokens: int
    max_reply_tokens: int
    agent: dict[str, str] | None = None
    """The agent's settings that were given. None if the model is not to be an agent."""
    max_turns: int | None = None
    rounds: int
    samples: int
    temperature: float
    seed: int

    @property
    def feedback_model(self) -> str | None:
        return None if self.feedback in (None, "none", "execution", "self") else self.feedback


@dataclass(frozen=True)
class Model:
    """A model with its prompt settings, which writes repairs or feedback."""

    policy: Policy
    env: EnvConfig
    was_trained_here: bool

    def fits(self, task: Task) -> bool:
        return RepairEnv(self.env).fits(task, self.policy.count_tokens)

    def repair(self, task: Task, temperature: float, seeds: Sequence[int]) -> list[Attempt]:
        """Returns distinct attempts, the commonest first. Replies are read leniently, since the tests verify each."""
        requests = [EpisodeRequest(task, seed, temperature) for seed in seeds]
        episodes = in_order(run_episodes(RepairEnv(self.env, lenient=True), requests, self.policy))
        attempts = {episode.attempt.text: episode.attempt for episode in episodes}
        return [attempts[text] for text, _ in Counter(episode.attempt.text for episode in episodes).most_common()]

    def write_feedback(self, task: Task, failure: str) -> str | None:
        """Returns None if the prompt is too long. A model trained here has learnt to do without the tests' output."""
        if not self.was_trained_here:
            task = task.model_copy(update={"description": f"{task.description}\n\n{failure_hint(failure)}"})
        [(_, episode)] = run_episodes(FeedbackEnv(self.env), [EpisodeRequest(task)], self.policy)
        return episode.attempt.text if episode.turns else None

    def for_feedback(self) -> "Model":
        """The same model without its own prompt template, which asks for code."""
        return replace(self, env=self.env.model_copy(update={"template": None}))


def failure_hint(failure: str) -> str:
    return f"The tests fail:\n{failure}"


def is_trained_agent(model: str | None) -> bool:
    return trained_env(model or DEMO_MODEL).agent is not None


def open_repairer(config: ModelsConfig) -> Model:
    if config.model is None and (config.endpoint is not None or not Path(DEMO_MODEL).is_dir()):
        elsewhere = f"a folder or a name. `repairgym demo` leaves one in {DEMO_MODEL}, and {Path.cwd()} has none"
        raise InputError(f"give --model: {'its name at the endpoint' if config.endpoint else elsewhere}")
    return _open(config, config.model or DEMO_MODEL, config.endpoint, config.reply_format)


def open_feedback_model(config: ModelsConfig) -> Model | None:
    return None if config.feedback_model is None else _open(config, *split_source(config.feedback_model), None)


def check_reward_model(folder: str) -> None:
    ModelCard.read(Path(local_copy(folder, weights=False)), "sequence_reward")


def rank(folder: str, attempts: Sequence[Attempt]) -> list[Attempt]:
    """Sorts attempts at one task by a sequence reward model's score, the best first."""
    from repairgym.rewards.models.reward_model import load_reward_model

    model = load_reward_model(folder)
    changes = [change_of(attempt, model.card.change) for attempt in attempts]
    scores = model.score(preamble_of(attempts[0].task, model.card.reads), changes)
    return [attempts[number] for number in sorted(range(len(attempts)), key=lambda number: -scores[number])]


def _open(config: ModelsConfig, name: str, endpoint: str | None, reply_format: ReplyFormat | None) -> Model:
    sizes = {"max_prompt_tokens": config.max_prompt_tokens, "max_reply_tokens": config.max_reply_tokens}
    env = trained_env(name, "edits", reply_format=reply_format, agent=config.agent, max_turns=config.max_turns, **sizes)
    policy = open_policy(name, endpoint, config.concurrency, env, 1 if config.feedback_model is None else 2)
    return Model(policy, env, Path(local_copy(name, weights=False), PROMPTING_FILE).exists())
