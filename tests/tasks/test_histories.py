"""Submission logs, however they were saved, and the pairs made from them."""

import csv
import gzip
import io
import json
import random
from datetime import datetime, timedelta

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.common.errors import InputError
from repairgym.common.rows import write_rows
from repairgym.tasks.histories.cells import language_of
from repairgym.tasks.histories.inputs import mutate_inputs
from repairgym.tasks.histories.log import LogConfig, read_log
from repairgym.tasks.histories.pairs import count_signed, make_pairs, pseudonymise, skeleton
from repairgym.tasks.histories.problems import describe_problems
from repairgym.tasks.tables import read_table

HEADER = ["problem_id", "user", "submitted_at", "code", "verdict"]
ROWS = [
    ["007", "login-a", datetime(2024, 1, 30, 9, 5), 'print("a; b, é")\nprint(1 - 1)\n', "Wrong Answer"],
    ["007", "login-a", datetime(2024, 1, 30, 14, 0), "print(1 * 1)\n", "Wrong Answer"],
    ["007", "login-a", datetime(2024, 2, 1, 8, 0), "print(1 + 1)\n", "Accepted"],
    ["007", "login-a", datetime(2024, 3, 1, 8, 0), "print(3)\n", "Wrong Answer"],
    ["007", "login-b", datetime(2024, 1, 2, 8, 0), "print(0)\n", "Time Limit Exceeded"],
    ["12", "login-b", datetime(2023, 12, 31, 8, 0), "print(5)\n", "Wrong Answer"],
    ["12", "login-b", datetime(2024, 1, 1, 8, 0), "print(6)\n", "Accepted"],
]
EXPECTED = [
    ("12", "print(5)\n", None, "print(6)\n"),
    ("7", ROWS[0][3], "print(1 * 1)\n", "print(1 + 1)\n"),
    ("7", "print(1 * 1)\n", None, "print(1 + 1)\n"),
]
SPELLINGS = ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%d/%m/%y %H:%M", "%m/%d/%Y %I:%M %p", "%d-%b-%Y %H:%M", "serial"]


def spell(moment, spelling):
    if spelling == "serial":
        return f"{(moment - datetime(1899, 12, 30)) / timedelta(days=1):.5f}".replace(".", ",")
    return moment.strftime(spelling)


def as_csv(rows, header=HEADER, spelling=SPELLINGS[0], delimiter=","):
    text = io.StringIO()
    plain = [[spell(cell, spelling) if isinstance(cell, datetime) else cell for cell in row] for row in rows]
    csv.writer(text, delimiter=delimiter).writerows([header, *plain])
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(content, **settings):
        path = tmp_path_factory.mktemp("log") / "log.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(str(path), LogConfig(**{"language": "python"} | settings))

    return read


def pairs_of(log, held_out=0):
    return make_pairs(pseudonymise(log.traces), held_out)[0]


def test_each_rejection_before_the_first_acceptance_is_paired_and_no_name_is_kept(read):
    log = read(as_csv(ROWS))
    assert [(p.problem, p.rejected, p.next_rejected, p.accepted) for p in pairs_of(log)] == EXPECTED
    stored = "".join(record.model_dump_json() for record in [*pseudonymise(log.traces), *pairs_of(log)])
    assert "login" not in stored
    assert "log.csv" not in stored


@given(
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([str.upper, str.title, lambda name: f" {name.replace('_', ' ')} "]),
    st.sampled_from(SPELLINGS),
    st.sampled_from(["", "Submissions, by user\r\n\r\n", "sep=;\r\n", '[Export] "spring";;;;\r\n']),
    st.randoms(use_true_random=False),
)
def test_a_spreadsheets_copy_gives_the_same_pairs(read, delimiter, encoding, case, spelling, title, rng):
    rows = [[row[0].lstrip("0"), *row[1:3], row[3].replace("\n", "\r\n"), row[4]] for row in ROWS] + [[], [""] * 5]
    text = title + as_csv(rng.sample(rows, len(rows)), list(map(case, HEADER)), spelling, delimiter)
    assert pairs_of(read(text.encode(encoding))) == pairs_of(read(as_csv(ROWS)))


