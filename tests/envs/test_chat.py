"""Tokenizers and chat templates, as their publishers save them."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from repairgym.common.errors import InputError
from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.chat import Chat
from repairgym.rewards.loading.tokenizer import keeps_code
from repairgym.tasks.replies.thinking import answer_of

CODE = "def f(x):\n    if x:\n        return  1\n"
QUESTION = [{"role": "user", "content": "Fix it."}]
THINKING = (
    "{% for m in messages %}{{ m.role }}:\n{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}<end_of_turn>"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture
def thinker(folder):
    """Its template ends a turn with a token that is not its EOS."""
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=THINKING)
    tokenizer.add_tokens(["<end_of_turn>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_whitespace(folder):
    """DeepSeek-Coder's is saved in this way."""
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizerFast"}))
    assert not keeps_code(AutoTokenizer.from_pretrained(folder))
    chat = Chat(str(folder))
    assert chat.decode(chat.encode(CODE)).text == CODE


def test_a_tokenizer_that_loses_indentation_is_refused(folder):
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace("  ", " ")
    tokenizer.save(path)
    with pytest.raises(InputError, match="does not give indented code back unchanged"):
        Chat(str(folder))


def test_a_demonstration_ends_with_the_templates_end_of_turn_and_sampling_stops_at_either(thinker):
    chat, tokenizer = Chat(thinker), AutoTokenizer.from_pretrained(thinker)
    end_of_turn = tokenizer.convert_tokens_to_ids("<end_of_turn>")
    assert chat.reply_ids(CODE)[-1] == end_of_turn != tokenizer.eos_token_id
    assert {end_of_turn, tokenizer.eos_token_id} <= set(chat.stop_ids)


@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False}])
def test_a_prompt_and_its_demonstration_are_what_the_template_writes(thinker, arguments):
    chat, tokenizer = Chat(thinker, EnvConfig(chat_template_kwargs=arguments)), AutoTokenizer.from_pretrained(thinker)
    chat.check_template_kwargs()
    assert tokenizer.decode(prompt := chat.prompt_ids(QUESTION)).endswith("</think>") == bool(arguments)
    whole = tokenizer.apply_chat_template([*QUESTION, {"role": "assistant", "content": CODE}], tokenize=False)
    assert tokenizer.decode(prompt + chat.reply_ids(CODE)) == whole


def test_a_misspelt_template_argument_is_named(thinker):
    with pytest.raises(InputError, match="has no 'enable_thinkng'; did you mean 'enable_thinking'"):
        Chat(thinker, EnvConfig(chat_template_kwargs={"enable_thinkng": False})).check_template_kwargs()


def test_a_reply_is_known_to_be_cut_off_in_thinking_that_the_template_opened(folder):
    template = "{{ messages[0].content }}{{ '<think>\n' if add_generation_prompt }}"
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=template)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    chat = Chat(str(folder))
    draft, end = chat.encode("```\nx\n```\n"), chat.stop_ids[:1]
    assert answer_of(chat.decode(draft).text) == ""
    assert answer_of(chat.decode(draft + end).text) == "```\nx\n```\n"
    finished = chat.decode(draft + chat.encode("</think>y") + end)
    assert (answer_of(finished.text), finished.token_ends[-1]) == ("y", len(finished.text))
