"""The public surface as it is now, and how it differs from what was promised."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any, Literal, get_args, get_origin

import gymnasium
import typer
from fastapi import FastAPI

import repairgym
from repairgym.jobs.api.config import ServiceConfig
from repairgym.jobs.api.peers import peer_routes
from repairgym.jobs.api.routes import own_routes
from repairgym.jobs.api.sessions import session_routes
from repairgym.jobs.cli.main import app
from repairgym.jobs.recipes.loading import shipped_recipes
from repairgym.jobs.recipes.schema import Recipe
from tools.reference.schemas import Schema, alternatives, choices, kind_of, record_names
from tools.reference.stored import stored_names

PYTHON = {
    "repairgym": repairgym.__all__,
    "repairgym.rewards.trainers": ["compute_score", "trl_reward"],
    "repairgym.jobs.api.app": ["build"],
    "repairgym.envs.mini_swe_agent": ["SessionEnvironment", "run"],
}
# Users read these, and do not make them.
ATTRIBUTES = {
    "Attempt": ["task", "text", "reply.format", "reply.form", "verdict", "was_cut_off", "edits"],
    "RepairEnv": ["messages", "reset", "step", "result", "close", "repaired_files", "task", "reply"],
    "GroupRewards": ["rewards", "lengths", "bonus_size"],
    "TokenBatch": ["logprobs", "old_logprobs", "advantages", "lengths", "clip", "clip_high", "episode_means"],
    "Verdict": ["status", "passed", "total", "share_passed", "message", "tests.name", "tests.status", "tests.message"],
}


@dataclasses.dataclass(frozen=True)
class Promise:
    required: bool = False
    position: int | None = None
    accepts: list[str] = dataclasses.field(default_factory=list)
    """Types, or single values."""
    default: str | None = None


Surface = dict[str, Promise]
"""A name is a path with spaces, as in `recipe env max_reply_tokens`."""
_Entries = Iterator[tuple[str, Promise]]


@cache
def public_surface() -> Surface:
    settings = {"recipe": Recipe, "serve": ServiceConfig, "task": repairgym.Task}
    schemas = {name: model.model_json_schema() for name, model in settings.items()}
    return dict(
        [
            *_python(),
            *_environments(),
            *_commands("repairgym", typer.main.get_command(app)),
            *_routes(),
            *((f"stored {name}", Promise(default=value)) for name, value in stored_names().items()),
            *((f"shipped {name}", Promise()) for name in shipped_recipes()),
            *((name, Promise()) for name in schemas),
            *(entry for name, schema in schemas.items() for entry in _keys(name, schema, schema["$defs"])),
        ]
    )


def incompatibilities(old: Surface, new: Surface, changelog: str = "") -> list[str]:
    found = [f"{name} is gone" for name in old if name not in new]
    for name, now in new.items():
        before = old.get(name)
        if before is None:
            if now.required and _had_keys(old.get(name.rpartition(" ")[0])):
                found.append(f"{name} is now required")
            continue
        if now.required and not before.required:
            found.append(f"{name} is now required")
        if before.position not in (None, now.position):
            found.append(f"{name} has moved")
        lost = [each for each in before.accepts if not _accepts(now, each)]
        if lost and now.accepts:
            found.append(f"{name} no longer accepts {', '.join(lost)}")
        if before.default not in (None, now.default) and not _is_announced(name, now.default, changelog):
            found.append(f"{name} was {before.default}, and is now {now.default}")
    return found


def _had_keys(parent: Promise | None) -> bool:
    """A setting that was plain text may gain a longer form, with keys that only that form requires."""
    return parent is not None and parent.accepts != ["string"]


def _is_announced(name: str, default: str | None, changelog: str) -> bool:
    """Whether the changelog names this new default, as in "`strict` is `true`". A stored digest can never change."""
    if default is None or name.startswith("stored "):
        return False
    words = name.split()
    for key, value in re.findall(r"`([\w.-]+)` is (?:now )?`([^`]+)`", changelog):
        parts = key.split(".")
        if words[-len(parts) :] == parts and default in (value, json.dumps(value)):
            return True
    return False


def _default(value: object) -> str | None:
    """A record's defaults are those of its own keys."""
    if value is inspect.Parameter.empty or isinstance(value, dict):
        return None
    items = [each["kind"] if isinstance(each, dict) else each for each in value] if isinstance(value, list) else None
    return json.dumps(value if items is None else items, default=str)


