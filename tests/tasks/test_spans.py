from itertools import groupby

from hypothesis import assume, given
from hypothesis import strategies as st

from repairgym.common.rows import read_rows
from repairgym.tasks.analysis.functions import find_functions
from repairgym.tasks.patches.diffs import parse_diff, read_diff
from repairgym.tasks.patches.spans import find_spans, undo_spans
from repairgym.tasks.replies.reply import read_reply, write_reply

texts = st.lists(st.sampled_from(["a", "b", "c", "", "  d", "é"]), min_size=1, max_size=10).map(
    lambda rows: "".join(f"{row}\n" for row in rows)
)


@given(texts, texts, st.sampled_from(["diff", "edits", "whole"]))
def test_spans_stand_where_they_say_and_undoing_them_all_gives_the_bug_back(before, after, reply_format):
    assume(before != after)
    files = {"f": before}
    patch = read_reply(write_reply(files, {"f": after}, reply_format), files).patch
    spans = find_spans(patch, files)
    for span in spans:
        assert tuple(after.split("\n")[span.line - 1 :][: len(span.added)]) == span.added
    assert undo_spans(patch, files, spans, range(len(spans))).apply(files) == files


def test_a_span_is_a_maximal_run_and_reads_with_its_place_and_context():
    files = {"f.py": "a\nb\nc\nd\ne\nf\ng\n"}
    patch = parse_diff("--- a/f.py\n+++ b/f.py\n@@ -1,5 +1,5 @@\n-a\n+A\n-b\n+B\n+B2\n c\n-d\n e\n")
    first, second = find_spans(patch, files)
    assert (first.line, first.removed, first.added) == (1, ("a", "b"), ("A", "B", "B2"))
    assert str(second) == "f.py:5\n B\n B2\n c\n-d\n e\n f\n g"
    assert undo_spans(patch, files, [first, second], [0]).apply(files) == {"f.py": "a\nb\nc\ne\nf\ng\n"}


def marked_runs(diff):
    """Each run's path, new line number, and removed and added lines, read from the text without the parser."""
    lines = [line for line in diff.replace("\r", "").split("\n") if not line.startswith("\\")]
    for at, line in enumerate(lines):
        if line.startswith("+++ ") and lines[at - 1].startswith("--- ") and lines[at + 1].startswith("@@ "):
            path = (lines[at - 1] if "/dev/null" in line else line)[6:].rstrip("\t")
        if line.startswith("@@ "):
            start, _, count = line.split()[2][1:].partition(",")
            left = {"+": int(count or 1), "-": int(line.split()[1].partition(",")[2] or 1)}
            number, body = int(start) + (count == "0"), []
            while any(left.values()):
                body.append(row := lines[at + 1 + len(body)] or " ")
                left = {sign: each - (row[0] in (" ", sign)) for sign, each in left.items()}
            for is_context, rows in groupby(body, key=lambda row: row[0] == " "):
                run = list(rows)
                removed, added = (tuple(row[1:] for row in run if row[0] == sign) for sign in "-+")
                if not is_context:
                    yield path, number, removed, added
                number += len(run) if is_context else len(added)


def test_spans_agree_with_real_diffs(data):
    diffs = [row.fields["patch"] for row in read_rows(data / "swe-bench/verified.parquet")]
    diffs += [row.fields["model_patch"] or "" for row in read_rows(data / "swe-bench/lite_predictions_aider.jsonl.gz")]
    num_spans = 0
    for diff in diffs:
        spans = [(span.path, span.line, span.removed, span.added) for span in find_spans(read_diff(diff), {})]
        assert spans == list(marked_runs(diff))
        num_spans += len(spans)
    assert num_spans > 2000


def test_functions_are_found_past_braces_in_strings_and_comments():
    java = 'class A {\n  int f(int n)\n  {\n    if (n > 0) { g("}"); } // }\n  }\n  void g(String s) throws E {}\n}\n'
    assert [(f.name, f.lines) for f in find_functions(java, "java")] == [("f", range(2, 6)), ("g", range(6, 7))]
    assert find_functions("def f(:", "python") == []
