"""What FlashAttention's variable-length kernels are documented to compute, as CPU kernels of the same two operators.

torch has them only for GPUs. With these, our plan, torch's own wrappers and the operators' schemas all run on a CPU.
"""

import contextlib
from itertools import pairwise

import torch


def _scores(query, key, is_causal, scale, window_size_left, window_size_right):
    """Masks are aligned at the bottom right."""
    key = key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * (scale or query.shape[2] ** -0.5)
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    right = 0 if is_causal else window_size_right
    is_hidden = ((ahead > right) & (right >= 0)) | ((-ahead > window_size_left) & (window_size_left >= 0))
    return scores.masked_fill(is_hidden, -torch.inf)


def _sequences(query_ends, key_ends, most_queries, most_keys):
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends.diff().max(), key_ends.diff().max()) == (most_queries, most_keys)
    return zip(*([slice(*pair) for pair in pairwise(ends.tolist())] for ends in (query_ends, key_ends)), strict=True)


def _mask_options(options):
    return options.get("scale"), options.get("window_size_left", -1), options.get("window_size_right", -1)


def _forward(query, key, value, query_ends, key_ends, most_queries, most_keys, dropout, is_causal, *_, **options):
    outputs, totals = [], []
    for queries, keys in _sequences(query_ends, key_ends, most_queries, most_keys):
        scores = _scores(query[queries], key[keys], is_causal, *_mask_options(options))
        values = value[keys].float().repeat_interleave(query.shape[1] // key.shape[1], 1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        totals.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(query.dtype).contiguous(), torch.cat(totals, 1), *(torch.empty(0) for _ in range(3))


def _backward(grad, query, key, value, output, total, *rest, **options):
    """Like the real one, it takes the softmax from the output and the log-sum-exp that it is given."""
    sharing, scale = query.shape[1] // key.shape[1], options.get("scale") or query.shape[2] ** -0.5
    parts = []
    for queries, keys in _sequences(*rest[:4]):
        scores = _scores(query[queries], key[keys], rest[5], *_mask_options(options))
        shares, own = (scores - total[:, queries, None]).exp(), grad[queries].float()
        wide_key, wide_value = (each[keys].float().repeat_interleave(sharing, 1) for each in (key, value))
        mean = (own * output[queries]).sum(2).T[:, :, None]
        for_scores = shares * (torch.einsum("qhd,khd->hqk", own, wide_value) - mean) * scale
        for_key = torch.einsum("hqk,qhd->khd", for_scores, query[queries].float())
        for_value = torch.einsum("hqk,qhd->khd", shares, own)
        narrow = (each.unflatten(1, (-1, sharing)).sum(2) for each in (for_key, for_value))
        parts.append((torch.einsum("hqk,khd->qhd", for_scores, wide_key), *narrow))
    return tuple(torch.cat(each).to(query.dtype).contiguous() for each in zip(*parts, strict=True))


@contextlib.contextmanager
def flash_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
