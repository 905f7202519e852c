"""Methods mixed into each vLLM worker. All our use of vLLM's internals is here."""

from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from repairgym.actors.chunks import Chunk
from repairgym.actors.models import checkpoint_tensors, empty_network


class WeightLoader:
    """vLLM repacks weights for its kernels, so they are reloaded layer by layer rather than copied in."""

    @torch.no_grad()
    def begin_loading(self: Any) -> None:
        if not hasattr(self, "_skeleton"):
            self._skeleton = empty_network(self.model_config.model)
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.get_model())

    @torch.no_grad()
    def load_chunk(self: Any, chunk: Chunk) -> None:
        tensors = checkpoint_tensors(self._skeleton, dict(chunk.tensors(self.device)))
        with set_current_vllm_config(self.vllm_config):
            self.get_model().load_weights(tensors.items())

    @torch.no_grad()
    def finish_loading(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(self.get_model(), self.model_config)

    @torch.no_grad()
    def refresh_tied_head(self: Any) -> None:
        """On a CPU a tied output head keeps a packed copy of the old embeddings, which a reload passes over."""
        if self.device.type == "cpu" and self.model_config.hf_config.tie_word_embeddings:
            head = self.get_model().lm_head
            with set_current_vllm_config(self.vllm_config):
                head.quant_method.process_weights_after_loading(head)
