"""Where an evaluation's replies come from."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Protocol

from repairgym.envs.chat import Chat
from repairgym.envs.repair import EnvConfig
from repairgym.tasks.errors import InfrastructureError, InputError

Messages = list[dict[str, str]]
_CHARACTERS_PER_TOKEN = 3
_LOCAL_BATCH = 32


@dataclass(frozen=True)
class Question:
    messages: Messages
    temperature: float
    seed: int


class Policy(Protocol):
    def count_tokens(self, messages: Messages) -> int: ...

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        """Each question's number and its reply, as they finish."""
        ...


class LocalPolicy:
    """vLLM where it is installed, and otherwise transformers."""

    def __init__(self, model: str, env: EnvConfig) -> None:
        self._model, self._env, self._chat = model, env, Chat(model)

    def count_tokens(self, messages: Messages) -> int:
        return len(self._chat.prompt_ids(messages))

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        import torch

        from repairgym.actors.rollout.config import RolloutConfig
        from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling
        from repairgym.actors.rollout.worker import make_sampler

        prompts = [Prompt(self._chat.prompt_ids(question.messages), (question.seed,)) for question in questions]
        longest = max(len(prompt.token_ids) for prompt in prompts) + self._env.max_reply_tokens
        try:
            sampler = make_sampler(
                RolloutConfig(gpus=int(torch.cuda.is_available())), ModelSource(self._model, longest)
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {self._model}: {error}") from None
        for temperature in sorted({question.temperature for question in questions}):
            sampling = Sampling(self._env.max_reply_tokens, temperature, self._chat.stop_ids)
            numbers = [number for number, question in enumerate(questions) if question.temperature == temperature]
            numbers.sort(key=lambda number: len(prompts[number].token_ids))
            for start in range(0, len(numbers), _LOCAL_BATCH):
                batch = numbers[start : start + _LOCAL_BATCH]
                for number, [sample] in zip(batch, sampler.sample([prompts[n] for n in batch], sampling), strict=True):
                    yield number, self._chat.decode(sample.token_ids).text


class EndpointPolicy:
    """Any OpenAI-compatible server. The key, if it needs one, is OPENAI_API_KEY."""

    def __init__(self, url: str, model: str, env: EnvConfig, concurrency: int) -> None:
        import openai

        self._client = openai.OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY") or "none", max_retries=4)
        self._url, self._model, self._env, self._concurrency = url, model, env, concurrency

    def count_tokens(self, messages: Messages) -> int:
        """An estimate, since the server's tokenizer is unknown."""
        return sum(len(message["content"]) for message in messages) // _CHARACTERS_PER_TOKEN

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        """After a failure, the replies already under way are still delivered."""
        threads, failure = ThreadPoolExecutor(self._concurrency), None
        try:
            numbers = {threads.submit(self._ask, question): number for number, question in enumerate(questions)}
            for future in as_completed(numbers):
                if future.cancelled():
                    continue
                if error := future.exception():
                    failure = failure or error
                    for other in numbers:
                        other.cancel()
                else:
                    yield numbers[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        if failure is not None:
            raise failure

    def _ask(self, question: Question) -> str:
        import openai

        try:
            reply = self._client.chat.completions.create(
                model=self._model,
                messages=question.messages,  # type: ignore[arg-type]
                temperature=question.temperature,
                seed=question.seed % 2**31,
                max_tokens=self._env.max_reply_tokens,
            )
        except openai.APIError as error:
            status = getattr(error, "status_code", 500)
            kind = InputError if status < 500 and status != 429 else InfrastructureError
            raise kind(f"{self._url} failed: {error}") from None
        if not getattr(reply, "choices", None):
            raise InfrastructureError(f"{self._url} did not answer as an OpenAI-compatible server does")
        return reply.choices[0].message.content or ""
