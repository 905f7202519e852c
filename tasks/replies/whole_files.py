"""Chooses, among a reply's code blocks, those that are the repaired files."""

import re
from collections.abc import Callable, Mapping

from repairgym.tasks.patches.patch import Patch, PatchError
from repairgym.tasks.replies.fences import Block, named_path

_NOT_CODE = frozenset({"text", "txt", "plaintext", "output", "console", "shell", "bash", "sh", "pycon", "json"})
_ASIDE = re.compile(r"\b(?:output|prints|input|example|usage|try it|to test|to run|result)s?\b", re.IGNORECASE)
_ANSWER = re.compile(r"\b(?:fix|fixed|corrected|updated|repaired|solution)\b", re.IGNORECASE)
_DEFINITION = re.compile(
    r"\b(?:def|class|function)[ \t]++(\w++)"  # Python, and classes in any language.
    r"|^(?:const|let|var)[ \t]++(\w++)[ \t]*+=[ \t]*+(?:\(|function|async)"
    r"|\b(?!(?:if|for|while|switch|catch|main)\b)(\w++)[ \t]*+\([^(){};]*+\)\s*+\{",  # C, C++ and Java.
    re.MULTILINE,
)
_ASSIGNMENT = re.compile(r"^[ \t]*+([\w \t,*()\[\]]++)(?::[^=\n]*+)?=(?!=)", re.MULTILINE)
_WORD = re.compile(r"\b[^\W\d]\w*+")


def read_whole(blocks: list[Block], files: Mapping[str, str]) -> Patch:
    """Reads code blocks as whole files. `files` are those that the prompt showed. Raises PatchError."""
    closed = [block for block in blocks if block.closed]
    if not closed:
        raise PatchError("the code block is not closed")
    named: dict[str, list[Block]] = {}
    for block in closed:
        if path := named_path(block.label, files):
            named.setdefault(path, []).append(block)
    only = next(iter(files)) if len(files) == 1 else None
    if not named or (only is not None and only not in named):
        if only is None:
            raise PatchError("a code block does not say which file it is for")
        named = {only: closed}
    return Patch.from_files({path: _answer(own, files.get(path, "")) for path, own in named.items()})


def _answer(blocks: list[Block], before: str) -> str:
    """Picks the repaired file among blocks. Models often quote the bug first, and add an example or output last."""
    if len(blocks) == 1:
        return blocks[0].text
    names, buggy = _defined(before), before.strip()
    variables, words = _assigned(before), set(_WORD.findall(before))

    def is_example(code: str) -> bool:
        """Whether it only uses what the file sets, as `print(x)` does, or has nothing in common with the file."""
        if variables & _assigned(code) or names & _defined(code):
            return False
        used = set(_WORD.findall(code))
        return bool(used & variables) or (bool(words) and used.isdisjoint(words))

    preferences: list[Callable[[Block], int]] = [
        lambda block: block.text.strip() != buggy,
        lambda block: block.language not in _NOT_CODE,
        lambda block: len(names & _defined(block.text)),
        lambda block: block is blocks[0] or not is_example(block.text),
        lambda block: bool(_ANSWER.search(block.label)) or not _ASIDE.search(block.label),
    ]
    for preference in preferences:
        scores = list(map(preference, blocks))
        best = max(scores)
        blocks = [block for block, score in zip(blocks, scores, strict=True) if score == best]
    longest = max(len(block.text) for block in blocks)
    return [block.text for block in blocks if 2 * len(block.text) >= longest][-1]


def _assigned(code: str) -> set[str]:
    """The words to the left of each assignment. A call's keyword argument is none."""
    targets = (left for left in _ASSIGNMENT.findall(code) if left.count("(") == left.count(")"))
    return {word for left in targets for word in _WORD.findall(left)}


def _defined(code: str) -> set[str]:
    return {"".join(names) for names in _DEFINITION.findall(code)}
