"""Agents' episodes in real sessions: their tools, endings, tokens and credit."""

import json
import re
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import repairgym
from agent_cases import FILES, NATIVE, TASK
from repairgym.actors import Group, GroupRequest, Scorer
from repairgym.actors.episodes.worker import Player, Setup, play_group
from repairgym.actors.experience import Trajectory
from repairgym.actors.learner.config import GrpoConfig, PpoConfig
from repairgym.common import InfrastructureError
from repairgym.envs import Chat, EnvConfig, EpisodeRequest, Turn, in_order, repair_env, run_episodes
from repairgym.envs.agents.tool_calls import ToolCall, write_call
from repairgym.envs.agents.visible_tests import run_visible_tests
from repairgym.envs.episodes import replay
from repairgym.envs.scheduler import run_all
from repairgym.rewards import Credit, with_verdicts
from repairgym.rewards.registry import ExecutionReward, FunctionReward
from repairgym.rewards.spans.placement import spread
from repairgym.sandbox import ContainerError, LocalGrader, SandboxConfig
from repairgym.tasks import Submission, Task, write_diff
from repairgym.tasks.projects.runners import command_variables
from support import Script, git_repository, grade, take_step


@pytest.fixture(scope="module")
def sandbox():
    with LocalGrader(SandboxConfig(sessions=2)) as started:
        yield started


@pytest.fixture(scope="module", params=["text", "hermes"])
def model(request, tiny_model, tmp_path_factory):
    """SmolLM2's tokenizer and template with calls in plain text, and a template with native calls."""
    if request.param == "text":
        return "HuggingFaceTB/SmolLM2-135M-Instruct", "text"
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("native") / "model")
    AutoTokenizer.from_pretrained(folder, chat_template=NATIVE).save_pretrained(folder)
    return str(folder), "hermes"


def agent(sandbox, max_turns=9, max_prompt_tokens=9999, **settings):
    config = EnvConfig(agent=settings, max_turns=max_turns, max_prompt_tokens=max_prompt_tokens)
    return repair_env(config).in_sandbox(sandbox)


def play(env, *replies, task=TASK):
    return replay(env, EpisodeRequest(task), list(map(Turn, replies)))


def answers(episode):
    return [message["content"] for message in episode.transcript if message["role"] != "assistant"]


def edit(path, old, new):
    return write_call(ToolCall("edit", {"path": path, "old": old, "new": new}), "text")


@pytest.mark.parametrize("tool_format", ["text", "hermes", "qwen3_xml"])
def test_the_script_of_the_reference_passes(sandbox, tool_format):
    env = agent(sandbox, tool_format=tool_format)
    episode = play(env, *env.script(TASK, FILES))
    assert (episode.ending, len(episode.turns)) == ("done", 6)
    assert answers(episode)[:3] == [
        "This test fails:\nassert a == 1\nAssertionError: the last value compared was 0",
        "a = 0\n",
        "Done.",
    ]
    assert episode.attempt.text == f"```diff\n{write_diff(FILES, TASK.reference)}```"
    assert grade(sandbox, TASK, episode.attempt.reply.patch).status == "passed"
    assert "a = 0" not in str(env.messages(TASK))


def test_a_script_edits_a_long_file_of_a_repository_and_its_tests_are_those_of_the_working_copy(
    sandbox, tmp_path, monkeypatch
):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    before = {"lib.py": "".join(f"v{n} = {n}\r\n" for n in range(300)), "old.py": "1\n"}
    changes = {
        "lib.py": before["lib.py"].replace("v200 = 200\r\nv201 = 201\r\n", ""),
        "old.py": None,
        "new.py": "n = 1\n",
    }
    visible = {"test_lib.py": "import lib\ndef test_a():\n    assert lib.v200\n"}
    tests = {"kind": "pytest", "files": {"test_lib.py": "import new\ndef test_hidden(): pass\n"}}
    where = {"path": str(git_repository(tmp_path / "repository", before | visible))}
    task = Task(id="t", repository=where, reference_patch=write_diff(before, changes), tests=tests)
    env = agent(sandbox)
    episode = play(env, *env.script(task, before), task=task)
    assert "1 passed" in answers(episode)[0] and answers(episode)[1].startswith("[lines 191 to 290 of 300]\nv190")
    assert episode.attempt.reply.patch.apply(before) == changes


