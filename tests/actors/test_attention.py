"""Both ways to attend over a prefix tree, against one dense mask."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import flash_on_cpu
import pytest
import torch
from architectures import save_tiny_model
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import _registry
from transformers import AutoConfig

from repairgym.actors.attention import flash
from repairgym.actors.attention.tree import AttentionSpec, TreeAttention
from repairgym.actors.learner.config import LearnerConfig
from repairgym.actors.learner.modeling.kernels import choose_kernels
from repairgym.actors.trees import grow_tree

CPU = torch.device("cpu")
# A sequence is a few runs of one token each, so that sequences often share a start and fork at every depth.
runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 40)), min_size=1, max_size=4)
trees = st.lists(runs, min_size=1, max_size=7).map(
    lambda sequences: grow_tree([sum(((token,) * count for token, count in own), ()) for own in sequences])
)


def branching(prompt_tokens, generator):
    def tokens(count):
        return tuple(torch.randint(3, (count,), generator=generator).tolist())

    first, second = tokens(prompt_tokens), tokens(prompt_tokens // 2)
    return grow_tree([prompt + tokens(length) for prompt in (first, second) for length in (1, 70, 300)])


def dense(tree, window):
    def attend(query, key, value, sinks=None):
        at, ends, positions = torch.arange(len(query)), torch.tensor(tree.subtree_ends), torch.tensor(tree.positions)
        is_seen = (at <= at[:, None]) & (at[:, None] < ends) & (positions[:, None] - positions < (window or len(at)))
        query, key, value = (
            each.repeat_interleave(4 // each.shape[1], 1).transpose(0, 1) for each in (query, key, value)
        )
        scores = (query @ key.mT / 8**0.5).masked_fill(~is_seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(at), 1)], 2)
        return (scores.softmax(-1)[:, :, : len(at)] @ value).transpose(0, 1)

    return attend


def ours(tree, window, has_sinks, uses_flash):
    attention = TreeAttention(tree, CPU, AttentionSpec(window, has_sinks, uses_flash=uses_flash))
    return lambda query, key, value, sinks=None: attention(SimpleNamespace(sinks=sinks), query, key, value, window)


def output_and_gradients(attend, tree, has_sinks):
    generator = torch.Generator().manual_seed(0)
    shapes = [*((len(tree.tokens), heads, 8) for heads in (4, 2, 2)), *[(4,)] * has_sinks]
    inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    output = attend(*inputs)
    return output, *torch.autograd.grad(output, inputs, torch.randn(output.shape, generator=generator))


@given(trees, st.none() | st.integers(1, 70), st.booleans(), st.sampled_from([1, 100, 1 << 17]))
def test_on_random_trees_the_flash_plan_and_the_blocks_both_equal_a_dense_mask(tree, window, has_sinks, most_keys):
    with pytest.MonkeyPatch.context() as patch, flash_on_cpu.flash_on_cpu():
        patch.setattr(flash, "MAX_GATHERED_KEYS", most_keys)
        chains, blocks = (
            output_and_gradients(ours(tree, window, has_sinks, f), tree, has_sinks) for f in (True, False)
        )
    torch.testing.assert_close(chains, blocks, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(blocks, output_and_gradients(dense(tree, window), tree, has_sinks), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (128, True)])
def test_blocks_under_a_long_prompt_equal_a_dense_mask(window, has_sinks):
    tree = branching(700, torch.Generator().manual_seed(0))
    pair = ours(tree, window, has_sinks, False), dense(tree, window)
    torch.testing.assert_close(*(output_and_gradients(each, tree, has_sinks) for each in pair), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("uses_flash", [False, True])
def test_attention_keeps_memory_in_proportion_to_the_tokens(uses_flash):
    def kept_for_each_token(prompt_tokens):
        tree, sizes = branching(prompt_tokens, torch.Generator().manual_seed(0)), []
        inputs = [torch.zeros(len(tree.tokens), 1, 8, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()), lambda _: None):
            ours(tree, None, False, uses_flash)(*inputs)
        return sum(sizes) / len(tree.tokens)

    with flash_on_cpu.flash_on_cpu():
        assert 0 < kept_for_each_token(3000) < 1.2 * kept_for_each_token(300)


def test_a_usual_micro_batch_is_one_call_and_many_replies_to_a_long_prompt_are_bounded():
    def gathered(num_prompts, prompt_tokens, num_replies):
        sequences = [(p,) * prompt_tokens + (r,) * 16 for p in range(num_prompts) for r in range(9, 9 + num_replies)]
        return [len(call.keys) for call in flash.FlashAttention(grow_tree(sequences), CPU, None)._calls]

    assert gathered(6, 2048, 8) == [6 * 8 * (2048 + 16)]
    assert max(sizes := gathered(1, 8192, 64)) <= flash.MAX_GATHERED_KEYS < sum(sizes)


def kernels_for(architecture):
    config = AutoConfig.for_model(architecture, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    return choose_kernels(LearnerConfig(fused_kernels=False), config, CPU, torch.bfloat16)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss"])
def test_a_flash_kernel_that_is_right_passes_the_check_at_start_up(architecture):
    with flash_on_cpu.flash_on_cpu():
        kernels = kernels_for(architecture)
    assert (kernels.flash_attention, kernels.notes) == (True, ())


def test_a_flash_kernel_that_is_missing_or_aligns_its_mask_otherwise_is_left_out_with_a_note(monkeypatch):
    missing, right = kernels_for("qwen3"), flash_on_cpu._scores

    def top_left(query, key, *options):
        scores = right(query, key, False, options[1], -1, -1)
        return scores.masked_fill(torch.ones(scores.shape[1:], dtype=torch.bool).triu(1), -torch.inf)

    monkeypatch.setattr(flash_on_cpu, "_scores", top_left)
    with flash_on_cpu.flash_on_cpu():
        misaligned = kernels_for("qwen3")
    for kernels, cause in [(missing, "NotImplementedError"), (misaligned, "its results were off by")]:
        [note] = kernels.notes
        assert not kernels.flash_attention
        assert note.startswith("FlashAttention failed its check, so attention runs in slower blocks")
        assert cause in note


@pytest.mark.parametrize("is_right", [True, False])
def test_flash_attention_3_is_used_where_it_is_installed_and_right(is_right, monkeypatch):
    def register():  # It stands in for torch's own, which needs a Hopper GPU.
        active.append("FA3")
        return SimpleNamespace(remove=active.clear)

    def scores(query, *rest):
        used.append(bool(active))
        return right(query if is_right or not active else -query, *rest)

    active, used, right = [], [], flash_on_cpu._scores
    monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, "FA3", register)
    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_ACTIVE", None)
    monkeypatch.setattr("repairgym.actors.learner.modeling.kernels.has_flash_attention_3", lambda: True)
    monkeypatch.setattr(flash_on_cpu, "_scores", scores)
    with flash_on_cpu.flash_on_cpu():
        kernels = kernels_for("qwen3")
    assert kernels.flash_attention
    assert (used[0], used[-1], bool(active)) == (True, is_right, is_right)
    assert [note.partition(",")[0] for note in kernels.notes] == (
        [] if is_right else ["FlashAttention 3 failed its check"]
    )


@pytest.mark.slow
def test_a_cpu_does_without_the_kernel_of_linear_attention_where_that_is_installed(tmp_path):
    (tmp_path / "fla/ops").mkdir(parents=True)
    (tmp_path / "fla/ops/gated_delta_rule.py").write_text("def chunk_gated_delta_rule(*_): raise SystemExit('no GPU')")
    program = """
import sys
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.sampler import ModelSource
print(len(make_sampler(RolloutConfig(backend="transformers"), ModelSource(sys.argv[1], 64)).score((1, 2, 3))))
"""
    command = [sys.executable, "-c", program, save_tiny_model("qwen3_5", tmp_path / "model")]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "2\n"


def test_on_a_gpu_linear_attention_without_its_kernel_is_noted(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    monkeypatch.setattr(torch.random, "fork_rng", contextlib.nullcontext)
    config = LearnerConfig(flash_attention=False, fused_kernels=False)
    notes = {
        kind: choose_kernels(config, AutoConfig.for_model(kind), torch.device("cuda"), torch.bfloat16).notes
        for kind in ("qwen3", "qwen3_5_text")
    }
    assert not notes["qwen3"]
    assert notes["qwen3_5_text"][0].startswith("flash-linear-attention failed its check")
