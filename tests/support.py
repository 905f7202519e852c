"""What several test modules, and the actors they start, share."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from repairgym.actors.experience import Experience, Trajectory
from repairgym.actors.group import Group
from repairgym.actors.learner.rank_batches import plan_rank_batches
from repairgym.actors.rollout.policy import LocalPolicy
from repairgym.envs.episodes import Episode
from repairgym.envs.policy import Turn
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Submission

COMMAND = [sys.executable, "-m", "repairgym.jobs.cli.main"]
ONE_THREAD = {"cpus": 0.1}  # For a role with a tiny model, which a second thread only slows down on a busy machine.


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=550, **options)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def asserts_task(code, *cases, path="main.py", language="python", **limits):
    tests = {"kind": "asserts", "cases": cases or ["pass"]}
    return Task(id="t", language=language, files={path: code}, tests=tests, limits=limits)


def stdio_task(code, *cases, path="main.py", language="python", compare="lines", **limits):
    tests = {"kind": "stdio", "compare": compare, "cases": [{"input": i, "output": o} for i, o in cases]}
    return Task(id="t", language=language, files={path: code}, tests=tests, limits=limits)


def grade(grader, task, patch=None):
    [verdict] = grader.grade([Submission(task, patch or Patch())])
    return verdict


def statuses(verdict):
    return [test.status for test in verdict.tests]


def sample_of(token_ids, logprobs=(), stop_reason="stop", version=0):
    """A turn as a sampler gives it."""
    return Turn("", stop_reason, (), token_ids, logprobs, (), (version,) * len(token_ids))


@dataclass
class Replies:
    """A group of one-turn episodes in plain tuples, for tests that recompute what the learner does with it."""

    prompt_ids: tuple
    samples: tuple
    rewards: tuple = ()
    bonuses: tuple = ()

    @property
    def experience(self):
        numbers = [own or [()] * len(self.samples) for own in (self.rewards, self.bonuses)]
        return Experience.of(self.prompt_ids, list(map(Trajectory.of, ([turn] for turn in self.samples), *numbers)))


class Script:
    """A sampler that writes its replies letter by letter, which no tokenizer would, and keeps what it was given."""

    def __init__(self, chat, *replies, ends=True):
        self.policy, self.prompts, self.sampled = LocalPolicy(chat, lambda: self, 999, 8), [], []
        self._ending = (chat.stop_ids[0],) * ends
        self._replies = [tuple(token for letter in text for token in chat.encode(letter)) for text in replies]

    def sample(self, prompts, sampling):
        self.prompts += [prompt.token_ids for prompt in prompts]
        self.sampled.append(ids := self._replies.pop(0) + self._ending)
        sample = sample_of(ids, (-1.0,) * len(ids), "stop" if self._ending else "length")
        return [(sample,) * len(prompt.seeds) for prompt in prompts]


def take_step(learner, *groups):
    """One step of a `Learner`, or of a `LearnerGroup`, on `Replies` or on experiences."""
    groups = [getattr(group, "experience", group) for group in groups]
    sizes = [group.size for group in groups]
    if hasattr(learner, "ranks"):
        return learner.step(0, groups, sizes)
    [share] = plan_rank_batches(sizes, learner._optimization, "0/0", 1)
    return learner.step(share.updates, *(groups[at] for at in share.groups))


def outputs_of(learner, *groups):
    """The networks' outputs for every action token of these groups, in a `Learner` or on every rank of a group."""
    if hasattr(learner, "ranks"):
        import ray

        on_rank = [a.__ray_call__.remote(lambda own: outputs_of(own._learner, *groups)) for a in learner._actors]
        return ray.get(on_rank, timeout=500)[0]
    from repairgym.actors.learner.modeling.networks import OUTPUTS
    from repairgym.actors.learner.packing import Row, concat_rows, split_rows

    experiences = [getattr(group, "experience", group) for group in groups]
    rows = [Row(each.prompt_ids, trajectory) for each in experiences for trajectory in each.trajectories]
    for some, outputs in learner._passes(rows).evaluate(OUTPUTS, keep_last=False):
        split_rows(some, outputs)
    return concat_rows(rows, lambda row: row.columns)


def group_of(attempts, action_ids, token_ends):
    """A group of one-turn episodes, as the executor hands it to the scorer."""
    turns = (
        Turn(a.text, "stop", (1,), ids, (), ends) for a, ids, ends in zip(attempts, action_ids, token_ends, strict=True)
    )
    return Group(attempts[0].task, tuple(Episode((turn,), "done", a) for turn, a in zip(turns, attempts, strict=True)))