@pytest.mark.parametrize("description", ["The bug is in `wanted`, in main.py.", "wanted() is wrong."])
def test_a_script_searches_for_the_function_that_the_task_names_and_views_from_there(sandbox, description):
    code = "x = 0\n" * 150 + "def wanted(a):\n    if wanted(0):\n        return a - 1\n"
    reference = {"main.py": code.replace("- 1", "+ 1")}
    task = Task(id="t", description=description, files={"main.py": code}, reference=reference, tests=TASK.tests)
    env = agent(sandbox, tools=["search", "view", "edit"])
    found, shown, _ = answers(play(env, *env.script(task, task.files), task=task))
    assert found.startswith("main.py:151:def wanted(a):")
    assert shown.startswith("[lines 151 to 153 of 153]\ndef wanted")


def test_the_shells_noise_stays_out_of_the_diff_and_litter_takes_only_the_room_that_is_left(sandbox):
    tests = {"kind": "pytest", "files": {"test_a.py": ""}, "activate": "echo On", "env": {"LC_ALL": "xx_XX.UTF-8"}}
    litter = "<shell>for n in $(seq 12); do seq 130000 > report$n; done; printf 'caf\\351' > log; echo 1 > c.py</shell>"
    episode = play(agent(sandbox), edit("a.py", "0", "1") + litter, task=Task(id="t", files=FILES, tests=tests))
    changes = episode.attempt.reply.patch.apply(FILES)
    assert [changes[path] for path in ("a.py", "c.py", "log")] == ["a = 1\n", "1\n", "caf\udce9"]
    assert episode.attempt.reply.patch.notes == (
        "Left out, because a diff may have 8 MB: report6, report7, report8, report9",
    )


def test_git_shows_the_agents_changes_and_no_history(sandbox):
    episode = play(agent(sandbox), edit("a.py", "0", "1"), "<shell>git status --short; git log --format=%s</shell>")
    assert answers(episode)[1] == " M a.py\nstart"


def test_an_agent_may_commit_work_that_mentions_the_end_of_thinking(sandbox):
    episode = play(agent(sandbox), "<shell>cat >> a.py <<END\n# </think>\nEND\ngit commit -qam work</shell>")
    assert answers(episode)[0] == "[no output]" and "+# </think>" in episode.attempt.text


@pytest.mark.parametrize(("changed", "run"), [([], "old other"), (["test/old.js"], "old")])
def test_a_command_is_not_given_the_names_of_hidden_test_files(sandbox, changed, run):
    files = {f"test/{name}.js": f"{name}\n" for name in ("old", "other")}
    hidden = dict.fromkeys([*changed, "test/secret.js"], "")
    tests = {"kind": "command", "command": "echo $(cat $TEST_FILES)", "files": hidden}
    task = Task(id="t", language="javascript", files=files, tests=tests | {"env": command_variables(list(hidden))})
    tested, variables = answers(play(agent(sandbox), "<test/>", "<shell>env</shell>", task=task))[:2]
    assert tested == run and "secret" not in variables


def test_a_held_back_test_is_neither_run_nor_shown(sandbox):
    assert answers(play(agent(sandbox), edit("a.py", "0", "1") + "<test/>"))[0] == "Done.\n\nThe tests pass."


