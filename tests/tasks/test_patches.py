import subprocess

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from repairgym.tasks.patches.diffs import NO_NEWLINE, parse_diff, reverse_diff, write_diff
from repairgym.tasks.patches.patch import PatchError
from repairgym.tasks.replies.reply import read_reply, write_reply

lines = st.lists(st.sampled_from(["a", "b", "", "  c", "-- d", "++ e", "é\f", "```", "\\ x"]), max_size=8)
texts = lines.map(lambda rows: "".join(f"{row}\n" for row in rows))
FILES = {"main.py": "a = 1\nb = 2\nc = 3\n"}
FIXED = {"main.py": "a = 1\nb = 5\nc = 3\n"}
DIFF = "--- a/main.py\n+++ b/main.py\n@@ -1,3 +1,3 @@\n a = 1\n-b = 2\n+b = 5\n c = 3\n"


@given(texts, texts, st.booleans(), st.booleans(), st.integers(1, 3))
def test_a_written_diff_applies(before, after, cut_before, cut_after, context):
    files, changes = {"f": before[: -1 if cut_before else None]}, {"f": after[: -1 if cut_after else None]}
    assume(files != changes)
    assert parse_diff(write_diff(files, changes, context)).apply(files) == changes


@given(texts, texts, st.sampled_from(["diff", "edits", "whole"]))
def test_a_written_reply_reads_back(before, after, reply_format):
    assume(before and before != after and "-- d" not in before + after)
    files, changes = {"a.py": before, "b.py": "x\n"}, {"a.py": after}
    reply = read_reply(write_reply(files, changes, reply_format), files)
    assert (reply.format, reply.form, reply.patch.apply(files)) == (reply_format, "valid", changes)


FRAGMENTS = [*DIFF.splitlines(), "<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE", "```", "@@", "diff --git a/x b/y", ""]
FRAGMENTS += ["--- /dev/null", "+++ /dev/null", "\\ No newline at end of file", "new file mode 100644", "../x.py"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("\n".join), st.booleans())
def test_any_reply_gives_changes_or_a_patch_error(text, mend):
    patch = read_reply(text, FILES, lenient=mend).patch
    try:
        assert all(not path.startswith(("/", "..")) for path in patch.apply(FILES))
    except PatchError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (DIFF, "valid"),
        (f"The value is wrong.\n```diff\n{DIFF}```\n- and that is all", "valid"),
        (DIFF.replace("-1,3 +1,3", "-40,3 +40,3"), "valid"),
        (DIFF.replace("-1,3 +1,3", "-1,9 +1,9"), "recoverable"),
        (DIFF.replace("-1,3 +1,3", "-1,1 +1,1"), "recoverable"),
        ("@@ ... @@\n-b = 2\n+b = 5\n", "recoverable"),
        ("<<<<<<< SEARCH\nb = 2\n=======\nb = 5\n>>>>>>> REPLACE", "valid"),
        ("Was:\n```\na = 1\nb = 2\nc = 3\n```\nNow:\n```python\na = 1\nb = 5\nc = 3\n```\n```\nb\n```", "valid"),
    ],
)
def test_forms_of_one_repair(text, form):
    reply = read_reply(text, FILES, lenient=True)
    assert (reply.form, reply.patch.apply(FILES)) == (form, FIXED)
    assert (read_reply(text, FILES).patch.problem is None) == (form == "valid")


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ("--- a/main.py\n+++ b/main.py\n", "malformed"),
        ("<<<<<<< SEARCH\nb = 2\n=======\nb = 5", "malformed"),
        ("```python\na = 1", "malformed"),
        ("b should be 5", "missing"),
    ],
)
def test_replies_without_a_usable_patch(text, form):
    reply = read_reply(text, FILES, lenient=True)
    assert reply.form == form
    with pytest.raises(PatchError):
        reply.patch.apply(FILES)


def test_a_marker_of_no_newline_that_follows_no_line_is_passed_over():
    diff = f"--- a/main.py\n+++ b/main.py\n@@ -2 +2 @@\n{NO_NEWLINE}-b = 2\n+b = 5\n"
    assert parse_diff(diff).apply(FILES) == FIXED
    assert parse_diff(reverse_diff(diff)).apply(FIXED) == FILES


def test_an_ambiguous_search_is_refused():
    with pytest.raises(PatchError, match="matches 2 places"):
        read_reply("<<<<<<< SEARCH\nx\n=======\ny\n>>>>>>> REPLACE", ["f"]).patch.apply({"f": "x\nx\n"})


def test_line_ends_of_diff_and_file_need_not_agree():
    assert parse_diff(DIFF.replace("\n", "\r\n").rstrip()).apply(FILES) == FIXED
    windows = {"main.py": FILES["main.py"].replace("\n", "\r\n")}
    assert parse_diff(DIFF).apply(windows) == {"main.py": FIXED["main.py"].replace("\n", "\r\n")}


@pytest.mark.parametrize("after", ["a = 1\nb = 5\nc = 3\n", "a = 1\nb = 2\nc = 3\nd\n", "z\na = 1\nb = 2\nc = 3\n"])
def test_a_diff_that_is_already_applied_is_refused(after):
    with pytest.raises(PatchError):
        parse_diff(write_diff(FILES, {"main.py": after})).apply({"main.py": after})


@pytest.mark.parametrize("command", [["git", "apply"], ["patch", "-p1", "--batch"]])
def test_other_tools_apply_a_written_diff_of_a_name_with_spaces(tmp_path, command):
    files, changes = {"my file.py": "a\n"}, {"my file.py": "b\n", "new file.py": "c\n"}
    (tmp_path / "my file.py").write_text("a\n")
    diff = write_diff(files, changes)
    subprocess.run(command, input=diff, text=True, cwd=tmp_path, check=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == parse_diff(diff).apply(files) == changes


def test_gits_own_diff_of_new_deleted_renamed_and_oddly_named_files(tmp_path):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path, text=True)

    before = {"gone.py": "x\n", "old.py": "1\n2\n3\n4\n5\n", "same.py": "kept\n", "a b.py": "p\n", "é.py": "q"}
    changes = {"gone.py": None, "old.py": None, "new.py": "1\n2\n3\n4\n6\n", "same.py": None, "moved.py": "kept\n"}
    changes |= {"a b.py": "r\n", "é.py": "s", "empty.py": "", "added.py": "n\n"}
    git("init", "-q")
    for path, text in before.items():
        (tmp_path / path).write_text(text)
    git("add", "-A")
    tree = git("write-tree").strip()
    for path, text in changes.items():
        (tmp_path / path).unlink() if text is None else (tmp_path / path).write_text(text)
    git("add", "-A")
    assert parse_diff(git("diff", "--cached", "-M", tree)).apply(before) == changes
