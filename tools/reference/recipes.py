"""The recipe's schema as tables, for docs/recipes.md."""

import json
from collections.abc import Iterator, Sequence

from repairgym.jobs.recipes.schema import Recipe
from tools.reference.listing import quoted, table
from tools.reference.schemas import Schema, alternatives, choices, kind_of, record_names

_HEADINGS = ("Key", "Takes", "Default", "Meaning")
_TYPES = {"string": "text", "boolean": "`true`, `false`", "null": "`null`"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_Row = tuple[str, str, str, str]


def recipe_reference() -> str:
    return "\n".join(_Reference(Recipe.model_json_schema()).sections())


class _Reference:
    """A record is described once, under the first key that takes it, and linked from the others."""

    def __init__(self, schema: Schema) -> None:
        self._root, self._records = schema, schema["$defs"]
        self._titles: dict[tuple[str, ...], str] = {}

    def sections(self) -> Iterator[str]:
        yield from ("## Top level\n", table(_HEADINGS, self._rows(self._root, "")))
        done: set[tuple[str, ...]] = set()
        while names := next((names for names in self._titles if names not in done), None):
            done.add(names)
            title, records = self._titles[names], [self._records[name] for name in names]
            yield f"## `{title}`\n"
            if len(records) > 1:
                yield from self._kinds(records, f"{title}.NAME.")
            else:
                yield from _introduction(records[0])
                yield table(_HEADINGS, self._rows(records[0], f"{title}."))

    def _kinds(self, records: Sequence[Schema], prefix: str) -> Iterator[str]:
        """Keys are grouped by the kinds that have them."""
        owners: dict[_Row, list[str]] = {}
        for record in records:
            for row in self._rows(record, prefix):
                if row[0] != "`kind`":
                    owners.setdefault(row, []).append(str(kind_of(record)))
        kinds = {str(kind_of(record)): record for record in records}
        yield f"Each has a `kind`, one of {quoted(kinds)}. It takes the keys under every heading that names its kind.\n"
        groups = dict.fromkeys([*map(tuple, owners.values()), *((kind,) for kind in kinds)])
        for group in sorted(groups, key=lambda group: (-len(group), list(kinds).index(group[0]))):
            rows = [row for row, own in owners.items() if tuple(own) == group]
            parts = [
                *_introduction(kinds[group[0]] if len(group) == 1 else {}),
                *([table(_HEADINGS, rows)] if rows else []),
            ]
            if parts:
                yield from (f"### {'Every kind' if len(group) == len(kinds) else quoted(group)}\n", *parts)

    def _rows(self, record: Schema, prefix: str) -> list[_Row]:
        return [
            (
                f"`{key}`",
                self._takes(schema, prefix + key),
                "required" if key in record.get("required", ()) else _default(schema),
                " ".join(schema.get("description", "").split()),
            )
            for key, schema in record["properties"].items()
        ]

    def _takes(self, schema: Schema, path: str) -> str:
        if not (names := tuple(record_names(schema))):
            return ", ".join(dict.fromkeys(map(_plain, alternatives(schema))))
        title = self._titles.setdefault(names, path)
        link = f"[`{title}`](#{title.replace('.', '').lower()})"
        return f"a list of {link}" if schema.get("type") == "array" else link


def _introduction(record: Schema) -> list[str]:
    return [" ".join(record["description"].split()) + "\n"] if "description" in record else []


def _plain(option: Schema) -> str:
    if values := choices(option):
        return quoted(values)
    if option["type"] == "array":
        return f"a list of {_plain(option['items'])}"
    if option["type"] == "object":
        return "names, each with its value"
    bounds = " and ".join(f"{sign} {option[name]:g}" for name, sign in _BOUNDS.items() if name in option)
    return f"{_TYPES.get(option['type'], option['type'])} {bounds}".strip()


def _default(schema: Schema) -> str:
    value = schema.get("default", {})
    if isinstance(value, dict):
        return ""
    if isinstance(value, list):
        return quoted(item["kind"] if isinstance(item, dict) else item for item in value)
    return f"`{value if value and isinstance(value, str) else json.dumps(value)}`"