def uneven_groups(model, temperature=1.0, version=0, vocabulary=300):
    """Groups of very different sizes, with shared and repeated replies, as `model` could have sampled them."""
    import torch
    from transformers import AutoModelForCausalLM

    network, rng = AutoModelForCausalLM.from_pretrained(model), random.Random(0)

    def tokens(count):
        return tuple(rng.randrange(2, vocabulary) for _ in range(count))

    groups = []
    for prompt_length, lengths in [(5, [1, 9, 30]), (40, [2, 3]), (270, [17, 4, 4, 25]), (9, [6]), (12, [8, 2])]:
        prompt, replies = tokens(prompt_length), [(*tokens(length - 1), 0) for length in lengths]
        if len(replies) > 2:
            replies += [replies[1], replies[1][:2] + tokens(3)]
        with torch.no_grad():
            logprobs = [plain_logprobs(network, prompt, reply, temperature).tolist() for reply in replies]
        samples = tuple(
            sample_of(reply, tuple(own), "stop", version) for reply, own in zip(replies, logprobs, strict=True)
        )
        rewards = tuple((*[0.0] * (len(reply) - 1), rng.random()) for reply in replies)
        groups.append(Replies(prompt, samples, rewards))
    return groups


def plain_logprobs(network, prompt, reply, temperature=1.0):
    """One unpadded row through transformers: what every fast path must agree with."""
    import torch

    logits = network(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), list(reply)]


def exported(learner):
    """The chunks and the adapter of a `Learner`, or of a `LearnerGroup`."""
    if not hasattr(learner, "ranks"):
        return learner.export_chunks(), learner.export_adapter()
    import ray

    weights = learner.export()
    return ray.get(weights.chunks), ray.get(weights.adapter)


def tensors_of(weights):
    from repairgym.actors.chunks import merged_tensors

    chunks, adapter = weights
    return {name: tensor.clone() for chunk in chunks for name, tensor in merged_tensors(chunk, adapter, "cpu")}


def manuals_advantage():
    """The text of the example in the manual."""
    page = (Path(__file__).parents[1] / "docs/experiments.md").read_text()
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


def group_advantages(scores, name="standardized"):
    import torch

    from repairgym.actors.learner.objectives.inputs import GroupRewards
    from repairgym.actors.learner.objectives.plugins import Advantage

    rewards = torch.tensor(scores, dtype=torch.float64)
    return torch.tensor(Advantage(name)(GroupRewards(rewards, torch.ones_like(rewards)))[0])


def varied_reward(attempt):
    """Gives a model that repairs nothing something to learn from."""
    return sum(map(ord, attempt.text)) % 7 / 7


def broken_reward(attempt):
    return 1 / 0


class Clerk:
    """A worker for tests of the pool."""

    def __init__(self, refuse=False):
        if refuse:
            raise ValueError("this clerk cannot start")

    def double(self, number):
        return 2 * number

    def pair(self, number):
        return number, -number

    def pid(self):
        return os.getpid()

    def hold(self, gate):
        Path(f"{gate}.{os.getpid()}").touch()
        wait_for(Path(gate).exists, 120)
        return os.getpid()

    def nap(self, seconds):
        time.sleep(seconds)
        return seconds

    def fail_once(self, flag, how):
        if not Path(flag).exists():
            Path(flag).touch()
            {"die": lambda: os._exit(1), "hang": lambda: time.sleep(600), "raise": lambda: 1 / 0}[how]()
        return "recovered"

    def fail(self, error):
        raise error


def git_repository(folder, files):
    """Commits the files, and whatever else is in the folder."""
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "A commit"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)
    return folder


def random_reward_model(model, folder, kind):
    import torch
    from safetensors.torch import save_file

    from repairgym.rewards.models.model_card import CARD_FILE, HEAD_FILE, ModelCard

    shutil.copytree(model, folder, dirs_exist_ok=True)
    weight = torch.randn(1, 64, generator=torch.Generator().manual_seed(len(kind))) / 8
    save_file({"weight": weight, "bias": torch.zeros(1)}, folder / HEAD_FILE)
    (folder / CARD_FILE).write_text(ModelCard(kind=kind, reads="task").model_dump_json())
    return str(folder)