@pytest.mark.parametrize(
    ("tool_format", "reply", "answer"),
    [
        ("text", "<search>= 0</search>", "a.py:1:a = 0\nb.py:1:b = 0"),
        ("text", "<search>$(touch x)'</search><view>.</view>", "No match.\n\na.py\nb.py\nmain.py"),
        ("text", "<shell>echo a; exit 2</shell>", "a\n[exit status 2]"),
        ("text", "<think><submit></submit></think>Hm.", "Your reply has no tool call."),
        ("text", "<shell>ls", "Error: the call is not closed with </shell>."),
        ("text", "<edit><path>a.py</path><old>0</old><new>1</edit>", "the argument new is not closed with </new>"),
        ("text", "<edit><path>a.py</path><old>0</old><to>1</to></edit>", "expected the tag of an argument at '<to>1"),
        ("text", "<edit><path>a.py</path><old>0</old></edit>", "Error: new: Field required."),
        ("text", "<view></view>", "Error: path: Field required."),
        ("text", edit("main.py", "import", ""), "Error: `old` occurs 2 times in main.py."),
        ("text", edit("a.py", "", "a"), "Error: a.py exists, so give the text to replace as `old`."),
        ("text", edit("/usr/a", "", "a"), "Read-only file system"),
        (
            "hermes",
            '<tool_call>{"name": "view", "arguments": {"path": }</tool_call>',
            "is not valid JSON: Expecting value",
        ),
        ("hermes", '<tool_call>{"name": "veiw"}</tool_call>', "there is no tool 'veiw'; did you mean 'view'?"),
        (
            "hermes",
            '<tool_call>{"name": "shell", "arguments": {"command": ["ls"]}}',
            "command: Input should be a valid string",
        ),
        ("hermes", r'<tool_call>{"name": "view", "arguments": {"path": "\ud800\u0000"}}', ""),
    ],
)
def test_each_call_and_each_mistake_becomes_an_observation(sandbox, tool_format, reply, answer):
    [observation] = answers(play(agent(sandbox, tool_format=tool_format), reply))
    assert answer in observation and observation.encode()


def test_each_limit_gives_its_own_ending_and_the_diff_so_far(sandbox, tiny_model):
    def ending(command="true", **limits):
        script = Script(Chat(tiny_model), edit("a.py", "0", "1"), *[f"<shell>{command}</shell>"] * 9)
        [(_, episode)] = run_episodes(agent(sandbox, **limits), [EpisodeRequest(TASK)], script.policy)
        assert "+a = 1" in episode.attempt.text
        return episode.ending, len(episode.turns)

    prompt = Chat(tiny_model).count_tokens(agent(sandbox).messages(TASK))
    assert ending(max_turns=3) == ("max_turns", 3)
    assert ending(max_prompt_tokens=prompt + 80) == ("prompt_too_long", 2)  # It counts all the turns together.
    assert ending("sleep 9", max_seconds=0.3) == ("max_seconds", 2)
    assert ending("seq 100000 >> /tmp/a", disk_mb=1) == ("disk_mb", 3)


@pytest.mark.parametrize("ends", [True, False])
def test_only_the_sampled_tokens_are_trained_on_and_between_them_stands_the_template(sandbox, model, ends):
    env = agent(sandbox, tool_format=model[1])
    chat, (test, view, *_, submit) = Chat(model[0], env.config), env.script(TASK, FILES)
    script = Script(chat, f"<think>Hm.</think>{test}{view}", "No call.", submit, ends=ends)
    [(_, episode)] = run_episodes(env, [EpisodeRequest(TASK)], script.policy)
    trajectory = Trajectory.of(episode.turns)
    assert (*episode.prompt_ids, *trajectory.token_ids.tolist()) == script.prompts[-1] + episode.turns[-1].action_ids
    assert trajectory.token_ids[trajectory.is_action].tolist() == [token for ids in script.sampled for token in ids]
    whole = chat.template.render([*env.messages(TASK), *episode.transcript[:-1]], add_generation_prompt=True)
    ours = chat._tokenizer.decode(script.prompts[-1], clean_up_tokenization_spaces=False)
    assert "<think>Hm.</think>" in ours
    assert ours.replace("<think>Hm.</think>", "") == whole.replace("<think>Hm.</think>", "")


def test_a_demonstration_has_the_ids_of_the_whole_conversation(sandbox, model):
    env = agent(sandbox, tool_format=model[1])
    chat, prompt, transcript = (
        Chat(model[0], env.config),
        env.messages(TASK),
        play(env, *env.script(TASK, FILES)).transcript,
    )
    ids = [token for turn in chat.turns_of(prompt, transcript) for token in turn.observation_ids + turn.action_ids]
    assert (*ids, *chat.encode("\n")) == chat.encode(
        chat.template.render([*prompt, *transcript], add_generation_prompt=False)
    )


def test_a_files_text_cannot_end_a_turn(sandbox, model):
    chat = Chat(model[0], agent(sandbox, tool_format=model[1]).config)
    end, earlier = chat._tokenizer.decode(chat.stop_ids[:1]), [{"role": "assistant", "content": ""}]
    assert (
        chat.observation_ids([*earlier, {"role": "user", "content": f"a{end}b"}], [Turn("")]).count(chat.stop_ids[0])
        == 1
    )


