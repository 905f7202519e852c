"""How often `compare` names a winner, and how often the intervals hold the truth, on simulated evaluations.

Each program has a difficulty that both policies share, and a part of its own for each policy, so its tasks pass
together. It prints a Markdown table.
"""

import argparse
from collections.abc import Callable

import numpy as np

from repairgym.jobs.evaluation.statistics import paired_gain, pass_rate

SHAPES: dict[str, Callable[[int], list[int]]] = {
    "1": lambda count: [1] * count,
    "8": lambda count: [8] * count,
    "1 to 30": lambda count: [max(30 // rank, 1) for rank in range(1, count + 1)],
}


def attempts(random: np.random.Generator, sizes: list[int], rates: tuple[float, float]) -> list[list[float]]:
    """Each policy's result on each task. Its expected pass rate is the one given."""
    shared, results = random.random(len(sizes)), []
    for rate in rates:
        ease = np.repeat(np.where(random.random(len(sizes)) < 0.7, shared, random.random(len(sizes))), sizes)
        draws = np.where(random.random(len(ease)) < 0.7, ease, random.random(len(ease)))
        results.append((draws < rate).astype(float).tolist())
    return results


def measure(sizes: list[int], rate: float, gain: float, num_trials: int) -> list[float]:
    """The shares of false winners, of gains that are found, and of intervals that hold the gain and the rate."""
    random, outcomes = np.random.default_rng(0), []
    families = np.repeat(np.arange(len(sizes)), sizes).astype(str).tolist()
    for _ in range(num_trials):
        first, second = attempts(random, sizes, (rate, rate))
        equal, score = paired_gain(first, second, families), pass_rate(first, families)
        worse = rate if rate + gain < 1 else rate - gain
        better = paired_gain(*attempts(random, sizes, (worse, worse + gain)), families)
        is_false = not equal.low <= 0 <= equal.high
        outcomes.append([is_false, better.low > 0, better.low <= gain <= better.high, score.low <= rate <= score.high])
    return list(np.mean(outcomes, axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, nargs="+", default=[2, 5, 10, 30, 100])
    parser.add_argument("--rates", type=float, nargs="+", default=[0.05, 0.4, 0.9])
    parser.add_argument("--gain", type=float, default=0.2)
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args()
    print("| Programs | Tasks of each | Pass rate | False winner | Gain found | Gain covered | Rate covered |")
    print("|---|---|---|---|---|---|---|")
    for count in options.programs:
        for name, sizes_of in SHAPES.items():
            for rate in options.rates:
                shares = measure(sizes_of(count), rate, options.gain, options.trials)
                print(f"| {count} | {name} | {rate:.0%} |", *(f"{share:.1%} |" for share in shares), flush=True)
