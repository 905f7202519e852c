"""The model that proposes test inputs and writes feedback."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repairgym.actors.rollout.frozen import open_policy
from repairgym.envs.config import EnvConfig
from repairgym.jobs.evaluation.cached_policy import CachedPolicy


@dataclass(frozen=True)
class Writer:
    model: str
    endpoint: str | None = None
    concurrency: int = 8
    max_prompt_tokens: int = 4096
    max_reply_tokens: int = 256

    def ask(self, prompts: Sequence[tuple[str, int]], temperature: float, folder: Path) -> list[str | None]:
        """The reply to each text and seed, or None where the text is too long. No reply is asked for twice."""
        env = EnvConfig(max_prompt_tokens=self.max_prompt_tokens, max_reply_tokens=self.max_reply_tokens)
        model = CachedPolicy(open_policy(self.model, self.endpoint, self.concurrency, env), self.model, env, folder)
        return model.ask(prompts, temperature)
