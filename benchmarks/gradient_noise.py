"""How much line credit lowers the noise of the policy gradient, at the SFT model of a `credit-micro` run.

Both estimates use the same samples. The variance is that of one group's gradient, summed over the parameters.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from repairgym.envs import Chat, RepairEnv
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.rewards import Attempt, ExecutionReward, make_reward
from repairgym.rewards.credit import token_credit
from repairgym.sandbox import LocalGrader
from repairgym.tasks import Submission, Task, load_tasks

REWARDS = {"no_credit": ExecutionReward(), "by_coverage": ExecutionReward(by_coverage=True)}


class Measurement:
    """Sums the gradients of groups, and their squared lengths, under each reward."""

    def __init__(self, run_dir: Path, temperature: float | None) -> None:
        recipe, folder = load_recipe(str(run_dir / "recipe.yaml")), str(run_dir / "stages/sft/model")
        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        self.env, self.chat, stage = RepairEnv(recipe.env), Chat(folder, recipe.env), recipe.stages[-1]
        self.group_size, self.temperature = stage.group_size, temperature or stage.temperature
        self.sums, self.squares = dict.fromkeys(REWARDS, 0), dict.fromkeys(REWARDS, 0.0)
        self.unbuilt: list[float] = []
        self.differing: Counter[int] = Counter()

    def add(self, task: Task, grader: LocalGrader) -> None:
        prompt, end = torch.tensor([self.chat.prompt_ids(self.env.messages(task))]), self.tokenizer.eos_token_id
        sampling = {"do_sample": True, "top_k": 0, "temperature": self.temperature, "pad_token_id": end}
        limits = {"num_return_sequences": self.group_size, "max_new_tokens": self.env.config.max_reply_tokens}
        ids = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **sampling, **limits)
        actions = ids[:, prompt.shape[1] :]
        logits = self.model(ids).logits[:, prompt.shape[1] - 1 : -1] / self.temperature
        logprobs = logits.log_softmax(-1).gather(-1, actions[..., None])[..., 0]
        replies = [row[: row.index(end) + 1] if end in row else row for row in actions.tolist()]
        attempts = self._graded(task, replies, grader)
        built = [each.verdict for each in attempts if each.verdict.status not in ("patch_error", "build_error")]
        self.unbuilt.append(1 - len(built) / len(attempts))
        results = zip(*([test.status == "passed" for test in verdict.tests] for verdict in built), strict=False)
        self.differing[sum(len(set(own)) > 1 for own in results)] += 1
        ends = [[len(self._text(reply[: at + 1])) for at in range(len(reply))] for reply in replies]
        for name, config in REWARDS.items():
            credits = [
                torch.tensor(token_credit(*each)) for each in zip(make_reward(config)(attempts), ends, strict=True)
            ]
            mean = fmean(rewards.sum() for rewards, _ in credits)
            advantages = (rewards.sum() - mean + bonuses for rewards, bonuses in credits)
            objective = sum((own * row[: len(own)]).sum() for own, row in zip(advantages, logprobs, strict=True))
            parts = torch.autograd.grad(objective, list(self.model.parameters()), retain_graph=True)
            gradient = torch.cat([part.flatten() for part in parts]).double()
            self.sums[name] += gradient
            self.squares[name] += gradient.square().sum().item()

    def figures(self, count: int) -> dict:
        variances = {
            name: (self.squares[name] - self.sums[name].square().sum().item() / count) / (count - 1) for name in REWARDS
        }
        return {
            "variance_ratio": round(variances["by_coverage"] / variances["no_credit"], 2),
            "replies_not_built": round(fmean(self.unbuilt), 3),
            "groups_by_tests_that_differ": dict(sorted(self.differing.items())),
        }

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def _graded(self, task: Task, replies: list[list[int]], grader: LocalGrader) -> list[Attempt]:
        """A reply of whole files is credited line by line, so it needs no `span_tests`."""
        read = [(text, self.env.read(task, text)) for text in map(self._text, replies)]
        verdicts = grader.grade(Submission(task, reply.patch, coverage=True) for _, reply in read)
        pairs = zip(read, verdicts, strict=True)
        return [Attempt(task, *own, verdict.or_raise(task), span_tests=()) for own, verdict in pairs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--groups", type=int, default=500)
    parser.add_argument("--temperature", type=float, help="by default the run's")
    options = parser.parse_args()
    torch.manual_seed(0)
    measurement = Measurement(options.run_dir, options.temperature)
    tasks = load_tasks(options.run_dir / "tasks.jsonl")[: options.groups]
    with LocalGrader() as grader:
        for task in tasks:
            measurement.add(task, grader)
    print(json.dumps(measurement.figures(len(tasks))))
