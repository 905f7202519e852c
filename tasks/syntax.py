"""Parses Python, from any thread."""

import ast
import threading

_LOCK = threading.RLock()
"""Python 3.11 may raise SystemError when two threads build syntax trees at once."""


def parse_module(source: str | bytes) -> ast.Module:
    with _LOCK:
        return ast.parse(source)


def parse_expression(source: str) -> ast.Expression:
    with _LOCK:
        return ast.parse(source, mode="eval")