def test_native_calls_need_a_template_with_tools(sandbox, tiny_model):
    with pytest.raises(repairgym.InputError, match="has no tools"):
        Chat(tiny_model, agent(sandbox, tool_format="hermes").config)


def by_span(attempt):
    return [*spread(attempt, [1, 2]), *spread(attempt, [-1, 0.5], is_bonus=True), Credit(0, 0, 4)]


def graded_group(sandbox, model, *scripts, **settings):
    env, chat = agent(sandbox, **settings), Chat(model)
    episodes = [in_order(run_episodes(env, [EpisodeRequest(TASK)], Script(chat, *own).policy))[0] for own in scripts]
    group = Group(TASK, tuple(episodes))
    return group.with_attempts(
        with_verdicts(group.attempts, lambda runs: sandbox.grade(Submission(TASK, r.reply.patch) for r in runs))
    )


def test_a_lines_credit_goes_to_the_turn_that_wrote_it_last(sandbox, tiny_model):
    replies = [
        edit("a.py", "0", "5"),
        "<shell>echo b = 22 > b.py</shell>",
        edit("a.py", "5", "0"),
        edit("a.py", "0", "1"),
    ]
    group = graded_group(sandbox, tiny_model, [*replies, "<test/>", "<submit/>"])
    [report] = Scorer().score(group, [FunctionReward(function=f"{__name__}:by_span")]).reports
    assert [(round(reward, 9), bonus) for reward, bonus in report.turn_credits] == [
        (0, 0),
        (2, 0.5),
        (0, 0),
        (1, -1),
        (0, 0),
        (4, 0),
    ]


@pytest.mark.parametrize("objective", [GrpoConfig, PpoConfig])
def test_every_turn_learns_from_the_outcome_and_observations_have_no_loss(sandbox, tiny_model, new_learner, objective):
    good = [edit("a.py", "0", "1"), edit("b.py", "0", "22"), "<submit/>"]
    experience = (
        Scorer()
        .score(graded_group(sandbox, tiny_model, good, ["<test/>", "<submit/>"]), [ExecutionReward()])
        .experience
    )
    learner = new_learner(
        tiny_model,
        objective(
            steps=9,
            minibatches=4,
            kl_coefficient=0,
            max_logprob_gap=99,
            **{"gae_lambda": 1} if objective is PpoConfig else {},
        ),
    )
    seen, losses = [], learner._objective.losses
    learner._objective.losses = lambda outputs, targets, count: (
        seen.append((targets["advantages"], count)) or losses(outputs, targets, count)
    )
    metrics = take_step(learner, experience)
    [(advantages, count)] = seen  # One task is one update, however many turns it has.
    lengths = [each.num_actions for each in experience.trajectories]
    assert count.num_tokens == len(advantages) == sum(lengths)
    assert sum(lengths) < sum(len(each.token_ids) for each in experience.trajectories)
    assert ((advantages > 0).sum(), (advantages < 0).sum()) == tuple(lengths)
    assert all(value == value for value in metrics.values())


def test_unfinished_episodes_can_be_masked_even_all_of_a_step(sandbox, tiny_model, new_learner):
    group = graded_group(sandbox, tiny_model, ["<test/>"], ["<submit/>"], max_turns=1)
    scored = Scorer().score(group, [ExecutionReward()], True)
    assert (len(scored.experience.trajectories), [report.ending for report in scored.reports]) == (
        1,
        ["max_turns", "done"],
    )
    nothing = Scorer().score(replace(group, episodes=group.episodes[:1]), [ExecutionReward()], True).experience
    learner = new_learner(tiny_model, PpoConfig(steps=9, max_logprob_gap=99))
    assert [take_step(learner, *groups)["groups_trained"] for groups in ([nothing], [nothing, scored.experience])] == [
        0,
        1,
    ]


