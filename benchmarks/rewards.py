"""Measures what a reward costs as a share of a plain run of the project's suite, and checks that it is the same reward.

Give a file of tasks and a file of predictions, as `repairgym grade` reads them, for each project. The tasks are
pytest's, in local repositories.

The cost of a reward includes a new worker's start. It leaves out what a machine does once and keeps on disk: preparing
the environment, compiling the project, and measuring and recording the suite. The last is timed, and given beside it.
It is compared with the process of a plain `pytest` on the project's own code, with its bytecode kept. The plain
rewards come from running all the listed tests and then, if they earn anything, the whole suite in one piece. Those
runs are slow, so they are kept in --work, and an interrupted benchmark goes on from there.
"""

import argparse
import os
import statistics
import sys
from collections import Counter, defaultdict
from pathlib import Path

from projects import LIMITS, OPTIONS, processor_seconds, project_task, time_plain_pytest

from repairgym.jobs.store import JsonlCache, digest
from repairgym.rewards.rules import detail_for, verdict_reward
from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.sandbox.grading.protection import patched_files
from repairgym.sandbox.selection.suite_modules import suite_modules
from repairgym.sandbox.warm.head_starts import RUNS_BEFORE_TRIAL
from repairgym.tasks import Patch, PatchError, Submission, load_tasks, read_predictions, reference_of
from repairgym.tasks.analysis.code_changes import changed_functions, syntax_digest
from repairgym.tasks.making.whole_suite import WholeSuite, earns_credit, listed_only

REWARDS = {"all or nothing": 0, "partial credit": 1}
NUM_REPEATS = 30
OUTCOMES = ("failing", "passing")
KINDS = ("did not apply", "same as another", "inside functions", "module-level", "cross-file")


def plain_seconds(task, config):
    """The processor time of pytest on the task's commit. It is given the test modules if it cannot run without."""
    whole = project_task(Path(task.repository.path)).model_copy(update={"repository": task.repository})
    with LocalGrader(config) as grader:
        session = grader.open_session(whole, LIMITS)
        for paths in ((), whole.tests.files):
            runs = [{"path": None, "arguments": [*OPTIONS, *task.tests.options, *paths]}] * 3
            timed = [run["plain"] for run in time_plain_pytest(session, runs, is_first=True)]
            if all(os.waitstatus_to_exitcode(status) in (0, 1) for _, status in timed):
                return statistics.median(seconds for seconds, _ in timed)
    sys.exit(f"pytest cannot run in {task.repository.path}")


def changes_of(task, patch, tree):
    """The new text of each file that the repair changes, or None if it does not apply."""
    try:
        files = patched_files(task, patch, tree)
    except PatchError:
        return None
    sources = task.sources(tree)
    return {path: text for path, text in files.items() if text != sources.get(path)}


def kinds_of(samples, trees):
    """What each repair changes. One that has the syntax of an earlier repair of its task is the same as that."""
    seen = set()
    for task, patch in samples:
        tree = trees[task.id]
        if (changes := changes_of(task, patch, tree)) is None:
            yield "did not apply"
            continue
        key = digest(task.id, {path: text and (syntax_digest(text) or text) for path, text in sorted(changes.items())})
        sources = task.sources(tree)
        if key in seen:
            yield "same as another"
        elif changes.keys() - reference_of(task).paths:
            yield "cross-file"
        elif any(changed_functions(sources.get(path, ""), text or "") is None for path, text in changes.items()):
            yield "module-level"
        else:
            yield "inside functions"
        seen.add(key)


class PlainRuns:
    """Rewards from runs in which nothing is left out, stopped early or shared."""

    def __init__(self, grader):
        self._grader, self._controls = grader, {}

    def reward(self, task, patch):
        """With full partial credit, so that 1 is a pass."""
        [verdict] = self._grader.grade([Submission(listed_only(task), patch)])
        reward = verdict_reward(task, verdict, 1, "fixed")
        if not earns_credit(task, verdict):
            return reward
        required = self._control(task, reference_of(task)) - set(task.tests.listed)
        if verdict.status != "passed":
            required = required & self._control(task, Patch())
        return reward if required <= self.passing(task, patch) else 0.0

    def _control(self, task, patch):
        """What passes with the reference or with the bug. Bugs that were injected in one commit share the first.

        It runs twice, since the names of some tests hold the time of day.
        """
        tree = self._grader.tree_of(task)
        code = {path: text for path, text in patched_files(task, patch, tree).items() if text != tree.get(path)}
        key = digest(repr(task.repository), code)
        if key not in self._controls:
            self._controls[key] = self.passing(task, patch) & self.passing(task, patch)
        return self._controls[key]

    def passing(self, task, patch):
        modules = suite_modules(task.tests, task.sources(self._grader.tree_of(task)))
        [verdict] = self._grader.grade([WholeSuite(task, modules, None).submission(patch, list(modules), ())])
        return {test.name for test in verdict.or_raise(task).tests if test.status == "passed"}


def plain_rewards(samples, trees, config, work):
    keys = [digest(task.model_dump_json(), changes_of(task, patch, trees[task.id])) for task, patch in samples]
    with LocalGrader(config.model_copy(update={"cache_size": 0})) as grader:
        runs = PlainRuns(grader)
        keyed = list(zip(keys, samples, strict=True))
        return JsonlCache(work).resolve("plain runs", keyed, lambda new: enumerate(runs.reward(*each) for each in new))


def scaled(plain, partial_credit):
    return plain if partial_credit else float(plain == 1)


def comes_by_chance(reward, sample, config, partial_credit):
    """Whether another plain run gives this reward too, as one may where the repair or its tests are random."""
    with LocalGrader(config.model_copy(update={"cache_size": 0})) as grader:
        runs = PlainRuns(grader)
        return any(scaled(runs.reward(*sample), partial_credit) == reward for _ in range(NUM_REPEATS))


