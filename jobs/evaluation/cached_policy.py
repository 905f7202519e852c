"""A policy whose replies are stored, so that a command that is run again asks nothing twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repairgym.actors import open_policy
from repairgym.envs import EnvConfig, GenerationRequest, Messages, Policy, Turn, generate_if_fits, in_order
from repairgym.jobs.console import waiting
from repairgym.jobs.store import JsonlCache, digest


@dataclass(frozen=True)
class CachedPolicy:
    """Caches a policy's replies in the folder's `replies.jsonl`. It stores only text, so episodes have one turn."""

    policy: Policy
    model: str
    env: EnvConfig
    folder: Path
    in_lock_step = True

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        return self.policy.count_tokens(messages, history)

    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Turn]]:
        identity: list[object] = [self.model, version_of(self.model), self.env.max_reply_tokens]
        if self.env.chat_template_kwargs:
            identity.append(self.env.chat_template_kwargs)
        if self.env.endpoint_parameters:
            identity.append({"parameters": self.env.endpoint_parameters})
        keyed = [(digest(identity, _what_is_asked(request)), request) for request in requests]
        texts = JsonlCache(self.folder / "replies.jsonl").resolve(
            f"asking {self.model}", keyed, lambda new: ((at, turn.text) for at, turn in self.policy.generate(new))
        )
        return enumerate(map(Turn, texts))

    def ask(self, prompts: Sequence[tuple[str, int]], temperature: float = 0) -> list[str | None]:
        """The reply to each text and seed, or None where the text is too long."""
        requests = [GenerationRequest([{"role": "user", "content": text}], temperature, seed) for text, seed in prompts]
        turns = in_order(generate_if_fits(self.env, requests, self))
        return [None if turn.stop_reason == "prompt_too_long" else turn.text for turn in turns]


def _what_is_asked(each: GenerationRequest) -> dict[str, object]:
    return {"messages": each.messages, "temperature": each.temperature, "seed": each.seed, "top_p": each.top_p}


def open_cached(
    model: str, endpoint: str | None, concurrency: int, env: EnvConfig, folder: Path, num_loaded: int = 1
) -> CachedPolicy:
    with waiting(f"Loading {model}"):
        return CachedPolicy(open_policy(model, endpoint, concurrency, env, num_loaded), model, env, folder)


def version_of(model: str) -> str:
    """A value that changes when a model's folder is trained again."""
    return repr([(file.name, file.stat().st_mtime_ns) for file in sorted(Path(model).glob("*.safetensors"))])
