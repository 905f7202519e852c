"""Real chat templates are joined as they would write an episode, or refused."""

import json
import pickle

import pytest
from template_cases import CALL, NAMES, QUESTION, faults_of, save_shipped, save_tokenizer, spell
from trl.chat_template_utils import llama3_template, qwen3_5_template

from repairgym.common import InputError
from repairgym.envs import Chat, EnvConfig, Turn
from repairgym.envs.agents.tool_calls import ToolCall, split_native, write_call
from repairgym.tasks import answer_of

TEXT, NATIVE = EnvConfig(agent={}), EnvConfig(agent={"tool_format": "hermes"})
FOR_IMAGES = {"idefics2", "idefics3", "llava_next", "smolvlm"}
WITH_CALLS = ("qwen2_5", "qwen3", "nemotron", "gptoss")
PLAIN = (
    "{{ tools | tojson if tools }}{% for m in messages %}MESSAGE{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
)
MESSAGE = "<|turn|>{{ m.content }}<|stop|>"


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """It is pickled, as it is for a worker."""
    folder = save_shipped(tmp_path_factory.mktemp("gpt_oss"), "gptoss", special=["<|constrain|>"])
    return pickle.loads(pickle.dumps(Chat(folder, NATIVE)))


def after(chat, sampled, *new, stop_reason="stop"):
    """The text of a sampled turn, and what the model is shown next."""
    ids = chat.encode(sampled)
    text = chat.decode(ids).text
    messages = [*QUESTION, {"role": "assistant", "content": text}, *({"role": r, "content": c} for r, c in new)]
    return text, spell(chat, chat.observation_ids(messages, [Turn(text, stop_reason, (), ids)]))


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_each_of_trls_templates_is_joined_exactly_or_refused(tmp_path, name):
    folder = save_shipped(tmp_path, name)
    if name in FOR_IMAGES:
        with pytest.raises(InputError, match="leaves out the text of a message"):
            Chat(folder, TEXT)
        return
    assert faults_of(Chat(folder, TEXT)) == set()
    try:
        chat = Chat(folder, NATIVE)
    except InputError as error:
        assert "tool_format to `text`" in str(error) and ("qwen2_5_vl" in name or not name.startswith(WITH_CALLS))
    else:
        assert faults_of(chat) == set()


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("{{ m.role }}: {{ m.content }}\n", "ends a reply with no token of its own"),
        ("{{ loop.index }}" + MESSAGE, "frames a message by its place"),
        ("{% if m.role == 'user' %}" + MESSAGE + "{% endif %}", "leaves out earlier replies"),
        ("{% if m.role != 'tool' %}" + MESSAGE + "{% endif %}", "leaves out the results of tools"),
        (MESSAGE + "{{ m.tool_calls[0].function.arguments if m.tool_calls }}", "has no `response_template`"),
        (MESSAGE + "{{ '' + m.tool_calls[0].function.arguments if m.tool_calls }}", "cannot write a tool call"),
    ],
)
def test_a_refusal_names_its_cause_and_spares_episodes_of_one_turn(tmp_path, message, cause):
    folder = save_tokenizer(tmp_path, PLAIN.replace("MESSAGE", message))
    with pytest.raises(InputError, match=cause):
        Chat(folder, NATIVE)
    assert "Mend it." in Chat(folder).prompt_text(QUESTION)


def test_a_template_that_moves_the_system_prompt_is_refused_with_one(tmp_path):
    """Some of Mistral's put it before the last message."""
    system = "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    template = PLAIN.replace("MESSAGE", system + "{% if m.role != 'system' %}" + MESSAGE + "{% endif %}")
    folder = save_tokenizer(tmp_path, template)
    assert faults_of(Chat(folder, TEXT)) == set()
    with pytest.raises(InputError, match="rewrites the first prompt in later turns"):
        Chat(folder, EnvConfig(agent={}, system_prompt="Be brief."))


def test_results_that_are_shown_only_after_a_call_reach_the_policy(tmp_path):
    message = "{% if m.role != 'tool' or loop.previtem.tool_calls %}" + MESSAGE + "{% endif %}"
    chat = Chat(save_tokenizer(tmp_path, PLAIN.replace("MESSAGE", message), special=["<tool_call>"]), NATIVE)
    calls = write_call(CALL, "hermes") * 2
    assert after(chat, f"{calls}<|stop|>", ("tool", "A"), ("tool", "B")) == (calls, "<|turn|>A\n\nB<|stop|><|turn|>")


