"""Tool calls are read as they were written, and nothing that a model writes makes reading them fail."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.envs.agents.api_messages import as_api_messages
from repairgym.envs.agents.argument_types import typed_arguments
from repairgym.envs.agents.tool_calls import (
    MAX_CALLS,
    ToolCall,
    answer_with_calls,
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


EDIT = ToolCall("edit", {"path": "a.py", "new": "    b = 1\n"})
XML = write_call(EDIT, "qwen3_xml")
SLIPS = {
    "no opener": "So:\n\n" + XML.removeprefix("<tool_call>\n"),
    "no closer": XML.removesuffix("</tool_call>"),
    "neither": XML.removeprefix("<tool_call>").removesuffix("</tool_call>"),
    "open function": XML.replace("</function>\n", ""),
    "open first parameter": XML.replace("</parameter>\n", "", 1),
    "open parameters": XML.replace("</parameter>\n", ""),
    "open parameters and function": XML.replace("</parameter>\n", "").replace("</function>\n", ""),
    "closed on the line": XML.replace("a.py\n", "a.py"),
    "open on one line": XML.replace("\na.py\n</parameter>\n", "a.py"),
    "spaces": XML.replace("parameter=", "parameter = "),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_qwen3_coders_slips_are_forgiven(slip):
    assert read_calls(SLIPS[slip], "qwen3_xml", PARAMETERS) == [EDIT]
    assert read_calls(f"{SLIPS[slip]}\n{XML}", "qwen3_xml", PARAMETERS) == [EDIT, EDIT]


@pytest.mark.parametrize(
    "value",
    [
        '  <parameter name="a">0</parameter>',
        "<a>\n  </parameter>\n</a>",
        "</function>",
        "'<parameter=path>'",
        "<function=a>",
    ],
)
def test_a_value_may_hold_the_formats_tags(value):
    call = ToolCall("edit", {"path": "a.xml", "old": value, "new": value})
    assert read_calls(write_call(call, "qwen3_xml"), "qwen3_xml", PARAMETERS) == [call]


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (XML.partition(" = 1")[0], "the argument new does not end with </parameter>"),
        (XML.partition("</function>")[0], "not closed with </function>"),
        (XML.replace("=new", "=path"), "the argument path is given twice"),
        (XML.replace("</parameter>\n", "</parameter>\nand\n", 1), "expected the tag of an argument at 'and"),
        (XML.replace("\n</parameter>\n", "</parameter> and\n", 1), "the argument path does not end with"),
    ],
)
def test_a_call_that_is_cut_off_or_unclear_is_not_run(reply, problem):
    [call] = read_calls(reply, "qwen3_xml", PARAMETERS)
    assert problem in call.problem


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, "[4, 9]", [4, 9]),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "boolean"}, "True", True),
        ({"$ref": "#/$defs/Range"}, "{'first': 1}", {"first": 1}),
        ({"type": "number"}, " 2.5", 2.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "true", "true"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({}, "12", "12"),
    ],
)
def test_text_gets_the_type_that_its_tool_declares(schema, text, value):
    whole = {"properties": {"a": schema}, "$defs": {"Range": {"type": "object"}}}
    assert repr(typed_arguments({"a": text}, whole)) == repr({"a": value})


def test_an_api_is_not_sent_a_call_that_was_only_thought_of():
    reply = f"<think>{write_call(ToolCall('submit'), 'hermes')}?</think>{XML}"
    [assistant] = as_api_messages([{"role": "assistant", "content": reply}])
    assert [call["function"]["name"] for call in assistant["tool_calls"]] == ["edit"]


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
