from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from repairgym.actors.learner.packing import Trajectory, pack

ids = st.lists(st.integers(1, 3), min_size=1, max_size=6).map(tuple)


@given(st.lists(st.tuples(ids, ids), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 3))
def test_each_token_is_predicted_once_from_exactly_its_own_prefix(pairs, budget, num_ranks):
    starts = accumulate((len(reply) for _, reply in pairs), initial=0)
    trajectories = [Trajectory(prompt, reply, next(starts)) for prompt, reply in pairs]
    expected = [(prompt + reply[:at], reply[at]) for prompt, reply in pairs for at in range(len(reply))]
    shares = [pack(trajectories, budget, row_tokens=16, rank=rank, num_ranks=num_ranks) for rank in range(num_ranks)]
    seen = []
    for batch in (batch for share in shares for batch in share):
        assert batch.input_ids.numel() <= max(budget, *(len(t.input_ids) for t in trajectories))
        for node, target, slot in zip(batch.outputs[batch.output_of_token], batch.targets, batch.slots, strict=True):
            row, column = divmod(node.item(), batch.input_ids.shape[1])
            visible = batch.attention_mask()[row, 0, column]
            assert batch.position_ids[row][visible].tolist() == list(range(visible.sum()))
            seen.append((slot.item(), (tuple(batch.input_ids[row][visible].tolist()), target.item())))
    assert sorted(seen) == list(enumerate(expected))
    assert len({len(share) for share in shares}) == 1


def test_a_group_pays_for_its_prompt_once():
    prompt = tuple(range(300))
    [batch] = pack([Trajectory(prompt, (n,) * 5, 5 * n) for n in range(8)], 4096, row_tokens=16)
    assert batch.input_ids.numel() == 300 + 8 * 4
    assert len(batch.outputs) == 1 + 8 * 4
