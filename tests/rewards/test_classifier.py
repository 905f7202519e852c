import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from repairgym.common.errors import InputError
from repairgym.rewards.attempt import Attempt
from repairgym.rewards.registry import ModelReward
from repairgym.tasks.replies.reply import read_reply
from support import asserts_task

ATTEMPTS = [Attempt(asserts_task("x = 1"), text, read_reply(text, [])) for text in ("a", "return b + 2" * 9, "")]


def save_classifier(tiny_model, folder, num_labels):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=num_labels, pad_token_id=0)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    return str(folder)


def test_batched_scores_equal_single_ones(tiny_model, tmp_path):
    model = save_classifier(tiny_model, tmp_path, 1)
    batched, single = (ModelReward(model=model, batch_size=size).make()(ATTEMPTS) for size in (8, 1))
    assert batched == pytest.approx(single, abs=1e-5)
    assert len(set(batched)) == 3


def test_a_model_with_several_outputs_needs_one_chosen(tiny_model, tmp_path):
    model = save_classifier(tiny_model, tmp_path, 2)
    with pytest.raises(InputError, match="LABEL_1"):
        ModelReward(model=model).make()
    no, yes = (ModelReward(model=model, output=f"LABEL_{n}").make()(ATTEMPTS) for n in (0, 1))
    assert [a + b for a, b in zip(no, yes, strict=True)] == pytest.approx([1, 1, 1])


def test_a_model_whose_head_was_not_saved_is_refused(tiny_model):
    with pytest.raises(InputError, match="not a trained classifier"):
        ModelReward(model=tiny_model).make()
