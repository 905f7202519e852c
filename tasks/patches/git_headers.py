"""Reads and writes what git adds to a unified diff: quoted names, modes, renames and binary data."""

import base64
import codecs
import re
import zlib
from dataclasses import dataclass, field
from itertools import takewhile

from repairgym.tasks.patches.patch import EXECUTABLE, LINK, REGULAR, PatchError

HEADER, BINARY = "diff --git ", "GIT binary patch\n"
_FIELD = re.compile(
    r"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)|(?:dis)?similarity index|index) (.*)\n"
)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"')
_LENGTHS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
"""A line of binary data begins with the letter for its number of bytes, from 1 to 52."""
_MODES = {f"{mode:o}": mode for mode in (REGULAR, EXECUTABLE, LINK)}


@dataclass(frozen=True)
class GitHeader:
    """The lines from `diff --git` up to a file's hunks or data. Without such lines, it is empty."""

    names: str = ""
    fields: dict[str, str] = field(default_factory=dict)
    num_lines: int = 0

    @classmethod
    def read(cls, lines: list[str]) -> "GitHeader":
        if not lines[0].startswith(HEADER):
            return cls()
        fields, at = {}, 1
        while at < len(lines) and (found := _FIELD.fullmatch(lines[at])):
            fields[found[1]] = found[2]
            at += 1
        return cls(lines[0].removeprefix(HEADER).removesuffix("\n"), fields, at)

    @property
    def paths(self) -> tuple[str | None, str | None]:
        """The file's path before and after, or None on a side where it does not exist."""
        if "rename from" in self.fields and "rename to" in self.fields:
            return unquoted(self.fields["rename from"]), unquoted(self.fields["rename to"])
        # Both names are the same, so the space between them is the middle character.
        path = unquoted(self.names[len(self.names) // 2 + 1 :]).removeprefix("b/")
        return None if "new file mode" in self.fields else path, None if "deleted file mode" in self.fields else path

    @property
    def new_mode(self) -> int | None:
        """The file's mode afterwards, if the diff sets it."""
        return _MODES.get(self.fields.get("new mode") or self.fields.get("new file mode") or "")

    @property
    def is_link(self) -> bool:
        """Whether any mode is a link's. One that does not change is at the end of the line `index`."""
        modes = [value for name, value in self.fields.items() if name.endswith("mode")]
        return f"{LINK:o}" in (*modes, self.fields.get("index", "").partition(" ")[2])


def quoted(name: str) -> str:
    """The name as a diff gives it: in quotes and with octal escapes, if it could otherwise be misread."""
    if name.isprintable() and name == name.strip() and " /" not in name and not set(name) & set('"\\'):
        return name
    data = name.encode(errors="surrogateescape")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in data) + '"'


def unquoted(name: str) -> str:
    name = name.strip()
    if not _QUOTED.fullmatch(name):
        return name
    try:
        return codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1").decode(errors="surrogateescape")
    except UnicodeError:
        raise PatchError(f"not a valid diff: cannot read the file name {name}") from None


def write_binary(data: bytes) -> str:
    packed = zlib.compress(data)
    pieces = (packed[at : at + len(_LENGTHS)] for at in range(0, len(packed), len(_LENGTHS)))
    lines = (f"{_LENGTHS[len(piece) - 1]}{base64.b85encode(piece, pad=True).decode()}\n" for piece in pieces)
    return f"{BINARY}literal {len(data)}\n{''.join(lines)}\n"


def read_binary(lines: list[str], max_bytes: int) -> bytes:
    """The bytes that the lines after `literal SIZE` hold."""
    rows = takewhile(bool, map(str.strip, lines))
    unpacker = zlib.decompressobj()
    try:
        packed = b"".join(base64.b85decode(row[1:])[: _LENGTHS.index(row[:1]) + 1] for row in rows)
        data = unpacker.decompress(packed, max_bytes + 1)
    except (ValueError, zlib.error):
        raise PatchError("not a valid diff: its binary data is damaged") from None
    if len(data) > max_bytes:
        raise PatchError("the patch's binary files are too large")
    if not unpacker.eof:
        raise PatchError("not a valid diff: its binary data is cut off")
    return data
