"""Adds feedback. The correct kind describes a change that was accepted, and the wrong kind one that was not."""

from collections import Counter, defaultdict

from repairgym.jobs.console import say
from repairgym.jobs.datasets.histories.folder import AddedFeedback, DataFolder, content_of
from repairgym.jobs.evaluation.cached_policy import CachedPolicy
from repairgym.tasks import Feedback, fence, write_diff
from repairgym.tasks.histories.records import Pair, files_of

# One request serves for both kinds, so that their tone does not tell them apart.
_REQUEST = (
    "The program fails its tests, and the diff shows how it should change. In two or three sentences, tell its author "
    "what is wrong and how to mend it. They cannot see the diff, so do not mention it, and write no code."
)


def add_feedback(folder: DataFolder, annotator: CachedPolicy) -> None:
    """Has the model write both kinds for each pair. A pair that was published with correct feedback keeps it."""
    problems = folder.problems()
    wanted = [
        (pair, is_correct, target)
        for pair in folder.pairs()
        for is_correct, target in ((True, None if pair.feedback else pair.accepted), (False, pair.next_rejected))
        if target is not None
    ]
    prompts = [(_prompt(problems[pair.problem].description, pair, target), 0) for pair, _, target in wanted]
    written: dict[str, list[Feedback]] = defaultdict(list)
    counts = Counter[str]()
    replies = annotator.ask(prompts, 0)
    for (pair, is_correct, target), reply in zip(wanted, replies, strict=True):
        if not (text := (reply or "").strip()):
            counts["prompts too long" if reply is None else "empty replies"] += 1
            continue
        counts["correct" if is_correct else "wrong"] += 1
        repair = None if is_correct else files_of(pair.language, target)
        feedback = Feedback(text=text, correct=is_correct, repair=repair, source=f"model:{annotator.model}")
        written[content_of(pair)].append(feedback)
    folder.write("feedback", (AddedFeedback(pair=key, feedback=tuple(own)) for key, own in written.items()))
    folder.report("feedback", {"model": annotator.model, **{name.replace(" ", "_"): n for name, n in counts.items()}})
    tally = ", ".join(f"{count} {name}" for name, count in counts.items())
    say(f"Feedback by {annotator.model}: {tally or 'none needed'}")


def _prompt(description: str, pair: Pair, target: str) -> str:
    diff = write_diff(files_of(pair.language, pair.rejected), files_of(pair.language, target), context=1)
    return "\n\n".join(filter(None, [description, fence(pair.rejected, pair.language), fence(diff, "diff"), _REQUEST]))
