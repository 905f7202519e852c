"""The model that proposes test inputs and writes feedback."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repairgym.envs.repair import EnvConfig
from repairgym.jobs.evaluation.policies import EndpointPolicy, LocalPolicy, Policy, Question
from repairgym.jobs.ledger import Ledger, digest


@dataclass(frozen=True)
class Writer:
    model: str
    endpoint: str | None = None
    concurrency: int = 8
    max_prompt_tokens: int = 4096
    max_reply_tokens: int = 256

    def ask(self, title: str, prompts: Sequence[tuple[str, int]], temperature: float, folder: Path) -> list[str | None]:
        """The reply to each text and seed, or None where the text is too long. No reply is asked for twice."""
        policy, ledger = self._policy(), Ledger(folder / "replies.jsonl")
        questions = [Question([{"role": "user", "content": text}], temperature, seed) for text, seed in prompts]
        fits = [policy.count_tokens(question.messages) <= self.max_prompt_tokens for question in questions]
        keyed = [
            (digest(self.model, self.max_reply_tokens, vars(q)), q) for q, ok in zip(questions, fits, strict=True) if ok
        ]
        replies = iter(ledger.resolve(title, keyed, policy.answer))
        return [next(replies) if ok else None for ok in fits]

    def _policy(self) -> Policy:
        env = EnvConfig(max_reply_tokens=self.max_reply_tokens)
        if self.endpoint is None:
            return LocalPolicy(self.model, env)
        return EndpointPolicy(self.endpoint, self.model, env, self.concurrency)
