"""Reads the JSON Schemas that Pydantic and FastAPI write."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]


def alternatives(schema: Schema) -> Iterator[Schema]:
    options = schema.get("anyOf") or schema.get("oneOf")
    if options:
        for option in options:
            yield from alternatives(option)
    else:
        yield schema


def record_names(schema: Schema) -> list[str]:
    """The records that the value may be, or be a list of."""
    items = [each for option in alternatives(schema) for each in alternatives(option.get("items") or option)]
    return [item["$ref"].rpartition("/")[2] for item in items if "$ref" in item]


def kind_of(record: Schema) -> str | None:
    """What tells it from the other records that may stand in its place."""
    return record["properties"].get("kind", {}).get("const")


def choices(option: Schema) -> list[Any]:
    return option.get("enum") or ([option["const"]] if "const" in option else [])