class Saboteur:
    """Makes the repair, but first ends every open session, in as many of its rounds as it is told to."""

    in_lock_step = True

    def __init__(self, sandbox, rounds):
        self._sandbox, self._rounds, self.histories = sandbox, rounds, []

    def count_tokens(self, messages, history=()):
        return 0

    def generate(self, requests):
        self.histories += [len(request.history) for request in requests]
        if self._rounds and requests[0].history:
            self._rounds -= 1
            for container in list(self._sandbox._sessions._busy):
                container.close()
        replies = [edit("a.py", "0", "1"), edit("b.py", "0", "22") + "<submit/>"]
        return enumerate(Turn(replies[len(request.history)]) for request in requests)


def test_an_episode_whose_session_dies_starts_again_and_at_last_is_dropped(sandbox):
    episodes = in_order(run_episodes(agent(sandbox), [EpisodeRequest(TASK)] * 3, policy := Saboteur(sandbox, 1)))
    assert [grade(sandbox, TASK, each.attempt.reply.patch).status for each in episodes] == ["passed"] * 3
    assert sorted(policy.histories) == [0] * 5 + [1] * 5
    setup = Setup(Player(Saboteur(sandbox, 9), agent(sandbox)))
    with pytest.raises(InfrastructureError, match="every session of task t died"):
        list(run_all([play_group(GroupRequest(TASK, (0,)), setup)]))
    with pytest.raises(ContainerError):
        list(run_episodes(agent(sandbox), [EpisodeRequest(TASK)], Saboteur(sandbox, 9)))
    assert sandbox.num_sessions == 0


def test_the_manuals_tool_and_gymnasium_example(tmp_path, monkeypatch):
    tool, example = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/agents.md").read_text(), re.S
    )[:2]
    (tmp_path / "my_tools.py").write_text(tool)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec(example, {})


def test_a_model_cannot_name_a_tool_to_import(tmp_path):
    from repairgym.jobs.store import trained_env

    config = EnvConfig(agent={"tools": ["view", "os:system"]})
    assert config.prompting["agent"]["tools"] == ["view"]
    (tmp_path / "repairgym.json").write_text(json.dumps({"version": 1, "agent": {"tools": ["os:system"]}}))
    with pytest.raises(repairgym.InputError, match="may not name code"):
        trained_env(str(tmp_path))


def test_hard_coding_every_case_that_the_test_tool_quotes_does_not_pass(sandbox):
    cases = [f"assert f({number}) == {2 * number}" for number in (0, 11, 12, 13, 14)]
    task = Task(id="t", files={"main.py": "def f(n):\n    return n\n"}, tests={"kind": "asserts", "cases": cases})
    table, told = {}, []
    with closing(sandbox.open_session(task)) as session:
        for _ in cases:
            told.append(run_visible_tests(session))
            table |= {int(n): int(value) for n, value in re.findall(r"f\((\d+)\) == (\d+)", told[-1])}
            session.write("main.py", f"def f(n):\n    return {table}.get(n, n)\n")
        assert (table, told[-1]) == ({11: 22, 12: 24}, "A test that is held back fails.")
        session.write("main.py", "def f(n):\n    return 2 * n\n")
        assert run_visible_tests(session) == "The tests pass."


def test_some_of_a_projects_own_tests_are_held_back_by_default(sandbox):
    kept = "from lib import f\n\nclass TestF:\n    def test_told(self):\n        assert f(1) == 2\n"
    module = kept + "\n    @staticmethod\n    def test_other():\n        assert f(2) == 4\n"
    module += "\ndef test_zero():\n    assert f(0) == 0\n"
    lists = {"fail_to_pass": [f"test_f.py::TestF::test_{name}" for name in ("other", "told")]}
    tests = {"kind": "pytest", "pass_to_pass": ["test_f.py::test_zero"], **lists}
    files = {"lib.py": "def f(n):\n    return n\n", "test_f.py": module}
    task = Task(id="t", description="test_told fails.", files=files, tests=tests)
    with closing(sandbox.open_session(task)) as session:
        assert (session.read("test_f.py"), session.diff()) == (kept, "")
        session.write("lib.py", "def f(n):\n    return {1: 2}.get(n, n)\n")
        assert "1 passed" in run_visible_tests(session)
        assert [test.status for test in session.grade(task).tests] == ["failed", "passed", "passed"]
        session.run("echo >> test_f.py")
        assert session.work().notes == ("Left out, as a held-back test: test_f.py",)
