"""Continuous batching: one thread steps vLLM's engine, and any other may add requests to what is under way."""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Generation:
    """One request and the tokens that it has so far, which it keeps while the engine is paused."""

    prompt_ids: tuple[int, ...]
    settings: dict[str, Any]
    """The arguments of vLLM's `SamplingParams`."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    output: Future[Any] = field(default_factory=Future)
    """vLLM's final output, which covers only the tokens since the last pause."""

    def extend(self, token_ids: Sequence[int], steps: Sequence[Any] | None, version: int) -> None:
        self.token_ids += token_ids
        self.logprobs += [step[token].logprob for token, step in zip(token_ids, steps or (), strict=False)]
        self.versions += [version] * len(token_ids)

    def remainder(self) -> tuple[dict[str, Any], Any]:
        """The prompt and the settings from which vLLM samples the rest. A new seed keeps its draws independent."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        settings = self.settings | {"max_tokens": self.settings["max_tokens"] - len(self.token_ids)}
        if self.token_ids:
            settings["seed"] = hash((settings["seed"], len(self.token_ids))) % 2**56
        prompt = {"type": "token", "prompt_token_ids": [*self.prompt_ids, *self.token_ids]}
        return prompt, SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **settings)


class Batcher:
    """Owns the thread that builds and steps the engine.

    A CUDA stream belongs to a thread, and vLLM's model runner waits only for the stream that it was built on, so
    another thread could read samples before they exist. `begin` is called there whenever a request enters the engine.
    It gives the weights' version, and more arguments for the request.
    """

    def __init__(self, build_engine: Callable[[], Any], begin: Callable[[], tuple[int, dict[str, Any]]]) -> None:
        self._names, self._begin = map(str, itertools.count()), begin
        self._inbox: queue.SimpleQueue[tuple[Callable[[], object], Future[Any]]] = queue.SimpleQueue()
        self._running: dict[str, Generation] = {}
        self._held: list[Generation] = []
        self._version = self._num_pauses = 0
        threading.Thread(target=self._serve, name="vllm-engine", daemon=True).start()
        self._engine = self.run(build_engine)

    def generate(self, generations: Sequence[Generation], *, ignores_pause: bool = False) -> None:
        """Returns when all have finished."""

        def add() -> None:
            if self._num_pauses and not ignores_pause:
                self._held += generations
            else:
                self._start(generations)

        self.run(add)
        for generation in generations:
            generation.output.result()

    def pause(self) -> None:
        """Takes every request out of the engine, until each pause has had its `resume`.

        They go on as new requests, so that their context is computed again under the new weights and adapter.
        """

        def take_out() -> None:
            self._num_pauses += 1
            if not self._running:
                return
            for state in self._engine.output_processor.request_states.values():
                so_far = state.detokenizer.output_token_ids, state.logprobs_processor.logprobs
                self._running[state.external_req_id].extend(*so_far, self._version)
            self._engine.abort_request(list(self._running))
            self._held, self._running = [*self._running.values(), *self._held], {}
            core = self._engine.engine_core.engine_core
            while core.scheduler.has_requests() or core.batch_queue:  # A GPU may still be computing a step.
                self._engine.step()

        self.run(take_out)

    def resume(self) -> None:
        def put_back() -> None:
            self._num_pauses -= 1
            if not self._num_pauses:
                held, self._held = self._held, []
                self._start(held)

        self.run(put_back)

    def run(self, work: Callable[[], object]) -> Any:
        """Runs `work` in the engine's thread, between two steps."""
        done: Future[Any] = Future()
        self._inbox.put((work, done))
        return done.result()

    def run_when_idle(self, work: Callable[[], object]) -> None:
        """Runs `work` once the requests under way have ended, and before any later one begins."""

        def drain_and_work() -> None:
            while self._running:
                self._step()
            work()

        self.run(drain_and_work)

    def _start(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            try:
                self._version, options = self._begin()
                name = next(self._names)
                self._engine.add_request(name, *generation.remainder(), **options)
                self._running[name] = generation
            except Exception as error:
                generation.output.set_exception(error)

    def _serve(self) -> None:
        while True:
            if self._running and self._inbox.empty():
                self._step()
                continue
            work, done = self._inbox.get()
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)
            del work, done  # They may hold weights.

    def _step(self) -> None:
        try:
            for output in self._engine.step():
                if output.finished and output.request_id in self._running:
                    generation, [completion] = self._running.pop(output.request_id), output.outputs
                    generation.extend(completion.token_ids, completion.logprobs, self._version)
                    generation.output.set_result(output)
        except Exception as error:
            while self._running:
                self._running.popitem()[1].output.set_exception(error)
