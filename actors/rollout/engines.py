"""Chooses the engine that samples from a model, and imports only that one."""

from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource, Sampler
from repairgym.cluster.imports import quick_imports


def make_sampler(config: RolloutConfig, model: ModelSource) -> Sampler:
    """If vLLM would round a saved model's adapters away, transformers runs it or, if vLLM is required, float32."""
    if config.uses_vllm:
        with quick_imports():
            from repairgym.actors.rollout.vllm_sampler import VllmSampler, would_round_adapters

        if not would_round_adapters(config, model):
            return VllmSampler(config, model)
        if config.backend == "vllm":
            return VllmSampler(config.model_copy(update={"precision": "float32"}), model)
    with quick_imports():
        from repairgym.actors.rollout.transformers_sampler import TransformersSampler

    return TransformersSampler(config, model)