def seconds_once(task, tree, config):
    """How much longer a machine's first correct repair takes than a later worker's first."""
    [(path, text), *_] = (repaired := reference_of(task).apply(task.sources(tree))).items()
    submission = Submission(task, Patch.from_files({**repaired, path: f"{text}\n# Repaired.\n"}), detail="status")
    seconds = []
    for is_first in (True, False):
        with LocalGrader(config) as grader:
            if is_first:
                for kept in grader.environments.prepare(task).environment.tree.parent.glob("suite-*"):
                    kept.unlink()
            began = processor_seconds()
            list(grader.grade([submission]))
            seconds.append(processor_seconds() - began)
    return seconds[0] - seconds[1]


def timed_rewards(samples, plain, config, partial_credit):
    """The rewards from a new grader by row, and the count and processor time of the repairs with each outcome."""
    rewards, totals, detail = {}, Counter(), detail_for(partial_credit, "fixed")
    groups = defaultdict(dict)
    for row, (task, patch) in enumerate(samples):
        groups[task.id, "passing" if plain[row] == 1 else "failing"][row] = task, patch
    last = processor_seconds()
    with LocalGrader(config) as grader:
        for (_, outcome), own in groups.items():
            verdicts = grader.grade(Submission(task, patch, detail=detail) for task, patch in own.values())
            for (row, (task, _)), verdict in zip(own.items(), verdicts, strict=True):
                rewards[row] = verdict_reward(task, verdict, partial_credit, "fixed")
                totals["timeouts"] += verdict.status == "timeout"
            now = processor_seconds()
            totals.update({outcome: len(own), (outcome, "seconds"): now - last})
            last = now
    return rewards, totals


def measure(tasks_path, predictions, options):
    """Prints one project's figures, and returns the totals for each kind of reward."""
    tasks = {task.id: task for task in load_tasks(tasks_path)}
    rows = read_predictions(Path(predictions), tasks)
    samples = [(tasks[row.task_id], row.to_patch(tasks[row.task_id])) for row in rows][:: options.every]
    config = SandboxConfig(slots=options.slots, max_timeouts=1)
    with LocalGrader(config.model_copy(update={"cache_size": 0})) as grader:
        trees = {task.id: grader.tree_of(task) for task in tasks.values()}
        kinds = Counter(kinds_of(samples, trees))
        for _ in range(RUNS_BEFORE_TRIAL + 1):
            PlainRuns(grader).passing(samples[0][0], reference_of(samples[0][0]))
    plain = plain_rewards(samples, trees, config, options.work)
    suite = plain_seconds(samples[0][0], config)
    print(f"\n{tasks_path}: {len(samples)} repairs of {len(tasks)} tasks; a plain run of the suite takes {suite:.2f} s")
    print(f"  {', '.join(f'{kinds[kind]} {kind}' for kind in KINDS)}")
    print(f"  {plain.count(1)} pass, and {sum(0 < each < 1 for each in plain)} earn partial credit")
    once = seconds_once(samples[0][0], trees[samples[0][0].id], config) / suite
    print(f"  measuring and recording the suite takes {once:.1f} plain runs, once on a machine")
    totals = {}
    for name, partial_credit in REWARDS.items():
        rewards, total = timed_rewards(samples, plain, config, partial_credit)
        wanted = [scaled(each, partial_credit) for each in plain]
        differing = [row for row, reward in enumerate(wanted) if rewards[row] != reward]
        total.update({(outcome, "runs"): total[outcome, "seconds"] / suite for outcome in OUTCOMES})
        by_chance = [row for row in differing if comes_by_chance(rewards[row], samples[row], config, partial_credit)]
        total.update({"differing": len(differing) - len(by_chance), "by chance": len(by_chance), "once": once})
        totals[name] = total
        print(f"  {describe(name, total)}", flush=True)
        for row in differing:
            note = ", but plain runs give both" if row in by_chance else ""
            print(f"    row {row * options.every + 1}, {samples[row][0].id}: {rewards[row]}, not {wanted[row]}{note}")
    return totals


def describe(name, total):
    def mean(unit, outcomes=OUTCOMES):
        return sum(total[each, unit] for each in outcomes) / max(sum(total[each] for each in outcomes), 1)

    apart = ", ".join(f"{mean('runs', [outcome]):.3f} if {outcome}" for outcome in OUTCOMES)
    cost = f"{1000 * mean('seconds'):.0f} ms, {mean('runs'):.3f} of a plain run ({apart})"
    cost += f", {mean('runs') + total['once'] / sum(total[each] for each in OUTCOMES):.3f} with what is done once"
    counts = f"{total['timeouts']} timed out, {total['differing']} differ, {total['by chance']} vary by chance"
    return f"{name}: {cost}; {counts}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="TASKS PREDICTIONS")
    parser.add_argument("--work", type=Path, default=Path("runs/bench-rewards.jsonl"))
    parser.add_argument("--slots", type=int, default=1)
    parser.add_argument("--every", type=int, default=1, help="Take only each nth repair.")
    options = parser.parse_args()
    if len(options.files) % 2:
        parser.error("give a file of predictions after each file of tasks")
    projects = [measure(*pair, options) for pair in zip(options.files[::2], options.files[1::2], strict=True)]
    totals = {name: sum((each[name] for each in projects), Counter()) for name in REWARDS}
    print("\nAll repairs", *(f"  {describe(name, total)}" for name, total in totals.items()), sep="\n")
    sys.exit(any(total["differing"] for total in totals.values()))


if __name__ == "__main__":
    main()
