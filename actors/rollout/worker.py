"""Serves a model's turns to episodes that run elsewhere. It needs no Ray."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from repairgym.cluster.metrics import Stopwatch
from repairgym.envs import EnvConfig, GenerationRequest, Messages, Policy, Turn, generate_if_fits, in_order

_Call = tuple[list[GenerationRequest], Future[list[Turn]]]


class RolloutWorker:
    """Takes calls from several threads. If the policy runs one batch at a time, waiting calls share `batch_samples`."""

    def __init__(self, policy: Policy, env: EnvConfig, batch_samples: int) -> None:
        self._policy, self._env, self._batch_samples = policy, env, batch_samples
        self._waiting: deque[_Call] = deque()
        self._batches = ThreadPoolExecutor(1, "sampler")
        self._busy, self._reported = Stopwatch(), 0.0

    def take_turns(self, requests: list[GenerationRequest]) -> list[Turn]:
        """The next turn of each episode. A prompt over the limit gets `TOO_LONG`."""
        if not self._policy.in_lock_step:
            return self._generate(requests)
        turns: Future[list[Turn]] = Future()
        self._waiting.append((requests, turns))
        self._batches.submit(self._sample_waiting)
        return turns.result()

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        return self._policy.count_tokens(messages, history)

    def new_busy_seconds(self) -> float:
        """Its calls bypass the pool's queue, so it measures its own busy time."""
        before, self._reported = self._reported, self._busy.seconds
        return self._reported - before

    def _generate(self, requests: list[GenerationRequest]) -> list[Turn]:
        with self._busy.running():
            return in_order(generate_if_fits(self._env, requests, self._policy))

    def _sample_waiting(self) -> None:
        calls, batch = list[_Call](), list[GenerationRequest]()
        while self._waiting and (not calls or len(batch) + len(self._waiting[0][0]) <= self._batch_samples):
            calls.append(self._waiting.popleft())
            batch += calls[-1][0]
        try:
            turns = iter(self._generate(batch))
        except Exception as error:
            for _, future in calls:
                future.set_exception(error)
        else:
            for requests, future in calls:
                future.set_result(list(islice(turns, len(requests))))
