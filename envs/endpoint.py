"""A model behind an OpenAI-compatible API."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import RAW, Messages, Question, estimate_tokens
from repairgym.tasks.errors import InfrastructureError, InputError


class EndpointPolicy:
    """Any OpenAI-compatible server. The key, if it needs one, is OPENAI_API_KEY."""

    def __init__(self, url: str, model: str, env: EnvConfig, concurrency: int) -> None:
        import openai

        self._client = openai.OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY") or "none", max_retries=4)
        self._url, self._model, self._env, self._concurrency = url, model, env, concurrency

    def count_tokens(self, messages: Messages) -> int:
        return estimate_tokens(messages)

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

        settings: dict[str, Any] = {"model": self._model, "temperature": question.temperature}
        settings |= {"seed": question.seed % 2**31, "max_tokens": self._env.max_reply_tokens}
        settings |= {"top_p": question.top_p} if question.top_p < 1 else {}
        if self._env.chat_template_kwargs:
            settings["extra_body"] = {"chat_template_kwargs": self._env.chat_template_kwargs}
        is_raw = question.messages[0]["role"] == RAW
        settings |= {"prompt": question.messages[0]["content"]} if is_raw else {"messages": question.messages}
        try:
            reply = (self._client.completions if is_raw else self._client.chat.completions).create(**settings)
        except openai.APIError as error:
            status = getattr(error, "status_code", 500)
            kind = InputError if status < 500 and status != 429 else InfrastructureError
            raise kind(f"{self._url} failed: {error}") from None
        if not getattr(reply, "choices", None):
            raise InfrastructureError(f"{self._url} did not answer as an OpenAI-compatible server does")
        return (reply.choices[0].text if is_raw else reply.choices[0].message.content) or ""
