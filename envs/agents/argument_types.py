"""Gives a call's arguments the types that its tool declares, since tags hold only text."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


def typed_arguments(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """`schema` is the JSON schema of all the arguments. Text that is no value of a declared type stays as it is."""
    properties, definitions = schema.get("properties", {}), schema.get("$defs") or {}
    return {name: _typed(value, _types_of(properties.get(name), definitions)) for name, value in arguments.items()}


def _types_of(schema: object, definitions: Mapping[str, Any]) -> set[type]:
    if not isinstance(schema, dict):
        return set()
    if "$ref" in schema:
        name = str(schema["$ref"]).rpartition("/")[2]
        return _types_of(definitions.get(name), {key: each for key, each in definitions.items() if key != name})
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    types = {each for name in names for each in _TYPES.get(str(name), ())}
    choices = (choice for key in ("anyOf", "oneOf", "allOf") for choice in schema.get(key) or ())
    return types.union(*(_types_of(choice, definitions) for choice in choices))


def _typed(value: Any, types: set[type]) -> Any:
    """Reads JSON, or else a Python literal: Qwen3-Coder writes `True`, `None` and single quotes."""
    if not isinstance(value, str) or not types or str in types:
        return value
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = json.loads(json.dumps(read(value.strip()), allow_nan=False))
            if type(found) in types:
                return found
    return value
