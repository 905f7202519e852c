from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from repairgym.actors.attention.tree import AttentionSpec
from repairgym.actors.learner.packing import Trajectory, collate, divide

ids = st.lists(st.integers(1, 3), min_size=1, max_size=6).map(tuple)


def prefix_at(batch, node):
    """The tokens that a place attends to, found from what attention does with values that name their token."""
    if batch.attend is None:
        row, column = divmod(node, batch.input_ids.shape[1])
        return batch.input_ids[row, : column + 1].tolist()
    names = torch.eye(len(batch.input_ids))[:, None]
    visible = batch.attend(None, 0 * names, names, names, None)[node, 0] > 0
    assert batch.positions[visible].tolist() == list(range(visible.sum()))
    return batch.input_ids[visible].tolist()


@given(st.lists(st.tuples(ids, ids), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_each_token_is_predicted_once_from_exactly_its_own_prefix(pairs, budget, num_ranks, as_trees):
    starts = accumulate((len(reply) for _, reply in pairs), initial=0)
    trajectories = [Trajectory(prompt, reply, next(starts)) for prompt, reply in pairs]
    expected = [(list(prompt + reply[:at]), reply[at]) for prompt, reply in pairs for at in range(len(reply))]
    batches, seen = divide(trajectories, budget, num_ranks, as_trees), []
    for members in batches:
        batch = collate(members, AttentionSpec() if as_trees else None, "cpu")
        prompts = {trajectory.prompt_ids for trajectory in members}
        if len(members) > 1 and budget >= 6:
            assert batch.input_ids.numel() <= budget + (len(min(prompts)) if len(prompts) == 1 else 0)
        for node, target, slot in zip(batch.outputs[batch.output_of_token], batch.targets, batch.slots, strict=True):
            seen.append((slot.item(), (prefix_at(batch, node.item()), target.item())))
    assert sorted(seen) == list(enumerate(expected))
    assert len(batches) % num_ranks == 0


@pytest.mark.parametrize("budget", [64, 4096])
def test_a_group_pays_for_its_prompt_once_even_if_that_is_over_the_budget(budget):
    prompt = tuple(range(300))
    [members] = divide([Trajectory(prompt, (n,) * 5, 5 * n) for n in range(8)], budget, 1, True)
    batch = collate(members, AttentionSpec(), "cpu")
    assert (len(batch.input_ids), len(batch.outputs)) == (300 + 8 * 4, 1 + 8 * 4)


def test_ranks_get_like_shares_of_uneven_groups():
    trajectories = [Trajectory((n,) * (20 + 7 * n), (1, 2), 2 * n) for n in range(60)]
    batches = divide(trajectories, 1024, 4, True)
    shares = [sum(len(t.input_ids) for batch in batches[rank::4] for t in batch) for rank in range(4)]
    assert max(shares) < 1.05 * min(shares)
