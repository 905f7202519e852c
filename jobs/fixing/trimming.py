"""Takes out of a repair the spans that it does not need."""

from collections.abc import Callable, Mapping

from repairgym.jobs.fixing.project import Texts
from repairgym.rewards.effects import MAX_EXACT_SPANS, subsets_to_run
from repairgym.tasks.patch import Patch
from repairgym.tasks.spans import find_spans, undo_spans


def trim(sources: Mapping[str, str], repair: Texts, passes: Callable[[Texts], bool]) -> Texts:
    """The fewest spans that pass or, where there are many, a set from which none can be taken. It is never empty."""
    patch = Patch.from_files(repair)
    spans = find_spans(patch, sources)
    everything = kept = frozenset(range(len(spans)))

    def only(numbers: frozenset[int]) -> Texts:
        texts = undo_spans(patch, sources, spans, everything - numbers).apply(sources)
        return {path: text or "" for path, text in texts.items() if text != sources[path]}

    while len(kept) > 1:
        numbers = sorted(kept)
        subsets = (frozenset(numbers[n] for n in subset) for subset in subsets_to_run(len(numbers)) if subset)
        smaller = next((subset for subset in subsets if passes(only(subset))), None)
        if smaller is None or len(kept) <= MAX_EXACT_SPANS:
            return only(smaller or kept)
        kept = smaller
    return only(kept)
