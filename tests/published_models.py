"""The dimensions of the models that the shipped recipes and the benchmarks name, so that none is downloaded."""

from transformers import AutoConfig

_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_KEYS += ("num_key_value_heads", "tie_word_embeddings")
DIMENSIONS = {
    "Qwen/Qwen2.5-Coder-1.5B-Instruct": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "Qwen/Qwen2.5-Coder-7B-Instruct": ("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
    "Qwen/Qwen2.5-Coder-32B-Instruct": ("qwen2", 152064, 5120, 27648, 64, 40, 8, False),
    "Qwen/Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, False),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, False),
    "deepseek-ai/deepseek-coder-6.7b-instruct": ("llama", 32256, 4096, 11008, 32, 32, 32, False),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": ("mixtral", 32000, 4096, 14336, 32, 32, 8, False),
}
_OTHER_SETTINGS = {
    "Qwen/Qwen3-8B": {"head_dim": 128, "max_position_embeddings": 40960},
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "mistralai/Mixtral-8x7B-Instruct-v0.1": {"num_local_experts": 8, "num_experts_per_tok": 2},
}


def save_configurations(folder):
    """Where this folder is the working directory, each model's name is a folder with its configuration alone."""
    for name, (kind, *sizes) in DIMENSIONS.items():
        settings = {"max_position_embeddings": 32768, **dict(zip(_KEYS, sizes, strict=True))}
        AutoConfig.for_model(kind, **settings | _OTHER_SETTINGS.get(name, {})).save_pretrained(folder / name)
