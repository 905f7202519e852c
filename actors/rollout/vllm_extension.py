"""Methods mixed into each vLLM worker. All our use of vLLM's internals is here."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload, meta
from vllm.platforms import current_platform
from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from repairgym.actors.chunks import Adapter, Chunk, merged_tensors
from repairgym.actors.models import empty_network, reloadable_tensors

# An adapter that vLLM is given never changes the experts, so they keep their usual kernels. vLLM would choose ones
# that can apply an adapter, which a CPU does not have.
FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda _, __: None)
# gpt-oss's loader copies its attention sinks straight in, so they must stay in place during a reload.
meta.SKIP_TENSORS.add("sinks")
meta.SKIP_LOAD_TENSORS.add("sinks")


def _expand_to_drafts(values: Tensor, ends: Tensor, _: int, replace_from: int = 0, replace_to: int = 0) -> Tensor:
    """Repeats each request's setting, such as its temperature, for each of its drafted tokens."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


def _sample_sparing_seeds(runner: Any, *arguments: Any) -> Any:
    """Samples without the seeds of requests whose prompts are not yet all computed. Their tokens are discarded."""
    generators, is_discarded = runner.input_batch.generators, runner.discard_request_mask.np
    spared = {row: generators.pop(row) for row in list(generators) if is_discarded[row]}
    try:
        return GPUModelRunner.sample_tokens(runner, *arguments)
    finally:
        generators.update(spared)


if current_platform.is_cpu():
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    # vLLM's own CPU kernel takes only integers, and leaves the temperatures unset.
    rejection_sampler.expand_batch_to_tokens = _expand_to_drafts
    # vLLM would wind those requests' random numbers back, which raises on a CPU.
    CPUModelRunner.sample_tokens = _sample_sparing_seeds


class WeightLoader:
    """Replaces a vLLM worker's weights. vLLM repacks them for its kernels, so they are reloaded and not copied in."""

    @torch.no_grad()
    def begin_loading(self: Any) -> None:
        if not hasattr(self, "_skeleton"):
            self._skeleton = empty_network(self.model_config.model)
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.get_model())

    @torch.no_grad()
    def load_chunk(self: Any, chunk: Chunk, adapter: Adapter) -> None:
        tensors = dict(merged_tensors(chunk, adapter, self.device, self.model_config.dtype))
        with set_current_vllm_config(self.vllm_config):
            self.get_model().load_weights(reloadable_tensors(self._skeleton, tensors))

    @torch.no_grad()
    def finish_loading(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(self.get_model(), self.model_config)
        self.repack_for_cpu()

    @torch.no_grad()
    def repack_for_cpu(self: Any) -> None:
        """Refreshes the packed copies of a tied head and of the experts, which CPU kernels read and a reload skips."""
        if self.device.type != "cpu":
            return
        with set_current_vllm_config(self.vllm_config):
            if self.model_config.hf_config.tie_word_embeddings:
                head = self.get_model().lm_head
                head.quant_method.process_weights_after_loading(head)
            for layer in self.get_model().modules():
                if "w13_weight" in dict(layer.named_parameters(recurse=False)):
                    layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
