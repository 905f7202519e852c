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
from repairgym.tasks import load_tasks, tables
from repairgym.tasks.patches.diffs import read_diff
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.patches.spans import find_spans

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


def repeated(count, text="x" * (1 << 19)):
    return pyarrow.DictionaryArray.from_arrays([0] * count, [text])


def in_one_list(values):
    return pyarrow.ListArray.from_arrays([0, len(values)], values)


BY_PREFIX = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda: repeated(10_000), {}),
        (lambda: in_one_list(repeated(10_000)), {}),
        (lambda: pyarrow.StructArray.from_arrays([in_one_list(repeated(10_000))], ["inner"]), {}),
        (lambda: in_one_list(pyarrow.nulls(5_000_000, "int8")), {}),
        (lambda: pyarrow.nulls(5_000_000, "int8"), {}),
        (lambda: repeated(60).dictionary_decode(), BY_PREFIX),
        (lambda: in_one_list(repeated(60).dictionary_decode()), BY_PREFIX),
    ],
)
def test_a_small_parquet_file_that_repeats_a_value_is_refused_before_any_row(tmp_path, monkeypatch, column, options):
    monkeypatch.setattr(rows, "MAX_RECORD_BYTES", 1 << 20)
    table, path = pyarrow.table({"code": column()}), tmp_path / "data.parquet"
    pyarrow.parquet.write_table(table, path, compression="zstd", store_schema=False, **options)
    assert path.stat().st_size < 20_000
    with pytest.raises(InputError, match=r"expands to more than|record larger than"):
        next(rows.read_rows(path))


@pytest.mark.parametrize("options", [{}, {"row_group_size": 2}, {"use_dictionary": False}])
def test_parquet_of_every_shape_is_read_as_it_was_written(tmp_path, options):
    text = pyarrow.string()
    columns = {
        "text": ["a", None, "a"],
        "nested": [{"cases": [["a"], None, []], "n": 1}, None, {"cases": None, "n": None}],
        "map": pyarrow.array([[("k", "v")], None, []], pyarrow.map_(text, text)),
        "large": pyarrow.array([["a"], None, []], pyarrow.large_list(pyarrow.large_string())),
        "pair": pyarrow.array([["a", "b"]] * 3, pyarrow.list_(text, 2)),
        "view": pyarrow.array(["a", None, "b"], pyarrow.string_view()),
        "json": pyarrow.array(["{}", None, "1"], pyarrow.json_()),
        "category": pyarrow.array(["a", None, "a"]).dictionary_encode(),
        "nothing": pyarrow.nulls(3),
        "no text": pyarrow.nulls(3, text),
    }
    pyarrow.parquet.write_table(table := pyarrow.table(columns), path := tmp_path / "data.parquet", **options)
    assert [row.fields for row in rows.read_rows(path)] == table.to_pylist()


@pytest.mark.parametrize(
    ("start", "record", "blank"),
    [("", "{}\n", "\n"), ("", "{}\n", " " * 99 + "\r\n"), ("[\n", "{},", " " * 40), ("code\n", "x\n", ",\n")],
)
def test_blank_lines_are_bounded_but_may_follow_every_record(tmp_path, monkeypatch, start, record, blank):
    monkeypatch.setattr(rows, "MAX_RECORD_BYTES", 1 << 20)
    path, end = tmp_path / "data.gz", "{}]" if "[" in start else record
    path.write_bytes(gzip.compress((start + (record + blank) * 40_000 + end).encode()))
    assert len(list(tables.read_table(path, {"code"}))) == 40_001
    path.write_bytes(gzip.compress((start + record + blank * 40_000 + end).encode()))
    with pytest.raises(InputError, match="blank lines or 1 MB"):
        list(tables.read_table(path, {"code"}))


def nested(depth):
    return "[" * depth + "]" * depth


HARBOR = {"task.toml": "environment.docker_image = 'i'", "instruction.md": "", "tests/test.sh": ""}
APPS = {"question.txt": "?", "solutions.json": '["print(1)"]'}
MBPP_PLUS = '{"task_id": "Mbpp/1", "prompt": "", "entry_point": "f", "canonical_solution": "", "base_input": [], '
TOO_DEEP = "nested too deeply"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (HARBOR | {"task.toml": f"a = {nested(5000)}"}, TOO_DEEP),
        (HARBOR | {"task.toml": "a." * 50_000 + "a = 1"}, TOO_DEEP),
        (HARBOR | {"task.toml": "#" * (1 << 20)}, "task.toml is larger than 0.25 MB"),
        (HARBOR | {"instruction.md": "x" * (9 << 20)}, "instruction.md is larger than 8 MB"),
        (APPS | {"input_output.json": nested(5000)}, TOO_DEEP),
        ({"apps.jsonl": json.dumps({"question": "?", "input_output": nested(5000)})}, TOO_DEEP),
        ({"plus.jsonl": MBPP_PLUS + f'"plus_input": {nested(700)}}}'}, TOO_DEEP),
    ],
)
def test_a_published_format_that_is_too_deep_or_too_large_is_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load_tasks(tmp_path)


def test_a_huge_patch_gets_coarse_spans_or_none():
    sources = {"a.py": "first\n" + "x\ny\n" * 5000 + "last\n"}
    rewritten = Patch.from_files({"a.py": "first\n" + "y\nz\n" * 5000 + "last\n"})
    assert [(span.line, len(span.added)) for span in find_spans(rewritten, sources)] == [(2, 10000)]
    assert find_spans(read_diff("--- a/a.py\n+++ b/a.py\n" + "@@ -2 +2 @@\n-x\n+z\n" * 1000), sources) == []
