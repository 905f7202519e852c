"""Loads a tokenizer that keeps the whitespace of code."""

import contextlib
from typing import Any

_CODE = "def f(x):\n    if x :\n\t\treturn  'a' , x\n\n        pass \n"


def load_tokenizer(model: str, **options: Any) -> Any:
    """Loads a model's tokenizer, from its tokenizer.json as it stands if the usual way would lose whitespace.

    transformers rebuilds some tokenizers from the class that their folder names, and silently breaks DeepSeek-Coder's.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tokenizer = AutoTokenizer.from_pretrained(model, **options)
    if not keeps_code(tokenizer):
        with contextlib.suppress(OSError, ValueError):
            as_saved = PreTrainedTokenizerFast.from_pretrained(model, **options)
            if keeps_code(as_saved):
                return as_saved
    return tokenizer


def keeps_code(tokenizer: Any) -> bool:
    """Whether indented code comes back unchanged from its tokens."""
    token_ids = tokenizer.encode(_CODE, add_special_tokens=False)
    return bool(tokenizer.decode(token_ids, clean_up_tokenization_spaces=False) == _CODE)
