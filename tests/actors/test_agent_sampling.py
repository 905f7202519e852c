"""A model that has learnt one episode by heart plays it through each sampler, with each kind of chat template.

The episode has thinking, a malformed call, a reply without one, and edits. So the tokens here are really sampled.
"""

from types import SimpleNamespace

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from agent_cases import NATIVE, TASK
from repairgym.actors import Group, Scorer
from repairgym.actors.chunks import array_of
from repairgym.actors.experience import Trajectory
from repairgym.actors.learner.config import GrpoConfig
from repairgym.actors.rollout.policy import LocalPolicy
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.envs import Chat, EnvConfig, EpisodeRequest, Turn, in_order, repair_env, run_episodes
from repairgym.envs.agents.tool_calls import ToolCall, write_call
from repairgym.envs.episodes import replay
from repairgym.rewards import with_verdicts
from repairgym.rewards.registry import ExecutionReward
from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.tasks import Submission
from support import grade, plain_logprobs, take_step

pytestmark = pytest.mark.slow
THINKING = "<think>Hm.</think>"
MALFORMED = {"text": "<shell>ls", "hermes": '<tool_call>{"name": }</tool_call>'}
REPAIR = "grep -rs 'b == 22' /testbed /pristine /tmp; echo a = 1 > a.py; echo b = 22 > b.py"


@pytest.fixture(scope="module")
def sandbox():
    with LocalGrader(SandboxConfig(sessions=2)) as started:
        yield started


@pytest.fixture(scope="module", params=["text", "hermes"])
def trained(request, sandbox, tiny_model, tmp_path_factory):
    """SmolLM2's tokenizer and template with calls in text, or a template with native calls that drops old thinking."""
    tool_format, folder = request.param, tmp_path_factory.mktemp("agent")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model, chat_template=NATIVE)
    if tool_format == "text":
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    settings = {"agent": {"tools": ["shell", "submit"], "tool_format": tool_format}, "template": "{{ description }}"}
    config = EnvConfig(**settings, max_prompt_tokens=1400)
    calls = (write_call(call, tool_format) for call in (ToolCall("shell", {"command": REPAIR}), ToolCall("submit")))
    replies = [THINKING + MALFORMED[tool_format], "No call.", *calls]
    env = repair_env(config).in_sandbox(sandbox)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    network = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes))
    network.config.save_pretrained(folder)
    chat = Chat(str(folder), config)
    turns = chat.turns_of(env.messages(TASK), replay(env, EpisodeRequest(TASK), list(map(Turn, replies))).transcript)
    learn_by_heart(network, turns)
    network.save_pretrained(folder)
    return SimpleNamespace(folder=str(folder), config=config, chat=chat, replies=replies, network=network)


def learn_by_heart(network, turns):
    """Only the tokens of the episode compete, which is quick. The rest of the vocabulary is given a low score."""
    trajectory = Trajectory.of(turns)
    ids = torch.tensor([*turns[0].observation_ids, *trajectory.token_ids.tolist()])
    places = torch.tensor(trajectory.is_action).nonzero()[:, 0] + len(turns[0].observation_ids)
    used, labels = ids[places].unique(return_inverse=True)
    head = torch.nn.Linear(network.config.hidden_size, len(used), bias=False)
    optimizer = torch.optim.Adam([*network.model.parameters(), *head.parameters()], lr=5e-3, fused=True)
    for _ in range(400):
        logits = head(network.model(ids[None]).last_hidden_state[0, places - 1])
        losses = torch.nn.functional.cross_entropy(torch.nn.functional.pad(logits, (0, 1)), labels, reduction="none")
        if losses.max() < 0.2:
            break
        optimizer.zero_grad()
        (losses.mean() + losses.square().mean()).backward()
        optimizer.step()
    network.requires_grad_(False).lm_head.weight.zero_()[used] = head.weight.detach()


@pytest.fixture(scope="module")
def model_source(trained):
    return ModelSource(trained.folder, 1600, has_weights=False)


@pytest.fixture
def play(engine, trained, sandbox):
    load(engine, 0, trained.network)

    def run(*requests, sample=engine.sample, **settings):
        config = EnvConfig.model_validate(trained.config.model_dump() | {"max_reply_tokens": 150} | settings)
        policy = LocalPolicy(trained.chat, lambda: SimpleNamespace(sample=sample), config.max_reply_tokens, 8)
        env = repair_env(config).in_sandbox(sandbox)
        return in_order(run_episodes(env, requests or [EpisodeRequest(TASK)], policy))

    return run


def load(engine, version, network):
    engine.load_weights(version, [{name: array_of(tensor) for name, tensor in network.named_parameters()}], {})


def all_ids(turns):
    return tuple(token for turn in turns for token in turn.observation_ids + turn.action_ids)


