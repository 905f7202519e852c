"""Serves a model's turns to episodes that run elsewhere. It needs no Ray."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from repairgym.envs import EnvConfig, GenerationRequest, Messages, Policy, Turn, generate_if_fits, in_order


class RolloutWorker:
    """Takes calls from several threads. If the model runs one `batch_samples` at a time, waiting calls share one."""

    def __init__(self, policy_for: Callable[[EnvConfig], Policy], batch_samples: int | None) -> None:
        self._policy_for, self._batch_samples = policy_for, batch_samples
        self._waiting: deque[tuple[list[GenerationRequest], EnvConfig, Future[list[Turn]]]] = deque()
        self._batches = ThreadPoolExecutor(1, "sampler")

    def take_turns(self, requests: list[GenerationRequest], env: EnvConfig) -> list[Turn]:
        """The next turn of each episode. A prompt over the limit gets `TOO_LONG`."""
        if self._batch_samples is None:
            return self._generate(requests, env)
        turns: Future[list[Turn]] = Future()
        self._waiting.append((requests, env, turns))
        self._batches.submit(self._sample_waiting, self._batch_samples)
        return turns.result()

    def count_tokens(self, messages: Messages, history: Sequence[Turn], env: EnvConfig) -> int:
        return self._policy_for(env).count_tokens(messages, history)

    def _generate(self, requests: list[GenerationRequest], env: EnvConfig) -> list[Turn]:
        return in_order(generate_if_fits(env, requests, self._policy_for(env)))

    def _sample_waiting(self, limit: int) -> None:
        if not self._waiting:
            return
        calls = [self._waiting.popleft()]
        batch, env = list(calls[0][0]), calls[0][1]
        while self._waiting and self._waiting[0][1] == env and len(batch) + len(self._waiting[0][0]) <= limit:
            calls.append(self._waiting.popleft())
            batch += calls[-1][0]
        try:
            turns = iter(self._generate(batch, env))
        except Exception as error:
            for *_, future in calls:
                future.set_exception(error)
        else:
            for requests, _, future in calls:
                future.set_result(list(islice(turns, len(requests))))
