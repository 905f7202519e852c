"""A model whose replies are kept, so that an evaluation that is run again asks nothing twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repairgym.actors.rollout.frozen import open_here, split_source
from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import Messages, Policy, Question
from repairgym.jobs.ledger import Ledger, digest


@dataclass(frozen=True)
class KeptPolicy:
    policy: Policy
    model: str
    env: EnvConfig
    folder: Path

    def count_tokens(self, messages: Messages) -> int:
        return self.policy.count_tokens(messages)

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        identity: tuple[object, ...] = (self.model, version_of(self.model), self.env.max_reply_tokens)
        identity += (self.env.chat_template_kwargs,) if self.env.chat_template_kwargs else ()  # Old keys stay valid.
        identity += ({"parameters": self.env.endpoint_parameters},) if self.env.endpoint_parameters else ()
        keyed = [(digest(identity, vars(question)), question) for question in questions]
        return enumerate(
            Ledger(self.folder / "replies.jsonl").resolve(f"asking {self.model}", keyed, self.policy.answer)
        )

    def ask(self, questions: Sequence[Question]) -> list[str | None]:
        """None where the prompt is too long."""
        fits = [self.count_tokens(question.messages) <= self.env.max_prompt_tokens for question in questions]
        replies = self.answer([question for question, does in zip(questions, fits, strict=True) if does])
        return [next(replies)[1] if does else None for does in fits]


def ask_here(source: str, concurrency: int, env: EnvConfig, folder: Path, num_loaded: int = 1) -> KeptPolicy:
    model, endpoint = split_source(source)
    return KeptPolicy(open_here(model, endpoint, concurrency, env, num_loaded), model, env, folder)


def version_of(model: str) -> str:
    """It changes when a model's folder is trained again."""
    return repr([(file.name, file.stat().st_mtime_ns) for file in sorted(Path(model).glob("*.safetensors"))])