def test_json_lines_parquet_and_gzip_give_the_same_pairs(read, tmp_path):
    records, expected = [dict(zip(HEADER, row, strict=True)) for row in ROWS], pairs_of(read(as_csv(ROWS)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "log")
    lines = "".join(json.dumps(record, default=datetime.timestamp) + "\n" for record in records)
    for content in ((tmp_path / "log").read_bytes(), lines, gzip.compress(as_csv(ROWS).encode())):
        assert pairs_of(read(content)) == expected


def test_columns_are_mapped_and_a_date_is_joined_with_its_time(read):
    rows = [[*row[:2], row[2].strftime("%d %B %Y"), row[2].strftime("%H:%M"), *row[3:]] for row in reversed(ROWS)]
    text = as_csv(random.Random(0).sample(rows, len(rows)), ["Aufgabe", "Wer", "Date", "Time", "code", "verdict"])
    assert pairs_of(read(text, columns={"problem": "aufgabe", "author": "Wer"})) == pairs_of(read(as_csv(ROWS)))


def test_spaces_after_commas_and_ids_as_decimals_change_nothing(read):
    padded = 'problem, user, order, code, verdict\n10.0, u, 1, "a, b", WA\n010, u, 2, c, AC\n'
    assert [(p.problem, p.rejected, p.accepted) for p in pairs_of(read(padded))] == [("10", "a, b\n", "c\n")]


def two(first, second, verdict="AC"):
    return as_csv([["p", "u", first, "a", "WA"], ["p", "u", second, "b", verdict]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (as_csv([]), "no submissions"),
        ("a,b\n1,2\n", "no line names a column"),
        (as_csv(ROWS, ["problem", "who", *HEADER[2:]]), "no column holds the author"),
        (as_csv(ROWS, [*HEADER[:4], "Code"]), "two columns are called code"),
        (as_csv(ROWS).encode("cp1252"), "line 2: the text is not UTF-8"),
        (as_csv(ROWS)[:-14], "line 15: a quoted cell is not closed"),
        (as_csv([[*ROWS[0], "extra"]]), "line 2: 6 cells, where the header has 5"),
        (b"PK\x03\x04...", "save the sheet as CSV"),
        (two("01/02/2024", "02/01/2024"), "day or month first"),
        (two("13/02/2024", "02/13/2024"), "not day-first, given 02/13/2024"),
        (two("34:12.0", "35:10.0"), "neither a number nor a whole date"),
        (two("1.7E+12", "1.7E+12"), "rounded submitted_at"),
        (two("5", "2024-01-01"), "is not a number"),
        (two("1", "########"), "in place of submitted_at"),
        (two("1", ""), "line 3: submitted_at is empty"),
        (two("1", "2", "Bestanden"), "name one of .*Bestanden.* with --accepted"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_log_that_cannot_be_trusted_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_doubtful_dates_and_verdicts_can_be_settled(read):
    text = two("01/02/2024", "02/01/2024", "Bestanden")
    assert len(pairs_of(read(text, dates="month-first", accepted=["bestanden"]))) == 1
    assert pairs_of(read(text, dates="day-first", accepted=["bestanden"])) == []
    assert len(pairs_of(read(two("999", "1,000")))) == 1


def test_ties_follow_the_file_only_if_it_is_in_order(read):
    expected = pairs_of(read(as_csv(ROWS)))
    for rows in (ROWS, ROWS[::-1]):
        assert pairs_of(read(as_csv(rows, spelling="%Y-%m-%d"))) == expected
    log = read(as_csv([ROWS[2], *ROWS[:2], *ROWS[3:]], spelling="%Y-%m-%d"))
    assert [pair.problem for pair in pairs_of(log)] == ["12"]
    assert "left out" in log.notes[-1]


def test_a_submission_that_was_never_judged_is_no_rejection(read):
    log = read(as_csv([[*ROWS[5][:4], "In queue"], ROWS[6]]))
    assert [version.accepted for version in log.traces[0].submissions] == [None, True]
    assert pairs_of(log) == []


@given(st.lists(st.lists(st.text('a ,;"\n\té', max_size=6), min_size=2, max_size=2)), st.sampled_from(",;\t|"))
def test_any_cells_survive_a_csv_file(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_bytes(as_csv(rows, ["code", "user"], delimiter=delimiter).encode())
    found = [list(row.fields.values()) for row in read_table(path, {"code", "user"})]
    assert found == [row for row in rows if "".join(row).strip()]


def test_judges_names_for_languages():
    names = {"GNU C11": "c", "C++17 (Clang)": "cpp", "PyPy3": "python", "Python 3.8": "python", "node.js": "javascript"}
    names |= {"Java 11": "java", "C#": None, "Python 2": None, "Objective-C": None, "Scala": None}
    assert {name: language_of(name) for name in names} == names


@pytest.mark.parametrize(
    ("language", "code", "alike", "others"),
    [
        (
            "python",
            "x = max(a, 1)\n",
            "y=max(b,1)  # mine\n",
            ["x = min(a, 1)\n", "x = max(x, 1)\n", "x = max(a, 2)\n"],
        ),
        ("python", "print(a, ' ')\n", "print( b , ' ' )\n", ["print(a, '')\n"]),
        ("c", "int f(){int n; g(n);}", "int f() {\n int k; /* c */ g(k); }", ["int f(){int n; h(n);}"]),
        ("c", "#include <a.h>\nint n;", "#include <a.h>\nint m;", ["#include <b.h>\nint n;"]),
    ],
)
def test_near_duplicates_differ_only_in_comments_layout_and_variables(language, code, alike, others):
    assert skeleton(alike, language) == skeleton(code, language) not in [skeleton(each, language) for each in others]


def test_near_duplicates_are_dropped_and_problems_are_held_out_whole(read):
    codes = [("x = 1\n", "WA"), ("y = 1 # again\n", "WA"), ("x = 2\n", "AC"), ("x = 3 # login-0\n", "WA")]
    rows = [[p, f"login-{u}", n, *each] for p in range(10) for u in range(2) for n, each in enumerate(codes)]
    log = read(as_csv(rows))
    pairs, num_dropped = make_pairs(pseudonymise(log.traces), 0.3)
    assert (len(pairs), num_dropped, sum(pair.held_out for pair in pairs)) == (10, 30, 3)
    assert all(pair.next_rejected for pair in pairs)
    assert count_signed(log.traces) == 10


def test_the_published_coffee_rows_and_their_test_file(tmp_path):
    metadata = {"시간 제한": "0.5 초 (추가 시간 없음)", "메모리 제한": "256 MB"}
    shared = {"problem_id": "01000", "user_id": 4, "description": "Add.", "input_format": "Two numbers."}
    shared |= {"output_format": "", "correct_code": "c", "language": "python", "metadata": metadata, "diff_score": 0.5}
    rows = [shared | {"index": index, "wrong_code": f"w{index}()", "feedback": f"f{index}"} for index in (10, 9)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    log = read_log(str(tmp_path), LogConfig())
    found = [(p.rejected, p.next_rejected, p.accepted, p.feedback) for p in pairs_of(log)]
    assert found == [("w9()\n", "w10()\n", "c\n", "f9"), ("w10()\n", None, "c\n", "f10")]
    write_rows(
        tmp_path / "tests.json", [{"1000": {"success_test_case": [["1 2", "3"]]}, "5": {"success_test_case": []}}]
    )
    [problem] = describe_problems(log.problems, tmp_path / "tests.json").values()
    assert problem.description == "Add.\n\nInput: Two numbers."
    assert (problem.limits.cpu_seconds, problem.limits.memory_mb) == (0.5, 256)
    assert [(case.input, case.output) for case in problem.tests.cases] == [("1 2", "3")]
    write_rows(tmp_path / "tests.json", [{"id": "other"}])
    with pytest.raises(InputError, match="describes none of the log's problems"):
        describe_problems(log.problems, tmp_path / "tests.json")


@given(st.lists(st.lists(st.integers(-50, -1), min_size=2, max_size=6), min_size=1, max_size=3), st.sampled_from(" \n"))
def test_mutated_inputs_keep_their_counts_and_the_samples_range(lists, separator):
    samples = [f"{len(items)}\n{separator.join(map(str, items))}\n" for items in lists]
    mutants = mutate_inputs(samples, 8, "seed")
    assert mutants == mutate_inputs(samples, 8, "seed")
    assert 0 < len(set(mutants) - set(samples)) == len(mutants) <= 8
    for count, *items in (map(int, mutant.split()) for mutant in mutants):
        assert count == len(items) > 0
        assert min(map(min, lists)) <= min(items) <= max(items) <= max(map(max, lists))


@given(st.lists(st.text("0123 \n.-aé²\r\t", max_size=12), max_size=3))
def test_any_text_can_be_mutated(samples):
    assert not set(mutate_inputs(samples, 3, "seed")) & set(samples)
