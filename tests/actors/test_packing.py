from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from repairgym.actors.attention import TreeAttention
from repairgym.actors.learner.packing import Trajectory, collate, divide
from repairgym.actors.trees import grow_tree

ids = st.lists(st.integers(1, 3), min_size=1, max_size=6).map(tuple)


def prefix_at(batch, node):
    """The tokens that a place attends to, found from what attention does with values that name their token."""
    if batch.attend is None:
        row, column = divmod(node, batch.input_ids.shape[1])
        return batch.input_ids[row, : column + 1].tolist()
    names = torch.eye(len(batch.input_ids))[:, None]
    visible = batch.attend(0, 0 * names, names, names)[node, 0] > 0
    assert batch.positions[visible].tolist() == list(range(visible.sum()))
    return batch.input_ids[visible].tolist()


@given(st.lists(st.tuples(ids, ids), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_each_token_is_predicted_once_from_exactly_its_own_prefix(pairs, budget, num_ranks, as_trees):
    starts = accumulate((len(reply) for _, reply in pairs), initial=0)
    trajectories = [Trajectory(prompt, reply, next(starts)) for prompt, reply in pairs]
    expected = [(list(prompt + reply[:at]), reply[at]) for prompt, reply in pairs for at in range(len(reply))]
    batches, seen = divide(trajectories, budget, num_ranks, as_trees), []
    for members in batches:
        batch = collate(members, as_trees, "cpu")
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
    batch = collate(members, True, "cpu")
    assert (len(batch.input_ids), len(batch.outputs)) == (300 + 8 * 4, 1 + 8 * 4)


def test_ranks_get_like_shares_of_uneven_groups():
    trajectories = [Trajectory((n,) * (20 + 7 * n), (1, 2), 2 * n) for n in range(60)]
    batches = divide(trajectories, 1024, 4, True)
    shares = [sum(len(t.input_ids) for batch in batches[rank::4] for t in batch) for rank in range(4)]
    assert max(shares) < 1.05 * min(shares)


def branching(prompt_tokens, generator):
    def tokens(count):
        return tuple(torch.randint(3, (count,), generator=generator).tolist())

    first, second = tokens(prompt_tokens), tokens(prompt_tokens // 2)
    return grow_tree([prompt + tokens(length) for prompt in (first, second) for length in (1, 70, 300)])


def test_attention_by_blocks_has_the_output_and_gradients_of_one_dense_mask():
    tree = branching(700, generator := torch.Generator().manual_seed(0))
    at, ends = torch.arange(len(tree.tokens)), torch.tensor(tree.subtree_ends)
    inputs = [torch.randn(len(at), heads, 8, generator=generator).requires_grad_() for heads in (4, 2, 2)]
    query, key, value = (each.repeat_interleave(4 // each.shape[1], 1).transpose(0, 1) for each in inputs)
    scores = (query @ key.mT / 8**0.5).masked_fill(~((at <= at[:, None]) & (at[:, None] < ends)), -torch.inf)
    dense, ours = (scores.softmax(-1) @ value).transpose(0, 1), TreeAttention(tree, "cpu")(0, *inputs)
    slopes = torch.randn(dense.shape, generator=generator)
    results = [(output, *torch.autograd.grad(output, inputs, slopes)) for output in (ours, dense)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_attention_keeps_memory_in_proportion_to_the_tokens():
    def kept_for_each_token(prompt_tokens):
        tree, sizes = branching(prompt_tokens, torch.Generator().manual_seed(0)), []
        inputs = [torch.zeros(len(tree.tokens), 1, 8, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()), lambda _: None):
            TreeAttention(tree, "cpu")(0, *inputs)
        return sum(sizes) / len(tree.tokens)

    assert 0 < kept_for_each_token(4000) < 1.2 * kept_for_each_token(400)