def test_the_sampled_ids_are_the_templates_and_mistakes_are_observations(play, trained, sandbox):
    [episode] = play()
    assert ([turn.text for turn in episode.turns], episode.ending) == (trained.replies, "done")
    answers = [message["content"] for message in episode.transcript if message["role"] != "assistant"]
    assert answers[0].startswith("Error: ") and answers[1:] == ["Your reply has no tool call.", "[no output]"]
    assert grade(sandbox, TASK, episode.attempt.reply.patch).status == "passed"
    chat, messages = trained.chat, [*repair_env(trained.config).messages(TASK), *episode.transcript]
    ours = chat._tokenizer.decode(all_ids(episode.turns), clean_up_tokenization_spaces=False)
    assert THINKING in ours
    assert ours.replace(THINKING, "") + "\n" == chat.template.render(messages, add_generation_prompt=False).replace(
        THINKING, ""
    )


def test_the_learner_agrees_on_every_sampled_token_and_makes_one_update(play, trained, sandbox, new_learner):
    [whole], [cut_off] = play(EpisodeRequest(TASK, 1, 0.05)), play(EpisodeRequest(TASK, 2, 0.05), max_reply_tokens=3)
    assert {turn.stop_reason for turn in cut_off.turns} >= {"length"} and len(cut_off.turns) > 1
    group = Group(TASK, (whole, cut_off))
    verdicts = with_verdicts(group.attempts, lambda runs: sandbox.grade(Submission(TASK, r.reply.patch) for r in runs))
    experience = Scorer().score(group.with_attempts(verdicts), [ExecutionReward()]).experience
    sampled = [[token for turn in episode.turns for token in turn.action_ids] for episode in group.episodes]
    assert [each.token_ids[each.is_action].tolist() for each in experience.trajectories] == sampled
    learner = new_learner(trained.folder, GrpoConfig(steps=9, minibatches=4, temperature=0.05))
    seen, losses = [], learner._objective.losses
    learner._objective.losses = lambda *given: seen.append(given[1]["advantages"]) or losses(*given)
    metrics = take_step(learner, experience)
    [advantages] = seen
    assert [(advantages > 0).sum(), (advantages < 0).sum()] == list(map(len, sampled))
    assert metrics["logprob_gap"] < 1e-3 and all(value == value for value in metrics.values())


def test_after_new_weights_the_next_turn_is_theirs_though_its_prompt_was_cached(play, engine, trained):
    newer = AutoModelForCausalLM.from_pretrained(trained.folder).requires_grad_(False)
    newer.model.layers[0].self_attn.v_proj.weight.mul_(1.05)

    def sample(prompts, sampling):
        samples = engine.sample(prompts, sampling)
        if engine.version == 0:
            load(engine, 1, newer)
        return samples

    [episode] = play(EpisodeRequest(TASK, 1, 0.3), sample=sample, max_turns=3)
    assert [set(turn.versions) for turn in episode.turns] == [{0}, {1}, {1}]
    assert episode.turns[0].text == trained.replies[0]
    for at, (turn, network) in enumerate(zip(episode.turns, (trained.network, newer, newer), strict=True)):
        expected = plain_logprobs(network, all_ids(episode.turns[:at]) + turn.observation_ids, turn.action_ids, 0.3)
        assert expected.tolist() == pytest.approx(turn.logprobs, abs=1e-3)


def test_a_full_context_is_a_named_ending_that_counts_all_turns(play):
    [whole] = play()
    [short] = play(max_prompt_tokens=len(all_ids(whole.turns[:2])))
    assert (short.ending, all_ids(short.turns)) == ("prompt_too_long", all_ids(whole.turns[:2]))


def test_an_episode_whose_session_dies_is_sampled_again_from_its_start(play, engine, sandbox):
    calls = []

    def sample(prompts, sampling):
        calls.append(prompts)
        for container in list(sandbox._sessions._busy) * (len(calls) == 3):
            container.close()
        return engine.sample(prompts, sampling)

    [episode] = play(sample=sample)
    assert (len(calls), all_ids(episode.turns)) == (7, all_ids(play()[0].turns))


def retrying_agent(session, url):
    with openai.OpenAI(base_url=url, api_key="none") as client:
        messages = [{"role": "user", "content": "Go"}]
        for _ in range(2):
            first, again = (client.chat.completions.create(model="any", messages=messages) for _ in range(2))
            assert first.choices[0].message == again.choices[0].message
            reply = {"role": "assistant", "content": first.choices[0].message.content or None}
            messages += [reply, {"role": "user", "content": [{"type": "text", "text": "More"}]}]


def test_through_the_proxy_retries_add_no_turn_and_the_turns_join(play, trained):
    agent = {"external": f"{__name__}:retrying_agent", "tool_format": trained.config.agent.tool_format}
    [episode] = play(EpisodeRequest(TASK, 1, 1.0), agent=agent, template=None, max_reply_tokens=8)
    first, second = episode.turns
    assert (episode.ending, episode.attempt.tool_uses["invalid"]) == ("done", 0)
    expected = plain_logprobs(trained.network, all_ids([first]) + second.observation_ids, second.action_ids)
    assert expected.tolist() == pytest.approx(second.logprobs, abs=1e-3)
