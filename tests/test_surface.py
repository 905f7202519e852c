"""The public surface is kept, and the pages that list it are current."""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def files(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return import_module("tools.reference.files")


def test_nothing_public_is_removed_or_changed_incompatibly(files):
    assert files.broken_promises() == []


def test_the_generated_files_are_current(files):
    stale = [path.name for path, text in files.generated().items() if path.read_text() != text]
    assert not stale, "run `python -m tools.reference`"


def test_all_that_the_docs_import_is_public(files):
    text = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    imports = re.findall(r"^from (repairgym\S*) import (.+)", text, re.MULTILINE)
    names = {f"{module}.{name.strip()}" for module, names in imports for name in names.split(",")}
    names |= set(re.findall(r"\b(repairgym\.\w+)\(", text))
    assert names
    assert {f"python {name}" for name in names} <= files.public_surface().keys()


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("repairgym grade --out", None, "is gone"),
        ("recipe stages ppo rewards learned line", None, "is gone"),
        ("python repairgym.Verdict tests.status", None, "is gone"),
        ("http POST /v1/repair seed", {"required": True}, "is now required"),
        ("python repairgym.grade repairs", {"position": 2}, "has moved"),
        ("repairgym grade --backend", {"accepts": ["'docker'"]}, "no longer accepts 'bubblewrap'"),
        ("recipe stages sft lr", {"accepts": ["integer"]}, "no longer accepts number"),
        ("recipe stages ppo clip", {"default": "0.3"}, "was 0.2, and is now 0.3"),
        ("repairgym eval --seed", {"default": "1"}, "was 0, and is now 1"),
        ("stored manifest.json parted_at_step", None, "is gone"),
        ("repairgym grade --out", {"required": False}, None),
        ("recipe seed", {"accepts": ["number", "null"]}, None),
    ],
)
def test_the_guard_tells_what_breaks_from_what_does_not(files, name, change, complaint):
    old = files.public_surface()
    new = dict(old)
    promise = new.pop(name)
    if change:
        new[name] = replace(promise, **change)
    assert files.incompatibilities(old, new) == ([f"{name} {complaint}"] if complaint else [])


@pytest.mark.parametrize(
    ("name", "default", "changelog", "is_allowed"),
    [
        ("recipe stages ppo clip", "0.3", "| PPO's `clip` is `0.3` | Set `clip: 0.2` |", True),
        ("recipe stages ppo clip", "0.3", "`stages.ppo.clip` is now `0.3`", True),
        ("recipe env reply_format", '"diff"', "`env.reply_format` is `diff`", True),
        ("repairgym eval --seed", "1", "`--seed` is `1`", True),
        ("recipe stages grpo clip", "0.3", "`stages.ppo.clip` is `0.3`", False),
        ("recipe stages ppo clip", "0.3", "`clip` is `0.4`, and `value_clip` is `0.3`", False),
        ("recipe stages ppo strict", "false", "| `strict` is `true` | Set `strict: false` |", False),
        ("stored task-digest stdio", "0", "`stdio` is `0`", False),
    ],
)
def test_a_default_may_change_only_to_what_the_changelog_names(files, name, default, changelog, is_allowed):
    old = files.public_surface()
    new = old | {name: replace(old[name], default=default)}
    assert len(files.incompatibilities(old, new)) == 1
    assert (files.incompatibilities(old, new, changelog) == []) == is_allowed


def test_only_a_new_command_may_bring_a_required_flag(files):
    old, needed = files.public_surface(), files.Promise(required=True)
    new = old | {"repairgym new": files.Promise(), "repairgym new --key": needed, "repairgym grade --key": needed}
    assert files.incompatibilities(old, new) == ["repairgym grade --key is now required"]
