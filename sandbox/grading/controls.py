"""Writes the control for `asserts` cases: one more case, which must fail. If it passes, the run is void."""

import re

_ALWAYS_FAILS: dict[str, str] = {
    "python": "assert 1 + 2 == 4",
    "java": "assert 1 + 2 == 4;",
    "c": "assert(1 + 2 == 4);",
    "cpp": "assert(1 + 2 == 4);",
    "javascript": "console.assert(1 + 2 === 4);",
}
_TEXT = re.compile(r"""//[^\n]*+|/\*.*?(?:\*/|\Z)|(["'`])(?:\\.|(?!\1)[^\\])*+\1?""", re.DOTALL)
_MAIN = re.compile(r"\bint\s++main\s*+\([^()]*+\)\s*+\{")
_LITERAL = r"""(?P<literal>-?\d{1,6}(?:\.\d++)?|true|false|"[^"\n]*+")"""
_OPERAND = r"(?P<operand>[^!|&^?\n][^|&^?\n]*?)"
_ASSERTIONS = [
    re.compile(rf"\s*+(?:console\.)?assert\s*+\({_OPERAND}===?\s*+{_LITERAL}\s*+\)\s*+"),
    re.compile(rf"\s*+assert\s++{_OPERAND}==\s*+{_LITERAL}\s*+"),
    re.compile(rf"\s*+assert\s++{_OPERAND}\.equals\({_LITERAL}\)\s*+"),
]


def control_for(case: str, language: str) -> str:
    """Cuts the case after its first comparison with a literal and changes the literal, or else asserts a falsehood."""
    code = blank_comments_and_strings(case) if language != "python" else ""
    main = _MAIN.search(code) if language in ("c", "cpp") else None
    first = start = main.end() if main else 0
    depth = 0
    for mark in re.finditer(r"[(){};]|\Z", code[first:]):
        end = first + mark.start()
        depth += (mark[0] in ("(", "{")) - (mark[0] in (")", "}"))
        if depth < 0:
            break
        if depth or mark[0] not in (";", ""):
            continue
        found = next(filter(None, (pattern.fullmatch(code, start, end) for pattern in _ASSERTIONS)), None)
        if found and found["operand"].count("(") == found["operand"].count(")") and not found["operand"].endswith("!"):
            low, high = found.span("literal")
            return f"{case[first:low]}{_changed(case[low:high])}{case[high:end]};"
        start = end + 1
    return _ALWAYS_FAILS[language]


def blank_comments_and_strings(source: str) -> str:
    """Replaces the comments and the contents of strings in C-like source with spaces, which keeps all offsets."""

    def blank(match: re.Match[str]) -> str:
        quote = match[1] or ""
        return (quote + " " * (len(match[0]) - 2 * len(quote)) + quote)[: len(match[0])]

    return _TEXT.sub(blank, source)


def _changed(literal: str) -> str:
    if literal.startswith('"'):
        return f'"?{literal[1:]}'
    if literal in ("true", "false"):
        return "false" if literal == "true" else "true"
    return str(float(literal) + 1) if "." in literal else str(int(literal) + 1)
