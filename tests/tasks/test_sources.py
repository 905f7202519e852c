import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from repairgym.common.errors import InputError
from repairgym.tasks.sources import load_tasks, save_tasks

TASK = {"id": 7, "files": {"main.py": "print('é')"}, "tests": {"kind": "stdio", "cases": [{"output": "é"}]}}
ROWS = [TASK, TASK | {"id": 8}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        ("\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n")).encode(),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode()),
        json.dumps(ROWS, indent=2).encode(),
        None,
    ],
    ids=["plain", "windows", "utf-16", "gzip", "array", "parquet"],
)
def test_files_as_users_have_them(content, tmp_path):
    path = tmp_path / "tasks"
    path.write_bytes(content) if content else pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    assert [(task.id, task.files) for task in load_tasks(path)] == [("7", TASK["files"]), ("8", TASK["files"])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{oops", "line 3: not valid JSON"),
        ("5", "line 3: expected a JSON object"),
        (TASK, "line 3: id: '7' is the id of an earlier task"),
        (TASK | {"limits": {"cpu_second": 1}}, "line 3: limits: unknown key 'cpu_second'; did you mean 'cpu_seconds'"),
        (TASK | {"files": {"../x.py": ""}}, "not inside the task's folder"),
        (TASK | {"files": {"a.py": "", "b.py": ""}}, "entry: there are several files"),
        (TASK | {"tests": {"kind": "stdio", "cases": []}}, "line 3: tests.stdio.cases"),
        (TASK | {"tests": {"kind": "asserts", "cases": ["def check(f):\n  assert f()"]}}, "never calls it"),
        (TASK | {"tests": {"kind": "asserts", "cases": ["if __name__ == '__main__': f()"]}}, "not run as __main__"),
        ({"task_id": 1, "code": ""}, "line 3: test_list: Field required"),
    ],
)
def test_a_bad_record_is_named_by_file_line_and_field(row, message, tmp_path):
    (tmp_path / "t.jsonl").write_text(LINES + (row if isinstance(row, str) else json.dumps(row)))
    with pytest.raises(InputError, match=message) as caught:
        load_tasks(tmp_path / "t.jsonl")
    assert "t.jsonl" in str(caught.value)


@pytest.mark.parametrize(
    ("path", "count"),
    [
        ("humanevalpack/python/humanevalpack.jsonl", 164),
        ("quixbugs/quixbugs_python.jsonl", 40),
        ("mbpp/mbpp.jsonl", 974),
    ],
)
def test_benchmarks_are_read_as_published_and_can_be_saved(path, count, data, tmp_path):
    tasks = load_tasks(data / path)
    assert len(tasks) == count
    save_tasks(tmp_path / "native.jsonl", tasks)
    assert load_tasks(tmp_path / "native.jsonl") == tasks
