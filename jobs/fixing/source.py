"""A source file as plain text for a model, and the way back to the bytes that its author uses."""

import codecs
import difflib
import io
import tokenize
from dataclasses import dataclass
from functools import cached_property

from repairgym.tasks import bare_lines, split_lines


@dataclass(frozen=True)
class Source:
    """A source file's bytes. It converts them to normalised text and back."""

    data: bytes
    language: str | None
    """None for a language that only an agent can repair."""

    @cached_property
    def text(self) -> str:
        """The text without a byte-order mark, and with a line feed after every line."""
        return "".join(f"{line}\n" for line in bare_lines(self._decoded))

    def encode(self, text: str) -> bytes:
        """Unchanged lines keep their bytes, and new ones get the file's usual line end. Raises UnicodeError."""
        before, after = split_lines(self._decoded), bare_lines(text)
        ending = "\r\n" if 2 * self._decoded.count("\r\n") > self._decoded.count("\n") else "\n"
        lines = [line + ending for line in after]
        for old, new, size in difflib.SequenceMatcher(None, bare_lines(self.text), after, False).get_matching_blocks():
            lines[new : new + size] = [line if line[-1] == "\n" else line + ending for line in before[old : old + size]]
        joined = "".join(lines)
        if not self._decoded.endswith("\n"):
            joined = joined.removesuffix("\n").removesuffix("\r")
        mark = codecs.BOM_UTF8 if self.data.startswith(codecs.BOM_UTF8) else b""
        return mark + joined.encode(self._encoding)

    @cached_property
    def _decoded(self) -> str:
        return self.data.removeprefix(codecs.BOM_UTF8).decode(self._encoding)

    @cached_property
    def _encoding(self) -> str:
        """The encoding that a Python file declares, else UTF-8, else Latin-1, which can decode any bytes."""
        data = self.data.removeprefix(codecs.BOM_UTF8)
        try:
            name = tokenize.detect_encoding(io.BytesIO(data).readline)[0] if self.language == "python" else "utf-8"
            data.decode(name)
        except (SyntaxError, UnicodeError):
            return "latin-1"
        return name
