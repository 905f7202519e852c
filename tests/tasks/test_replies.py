"""Replies as today's models write them, and replies that are meant to hurt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.rewards.attempt import Attempt
from repairgym.rewards.spans.placement import span_extents
from repairgym.tasks.patches.diffs import parse_diff
from repairgym.tasks.patches.patch import PatchError
from repairgym.tasks.replies.reply import code_blocks, read_reply, reasoning_of, write_reply
from support import asserts_task

BUGGY = "def top(items):\n    if items:\n        return min(items)\n    return None\n"
FIXED = BUGGY.replace("min", "max")
FILES = {"main.py": BUGGY}
WRONG = BUGGY.replace("min", "sum")
ENVELOPE = "*** Begin Patch\n*** Update File: main.py\n@@ def top(items):\n-        return min(items)\n"
ENVELOPE += "+        return max(items)\n*** End Patch"


def written(code, reply_format):
    return write_reply(FILES, {"main.py": code}, reply_format, name_files=False)


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


def credited(text):
    attempt = Attempt(asserts_task(BUGGY), text, read_reply(text, FILES, lenient=True))
    return [(start, text[start:end]) for span in span_extents(attempt) for start, end in span]


THOUGHTS = ["<think>\n{}\n</think>\n", "{}\n</think>\n\n", "\n[THINK]{}\nSo.[/THINK]", "<thinking>{}\n</thinking>"]
THOUGHTS += ["<|channel|>analysis<|message|>{}\nassistant<|channel|>final<|message|>"]
THOUGHTS += ["<|channel>thought\n{}\n<channel|>", "{}\n<channel|>", "<seed:think>{}\n</seed:think>"]


@pytest.mark.parametrize("thought", THOUGHTS)
@pytest.mark.parametrize("draft", ["whole", "edits", "diff"])
@pytest.mark.parametrize("answer", ["whole", "edits", "diff"])
def test_thinking_is_never_the_answer_and_gets_no_credit(thought, draft, answer):
    thinking = thought.format(f"Perhaps\n{written(WRONG, draft)}\nor\n{written(FIXED, draft)}")
    reply = read_reply(text := f"{thinking}It takes the least.\n{written(FIXED, answer)}", FILES)
    assert (reply.format, reply.patch.apply(FILES)) == (answer, {"main.py": FIXED})
    assert reasoning_of(text, FILES) == "It takes the least."
    assert min(start for start, _ in credited(text)) > len(thinking)
    assert "max(items)" in credited(text)[-1][1]


def test_a_reply_cut_off_in_its_thinking_has_no_answer():
    reply = read_reply(text := f"<think>\n{written(FIXED, 'whole')}\nBut wait", FILES)
    assert (reply.form, code_blocks(text)) == ("missing", [])
    assert "inside its thinking" in reply.patch.problem


@pytest.mark.parametrize("reply_format", ["whole", "edits", "diff"])
def test_a_closing_tag_in_the_code_is_code(reply_format):
    code = FIXED + 'END = """\n</think>\n"""\n'
    text = f"The tag `</think>` was missing.\n{written(code, reply_format)}"
    assert read_reply(text, FILES).patch.apply(FILES) == {"main.py": code}


def test_a_closing_tag_in_a_bare_diff_or_a_nested_block_is_code():
    bare = "--- a/a.md\n+++ b/a.md\n@@ -1 +1,2 @@\n one\n+</think>\n"
    nested = "````\none\n```\n</think>\n```\n````"
    assert read_reply(bare, {"a.md": "one\n"}).patch.apply({"a.md": "one\n"}) == {"a.md": "one\n</think>\n"}
    assert read_reply(nested, {"a.md": "one\n"}).patch.apply({}) == {"a.md": "one\n```\n</think>\n```\n"}


@pytest.mark.parametrize(
    ("buggy", "fixed", "example"),
    [
        ("x = 2", "x = 3", "print(x)"),
        ("x = 2", "x: int = 3", "from main import x\ny = x + 1\nprint(x, y, sep=', ')"),
        ("x = 3\nx = 4", "x = 3", "assert x == 3"),
        ("a, b = 1, 1", "a, b = 1, 2", "print(f'The sum is {a + b}')"),
        ("const limit = 2;", "const limit = 3;", "console.log(limit);"),
        ("f = lambda n: n", "f = abs", "print(f(-1), f(1))"),
        ("print(1 - 2)", "print(1 + 2)", "$ python3 main.py\n3"),
    ],
)
@pytest.mark.parametrize("label", ["", "With this fix:"])
def test_a_short_answer_is_not_displaced_by_a_longer_example(buggy, fixed, example, label):
    files, text = {"main.py": f"{buggy}\n"}, f"The result:\n```\n{fixed}\n```\n{label}\n```\n{example}\n```"
    for reply in (text, f"It was:\n```\n{buggy}\n```\n{text}"):
        assert read_reply(reply, files).patch.apply(files) == {"main.py": f"{fixed}\n"}


def test_a_later_answer_still_replaces_an_earlier_one():
    files = {"main.py": "x = 2\n"}
    assert read_reply("```\nx = 4\n```\nNo, rather\n```\nx = 3\n```", files).patch.apply(files) == {
        "main.py": "x = 3\n"
    }


@pytest.mark.parametrize(
    "rest",
    [
        "```python\n" + "print(top([1, 2, 3]))  # 3\n" * 9 + "```",
        "Output:\n```\n" + "3\n" * 90 + "```",
        "```text\n" + FIXED + "is what it now says\n```",
        f"It used to be:\n```python\n{BUGGY}```",
        f"Example usage:\n\n```python\n{FIXED}print(top([1]))\n```",
    ],
)
def test_what_follows_the_answer_is_not_taken_for_it(rest):
    assert read_reply(f"```python\n{FIXED}```\n{rest}", FILES).patch.apply(FILES) == {"main.py": FIXED}


@pytest.mark.parametrize("reply_format", ["whole", "edits", "diff"])
@pytest.mark.parametrize("indent", ["  ", "    ", "\t"])
def test_a_block_may_be_indented_as_in_a_list(reply_format, indent):
    block = written(FIXED, reply_format)
    block = f"```\n{block}\n```" if reply_format == "edits" else block
    text = "1. Do this:\n\n" + "".join(f"{indent}{line}\n" for line in block.splitlines())
    reply = read_reply(text, FILES)
    assert (reply.form, reply.patch.apply(FILES)) == ("valid", {"main.py": FIXED})
    assert "max(items)" in credited(text)[-1][1]


@pytest.mark.parametrize("indent", ["", "  ", " " * 9])
def test_an_edit_whose_indentation_is_uniformly_off_is_recoverable(indent):
    old, new = (f"{indent}if items:\n{indent}    return {name}(items)" for name in ("min", "max"))
    reply = read_reply(text := edit(old, new), FILES, lenient=True)
    assert (reply.form, reply.patch.apply(FILES)) == ("recoverable", {"main.py": FIXED})
    assert "its indentation is off" in read_reply(text, FILES).patch.problem
    assert [line.split("(")[0].strip() for _, line in credited(text)] == ["return min", "return max"]


def test_an_edit_whose_lines_are_off_by_different_amounts_does_not_apply():
    with pytest.raises(PatchError, match="does not match"):
        read_reply(edit("if items:\nreturn min(items)", "pass"), FILES, lenient=True).patch.apply(FILES)


def test_a_second_divider_is_refused_unless_the_file_has_such_lines():
    assert "2 lines of =======" in read_reply(edit("    return None", "    return 0\n======="), FILES).patch.problem
    page = {"a.rst": "Titel\n=======\ntext\n"}
    assert read_reply(edit("Titel\n=======", "Title\n======="), page).patch.apply(page) == {
        "a.rst": "Title\n=======\ntext\n"
    }


def test_begin_patch_is_read_as_a_diff():
    reply = read_reply(text := f"Here:\n```\n{ENVELOPE}\n```", FILES)
    assert (reply.format, reply.form, reply.patch.apply(FILES)) == ("diff", "valid", {"main.py": FIXED})
    assert "max(items)" in credited(text)[-1][1]
    assert "no line *** End Patch" in read_reply(ENVELOPE[:-5], FILES).patch.problem


def test_begin_patch_adds_deletes_moves_and_finds_a_change_by_its_anchor():
    files = {"a.py": "def f():\n    x\ndef g():\n    x\n    y\n    x\n", "old.py": "gone\n"}
    text = "*** Begin Patch\n*** Add File: new.py\n+n\n*** Delete File: old.py\n*** Update File: a.py\n"
    text += "*** Move to: b.py\n@@ def g():\n-    x\n+    p\n@@\n-    x\n+    q\n*** End of File\n*** End Patch\n"
    moved = "def f():\n    x\ndef g():\n    p\n    y\n    q\n"
    assert read_reply(text, files).patch.apply(files) == {"new.py": "n\n", "old.py": None, "a.py": None, "b.py": moved}


@pytest.mark.parametrize(
    "binary",
    [
        "diff --git a/x.db b/x.db\nnew file mode 100644\nindex 0..1\nBinary files /dev/null and b/x.db differ\n",
        "diff --git a/x.db b/x.db\nindex 0..1 100644\nGIT binary patch\ndelta 3\nKcmZQzWC8#H2LJ>B\n\nliteral 0\n\n",
        "Binary files a/x.db and b/x.db differ\n",
    ],
)
def test_a_stray_binary_file_is_left_out(binary):
    diff = "diff --git a/main.py b/main.py\n" + written(FIXED, "diff").strip("`").removeprefix("diff\n")
    for patch in map(parse_diff, (binary + diff, diff + binary)):
        assert (patch.apply(FILES), patch.notes) == ({"main.py": FIXED}, ("binary files were left out: x.db",))
    with pytest.raises(PatchError, match="does not hold this binary file whole"):
        parse_diff(binary)


@pytest.mark.parametrize("header", ["-1,{0} +1,1", "-{0},1 +1,1", "-1 +{0}"])
def test_a_huge_number_is_a_patch_error(header):
    with pytest.raises(PatchError, match="too large"):
        parse_diff(f"--- a/f\n+++ b/f\n@@ {header.format('9' * 4400)} @@\n-a\n+b\n")


def test_the_work_of_one_patch_is_bounded():
    files = {"f": "".join(f"{number}\n" for number in range(100_000))}
    hunks = "".join(f"@@ -{number + 2} +{number + 2} @@\n-{number}\n+x\n" for number in range(1000))
    with pytest.raises(PatchError, match="too many changes for files of this size"):
        parse_diff(f"--- a/f\n+++ b/f\n{hunks}").apply(files)


FRAGMENTS = [*ENVELOPE.splitlines(), *edit("    return None", "").splitlines(), "<think>", "</think>", "  ```", "```"]
FRAGMENTS += ["*** Add File: a", "*** Move to: ..", "Binary files a and b differ", "GIT binary patch", "@@", "--- a"]
FRAGMENTS += ["diff --git a/x b/x", "+++ b/main.py", "@@ -1 +1 @@", "return None", "\\ No newline at end of file"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("\n".join))
def test_any_reply_is_read_and_placed_without_a_crash(text):
    assert all(text[start:].startswith(line) for start, line in credited(text))
    try:
        assert ".." not in read_reply(text, FILES, lenient=True).patch.apply(FILES)
    except PatchError as error:
        assert str(error)
