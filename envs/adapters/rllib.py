"""A text environment and a language model as RLlib needs them: arrays in and out.

The action is a whole reply, so PPO clips one ratio for each reply, where our own learner clips one for each token.
"""

from typing import Any

import numpy as np
import torch
import transformers
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from repairgym.envs.adapters.gym import Info, TextVectorEnv
from repairgym.envs.prompts.chat import Chat

_PADDING = -1
Batch = dict[str, Any]


class TokenVectorEnv(VectorEnv[Any, Any, Any]):
    """A `TextVectorEnv` in token ids. Prompts are padded on the left, replies on the right. A reset takes a step."""

    def __init__(self, text: TextVectorEnv, chat: Chat) -> None:
        self._text, self._chat, self.num_envs, self._has_ended = text, chat, text.num_envs, False
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        sizes = text.batched.env.config.max_prompt_tokens, text.batched.env.config.max_reply_tokens
        self.single_observation_space, self.single_action_space = (Box(_PADDING, 2**30, (n,), np.int32) for n in sizes)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._text.reset(seed=seed, options=options)
        self._has_ended = False
        return self._observe(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        self._has_ended, rewards = not self._has_ended, np.zeros(self.num_envs)
        if self._has_ended:
            _, rewards, *_ = self._text.step([self._chat.decode(row[row != _PADDING].tolist()).text for row in actions])
        return self._observe(), rewards, np.full(self.num_envs, self._has_ended), np.full(self.num_envs, False), {}

    def _observe(self) -> Any:
        rows = np.full((self.num_envs, self._text.batched.env.config.max_prompt_tokens), _PADDING, dtype=np.int32)
        for row, conversation in zip(rows, () if self._has_ended else self._text.conversations, strict=False):
            ids = self._chat.prompt_ids(conversation.messages)
            row[-len(ids) :] = ids
        return rows


class _WholeReply:
    """A distribution that knows only the log-probability of the reply that was taken."""

    def __init__(self, logprobs: Tensor) -> None:
        self._logprobs = logprobs[:, 0]

    @classmethod
    def from_logits(cls, logprobs: Tensor) -> "_WholeReply":
        return cls(logprobs)

    def logp(self, _: Tensor) -> Tensor:
        return self._logprobs

    def entropy(self) -> Tensor:
        return -self._logprobs.detach()


class LanguageModule(TorchRLModule, ValueFunctionAPI):  # type: ignore[misc]
    """A policy whose `model_config` has `model`, `temperature` and `stop_ids`. Its critic reads the prompt's end."""

    def setup(self) -> None:
        self.action_dist_cls = _WholeReply
        model, config = self.model_config["model"], self.model_config.get("config")  # By default the model's own.
        self.network = transformers.AutoModelForCausalLM.from_pretrained(model, config=config, dtype=torch.float32)
        self.network.generation_config = transformers.GenerationConfig()  # The model's own would reshape the sampling.
        self.value_head = torch.nn.Linear(self.network.config.hidden_size, 1)
        torch.nn.init.zeros_(self.value_head.weight)
        torch.nn.init.zeros_(self.value_head.bias)

    def _forward(self, batch: Batch, **_: Any) -> Batch:
        prompts = batch[Columns.OBS]
        replies, logprobs = torch.full((len(prompts), *self.action_space.shape), _PADDING), torch.zeros(len(prompts))
        if (prompts != _PADDING).any():  # Otherwise the episodes have ended.
            tokens, logprobs = self._generate(_trimmed(prompts).long())
            replies[:, : tokens.shape[1]] = tokens
        taken = {Columns.ACTIONS: replies.int(), Columns.ACTION_LOGP: logprobs}
        return {**taken, Columns.ACTION_DIST_INPUTS: logprobs[:, None]}

    def _forward_train(self, batch: Batch, **_: Any) -> Batch:
        is_live = (batch[Columns.OBS] != _PADDING).any(1)
        prompts, replies = (_trimmed(batch[column][is_live]).long() for column in (Columns.OBS, Columns.ACTIONS))
        output = self._run(torch.cat([prompts, replies], 1), replies.shape[1] + 1)
        every = (output.logits[:, :-1] / self.model_config["temperature"]).log_softmax(-1)
        logprobs = (every.gather(-1, replies.clamp(min=0)[..., None])[..., 0] * (replies != _PADDING)).sum(1)
        states = output.hidden_states[-1][:, prompts.shape[1] - 1]
        outputs = {Columns.ACTION_DIST_INPUTS: logprobs[:, None], Columns.EMBEDDINGS: states}
        return {column: _spread(values, is_live) for column, values in outputs.items()}

    def compute_values(self, batch: Batch, embeddings: Tensor | None = None) -> Tensor:
        if embeddings is None:
            is_live = (batch[Columns.OBS] != _PADDING).any(1)
            with torch.no_grad():
                states = self._run(_trimmed(batch[Columns.OBS][is_live]).long(), 1).hidden_states[-1][:, -1]
            embeddings = _spread(states, is_live)
        values: Tensor = self.value_head(embeddings)[:, 0]
        return values

    def _run(self, tokens: Tensor, num_logits: int) -> Any:
        mask = tokens != _PADDING
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"input_ids": tokens.clamp(min=0), "attention_mask": mask, "position_ids": positions}
        return self.network.eval()(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=num_logits)

    def _generate(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        stops = list(self.model_config["stop_ids"])
        output = self.network.eval().generate(
            prompts.clamp(min=0),
            attention_mask=(prompts != _PADDING).long(),
            do_sample=True,
            temperature=self.model_config["temperature"],
            top_k=0,
            max_new_tokens=self.action_space.shape[0],
            eos_token_id=stops,
            pad_token_id=stops[0],
            return_dict_in_generate=True,
            output_scores=True,
        )
        tokens = output.sequences[:, prompts.shape[1] :]
        logprobs = torch.stack(output.scores, 1).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        is_stop = torch.isin(tokens, torch.tensor(stops)).long()
        is_after_the_end = is_stop.cumsum(1) > is_stop
        return tokens.masked_fill(is_after_the_end, _PADDING), logprobs.masked_fill(is_after_the_end, 0).sum(1)


def _trimmed(rows: Tensor) -> Tensor:
    return rows[:, (rows != _PADDING).any(0)]


def _spread(values: Tensor, is_live: Tensor) -> Tensor:
    """Puts the values in the live rows, and zeros in the rows that RLlib adds after each episode's end."""
    return values.new_zeros(len(is_live), values.shape[1]).index_put((is_live,), values)
