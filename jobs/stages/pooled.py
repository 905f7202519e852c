"""A pool of frozen workers as one policy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from repairgym.cluster.calls import Call
from repairgym.cluster.host import fetch
from repairgym.cluster.pool import Pool
from repairgym.envs.policy import Messages, Policy, Question


@dataclass(frozen=True)
class PooledPolicy:
    pool: Pool
    counter: Policy
    """The same model here, which only counts tokens."""
    batch_size: int

    def count_tokens(self, messages: Messages) -> int:
        return self.counter.count_tokens(messages)

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        order = sorted(range(len(questions)), key=lambda number: self.count_tokens(questions[number].messages))
        batches = [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]
        calls = [self.pool.submit(Call("answer", ([questions[number] for number in batch],))) for batch in batches]
        for batch, call in zip(batches, calls, strict=True):
            yield from ((batch[index], text) for index, text in fetch(call.result()))
