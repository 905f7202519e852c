from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from repairgym.actors.attention.tree import AttentionSpec
from repairgym.actors.experience import Experience, GroupSize, RunLengths, Trajectory
from repairgym.actors.learner.config import GrpoConfig, SftConfig
from repairgym.actors.learner.packing import Row, collate, divide
from repairgym.actors.learner.rank_batches import plan_rank_batches
from repairgym.envs.policy import Turn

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


def row_of(*turns):
    """Each turn is its observation's ids and its action's."""
    group = Experience.of(turns[0][0], [Trajectory.of([Turn("", "stop", *turn) for turn in turns])])
    return Row(group.prompt_ids, *group.trajectories)


@given(
    st.lists(st.lists(st.tuples(ids, ids), min_size=1, max_size=2), min_size=1, max_size=12),
    st.integers(1, 40),
    st.booleans(),
)
def test_each_action_is_predicted_once_from_exactly_its_own_prefix(episodes, budget, as_trees):
    expected = {}
    for turns in episodes:
        tokens, own = [], []
        for observation, action in turns:
            own += [([*tokens, *observation, *action[:at]], token) for at, token in enumerate(action)]
            tokens += observation + action
        expected[row_of(*turns)] = own
    for members in divide(list(expected), budget, as_trees):
        batch = collate(members, AttentionSpec() if as_trees else None, "cpu")
        if len(members) > 1 and budget >= 18:
            prompts = {tuple(row.prompt_ids) for row in members}
            assert batch.input_ids.numel() <= budget + (len(min(prompts)) if len(prompts) == 1 else 0)
        pairs = zip(batch.outputs[batch.output_of_token].tolist(), batch.targets.tolist(), strict=True)
        assert [(prefix_at(batch, node), target) for node, target in pairs] == [
            each for row in members for each in expected.pop(row)
        ]
    assert not expected


@pytest.mark.parametrize("budget", [64, 4096])
def test_a_group_pays_for_its_prompt_once_even_if_that_is_over_the_budget(budget):
    [members] = divide([row_of((tuple(range(300)), (n,) * 5)) for n in range(8)], budget, True)
    batch = collate(members, AttentionSpec(), "cpu")
    assert (len(batch.input_ids), len(batch.outputs)) == (300 + 8 * 4, 1 + 8 * 4)


@given(st.lists(st.sampled_from([0.0, 0.5, -1.0]), min_size=1))
def test_run_lengths_give_their_numbers_back(numbers):
    encoded = RunLengths.encode(numbers)
    assert (encoded.decode().tolist(), encoded.sum()) == (numbers, sum(numbers))
    assert len(encoded.values) == 1 + sum(a != b for a, b in pairwise(numbers))


@given(st.lists(st.builds(GroupSize, st.integers(1, 99), st.booleans()), min_size=1), *[st.integers(1, 4)] * 3)
def test_each_group_goes_to_one_rank_and_the_updates_are_those_of_a_single_rank(sizes, epochs, minibatches, num_ranks):
    config = GrpoConfig(steps=1, epochs=epochs, minibatches=minibatches, skip_tied_groups=True)

    def updates(shares):
        each = zip(
            *([[share.groups[at] for at in update] for update in share.updates] for share in shares), strict=True
        )
        return [sorted(group for own in update for group in own) for update in each]

    [whole], shares = (plan_rank_batches(sizes, config, "seed", count) for count in (1, num_ranks))
    assert sorted(group for share in shares for group in share.groups) == whole.groups
    assert updates(shares) == updates([whole])


@pytest.mark.parametrize(("epochs", "minibatches", "slack"), [(1, 1, 1.05), (1, 4, 1.1), (2, 4, 1.25)])
def test_ranks_get_like_shares_of_every_update(epochs, minibatches, slack):
    sizes = [GroupSize(200 + 7 * number) for number in range(128)]
    shares = plan_rank_batches(sizes, GrpoConfig(steps=1, epochs=epochs, minibatches=minibatches), "seed", 4)
    for update in range(epochs * minibatches):
        loads = [sum(sizes[share.groups[at]].num_tokens for at in share.updates[update]) for share in shares]
        assert max(loads) < slack * sum(loads) / 4


def group_size(prompt_tokens, episode_tokens):
    return GroupSize(prompt_tokens + sum(episode_tokens), episode_tokens=tuple(episode_tokens))


def episodes_of(share, sizes):
    for at, group in enumerate(share.groups):
        own = share.parts[at].episodes if at in share.parts else range(len(sizes[group].episode_tokens))
        yield from ((group, episode) for episode in own)


def work_of(share, sizes):
    prompts = sum(sizes[group].num_tokens - sum(sizes[group].episode_tokens) for group in share.groups)
    return prompts + sum(sizes[group].episode_tokens[episode] for group, episode in episodes_of(share, sizes))


group_sizes = st.builds(group_size, st.integers(1, 99), st.lists(st.integers(1, 999), min_size=1, max_size=8))


@given(st.lists(group_sizes, min_size=1, max_size=9), st.integers(1, 8))
def test_every_episode_goes_to_one_rank_and_dividing_groups_never_slows_the_step(sizes, num_ranks):
    shares, whole = (
        plan_rank_batches(sizes, config, "seed", num_ranks) for config in (GrpoConfig(steps=1), SftConfig(steps=1))
    )
    everything = [(group, episode) for group, size in enumerate(sizes) for episode in range(len(size.episode_tokens))]
    assert sorted(each for share in shares for each in episodes_of(share, sizes)) == everything
    assert all(part.episodes for share in shares for part in share.parts.values())
    assert not any(share.parts for share in whole)
    assert max(work_of(share, sizes) for share in shares) <= max(work_of(share, sizes) for share in whole)


@pytest.mark.parametrize("num_groups", [1, 2, 3, 9])
def test_few_groups_of_long_episodes_keep_every_rank_busy(num_groups):
    sizes = [group_size(1000, [60_000] * 8)] * num_groups
    work = [work_of(share, sizes) for share in plan_rank_batches(sizes, GrpoConfig(steps=1), "seed", 8)]
    assert max(work) < 1.05 * min(work)
