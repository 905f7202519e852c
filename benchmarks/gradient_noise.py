"""How much line credit lowers the noise of the policy gradient, at the SFT model of a run such as `credit-micro`.

Every estimate uses the same samples. The variance is that of one group's gradient, summed over the parameters.
"""

import argparse
import json
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from repairgym.actors import Executor, Experience, LearnerConfig, Scorer, open_policy
from repairgym.actors.group import Group
from repairgym.actors.learner.modeling.kernels import Kernels
from repairgym.actors.learner.modeling.networks import Needs, Networks
from repairgym.actors.learner.packing import Row, collate
from repairgym.envs import EpisodeRequest, RepairEnv, in_order, run_episodes, sample_seeds
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.rewards import ExecutionReward
from repairgym.sandbox import SandboxConfig
from repairgym.tasks import Task, load_tasks

REWARDS = {
    "no_credit": ExecutionReward(),
    "by_coverage": ExecutionReward(by_coverage=True),
    "measured": ExecutionReward(measured=True, credit="advantage"),
}


class Measurement:
    """Sums the gradients of groups, and their squared lengths, under each reward."""

    def __init__(self, run_dir: Path, temperature: float | None) -> None:
        recipe, folder = load_recipe(str(run_dir / "recipe.yaml")), str(run_dir / "stages/sft/model")
        self.env, self.policy = RepairEnv(recipe.env, lenient=True), open_policy(folder, None, 1, recipe.env)
        self.networks, stage = Networks(folder, LearnerConfig(), Needs(), Kernels()), recipe.rl_stages[-1]
        self.group_size, self.temperature = stage.group_size, temperature or stage.objective.temperature
        self.sums, self.squares = dict.fromkeys(REWARDS, torch.zeros(())), dict.fromkeys(REWARDS, 0.0)
        self.unbuilt: list[float] = []
        self.differing: Counter[int] = Counter()

    def add(self, task: Task, executor: Executor) -> None:
        seeds = sample_seeds("noise", 0, 0, task, self.group_size)
        episodes = run_episodes(self.env, [EpisodeRequest(task, seed, self.temperature) for seed in seeds], self.policy)
        group = executor.execute(Group(task, tuple(in_order(episodes))), measure=True, coverage=True)
        built = [each.verdict for each in group.attempts if each.verdict.status not in ("patch_error", "build_error")]
        self.unbuilt.append(1 - len(built) / self.group_size)
        results = zip(*([test.status == "passed" for test in verdict.tests] for verdict in built), strict=False)
        self.differing[sum(len(set(own)) > 1 for own in results)] += 1
        scored = {name: Scorer().score(group, [config]).experience for name, config in REWARDS.items()}
        if untied := {name: experience for name, experience in scored.items() if not experience.size.is_tied}:
            self._add_gradients(untied)

    def figures(self) -> dict:
        count = len(self.unbuilt)
        variances = {name: self.squares[name] - self.sums[name].square().sum().item() / count for name in REWARDS}
        plain = variances.pop("no_credit")
        return {
            "variance_ratios": {name: round(variance / plain, 2) for name, variance in variances.items()},
            "replies_not_built": round(fmean(self.unbuilt), 3),
            "groups_by_tests_that_differ": dict(sorted(self.differing.items())),
        }

    def _add_gradients(self, scored: dict[str, Experience]) -> None:
        first = next(iter(scored.values()))
        rows = [Row(first.prompt_ids, trajectory) for trajectory in first.trajectories]
        batch = collate(rows, self.networks.attention, torch.device("cpu"))
        for name, experience in scored.items():
            mean = fmean(each.rewards.sum() for each in experience.trajectories)
            advantages = [each.rewards.sum() - mean + each.bonuses.decode() for each in experience.trajectories]
            logprobs = self.networks(batch, self.temperature, {"logprobs"})["logprobs"]
            self.networks.zero_grad()
            (torch.from_numpy(np.concatenate(advantages)) * logprobs).sum().backward()
            gradient = torch.cat([parameter.grad.flatten() for parameter in self.networks.parameters()])
            self.sums[name] = self.sums[name] + gradient
            self.squares[name] += gradient.square().sum().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--groups", type=int, default=500)
    parser.add_argument("--temperature", type=float, help="by default the run's")
    parser.add_argument("--tasks", help="by default the run's training tasks")
    options = parser.parse_args()
    measurement = Measurement(options.run_dir, options.temperature)
    tasks = load_tasks(options.tasks or options.run_dir / "tasks.jsonl")
    fitting = (task for task in tasks if measurement.env.fits(task, measurement.policy.count_tokens))
    with closing(Executor(SandboxConfig(max_timeouts=1))) as executor:
        for _, task in zip(range(options.groups), fitting, strict=False):
            measurement.add(task, executor)
    print(json.dumps(measurement.figures()))
