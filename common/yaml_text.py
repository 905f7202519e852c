"""Reads YAML, with bounds on what a small file can expand to."""

from typing import Any

import yaml

from repairgym.common.errors import InputError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 4 << 20, 100_000, 32


class _Loader(yaml.SafeLoader):
    """A safe loader that bounds a document's depth and size, counting an alias each time that it is used."""

    def construct_document(self, node: yaml.Node) -> Any:
        pending, count, size = [(node, 1)], 0, 0
        while pending:
            own, depth = pending.pop()
            count, size = count + 1, size + len(own.value)
            if depth > MAX_DEPTH or count > MAX_VALUES or size > MAX_BYTES:
                problem = "it is nested too deeply" if depth > MAX_DEPTH else "it is too large, with its aliases"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=own.start_mark)
            if isinstance(own, yaml.MappingNode):
                _refuse_repeated_keys(own)
                pending += [(part, depth + 1) for pair in own.value for part in pair]
            elif isinstance(own, yaml.SequenceNode):
                pending += [(item, depth + 1) for item in own.value]
        return super().construct_document(node)


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    """Raises for a key that is given twice. YAML would let the second win, and silently lose settings."""
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
        seen.add(key.value)


def parse_yaml(text: str | bytes, place: str) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{place} is larger than {MAX_BYTES >> 20} MB")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{place}{line}: not valid YAML: {error.problem}") from None
    except RecursionError:
        raise InputError(f"{place[:200]}: not valid YAML: it is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{place}: not valid YAML in UTF-8: {error}") from None
