"""Small files that expand to a great deal."""

import gzip
import json

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repairgym.common import rows
from repairgym.common.errors import InputError
from repairgym.common.yaml_text import parse_yaml
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.tasks import tables
from repairgym.tasks.diffs import read_diff
from repairgym.tasks.patch import Patch
from repairgym.tasks.spans import find_spans

VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(max_size=9), st.lists, max_leaves=4)


@settings(max_examples=25)
@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4), st.integers(65400, 65600))
def test_an_array_is_read_record_by_record_wherever_a_read_ends(tmp_path_factory, records, padding):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text("[\n" + " " * padding + json.dumps(records, indent=1)[1:])
    assert [row.fields for row in rows.read_rows(path)] == records


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{},\n{"a": }]', "line 2: not valid JSON"),
        ("[{} {}]", "Expecting ','"),
        ("[{}] 1", "Extra"),
        ("[{},", "not valid"),
    ],
)
def test_a_damaged_array_is_named_by_line(tmp_path, text, message):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        list(rows.read_rows(path))


@pytest.mark.parametrize("frame", ['[\n{"a": "%s"}]', '{\n"a": "%s"}', '{"a": "%s"}', "code\n%s", 'code\n"%s"'])
def test_a_record_is_bounded_after_decompression(tmp_path, monkeypatch, frame):
    for module in (rows, tables):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1 << 20)
    filling = "x\n" if frame.startswith('code\n"') else "xx"
    (path := tmp_path / "data.gz").write_bytes(gzip.compress((frame % (filling * (1 << 20))).encode()))
    with pytest.raises(InputError, match="than 1 MB"):
        list(tables.read_table(path, {"code"}))


def test_yamls_aliases_and_nesting_are_bounded():
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: 2}", "r") == {"a": {"x": 1}, "b": {"x": 1, "y": 2}}
    laughs = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    for text, message in [(laughs, "too large"), ("&a [*a]", "too deeply"), ("[" * 5000, "too deeply")]:
        with pytest.raises(InputError, match=message):
            parse_yaml(text, "r")


@pytest.mark.parametrize("override", ["stages.ppo.steps=yes", "stages.ppo.lr=on", "tasks.held_out=true", "gpus=yes"])
def test_yes_is_not_a_number(override):
    with pytest.raises(InputError, match="cannot be true or false"):
        load_recipe("demo", [override])


def test_a_parquet_record_is_bounded_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_RECORD_BYTES", 1 << 20)
    pyarrow.parquet.write_table(pyarrow.table({"code": ["x" * (2 << 20)]}), path := tmp_path / "data.parquet")
    with pytest.raises(InputError, match="than 1 MB"):
        list(rows.read_rows(path))


def test_a_huge_patch_gets_coarse_spans_or_none():
    sources = {"a.py": "first\n" + "x\ny\n" * 5000 + "last\n"}
    rewritten = Patch.from_files({"a.py": "first\n" + "y\nz\n" * 5000 + "last\n"})
    assert [(span.line, len(span.added)) for span in find_spans(rewritten, sources)] == [(2, 10000)]
    assert find_spans(read_diff("--- a/a.py\n+++ b/a.py\n" + "@@ -2 +2 @@\n-x\n+z\n" * 1000), sources) == []
