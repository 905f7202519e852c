"""Reads records from JSON Lines, a JSON array or Parquet, gzipped or not, and writes files atomically."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from repairgym.common.errors import InputError, as_input_error

FORMAT_VERSION = 1
MAX_RECORD_BYTES = 64 << 20
_LINE_BYTES = 32
"""The least that a blank line counts for."""
_NOT_SPACE = re.compile(r"\S")


class TooLarge(ValueError):
    """A file is beyond the limit for its kind."""


@dataclass(frozen=True)
class Row:
    """One record of a file, with its place for error messages, such as `tasks.jsonl, line 3`."""

    place: str
    fields: dict[str, Any]

    @property
    def non_null(self) -> dict[str, Any]:
        """The fields that have a value. Tables fill a column that a record lacks with null."""
        return {name: value for name, value in self.fields.items() if value is not None}


class Padding:
    """Bounds the blank lines of a file, of which a small gzip can hold billions. Each record allows a few more."""

    def __init__(self, path: Path) -> None:
        self._path, self._left = path, MAX_RECORD_BYTES

    def add(self, size: int, *, is_blank: bool) -> None:
        self._left += -max(size, _LINE_BYTES) if is_blank else max(size, 8 * _LINE_BYTES)
        if self._left < 0:
            limit = f"{MAX_RECORD_BYTES // _LINE_BYTES:,} blank lines or {MAX_RECORD_BYTES >> 20} MB of white space"
            raise InputError(f"{self._path} has more than {limit}")


def read_text(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """A whole file of UTF-8. Raises OSError, UnicodeError, or TooLarge."""
    if path.exists() and not path.is_file():  # A pipe or a device may never end.
        raise OSError(f"{path.name} is not a regular file")
    if path.stat().st_size > max_bytes:
        raise TooLarge(f"{path.name} is larger than {max_bytes / (1 << 20):g} MB")
    return path.read_text("utf-8-sig", errors)


def read_rows(path: Path) -> Iterator[Row]:
    """Yields a file's records. The format is detected from the content, so a pipe works too."""
    with open_data(path) as stream:
        if (start := stream.peek(4)[:4]) == b"PAR1":
            from repairgym.common.parquet import parquet_records

            for number, fields in enumerate(parquet_records(path, stream, MAX_RECORD_BYTES), 1):
                yield Row(f"{path}, row {number}", fields)
        else:
            yield from _json_rows(path, io.TextIOWrapper(stream, encoding_of(start), errors="surrogateescape"))


def encoding_of(start: bytes) -> str:
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


@contextmanager
def open_data(path: Path) -> Iterator[Any]:
    """Opens a file as bytes, decompressed if it is gzipped. A failure to read it is an InputError."""
    with as_input_error(f"cannot read {path}", OSError, EOFError, zlib.error, UnicodeError), path.open("rb") as raw:
        yield gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw


def data_files(folder: Path, more_suffixes: tuple[str, ...] = ()) -> list[Path]:
    suffixes = (".jsonl", ".json", ".parquet", ".jsonl.gz", ".json.gz", *more_suffixes)
    found = [path for path in sorted(folder.rglob("*")) if path.name.endswith(suffixes) and path.is_file()]
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Writes JSON Lines. The file is replaced only once all of it is written."""
    if path.suffix in (".parquet", ".csv"):
        raise InputError(f"cannot write {path}: the output is JSON Lines, so name it .jsonl or .jsonl.gz")
    write_whole(path, (json.dumps(row) + "\n" for row in rows))


def write_whole(path: Path, parts: Iterable[str]) -> None:
    """Replaces a file atomically, gzipped if its name says so. A device or a pipe is written to directly."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    is_special = path.parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file())
    target = path if is_special else path.resolve()
    partial = target if is_special else target.with_name(f".{target.name}.{os.getpid()}.partial")
    with as_input_error(f"cannot write {path}", OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        opener: Any = gzip.open if path.suffix == ".gz" else open
        file = opener(partial, "at" if is_special else "wt", encoding="utf-8")
    try:
        with file:
            file.writelines(parts)
        if not is_special:
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(target)
    finally:
        if not is_special:
            partial.unlink(missing_ok=True)


def _json_rows(path: Path, text: IO[str]) -> Iterator[Row]:
    is_first, padding = True, Padding(path)
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
        bare = line.strip().removeprefix("\ufeff")
        padding.add(len(line), is_blank=not bare)
        if not bare:
            continue
        if is_first and bare[0] == "[":
            for index, fields in enumerate(_array_items(path, text, line, number), 1):
                yield _row(f"{path}, record {index}", fields)
            return
        place = f"{path}, line {number}"
        if is_first and bare == "{":  # The file is one object over many lines.
            line = bare = line + text.read(MAX_RECORD_BYTES)
            place = f"{path}, record 1"
        if len(line) > MAX_RECORD_BYTES:
            raise InputError(f"{path}, line {number}: the record is larger than {MAX_RECORD_BYTES >> 20} MB")
        is_first = False
        yield _row(place, _parse(bare, path, number))


def _array_items(path: Path, stream: IO[str], text: str, line: int) -> Iterator[Any]:
    """Streams the JSON array that begins in `text`, on that line. Only about one record is in memory at a time."""
    at, padding = text.index("[") + 1, Padding(path)

    def read_more() -> bool:
        nonlocal text, at, line
        more = stream.read(max(min(len(text) - at, MAX_RECORD_BYTES - len(text) + at), 1 << 16))
        text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)
        return bool(more)

    def error_at(position: int, problem: str) -> InputError:
        return InputError(f"{path}, line {line + text.count(chr(10), 0, position)}: {problem}")

    def peek() -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        nonlocal at
        while (found := _NOT_SPACE.search(text, at)) is None:
            padding.add(len(text) - at, is_blank=True)
            at = len(text)
            if not read_more():
                return ""
        at = found.start()
        return text[at]

    is_open = peek() != "]"
    while is_open:
        try:
            peek()
            value, end = json.JSONDecoder().raw_decode(text, at)
            text[at:end].encode()
        except UnicodeEncodeError as error:
            raise error_at(at + error.start, "the text is not UTF-8; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            failure = error_at(error.pos, f"not valid JSON: {error.msg}")
            # More text can help only if the error is near the buffer's end, or in an unterminated string.
            is_cut = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if is_cut and len(text) - at >= MAX_RECORD_BYTES:
                raise error_at(at, f"the record is larger than {MAX_RECORD_BYTES >> 20} MB") from None
            if is_cut and read_more():
                continue
            raise failure from None
        except (RecursionError, ValueError) as error:
            raise error_at(at, f"not valid JSON: {error}") from None
        yield value
        padding.add(end - at, is_blank=False)
        at = end
        if peek() not in (",", "]"):
            raise error_at(at, "not valid JSON: Expecting ',' or ']'")
        is_open = text[at] == ","
        if is_open:
            at += 1
    at += 1
    if peek():
        raise error_at(at, "not valid JSON: Extra data")


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        text.encode()
        return json.loads(text)
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise InputError(f"{path}, line {line}: the text is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {first_line}: not valid JSON: {error}") from None


def _row(place: str, fields: Any) -> Row:
    if not isinstance(fields, dict):
        raise InputError(f"{place}: expected a JSON object, got {type(fields).__name__}")
    return Row(place, fields)
