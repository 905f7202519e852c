"""Turns judged traces into pairs of a rejected and an accepted program."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Name, String

from repairgym.common import InputError
from repairgym.tasks.histories.records import Pair, Trace
from repairgym.tasks.split import held_out_families
from repairgym.tasks.task import Language

_SHORTEST_NAME = 4
_lexer = cache(get_lexer_by_name)


def pseudonymise(traces: Sequence[Trace]) -> list[Trace]:
    """Numbers the authors by a hash of their code, so that a pseudonym reveals neither name nor order of rows."""
    work = defaultdict(list)
    for trace in traces:
        work[trace.author].append([trace.problem, *(version.code for version in trace.submissions)])
    authors = sorted(work, key=lambda author: hashlib.sha256(ascii(sorted(work[author])).encode()).digest())
    numbers = {author: number for number, author in enumerate(authors, 1)}
    ordered = sorted(traces, key=lambda trace: (trace.problem, numbers[trace.author], trace.language))
    return [trace.model_copy(update={"author": f"author-{numbers[trace.author]}"}) for trace in ordered]


def count_signed(traces: Sequence[Trace]) -> int:
    """How many submissions hold their author's name, which pseudonyms do not hide."""
    return sum(
        trace.author.casefold() in version.code.casefold()
        for trace in traces
        if len(trace.author) >= _SHORTEST_NAME
        for version in trace.submissions
    )


def make_pairs(traces: Sequence[Trace], held_out: float) -> tuple[list[Pair], int]:
    """Returns the pairs, and how many were dropped since their rejected program nearly duplicates another."""
    every = [pair for trace in traces for pair in _pairs_of(trace)]
    distinct: dict[tuple[str, str, tuple[str, ...]], Pair] = {}
    for pair in every:
        key = (pair.problem, pair.language, skeleton(pair.rejected, pair.language))
        # Of near-duplicates, one that shows a failed attempt at a repair is worth more.
        if key not in distinct or (pair.next_rejected and not distinct[key].next_rejected):
            distinct[key] = pair
    sizes = Counter(pair.problem for pair in distinct.values())
    try:
        chosen = held_out_families(sizes, held_out) if sizes else set()
    except InputError:
        message = f"holding out whole problems, of {len(sizes)}, leaves none to train on; lower --held-out"
        raise InputError(message) from None
    numbers, pairs = Counter[str](), []
    for pair in distinct.values():
        numbers[pair.id] += 1
        update = {"id": f"{pair.id}/{numbers[pair.id]}", "held_out": pair.problem in chosen}
        pairs.append(pair.model_copy(update=update))
    return pairs, len(every) - len(pairs)


def skeleton(code: str, language: Language) -> tuple[str, ...]:
    """Normalises a program's tokens, so that comments, layout and the names of variables make no difference."""
    tokens = [
        (kind, text if kind in String else text.strip())
        for kind, text in _lexer(language).get_tokens(code)
        if (kind not in Comment or kind in Comment.Preproc or kind in Comment.PreprocFile)
        and (text.strip() or kind in String)
    ]
    texts = ["", *(text for _, text in tokens), ""]
    names: dict[str, str] = {}
    return tuple(
        names.setdefault(text, f"${len(names)}")
        if kind is Name and re.fullmatch(r"\w+", text) and texts[at] != "." and texts[at + 2] != "("
        else text
        for at, (kind, text) in enumerate(tokens)
    )


def _pairs_of(trace: Trace) -> Iterator[Pair]:
    """Pairs the first accepted program with each rejected one before it. Later submissions repair nothing."""
    end = next((at for at, version in enumerate(trace.submissions) if version.accepted), 0)
    accepted = trace.submissions[end].code
    rejected = {v.code: v for v in trace.submissions[:end] if v.accepted is False and v.code != accepted}
    for code, following in pairwise([*rejected, None]):
        assert code is not None
        yield Pair(
            id=f"{trace.problem}/{trace.author}",
            problem=trace.problem,
            author=trace.author,
            language=trace.language,
            rejected=code,
            accepted=accepted,
            next_rejected=following,
            feedback=rejected[code].feedback,
        )
