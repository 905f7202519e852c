"""Methods mixed into each vLLM worker. All our use of vLLM's internals is here."""

from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from repairgym.actors.chunks import Chunk


class WeightLoader:
    """vLLM repacks weights for its kernels, so they are reloaded layer by layer rather than copied in."""

    @torch.no_grad()
    def begin_loading(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.get_model())

    @torch.no_grad()
    def load_chunk(self: Any, chunk: Chunk) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.get_model().load_weights(chunk.tensors(self.device))

    @torch.no_grad()
    def finish_loading(self: Any) -> None:
        model = self.get_model()
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(model, self.model_config)
            # On a CPU a tied output head keeps a packed copy of the old embeddings, which the reload passes over.
            if self.device.type == "cpu" and self.model_config.hf_config.tie_word_embeddings:
                model.lm_head.quant_method.process_weights_after_loading(model.lm_head)
