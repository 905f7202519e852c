"""Tool calls are read as they were written, and nothing that a model writes makes reading them fail."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.envs.agents.tool_calls import (
    MAX_CALLS,
    ToolCall,
    answer_with_calls,
    as_api_messages,
    read_calls,
    write_call,
)

PARAMETERS = {"edit": ["path", "old", "new"], "shell": ["command"], "submit": []}
FORMATS = st.sampled_from(["text", "hermes", "qwen3_xml"])
VALUES = st.text(' \n\t"\\{}<>/aé', min_size=1).filter(str.strip)
CALLS = st.one_of(
    st.builds(ToolCall, st.just(name), st.fixed_dictionaries(dict.fromkeys(names, VALUES)))
    for name, names in PARAMETERS.items()
)
PIECES = ["<tool_call>", "</tool_call>", "<function=edit>", "</function>", "<parameter=old>", "</parameter>", "<edit>"]
PIECES += ["</edit>", "<old>", "</old>", "<submit/>", '{"name": "edit"', ', "arguments": ', '"{"', "[", "{", "}", "1"]


@given(st.lists(CALLS, max_size=3), FORMATS)
def test_calls_are_read_as_they_were_written(calls, tool_format):
    text = "I will look.\n" + "\n".join(write_call(call, tool_format) for call in calls)
    assert read_calls(text, tool_format, PARAMETERS) == calls


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), FORMATS)
def test_any_text_gives_calls_or_their_problems(text, tool_format):
    for call in read_calls(text, tool_format, PARAMETERS):
        assert isinstance(call.name, str) and isinstance(call.arguments, dict)


@pytest.mark.parametrize("piece", ["<edit>", "<edit></edit>", "<tool_call>[", "<tool_call><function=a><parameter=b>"])
def test_a_reply_of_endless_calls_is_cut_short(piece):
    for tool_format in ("text", "hermes"):
        assert len(read_calls(piece * 100_000, tool_format, PARAMETERS)) <= MAX_CALLS


@pytest.mark.parametrize("tool_format", ["text", "hermes", "qwen3_xml"])
@pytest.mark.parametrize("thinking", ["", "<think>{}</think>", "{} or <shell> or <tool_call>?</think>"])
def test_a_call_may_write_the_tag_that_ends_thinking(tool_format, thinking):
    calls = [ToolCall("edit", {"path": "a.md", "new": "It ends at\n</think>\nand so on."}), ToolCall("submit")]
    draft = write_call(ToolCall("shell", {"command": "rm a.md"}), tool_format)
    reply = thinking.format(draft) + "\n".join(write_call(call, tool_format) for call in calls)
    assert read_calls(answer_with_calls(reply, tool_format, PARAMETERS), tool_format, PARAMETERS) == calls


def test_json_may_hold_the_closing_tag_and_arguments_as_a_string():
    text = r'<tool_call>{"name": "shell", "arguments": "{\"command\": \"echo </tool_call>\"}"}</tool_call>'
    assert read_calls(text, "hermes", {}) == [ToolCall("shell", {"command": "echo </tool_call>"})]


def test_an_api_is_sent_a_result_for_each_call_even_an_unreadable_one():
    reply = "Look.\n" + write_call(ToolCall("shell", {"command": "ls"}), "hermes") + "<tool_call>{oops"
    results = [{"role": "tool", "content": text} for text in ("a.py", "Error")]
    assistant, *answers = as_api_messages([{"role": "assistant", "content": reply}, *results])
    assert assistant["content"] == "Look."
    assert [call["id"] for call in assistant["tool_calls"]] == [answer["tool_call_id"] for answer in answers]
    assert assistant["tool_calls"][0]["function"] == {"name": "shell", "arguments": '{"command": "ls"}'}
