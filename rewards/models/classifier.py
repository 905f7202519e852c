"""Any Hugging Face sequence-classification model as a reward."""

from collections.abc import Sequence

import torch
import transformers

from repairgym.common import InputError, as_input_error
from repairgym.rewards.attempt import Attempt
from repairgym.rewards.loading.tokenizer import load_tokenizer
from repairgym.rewards.loading.transformers_setup import set_up_transformers


class ClassifierReward:
    """Scores a reply with the model's one output, or with the probability of `label` if it has several."""

    def __init__(self, model: str, label: str | None, batch_size: int, device: str) -> None:
        set_up_transformers(on_gpu=device != "cpu")
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        with as_input_error(f"cannot load the reward model {model}", OSError, ValueError):
            self._tokenizer = load_tokenizer(model, padding_side="right")
            network, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                model, dtype=dtype, output_loading_info=True
            )
        if loading["missing_keys"]:
            raise InputError(f"{model} is not a trained classifier: it lacks {min(loading['missing_keys'])}")
        self._network, config = network.to(device).eval(), network.config
        labels = {name: int(index) for index, name in config.id2label.items()}
        if config.num_labels > 1 and label not in labels:
            raise InputError(f"the reward model {model} has several outputs: set `output` to one of {list(labels)}")
        self._label = labels[label] if config.num_labels > 1 else None
        # A decoder finds each text's last token by the padding, so without a padding token texts go one at a time.
        can_pad = config.pad_token_id is not None and config.pad_token_id == self._tokenizer.pad_token_id
        self._batch_size = batch_size if can_pad else 1
        self._max_tokens = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 1 << 20))
        self._tokenizer.truncation_side = "left"  # The reply matters most.

    @torch.inference_mode()
    def __call__(self, attempts: Sequence[Attempt]) -> list[float]:
        texts = [self._text(attempt).encode(errors="replace").decode() for attempt in attempts]
        scores: list[float] = []
        for start in range(0, len(texts), self._batch_size):
            inputs = self._tokenizer(
                texts[start : start + self._batch_size],
                add_special_tokens=not self._tokenizer.chat_template,
                padding=self._batch_size > 1,
                truncation=True,
                max_length=self._max_tokens,
                return_tensors="pt",
            )
            logits = self._network(**inputs.to(self._network.device)).logits.float()
            scores += (logits[:, 0] if self._label is None else logits.softmax(-1)[:, self._label]).tolist()
        return scores

    def _text(self, attempt: Attempt) -> str:
        question = "\n\n".join([attempt.task.description, *attempt.task.shown.values()]).strip()
        if not self._tokenizer.chat_template:
            return f"{question}\n\n{attempt.text}"
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": attempt.text}]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
