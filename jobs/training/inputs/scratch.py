"""A small Llama with random weights, and a tokenizer learnt from the training tasks."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from repairgym.jobs.recipes.schema import ScratchModel

_END, _REPLY = "<|end|>", "<|reply|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ {'system': '\\n', 'user': '<|reply|>', 'assistant': '<|end|>'}[message.role] }}"
    "{% endfor %}"
)


def create_model(shape: ScratchModel, texts: Iterable[str], seed: int, folder: Path, *, has_tags: bool = False) -> None:
    tokenizer = learn_tokenizer(texts, shape.vocabulary, has_tags=has_tags)
    config = shape.llama_config(len(tokenizer), tokenizer.eos_token_id)
    torch.manual_seed(seed)
    save_model(LlamaForCausalLM(config), tokenizer, folder)


def save_model(network: Any, tokenizer: Any, folder: Path) -> None:
    """Saves a model and its tokenizer from the driver, without progress bars or DeepSpeed's log."""
    transformers.logging.disable_progress_bar()
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # Saving imports it.
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def learn_tokenizer(texts: Iterable[str], size: int, *, has_tags: bool = False) -> PreTrainedTokenizerFast:
    """Byte-level BPE. One-letter names, digits and line ends stay apart, so they look the same wherever they are.

    So do the tags of tool calls. Merged with their arguments, they would keep an agent from copying what it has read.
    """
    tokenizer = Tokenizer(models.BPE())
    tags = r"(?:</?\w+>)+|" if has_tags else ""
    split = pre_tokenizers.Split(Regex(tags + r"\b\w\b|\n"), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    options: Any = {"special_tokens": [_END, _REPLY], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    settings = {"eos_token": _END, "pad_token": _END, "chat_template": _CHAT_TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)
