"""Keeps the macros of a C or C++ repair out of the tests, which are compiled after it in the same unit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from repairgym.sandbox.grading.controls import blank_comments_and_strings

_DEFINITION = re.compile(r"^[ \t]*+(?:#|%:)\s*+define\s++(\w++)(\([^)\n]*+\))?(.*)", re.MULTILINE)
_CONDITION = re.compile(r"^[ \t]*+#\s*+(?:el)?if.*", re.MULTILINE)
_KEYWORDS = set("bool char const double false float int long short signed sizeof std true unsigned void".split())  # noqa: SIM905
_JUMPS = {"return", "goto", "break", "continue", "co_return"}


@dataclass(frozen=True)
class NewMacros:
    """The macros that a repair adds under names that the tests use."""

    names: tuple[str, ...]
    are_like_functions: bool
    """Whether they can do no more than functions and constants: none reaches into the code that it is used in."""

    @classmethod
    def of(cls, repair: Iterable[str], known: Iterable[str], tests: str) -> "NewMacros":
        """`known` is the task's own code, with and without its reference."""
        code, used = _code_of(repair), _words(_CONDITION.sub("", _code_of([tests])))
        old = {name for name, _, _ in _DEFINITION.findall(_code_of(known))}
        new = [each for each in _DEFINITION.findall(code) if each[0] not in old]
        outside = (used - _words(_DEFINITION.sub("", code)) - {name for name, _, _ in new}) - _KEYWORDS
        is_tame = all((_words(body) - _words(given)).isdisjoint(outside | _JUMPS) for _, given, body in new)
        return cls(tuple(dict.fromkeys(name for name, _, _ in new if name in used)), is_tame)

    def around(self, include: str) -> str:
        """The include directive, after which each name means what it did before."""
        saved = [f'#pragma push_macro("{name}")' for name in self.names]
        return "\n".join([*saved, include, *(line.replace("push", "pop", 1) for line in saved)])

    def enclosed(self, source: str) -> str:
        """The source with each call of one of them in parentheses, as a function's would be."""
        if not self.names:
            return source
        call = re.compile(rf"\b(?:{'|'.join(self.names)})(?=\s*\()")
        wrappers = [f"#define repairgym_call_{name}(...) ({name}(__VA_ARGS__))" for name in self.names]
        return "\n".join([*wrappers, call.sub(r"repairgym_call_\g<0>", source)])


def _code_of(sources: Iterable[str]) -> str:
    return "\n".join(blank_comments_and_strings(re.sub(r"\\\r?\n", "", source)) for source in sources)


def _words(code: str) -> set[str]:
    return set(re.findall(r"\b[A-Za-z_]\w*", code))
