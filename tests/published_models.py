"""The dimensions of the models that the shipped recipes name, for tests that must not download them."""

from transformers import AutoConfig

_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_KEYS += ("num_key_value_heads", "tie_word_embeddings")
DIMENSIONS = {
    "Qwen/Qwen2.5-Coder-1.5B-Instruct": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "Qwen/Qwen2.5-Coder-7B-Instruct": ("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
    "Qwen/Qwen2.5-Coder-32B-Instruct": ("qwen2", 152064, 5120, 27648, 64, 40, 8, False),
    "deepseek-ai/deepseek-coder-6.7b-instruct": ("llama", 32256, 4096, 11008, 32, 32, 32, False),
}


def save_configurations(folder):
    """Where this folder is the working directory, each model's name is a folder with its configuration alone."""
    for name, (kind, *sizes) in DIMENSIONS.items():
        settings = dict(zip(_KEYS, sizes, strict=True))
        AutoConfig.for_model(kind, max_position_embeddings=32768, **settings).save_pretrained(folder / name)
