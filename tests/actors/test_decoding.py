"""The arithmetic of the transformers sampler: drawing tokens, and batching the attention of its buffers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from repairgym.actors.rollout.decoding import _batch_buffers
from repairgym.actors.rollout.transformers_sampler import _invert

buffers = st.lists(st.tuples(st.integers(0, 16), st.integers(1, 2000)), min_size=1, max_size=30)


@pytest.mark.parametrize("vocabulary", [1, 255, 256, 257, 3000])
def test_a_draw_gives_the_token_that_a_cumulative_sum_of_the_whole_vocabulary_gives(vocabulary):
    torch.manual_seed(0)
    weights = torch.randint(100, (5, vocabulary)).float() * (torch.rand(5, vocabulary) < 0.3)
    weights[:, vocabulary // 2] += 1
    rows, draws = torch.randint(5, (500,)), torch.rand(500, dtype=torch.float64)
    cumulative = weights.double().cumsum(1)[rows]
    expected = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
    assert _invert(weights, rows, draws).tolist() == expected.tolist()


def test_no_draw_gives_a_token_without_weight():
    weights = torch.zeros(1, 1100)
    weights[0, [300, 900]] = 0.5
    draws = torch.tensor([0, math.nextafter(0.5, 0), 0.5, math.nextafter(1, 0)], dtype=torch.float64)
    assert _invert(weights, torch.zeros(4, dtype=torch.long), draws).tolist() == [300, 300, 900, 900]


@given(buffers, st.sampled_from([0, 800, math.inf]))
def test_each_buffer_with_rows_is_in_one_batch_that_holds_all_of_it(sizes, call_cost):
    batches = _batch_buffers(*map(list, zip(*sizes, strict=True)), call_cost)
    for number, (num_rows, length) in enumerate(sizes):
        if num_rows:
            [batch] = [each for each in batches if each.buffers.start <= number < each.buffers.stop]
            assert batch.num_slots >= num_rows and batch.length >= length


def test_buffers_share_a_call_unless_the_padding_costs_more():
    row_counts, lengths = [1, 1, 16, 1], [200, 210, 900, 200]
    assert [each.buffers for each in _batch_buffers(row_counts, lengths, 800)] == [
        slice(0, 2),
        slice(2, 3),
        slice(3, 4),
    ]
    assert [each.buffers for each in _batch_buffers(row_counts, lengths, math.inf)] == [slice(0, 4)]
