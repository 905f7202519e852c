"""Self-distillation: the teacher's prompts, and the step that the learner takes with them."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from repairgym.actors.executor.worker import Executor
from repairgym.actors.learner.config import GrpoConfig, PpoConfig
from repairgym.actors.scorer.teacher import SelfTeacher
from repairgym.actors.scorer.worker import Scorer
from repairgym.common import InputError
from repairgym.envs import Chat, EnvConfig, RepairEnv
from repairgym.rewards import Attempt, ExecutionReward
from repairgym.sandbox import SandboxConfig
from support import Replies, asserts_task, exported, group_of, plain_logprobs, sample_of, take_step, tensors_of

TASK = asserts_task("def f(n):\n    return 0\n", "assert f(0) == 0", "assert f(1) == 1", "assert f(2) == 2")
RIGHT, ZERO, ONE = (f"```\ndef f(n):\n    return {value}\n```" for value in ("n", "0", "min(n, 1)"))


def scored(model, replies, task=TASK, **settings):
    env = RepairEnv(EnvConfig(reply_format="whole", **settings))
    attempts = [Attempt(task, text, env.read(task, text)) for text in replies]
    group = group_of(attempts, [(5,)] * len(replies), [(len(text),) for text in replies])
    with closing(Executor(SandboxConfig(slots=1))) as executor:
        judged, teacher = executor.execute(group), SelfTeacher(env, lambda: Chat(model, env.config))
    experience = Scorer().score(judged, [ExecutionReward(partial_credit=0)], teacher=teacher).experience
    decode, prompts = (
        AutoTokenizer.from_pretrained(model).decode,
        (t.teacher_prompt_ids for t in experience.trajectories),
    )
    return experience.size.is_tied, [None if ids is None else decode(ids) for ids in prompts]


def test_the_teacher_sees_each_replys_own_failure_and_a_reply_that_passed(tiny_model):
    _, (zero, right, one) = scored(tiny_model, [ZERO, RIGHT, ONE])
    assert right is None
    assert "assert f(1) == 1" in zero and "assert f(2) == 2" in one
    assert RIGHT in zero and RIGHT in one


def test_a_group_that_all_fails_still_teaches_unless_the_teachers_prompt_is_too_long(tiny_model):
    is_tied, prompts = scored(tiny_model, [ZERO, ONE])
    assert not is_tied and "passes" not in "".join(prompts)
    assert scored(tiny_model, [ZERO, ONE], max_prompt_tokens=20) == (True, [None, None])


def test_the_teacher_is_not_shown_a_test_that_is_held_back(tiny_model):
    task = TASK.model_copy(update={"tests": TASK.tests.model_copy(update={"held_back": ("2",)})})
    _, [prompt] = scored(tiny_model, [ONE], task)
    assert "held back" in prompt and "f(2)" not in prompt


def test_a_prompt_that_hides_the_feedback_is_refused(tiny_model):
    with pytest.raises(InputError, match="must show a task's `hint`"):
        scored(tiny_model, [ZERO], template="{{ code }}")


@pytest.mark.parametrize("drift", [0, 0.5], ids=["fresh", "stale"])
@pytest.mark.parametrize("kind", [GrpoConfig, PpoConfig])
def test_a_step_on_a_tied_group_follows_the_teachers_log_ratios(kind, drift, new_learner, tiny_model):
    """A stale sampler, which found each token likelier by `drift`, changes the importance weights and nothing else."""
    plain, prompt, teacher = AutoModelForCausalLM.from_pretrained(tiny_model), (5, 6, 7), (40, 41, 5, 6, 7)
    taught, untaught = (20, 21, 22, 0), (30, 0)
    own = {reply: plain_logprobs(plain, prompt, reply, 0.7) for reply in (taught, untaught)}
    log_ratios = (plain_logprobs(plain, teacher, taught, 0.7) - own[taught]).detach()
    assert 0.01 < log_ratios.abs().max() < 5
    (-(math.exp(-drift) * 0.5 * log_ratios * own[taught]).sum() / 6).backward()
    expected = {name: (parameter - parameter.grad).detach() for name, parameter in plain.named_parameters()}

    version = -1 if drift else 0
    samples = tuple(sample_of(reply, tuple((each + drift).tolist()), "stop", version) for reply, each in own.items())
    group = Replies(prompt, samples).experience
    first, second = group.trajectories
    group = replace(group, trajectories=(replace(first, teacher_prompt_ids=np.array(teacher, np.int32)), second))
    settings = {"steps": 9, "lr": 1, "optimizer": "sgd", "max_grad_norm": 0, "kl_coefficient": 0, "temperature": 0.7}
    learner = new_learner(tiny_model, kind(**settings, self_distillation=0.5))
    assert take_step(learner, group)["distilled"] == 0.5
    torch.testing.assert_close(tensors_of(exported(learner)), expected, atol=1e-5, rtol=1e-4)
