"""Adds feedback to pairs. The wrong kind describes the change to the author's next program, which was rejected too."""

from repairgym.jobs.datasets.feedback import Annotator, Change
from repairgym.jobs.datasets.histories.folder import AddedFeedback, DataFolder, content_of
from repairgym.tasks.histories.records import Pair, files_of


def add_feedback(folder: DataFolder, annotator: Annotator) -> None:
    """Has the model write both kinds for each pair. A pair that was published with correct feedback keeps it."""
    problems = folder.problems()
    wanted = [
        (content_of(pair), _change(problems[pair.problem].description, pair, target, is_correct=is_correct))
        for pair in folder.pairs()
        for is_correct, target in ((True, None if pair.feedback else pair.accepted), (False, pair.next_rejected))
        if target is not None
    ]
    written = annotator.describe(wanted)
    folder.write("feedback", (AddedFeedback(pair=key, feedback=tuple(own)) for key, own in written.items()))
    counts = {name.replace(" ", "_"): count for name, count in annotator.counts.items()}
    folder.report("feedback", {"model": annotator.policy.model, **counts})


def _change(description: str, pair: Pair, target: str, *, is_correct: bool) -> Change:
    before, after = (files_of(pair.language, program) for program in (pair.rejected, target))
    return Change(description, pair.language, before, after, is_correct)
