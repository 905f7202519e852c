"""Reads records from a table: CSV as spreadsheets save it, or anything that `read_rows` reads."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from repairgym.common import MAX_RECORD_BYTES, InputError, Padding, Row, encoding_of, open_data, read_rows

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_MAX_HEADER = 1 << 16
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def column_key(name: str) -> str:
    """Normalises a column's name, so that `Problem ID` and `problem_id` are the same."""
    return re.sub(r"[\W_]+", "", name.casefold())


def read_table(path: Path, known: Collection[str]) -> Iterator[Row]:
    """Yields the rows. A CSV file's header is whichever of its first lines names the most `known` column keys."""
    if not path.is_file():
        raise InputError(f"cannot read {path}: {'it is not a regular file' if path.exists() else 'no such file'}")
    with open_data(path) as stream:
        start = stream.read(4096)
    if start.startswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook or an archive; save the sheet as CSV, in UTF-8")
    is_json = re.match(r"\s*(\{|\[\s*[{\]])", start.decode(encoding_of(start), errors="replace"))
    if start.startswith(b"PAR1") or is_json:
        return read_rows(path)
    return _csv_rows(path, _lines(path, encoding_of(start)), known)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with open_data(path) as stream:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
            if len(line) > MAX_RECORD_BYTES:
                raise InputError(f"{path}, line {number}: the line is longer than {MAX_RECORD_BYTES >> 20} MB")
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise InputError(f"{path}, line {number}: the text is not UTF-8; save the file as UTF-8")
            yield line


def _csv_rows(path: Path, rest: Iterator[str], known: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = list(islice(rest, _HEADER_WITHIN_LINES))
    if "\0" in "".join(line[:200] for line in lines)[:200]:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV, in UTF-8")
    skipped, delimiter = _find_header(path, lines, known)
    is_padded, line = f"{delimiter} " in lines[skipped], skipped + 1
    reader = csv.reader(chain(lines[skipped:], rest), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        header = [name.strip() for name in next(reader)]
        keys = [column_key(name) for name in header]
        if twice := next((key for key in keys if key in known and keys.count(key) > 1), None):
            raise InputError(f"{path}, line {line}: two columns are called {twice}")
        num_named = max(at for at, name in enumerate(header) if name) + 1
        line = skipped + reader.line_num + 1
        padding = Padding(path)
        for cells in reader:
            number, line, text = line, skipped + reader.line_num + 1, "".join(cells)
            is_blank = not text.strip() or (len(cells) == len(keys) and list(map(column_key, cells)) == keys)
            padding.add(len(text) + len(cells), is_blank=is_blank)
            if is_blank:
                continue
            place = f"{path}, line {number}"
            if len(cells) < num_named or "".join(cells[len(header) :]).strip():
                raise InputError(f"{place}: {len(cells)} cells, where the header has {num_named}")
            yield Row(place, {name: cell for name, cell in zip(header, cells, strict=False) if name})
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(f"{path}, line {line}: a cell is larger than {MAX_RECORD_BYTES >> 20} MB") from None
        raise InputError(f"{path}, line {line}: a quoted cell is not closed as it should be ({error})") from None


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    def num_known(choice: tuple[int, str]) -> int:
        return len({column_key(cell) for cell in lines[choice[0]][:_MAX_HEADER].split(choice[1])}.intersection(known))

    choices = [(at, delimiter) for at in range(min(len(lines), _HEADER_WITHIN_LINES)) for delimiter in _DELIMITERS]
    if not (found := [choice for choice in choices if num_known(choice)]):
        first = next((line.strip()[:200] for line in lines if line.strip()), None)
        raise InputError(
            f"{path}: no line names a column that is known (map yours with --column); the first is {first!r}"
            if first
            else f"{path} is empty"
        )
    return max(found, key=num_known)
