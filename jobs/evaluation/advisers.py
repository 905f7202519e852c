"""Opens the feedback model that speaks between an agent's turns."""

from repairgym.actors import open_policy, split_source
from repairgym.common import InputError
from repairgym.envs import EnvConfig, FeedbackEnv, FeedbackModel
from repairgym.jobs.store import trained_env

_MAX_PROMPT_TOKENS = 4096
"""An agent's limit is for a whole conversation, and may be more than a feedback model's context."""


def open_adviser(source: str, concurrency: int, agent_env: EnvConfig) -> FeedbackModel:
    """Opens a name, a folder or NAME@URL, with the agent's limits on tokens."""
    assert agent_env.agent is not None
    if source in ("none", "execution", "self"):
        raise InputError(f"an agent runs the tests itself, so its --feedback must name a model, and not `{source}`")
    if not agent_env.agent.hears_feedback:
        raise InputError("--feedback speaks after the tool `test` has failed, and this agent lacks that tool")
    env = adviser_env(source, agent_env)
    return FeedbackModel(open_policy(*split_source(source), concurrency, env.config, num_loaded=2), env)


def adviser_env(model: str | None, agent_env: EnvConfig) -> FeedbackEnv:
    """The prompts that the model was trained with, within the agent's limits on tokens."""
    prompt_tokens = min(agent_env.max_prompt_tokens, _MAX_PROMPT_TOKENS)
    env = trained_env(model, max_prompt_tokens=prompt_tokens, max_reply_tokens=agent_env.max_reply_tokens)
    if env.agent is not None:
        raise InputError(f"{model} was trained as an agent, and not to write feedback")
    return FeedbackEnv(env)
