import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from support import plain_logprobs

pytestmark = pytest.mark.slow


def test_the_module_trains_on_the_log_probabilities_that_it_sampled_with(tiny_model):
    from repairgym.envs.adapters.rllib import LanguageModule

    stops, spaces = tuple(range(0, 320, 9)), {name: Box(-1, 999, (8,), np.int32) for name in ("observation", "action")}
    config = {"model": tiny_model, "temperature": 0.7, "stop_ids": stops}
    module = LanguageModule(**{f"{name}_space": space for name, space in spaces.items()}, model_config=config)
    prompts = [(5, 6, 7, 8, 2), (4,), (7, 3)] * 4
    observations = torch.tensor([(-1,) * (8 - len(prompt)) + prompt for prompt in prompts])
    torch.manual_seed(0)
    sampled = module.forward_exploration({"obs": observations})
    replies = [tuple(token for token in row if token >= 0) for row in sampled["actions"].tolist()]
    assert {reply[-1] in stops for reply in replies} == {True, False}
    assert not any(token in stops for reply in replies for token in reply[:-1])
    plain = [plain_logprobs(module.network, *each, 0.7).sum().item() for each in zip(prompts, replies, strict=True)]
    assert sampled["action_logp"].tolist() == pytest.approx(plain, abs=1e-3)
    ended = {"obs": torch.full((1, 8), -1), "actions": sampled["actions"][:1]}
    batch = {
        name: torch.cat([ended[name], rows])
        for name, rows in {"obs": observations, "actions": sampled["actions"]}.items()
    }
    assert module.forward_train(batch)["action_dist_inputs"][:, 0].tolist() == pytest.approx([0, *plain], abs=1e-3)
