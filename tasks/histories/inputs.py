"""New test inputs, by mutation of known ones.

Nothing says which inputs a problem allows, so a mutant keeps the shape of its parent. Its numbers stay within the
range of the samples, and a number that counts what follows it changes only when that does.
"""

import random
import re
from collections.abc import Sequence

_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,9})?")
_TRIES_FOR_EACH = 10

Lines = list[list[str]]


def mutate_inputs(samples: Sequence[str], count: int, seed: str) -> list[str]:
    """Up to `count` distinct inputs, none of them a sample."""
    rng, found = random.Random(seed), dict.fromkeys(samples)
    parents = [[line.split(" ") for line in sample.split("\n")] for sample in samples]
    values = [lines[row][column] for lines in parents for row, column in _free_places(lines)]
    numbers, num_samples = sorted(filter(_NUMBER.fullmatch, values), key=float), len(found)
    for _ in range(_TRIES_FOR_EACH * count if samples else 0):
        if len(found) - num_samples == count:
            break
        lines = [list(line) for line in rng.choice(parents)]
        places = _free_places(lines)
        for row, column in rng.sample(places, min(len(places), rng.choice((1, 1, 2, 3, len(places))))):
            neighbours = [lines[r][c] for r, c in places]
            lines[row][column] = _vary(lines[row][column], neighbours, numbers, rng)
        if rng.random() < 0.3:
            _shorten(lines, rng)
        found["\n".join(map(" ".join, lines))] = None
    return list(found)[num_samples:]


def _counted(lines: Lines, row: int, column: int) -> list[tuple[int, int | None]] | None:
    """If this word is a count, the words, or whole lines, that it counts."""
    if not re.fullmatch(r"[1-9]\d{0,8}", lines[row][column], re.ASCII):
        return None
    size, later = int(lines[row][column]), [r for r in range(row + 1, len(lines)) if any(lines[r])]
    candidates: list[list[tuple[int, int | None]]] = [
        [(r, c) for r in later[:1] for c, word in enumerate(lines[r]) if word],
        [(r, None) for r in later] if row == 0 else [],
        [(row, c) for c in range(1, len(lines[row])) if lines[row][c]] if column == 0 else [],
    ]
    return next((items for items in candidates if len(items) == size), None)


def _free_places(lines: Lines) -> list[tuple[int, int]]:
    words = ((row, column) for row, line in enumerate(lines) for column, word in enumerate(line) if word.strip())
    return [place for place in words if _counted(lines, *place) is None]


def _shorten(lines: Lines, rng: random.Random) -> None:
    """Drops some of what the first word counts."""
    if items := _counted(lines, 0, 0):
        dropped = rng.sample(items, rng.randrange(len(items)))
        lines[0][0] = str(len(items) - len(dropped))
        for row, column in sorted(dropped, reverse=True):
            if column is None:
                del lines[row]
            else:
                del lines[row][column]


def _vary(word: str, neighbours: Sequence[str], numbers: Sequence[str], rng: random.Random) -> str:
    """Mutates one word. Numbers favour ties with a neighbour and the ends of the range, where programs go wrong."""
    if not _NUMBER.fullmatch(word):
        at = rng.randrange(len(word))
        shuffled = "".join(rng.sample(word, len(word)))
        return rng.choice([word[::-1], shuffled, word[:at] + word[at + 1 :] or word, word[: at + 1] + word[at:]])
    digits = len(word.partition(".")[2])
    alike = [number for number in numbers if ("." in number) == bool(digits)] or [word]
    ties = [other for other in neighbours if _NUMBER.fullmatch(other) and ("." in other) == bool(digits)]
    if digits:
        between = [f"{rng.uniform(float(alike[0]), float(alike[-1])):.{digits}f}" for _ in range(2)]
    else:
        low, high = min(map(int, alike)), max(map(int, alike))
        between = [str(rng.randint(low, high)), str(min(max(int(word) + rng.randint(-3, 3), low), high))]
    return rng.choice([*between, *between, alike[0], alike[-1], rng.choice(alike), rng.choice(ties)])
