"""Tells the user, in plain words, when the metrics show that RL is going wrong."""

from collections.abc import Iterator, Mapping
from statistics import fmean

WINDOW = 5
"""A warning rests on this many steps in a row."""
_COLLAPSED_SHARE, _COLLAPSED_NATS = 0.1, 0.01
_MAX_FALL_IN_FORM = 0.2
_WATCHED = ("tied_groups", "entropy", "cut_off", "pass_rate", "well_formed")
History = dict[str, list[float]]
"""For each watched metric, its values in the first window and then in the latest."""


def record(history: History, metrics: Mapping[str, float]) -> None:
    for name in metrics.keys() & _WATCHED:
        values = [*history.get(name, ()), metrics[name]]
        history[name] = values[:WINDOW] + values[WINDOW:][-WINDOW:]


def find_problems(history: History) -> Iterator[tuple[str, str]]:
    """Yields a name for each problem, and a description with its remedy."""
    latest = {name: fmean(values[-WINDOW:]) for name, values in history.items() if len(values) >= WINDOW}
    has_mastered = latest.get("pass_rate", 0) > 0.5
    if latest.get("tied_groups") == 1:
        remedy = "harder tasks or a higher `temperature`" if has_mastered else "more SFT, easier tasks or larger groups"
        problem = f"no group has had a signal for {WINDOW} steps, because all the samples of each got the same reward"
        yield "no_signal", f"{problem}; try {remedy}"
    if latest.get("cut_off", 0) > 0.5:
        problem = f"{latest['cut_off']:.0%} of the replies are cut off at the token limit"
        yield "cut_off", f"{problem}; raise env.max_reply_tokens, or add the `cut_off` reward"
    was_formed = fmean(history["well_formed"][:WINDOW]) if "well_formed" in latest else 0
    if was_formed - latest.get("well_formed", 0) > _MAX_FALL_IN_FORM:
        problem = f"the share of well-formed replies has fallen from {was_formed:.0%} to {latest['well_formed']:.0%}"
        yield (
            "format_drift",
            f"{problem}, and evaluation refuses the others; add the `format` reward, and leave `strict` on",
        )
    first = fmean(history["entropy"][:WINDOW]) if "entropy" in latest else 0
    if first and latest["entropy"] < min(_COLLAPSED_SHARE * first, _COLLAPSED_NATS):
        problem = f"entropy has collapsed from {first:.2g} to {latest['entropy']:.2g}, so the policy hardly explores"
        yield "entropy_collapse", f"{problem}; try a lower `lr`, or a higher `kl_coefficient` or `clip_high`"
