"""A model behind an OpenAI-compatible API."""

import json
import logging
import multiprocessing.pool
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from email.utils import mktime_tz, parsedate_tz
from typing import Any, cast

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from repairgym.common import InfrastructureError, InputError
from repairgym.envs.agents.api_messages import as_api_messages, own_fields
from repairgym.envs.agents.tool_calls import ToolCall, write_call
from repairgym.envs.agents.tools import native_tools, split_tools
from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import RAW, TOO_LONG, GenerationRequest, Turn, estimate_tokens

_PAUSES = (0.5, 1, 2, 4)
"""The seconds to wait before each retry."""
_MAX_ASKED_SECONDS = 1200
"""How long one request may wait in all because the server asks it to, by `Retry-After`."""
_REPLY_SECONDS, _NOTICE_SECONDS = 1200, 60
_TOO_LONG_SIGNS = ("context_length_exceeded", "context length", "context window", "context size", "prompt is too long")
_log = logging.getLogger(__name__)


class _Failed(Exception):
    """The server failed, which says nothing about the model."""


class _Busy(Exception):
    """The server has asked us to wait this many `seconds`."""

    def __init__(self, problem: object, seconds: float) -> None:
        super().__init__(problem)
        self.seconds = max(seconds, _PAUSES[0])


class EndpointPolicy:
    """A `Policy` at any OpenAI-compatible server. The key, if it needs one, is OPENAI_API_KEY."""

    count_tokens = staticmethod(estimate_tokens)
    in_lock_step = False

    def __init__(self, url: str, model: str, env: EnvConfig, concurrency: int) -> None:
        import openai

        key = os.environ.get("OPENAI_API_KEY") or "none"
        self._client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=_REPLY_SECONDS)
        self._url, self._model, self._env = url, model, env
        # Unlike an executor's, these threads do not keep the process waiting for a hung server after Ctrl-C.
        self._threads = multiprocessing.pool.ThreadPool(concurrency)
        self._refused: set[str] = set()
        """The parameters of ours that the model has refused."""
        self._unwanted: frozenset[str] = frozenset()
        """The fields of its own messages that the server has refused to take back."""
        self._quiet_until = 0.0
        """No request is sent before this time, because the server has asked for that."""

    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Turn]]:
        """Yields replies as they arrive. After a failure, those already under way are still delivered."""
        stopped, failures = threading.Event(), []

        def answer(index: int) -> list[tuple[int, Turn]]:
            try:
                return [] if stopped.is_set() else [(index, self._request_with_retries(requests[index]))]
            except Exception as error:
                stopped.set()
                failures.append(error)
                return []

        arrivals = self._threads.imap_unordered(answer, range(len(requests)))
        try:
            for _ in requests:
                yield from self._next(arrivals)
        finally:
            stopped.set()
        if failures:
            raise failures[0]

    def _next(self, arrivals: "multiprocessing.pool.IMapIterator[Any]") -> Any:
        began = time.monotonic()
        while True:
            with suppress(multiprocessing.TimeoutError):
                return arrivals.next(_NOTICE_SECONDS)
            _log.warning("%s has answered nothing for %.0f s; Ctrl-C stops", self._url, time.monotonic() - began)

    def _request_with_retries(self, request: GenerationRequest) -> Turn:
        """A wait that the server asks for holds back every request, and does not count as one of the tries."""
        after_failures = Retrying(
            retry=retry_if_exception_type(_Failed),
            wait=wait_chain(*map(wait_fixed, _PAUSES)),
            stop=stop_after_attempt(len(_PAUSES) + 1),
            reraise=True,
        )
        when_asked = Retrying(
            retry=retry_if_exception_type(_Busy),
            wait=lambda state: cast(Any, state.outcome).exception().seconds,
            stop=lambda state: state.idle_for + state.upcoming_sleep > _MAX_ASKED_SECONDS,
            sleep=self._hold_back,
            reraise=True,
        )
        try:
            return when_asked(lambda: after_failures(self._request, request))
        except _Failed as error:
            raise InfrastructureError(f"{self._url} failed {len(_PAUSES) + 1} times: {error}") from None
        except _Busy as error:
            problem = f"asks us to wait {error.seconds:.0f} s, and a request waits {_MAX_ASKED_SECONDS} s in all"
            raise InfrastructureError(f"{self._url} {problem}; try again later: {error}") from None

    def _hold_back(self, seconds: float) -> None:
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)

    def _request(self, request: GenerationRequest) -> Turn:
        import openai

        while (seconds := self._quiet_until - time.monotonic()) > 0:
            time.sleep(seconds)
        is_raw = request.messages[0]["role"] == RAW
        body = self._body(request, is_raw)
        try:
            text = self._client.post("/completions" if is_raw else "/chat/completions", cast_to=str, body=body)
        except openai.APITimeoutError:
            raise InfrastructureError(f"{self._url} gave no reply within {_REPLY_SECONDS} s") from None
        except openai.APIStatusError as error:
            status = error.status_code
            if status >= 500 or status in (408, 409, 429):
                asked = _asked_seconds(error.response.headers)
                raise (_Busy(error, asked) if asked else _Failed(error)) from None
            if status in (400, 413, 422) and any(sign in str(error).lower() for sign in _TOO_LONG_SIGNS):
                return TOO_LONG
            if status in (400, 422) and self._drop_refused_parameter(body, str(error)):
                return self._request(request)
            if status in (400, 422) and self._drop_unwanted_fields(body, str(error)):
                return self._request(request)
            raise InputError(f"{self._url} failed: {error}") from None
        except openai.APIError as error:
            raise _Failed(error) from None
        return _parse_reply(text, is_raw)

    def _body(self, request: GenerationRequest, is_raw: bool) -> dict[str, Any]:
        body: dict[str, Any] = {"temperature": request.temperature, "seed": request.seed % 2**31}
        body |= {"top_p": request.top_p} if request.top_p < 1 else {}
        body["max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"] = self._env.max_reply_tokens
        body = {name: value for name, value in body.items() if name not in self._refused}
        body |= {"chat_template_kwargs": self._env.chat_template_kwargs or None, "model": self._model}
        messages: list[Any]
        messages, tools = split_tools(request.messages, native_tools(self._env))
        if tools:
            messages, body["tools"] = as_api_messages(messages, request.history, self._unwanted), tools
        body |= {"prompt": "".join(each["content"] for each in messages)} if is_raw else {"messages": messages}
        return {name: value for name, value in (body | self._env.endpoint_parameters).items() if value is not None}

    def _drop_refused_parameter(self, body: dict[str, Any], message: str) -> bool:
        """Notes a parameter that the error refuses. Reasoning models rename the limit and fix their own sampling."""
        ours = (name for name in ("max_tokens", "temperature", "top_p", "seed") if name in body and name in message)
        name = next((name for name in ours if name not in self._env.endpoint_parameters), None)
        if name is None or "support" not in message.lower():
            return False
        if name != "max_tokens" and name not in self._refused:
            _log.warning("%s takes no %s, so the server's own is used", self._model, name)
        self._refused.add(name)
        return True

    def _drop_unwanted_fields(self, body: dict[str, Any], message: str) -> bool:
        """Notes the fields that the error names. Some servers send their reasoning, and refuse to be sent it."""
        replies = (each for each in body.get("messages", ()) if "tools" in body and each["role"] == "assistant")
        named = {name for reply in replies for name in own_fields(reply) if name in message}
        self._unwanted |= named
        return bool(named)


