"""The policy of a model that runs in this process. Training and every command sample through it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice

from repairgym.actors.rollout.sampler import Prompt, Sampler, Sampling
from repairgym.envs import Chat, GenerationRequest, Messages, Turn


@dataclass(frozen=True)
class LocalPolicy:
    """Turns messages into token ids for a sampler, and its samples into turns."""

    chat: Chat
    load_sampler: Callable[[], Sampler]
    """It is called only when there is something to sample, so counting tokens loads no weights."""
    max_reply_tokens: int
    batch_samples: int
    in_lock_step: bool = True

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        return self.chat.count_tokens(messages, history)

    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Turn]]:
        """Equal prompts share their computation. If there are several batches, they are sorted by length."""
        observations = [self.chat.observation_ids(request.messages, request.history) for request in requests]
        prompts = [
            (*chain(*(turn.observation_ids + turn.action_ids for turn in request.history)), *observation)
            for request, observation in zip(requests, observations, strict=True)
        ]
        settings, order = [(request.temperature, request.top_p) for request in requests], range(len(requests))
        by_length = sorted(order, key=lambda number: (len(prompts[number]), prompts[number]))
        ordered = sorted(by_length if len(requests) > self.batch_samples else order, key=settings.__getitem__)
        for (temperature, top_p), alike in groupby(ordered, key=settings.__getitem__):
            sampling = Sampling(self.max_reply_tokens, temperature, self.chat.stop_ids, top_p)
            while numbers := list(islice(alike, self.batch_samples)):
                sharing = defaultdict(list)
                for number in numbers:
                    sharing[prompts[number]].append(number)
                batch = [Prompt(ids, tuple(requests[number].seed for number in own)) for ids, own in sharing.items()]
                samples = chain(*self.load_sampler().sample(batch, sampling))
                for number, sample in zip(chain(*sharing.values()), samples, strict=True):
                    decoded, shown = self.chat.decode(sample.action_ids), observations[number]
                    turn = replace(sample, text=decoded.text, token_ends=decoded.token_ends, observation_ids=shown)
                    yield number, turn
