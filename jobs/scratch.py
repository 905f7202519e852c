"""A small Llama with random weights, and a tokenizer learnt from the training tasks."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from repairgym.jobs.recipe import ScratchModel

_END, _REPLY = "<|end|>", "<|reply|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ {'system': '\\n', 'user': '<|reply|>', 'assistant': '<|end|>'}[message.role] }}"
    "{% endfor %}"
)


def create_model(shape: ScratchModel, texts: Iterable[str], seed: int, folder: Path) -> None:
    tokenizer = learn_tokenizer(texts, shape.vocabulary)
    config = scratch_config(shape, len(tokenizer), tokenizer.eos_token_id)
    torch.manual_seed(seed)
    save_model(LlamaForCausalLM(config), tokenizer, folder)


def scratch_config(shape: ScratchModel, vocabulary: int, end_token: int = 0) -> Any:
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=shape.width,
        intermediate_size=3 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads,
        max_position_embeddings=4096,
        initializer_range=shape.width**-0.5 / 2,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=end_token,
    )


def save_model(network: Any, tokenizer: Any, folder: Path) -> None:
    """From the driver, quietly."""
    transformers.logging.disable_progress_bar()
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # Saving imports it.
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def learn_tokenizer(texts: Iterable[str], size: int) -> PreTrainedTokenizerFast:
    """Byte-level BPE. One-letter names, digits and line ends stay apart, so they look the same wherever they are."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\b\w\b|\n"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_END, _REPLY], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=_CHAT_TEMPLATE
    )