@pytest.mark.parametrize(
    ("name", "reply", "written"),
    [
        ("nemotron_3_nano", "A", "</think>A<|im_end|>"),
        ("nemotron_3_nano", "```\n</think>\n```", "</think>```\n</think>\n```<|im_end|>"),
        ("qwen3_6", "<think>\nHm.\n</think>\n\nA", "Hm.\n</think>\n\nA<|im_end|>"),
        ("qwen3", "<think>\nHm.\n</think>\n\nA", "<think>\nHm.\n</think>\n\nA<|im_end|>"),
        ("qwen3", "A", "<think>\n\n</think>\n\nA<|im_end|>"),
    ],
)
def test_a_demonstration_opens_and_closes_its_thinking_once(tmp_path, name, reply, written):
    chat = Chat(save_shipped(tmp_path, name))
    assert spell(chat, chat.reply_ids(reply)) == written


def test_a_header_that_ends_a_turn_is_written_once(tmp_path):
    chat = Chat(save_shipped(tmp_path, "glm4_7"), TEXT)
    assert after(chat, "</think>A<|user|>", ("user", "B"))[1] == "B<|assistant|><think>"
    assert after(chat, "</think>A<eos>", ("user", "B"))[1] == "<|user|>B<|assistant|><think>"


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
RESULT = '<|start|>functions.view to=assistant<|channel|>commentary<|message|>"A"<|end|><|start|>assistant'


@pytest.mark.parametrize(
    "header",
    [" to=functions.view<|channel|>commentary json", "<|channel|>commentary to=functions.view <|constrain|>json"],
)
def test_gpt_oss_calls_a_tool_and_hears_from_it(gpt_oss, header):
    text, shown = after(gpt_oss, THOUGHT + header + '<|message|>{"path": "PATH"}<|call|>', ("tool", "A"))
    assert (split_native(text), shown) == (("<think>Hm.</think>", [CALL]), RESULT)
    again = gpt_oss.decode(gpt_oss.reply_ids(text))
    assert (again.text, again.token_ends[-1]) == (text, len(text))


def test_gpt_oss_ends_an_answer_once_and_a_cut_off_turn_is_closed(gpt_oss):
    reply, following = (
        f"{THOUGHT}<|channel|>final<|message|>A<|return|>",
        "<|start|>user<|message|>B<|end|><|start|>assistant",
    )
    text, shown = after(gpt_oss, reply, ("user", "B"))
    assert (answer_of(text), shown, spell(gpt_oss, gpt_oss.reply_ids(text))) == ("A", following, reply)
    assert after(gpt_oss, THOUGHT, ("user", "B"), stop_reason="length")[1] == f"<|end|>{following}"


def test_gpt_oss_is_told_of_a_call_that_cannot_be_read(gpt_oss):
    text, shown = after(gpt_oss, THOUGHT + " to=functions.view<|message|>{oops<|call|>", ("tool", "A"))
    [call] = split_native(text)[1]
    assert ("not valid JSON" in call.problem, shown) == (True, RESULT.replace("view", "unknown"))


def test_a_demonstration_never_loses_a_call(gpt_oss):
    with pytest.raises(InputError, match="cannot write a demonstration's 2 calls in one reply"):
        gpt_oss.reply_ids(write_call(CALL, "hermes") * 2)


def test_a_tokenizers_own_parser_reads_its_calls(tmp_path):
    chat = Chat(save_shipped(tmp_path, "llama3_1", response_template=llama3_template), NATIVE)
    text, _ = after(chat, '{"name": "view", "parameters": {"path": "PATH"}}<|eot_id|>', ("tool", "A"))
    assert (split_native(text)[1], faults_of(chat)) == ([CALL], set())


def test_transformers_parser_for_the_architecture_reads_its_calls(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4"}))
    chat = Chat(save_shipped(tmp_path, "gemma4"), NATIVE)
    text, shown = after(chat, '<|tool_call>call:view{path:<|"|>PATH<|"|>}<tool_call|><|tool_response>', ("tool", "A"))
    assert (split_native(text)[1], shown) == ([CALL], 'response:view{value:<|"|>A<|"|>}<tool_response|>')


def test_a_parser_that_changes_code_is_not_used(tmp_path):
    """This one strips the whitespace around a value."""
    chat = Chat(save_shipped(tmp_path, "qwen3_coder", response_template=qwen3_5_template), NATIVE)
    edit = ToolCall("edit", {"new": "    a = 1"})
    assert split_native(after(chat, write_call(edit, "qwen3_xml") + "<|im_end|>", ("tool", "A"))[0])[1] == [edit]
    with pytest.raises(InputError, match="does not read back unchanged"):
        Chat(save_shipped(tmp_path, "llama3_1", response_template=qwen3_5_template), NATIVE)
