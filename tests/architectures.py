"""Tiny random models of each supported architecture, saved as their publishers save them."""

import torch
import transformers

# The heads are as narrow as vLLM's CPU kernels allow.
_DENSE = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
_DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_DENSE |= {"initializer_range": 0.1, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
_LINEAR |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_LINEAR["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}

SETTINGS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": _QWEN_EXPERTS,
    "qwen3_5": _LINEAR | {"tie_word_embeddings": True},
    "qwen3_5_moe": _LINEAR | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "gpt_oss": _EXPERTS | {"sliding_window": 24, "head_dim": 64},
    "mixtral": _EXPERTS,
}


def save_tiny_model(architecture, folder, tokenizer_from=None, **changes):
    """Returns the folder. Qwen3.5 is saved inside its multimodal wrapper, with a vision tower."""
    settings, factory = _DENSE | SETTINGS.get(architecture, {}) | changes, transformers.AutoModelForCausalLM
    if architecture.startswith("qwen3_5"):
        tied = settings.get("tie_word_embeddings", False)
        settings = {"text_config": settings, "vision_config": _VISION, "tie_word_embeddings": tied}
        factory = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = factory.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # Random weights forget within a token or two, which would hide a leaked state.
                parameter.fill_(-5)
            elif parameter.ndim == 1 or name.endswith("bias"):  # Many begin as 0 or 1, and a mix-up would not show.
                parameter.add_(torch.randn_like(parameter) / (1 if name.endswith("sinks") else 10))
    model.save_pretrained(folder)
    if tokenizer_from is not None:
        transformers.AutoTokenizer.from_pretrained(tokenizer_from).save_pretrained(folder)
    return str(folder)
