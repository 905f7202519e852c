"""Carries values between a Python test and the repair that it calls, as data that can run no code."""

from __future__ import annotations

import marshal
import os
from collections import Counter, OrderedDict, deque
from typing import Any, Callable, Sequence

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_SEQUENCES = (list, tuple, set, frozenset)
_MUTABLE = (list, dict, set, deque, bytearray, Counter, OrderedDict)
_KEYS: type = type({}.keys())
_ITEMS: type = type({}.items())
_NUMBERS = {"Fraction": "fractions", "Decimal": "decimal"}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "Counter": lambda pairs: Counter(dict(pairs)),
    "OrderedDict": OrderedDict,
    "dict": dict,
    "deque": deque,
    "keys": lambda items: dict.fromkeys(items).keys(),
    "items": lambda pairs: dict(pairs).items(),
    "range": lambda bounds: range(*bounds),
    "bytearray": bytearray,
    **{kind.__name__: kind for kind in _SEQUENCES},
}


def is_plain(value: Any) -> bool:
    """Whether it is made of the basic built-in types alone."""
    kind = type(value)
    if kind is dict:
        return _are_plain(value) and _are_plain(value.values())
    return kind in ATOMS or (kind in _SEQUENCES and _are_plain(value))


def _are_plain(items: Any) -> bool:
    return ATOMS.issuperset(map(type, items)) or all(map(is_plain, items))


def is_deeper_than(depth: int, value: Any) -> bool:
    if not isinstance(value, (*_SEQUENCES, deque, dict, _KEYS, _ITEMS)):
        return False
    items: Any = [*value, *value.values()] if isinstance(value, dict) else value
    if ATOMS.issuperset(map(type, items)):
        return False
    return depth == 0 or any(is_deeper_than(depth - 1, item) for item in items)


def containers(value: Any) -> list[Any]:
    """The mutable containers in a value, in an order that its copy in the other process shares."""
    found = [value] if type(value) in _MUTABLE else []
    if type(value) in (list, tuple, deque, dict, OrderedDict):
        items = value.values() if isinstance(value, dict) else value
        if not ATOMS.issuperset(map(type, items)):
            found += [inner for item in items for inner in containers(item)]
    return found


def encode(value: Any, refer: Callable[[Any], Any], known: dict[int, int] | None = None) -> tuple[str, Any]:
    """A tag and plain data. A subclass crosses as its built-in type, and any other object as what `refer` gives.

    A container whose id is `known` crosses as its number.
    """
    if known and id(value) in known:
        return "known", known[id(value)]
    if type(value) in ATOMS or (not known and is_plain(value)):
        return "plain", value
    kind = type(value)
    if isinstance(value, dict):
        tag = kind.__name__ if kind in (Counter, OrderedDict) else "dict"
        return tag, [encode(pair, refer, known) for pair in value.items()]
    for base, tag in [*((each, each.__name__) for each in (*_SEQUENCES, deque)), (_KEYS, "keys"), (_ITEMS, "items")]:
        if isinstance(value, base):
            return tag, [encode(item, refer, known) for item in value]  # type: ignore[attr-defined]
    if kind in (range, bytearray):
        parts = (value.start, value.stop, value.step) if kind is range else value
        return kind.__name__, [("plain", part) for part in parts]
    if _NUMBERS.get(kind.__name__) == kind.__module__:
        return kind.__name__, str(value)
    for base, convert in ((int, int.__int__), (float, float.__float__), (str, str.__str__), (bytes, bytes)):
        if isinstance(value, base):
            return "plain", convert(value)  # type: ignore[arg-type]
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == () and is_plain(value.item()):
        return "plain", value.item()
    return "object", refer(value)


def decode(encoded: tuple[str, Any], resolve: Callable[[Any], Any], known: Sequence[Any] = ()) -> Any:
    tag, data = encoded
    if tag == "known":
        return known[data]
    if tag == "plain":
        return data
    if tag == "object":
        return resolve(data)
    if tag in _NUMBERS:
        return getattr(__import__(_NUMBERS[tag]), tag)(data)
    return _BUILDERS[tag]([decode(item, resolve, known) for item in data])


class Channel:
    """Sends messages over two pipes. It binds the functions it uses at once, because the repair may replace them."""

    def __init__(self, reader: int, writer: int) -> None:
        self._reader, self._writer = reader, writer
        self._read, self._write, self._dumps, self._loads = os.read, os.write, marshal.dumps, marshal.loads

    def send(self, message: Any) -> None:
        body = self._dumps(message)
        data = memoryview(len(body).to_bytes(8, "big") + body)
        while data:
            data = data[self._write(self._writer, data) :]

    def receive(self) -> Any:
        """Raises EOFError once the other process has ended. Only one message is ever under way."""
        data = bytearray()
        while len(data) < 8 or len(data) < 8 + int.from_bytes(data[:8], "big"):
            part = self._read(self._reader, 1 << 16)
            if not part:
                raise EOFError
            data += part
        return self._loads(memoryview(data)[8:])