def _accepts(promise: Promise, value: str) -> bool:
    wider = "string" if value.startswith("'") else "number" if value == "integer" else None
    return value in promise.accepts or wider in promise.accepts


def _python() -> _Entries:
    for module, names in PYTHON.items():
        for name in names:
            value, path = getattr(import_module(module), name), f"python {module}.{name}"
            yield path, Promise()
            if name in ATTRIBUTES:
                yield from ((f"{path} {each}", Promise()) for each in ATTRIBUTES[name] if _has(value, each))
            elif inspect.isfunction(value) or dataclasses.is_dataclass(value):
                yield from _parameters(path, value)


def _parameters(path: str, function: Any) -> _Entries:
    for number, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is not each.VAR_KEYWORD:
            position = None if each.kind is each.KEYWORD_ONLY else number
            yield f"{path} {each.name}", Promise(each.default is each.empty, position, default=_default(each.default))


def _has(record: Any, attribute: str) -> bool:
    """In `tests.name`, the second name is of the field's record, or of each in its tuple."""
    name, _, inner = attribute.partition(".")
    types = {name: kind for base in record.__mro__ for name, kind in inspect.get_annotations(base).items()}
    if inner and name in types:
        return _has((get_args(types[name]) or [types[name]])[0], inner)
    return name in types or hasattr(record, name)


def _environments() -> _Entries:
    import_module("repairgym.jobs.gym")
    for name, spec in gymnasium.registry.items():
        if spec.namespace == "RepairGym":
            yield f"environment {name}", Promise()
            for path, promise in _parameters(name, inspect.getclosurevars(spec.entry_point).nonlocals["make"]):
                yield f"environment {path}", dataclasses.replace(promise, position=None)


def _commands(path: str, command: Any) -> _Entries:
    yield path, Promise()
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for number, argument in enumerate(arguments):
        yield f"{path} {argument.name.upper()}", Promise(argument.required, number)
    for option in command.params:
        if option not in arguments and not option.hidden:
            kind = option.type_descriptor.annotation
            accepts = [repr(choice) for choice in get_args(kind)] if get_origin(kind) is Literal else []
            for flag in (*option.opts, *option.secondary_opts):
                yield (
                    f"{path} {flag}",
                    Promise(option.required, None, accepts, None if option.required else _default(option.default)),
                )
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from _commands(f"{path} {name}", inner)


def _routes() -> _Entries:
    server = FastAPI()
    for routes in (own_routes, session_routes, peer_routes):
        server.include_router(routes(None))
    document = server.openapi()
    records = document["components"]["schemas"]
    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            path = f"http {method.upper()} {route}"
            yield path, Promise()
            if "requestBody" in operation:
                [name] = record_names(operation["requestBody"]["content"]["application/json"]["schema"])
                yield from _keys(path, records[name], records)


def _keys(path: str, record: Schema, records: Mapping[str, Schema]) -> _Entries:
    for key, schema in record["properties"].items():
        accepts = [
            each
            for option in alternatives(schema)
            for each in [*map(repr, choices(option))] or [option.get("type", "object")]
        ]
        default = _default(schema.get("default", inspect.Parameter.empty))
        yield f"{path} {key}", Promise(key in record.get("required", ()), None, sorted(set(accepts)), default)
        for name in record_names(schema):
            kind = kind_of(records[name])
            if kind:
                yield f"{path} {key} {kind}", Promise()
            if name != "Task":
                yield from _keys(" ".join(filter(None, [path, key, kind])), records[name], records)
