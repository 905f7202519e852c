"""Opens the feedback model that speaks between an agent's turns, for the commands that need no Ray."""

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
    if agent_env.agent.external or "test" not in agent_env.agent.tools:
        raise InputError("--feedback speaks after the tool `test` has failed, and this agent lacks that tool")
    prompt_tokens = min(agent_env.max_prompt_tokens, _MAX_PROMPT_TOKENS)
    env = trained_env(source, max_prompt_tokens=prompt_tokens, max_reply_tokens=agent_env.max_reply_tokens)
    if env.agent is not None:
        raise InputError(f"--feedback: {source} was trained as an agent, and not to write feedback")
    return FeedbackModel(open_policy(*split_source(source), concurrency, env, num_loaded=2), FeedbackEnv(env))