def _asked_seconds(headers: Mapping[str, str]) -> float:
    """How long a response asks us to wait, as a number or until a date. It is 0 if that cannot be read."""
    after = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        return max(0, float(after))
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(after):
            return max(0, mktime_tz(date) - time.time())
    return 0


def _parse_reply(body: str, is_raw: bool) -> Turn:
    """Reads a server's response, without any thinking in a separate field. Its tool calls become `hermes` text."""
    try:
        response = json.loads(body)
        choice = response["choices"][0]
        content, ending = choice["text"] if is_raw else choice["message"].get("content"), choice.get("finish_reason")
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type", "text") in ("text", "output_text"))
        for function in (call["function"] for call in (not is_raw and choice["message"].get("tool_calls")) or ()):
            content = f"{content or ''}\n{write_call(ToolCall(function['name'], function['arguments']), 'hermes')}"
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _Failed(f"it did not answer as an OpenAI-compatible server does: {body[:200]}") from None
    if ending in ("error", "abort") or choice.get("error"):
        raise _Failed(f"its reply ended with an error: {str(choice.get('error') or ending)[:200]}")
    turn = Turn(str(content or ""), "length" if ending == "length" else "stop", api_message=choice.get("message"))
    match response.get("usage"):
        case {"prompt_tokens": int(num_prompt), "completion_tokens": int(num_reply)}:
            return replace(turn, api_usage=(num_prompt, num_reply))
    return turn
