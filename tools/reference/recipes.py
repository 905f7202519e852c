"""The recipe's schema as tables, for docs/recipes.md."""

import json
from collections.abc import Iterator, Sequence

from repairgym.jobs.recipes.schema import Recipe
from tools.reference.listing import quoted, table
from tools.reference.schemas import Schema, alternatives, choices, kind_of, record_names

_HEADINGS = ("Key", "Takes", "Default", "Meaning")
_TYPES = {"string": "text", "null": "`null`"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_Row = tuple[str, str, str, str]


def recipe_reference() -> str:
    return "\n".join(_Reference(Recipe.model_json_schema()).sections())


class _Reference:
    """A record is described once, and linked from any other key that takes it.

    A top-level key's record gets a section, and so does a list of several kinds. Any other follows its key's row.
    """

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
                yield table(_HEADINGS, self._rows(records[0], f"{title}."))

    def _kinds(self, records: Sequence[Schema], prefix: str) -> Iterator[str]:
        """Keys are grouped by the kinds that have them."""
        kinds = {str(kind_of(record)): record for record in records}
        owners: dict[_Row, list[str]] = {}
        for kind, record in kinds.items():
            for row in self._rows(record, prefix):
                if row[0] != "`kind`":
                    owners.setdefault(row, []).append(kind)
        rows: list[_Row] = []
        groups = dict.fromkeys([*map(tuple, owners.values()), *((kind,) for kind in kinds)])
        for group in sorted(groups, key=lambda group: (-len(group), list(kinds).index(group[0]))):
            purpose = _description(kinds[group[0]]) if len(group) == 1 else ""
            rows.append((f"**{_group_name(group, list(kinds))}**", "", "", purpose))
            rows += [row for row, own in owners.items() if tuple(own) == group]
        yield f"Each has a `kind`, one of {quoted(kinds)}. It takes the keys under each bold row for its kind.\n"
        yield table(_HEADINGS, rows)

    def _rows(self, record: Schema, prefix: str) -> list[_Row]:
        rows: list[_Row] = []
        for key, schema in record["properties"].items():
            names = tuple(record_names(schema))
            record_name, inner = self._record(names, prefix + key) if names else ("", [])
            takes = _values(schema, record_name)
            default = "required" if key in record.get("required", ()) else _default(schema)
            meaning = _description(schema) or " ".join(_description(self._records[name]) for name in names)
            rows.append((f"`{key}`", takes, default, meaning))
            rows += [(f"`{key}.{row[0][1:]}", *row[1:]) for row in inner]
        return rows

    def _record(self, names: tuple[str, ...], path: str) -> tuple[str, list[_Row]]:
        """What the key at `path` takes, and the rows that follow its own."""
        if names in self._titles or len(names) > 1 or "." not in path:
            return _link(self._titles.setdefault(names, path)), []
        record = self._records[names[0]]
        rows = self._rows(record, f"{path}.")
        for (name, *_), title in self._titles.items():
            if self._records[name]["properties"].keys() == record["properties"].keys():
                described = self._rows(self._records[name], f"{title}.")
                return f"{_link(title)}, except as below", [row for row in rows if row not in described]
        return "the keys below", rows


def _group_name(group: Sequence[str], kinds: Sequence[str]) -> str:
    others = [kind for kind in kinds if kind not in group]
    if not others:
        return "Every kind"
    return f"Every kind but {quoted(others)}" if len(others) < len(group) else f"For {quoted(group)}"


def _link(title: str) -> str:
    return f"[`{title}`](#{title.replace('.', '').lower()})"


def _description(schema: Schema) -> str:
    return " ".join(schema.get("description", "").split())


def _values(schema: Schema, record_name: str) -> str:
    """What a key takes. A default of null already shows that the key takes null."""
    options = list(alternatives(schema))
    if _default(schema) == "`null`":
        options = [option for option in options if option.get("type") != "null"]
    return ", ".join(dict.fromkeys(_plain(option, record_name) for option in options))


def _plain(option: Schema, record_name: str) -> str:
    if "$ref" in option:
        return record_name
    if choices(option):
        return quoted(choices(option))
    if option["type"] == "array":
        return f"a list of {_values(option['items'], record_name)}"
    if option["type"] == "object":
        return "a mapping"
    bounds = " and ".join(f"{sign} {option[name]:g}" for name, sign in _BOUNDS.items() if name in option)
    return f"{_TYPES.get(option['type'], option['type'])} {bounds}".strip()


def _default(schema: Schema) -> str:
    value = schema.get("default", {})
    if isinstance(value, dict):
        return ""
    if isinstance(value, list):
        return quoted(item["kind"] if isinstance(item, dict) else item for item in value)
    return f"`{value if value and isinstance(value, str) else json.dumps(value)}`"
