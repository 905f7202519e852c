"""Methods mixed into each vLLM worker. All our use of vLLM's internals is here."""

from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload, meta

from repairgym.actors.chunks import Chunk
from repairgym.actors.models import empty_network, reloadable_tensors

# An adapter that vLLM is given never changes the experts, so they keep their usual kernels. vLLM would choose ones
# that can apply an adapter, which a CPU does not have.
FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda _, __: None)
# gpt-oss's loader copies its attention sinks straight in, so they must stay in place during a reload.
meta.SKIP_TENSORS.add("sinks")
meta.SKIP_LOAD_TENSORS.add("sinks")


class WeightLoader:
    """Replaces a vLLM worker's weights. vLLM repacks them for its kernels, so they are reloaded and not copied in."""

    @torch.no_grad()
    def begin_loading(self: Any) -> None:
        if not hasattr(self, "_skeleton"):
            self._skeleton = empty_network(self.model_config.model)
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.get_model())

    @torch.no_grad()
    def load_chunk(self: Any, chunk: Chunk) -> None:
        tensors = reloadable_tensors(self._skeleton, dict(chunk.tensors(self.device)))
        with set_current_vllm_config(self.vllm_config):
            self.get_model().load_weights(tensors)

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
