"""Models with random weights and tasks with prompts of a chosen length, for benchmarks that download nothing."""

import random
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from repairgym.jobs.training.inputs.scratch import learn_tokenizer, save_model
from repairgym.tasks.suites.micro import micro_tasks
from repairgym.tasks.task import Task

_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = {
    "micro": ("llama", 2, (512, 64, 128, 2, 1)),
    "tiny": ("llama", 2, (49152, 64, 128, 2, 1)),
    "135m": ("llama", 30, (49152, 576, 1536, 9, 3)),
    "1.5b": ("qwen2", 28, (151936, 1536, 8960, 12, 2)),
}


def save_random_model(size: str, folder: Path, layers: int | None = None) -> str:
    """Its end token is one of tens of thousands that are equally likely, so nearly every reply has its full length."""
    kind, own_layers, sizes = SIZES[size]
    tokenizer = learn_tokenizer([task.files["main.py"] for task in micro_tasks(30)], 400)
    settings = dict(zip(_KEYS, sizes, strict=True)) | {"num_hidden_layers": layers or own_layers}
    settings |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "max_position_embeddings": 1 << 15}
    config = AutoConfig.for_model(kind, **settings, tie_word_embeddings=True)
    torch.manual_seed(0)
    save_model(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokenizer, folder)
    return str(folder)


def padded_tasks(count: int, prompt_tokens: int, count_tokens) -> list[Task]:
    """Each description begins with random digits, one token each, so that no two prompts share a long prefix."""
    rng, tasks = random.Random(0), []
    for task in micro_tasks(count):
        digits = rng.choices("0123456789", k=max(prompt_tokens - count_tokens(task), 0) // 2)
        tasks.append(task.model_copy(update={"description": "".join(f"{d}\n" for d in digits) + task.description}))
    return tasks
