"""Trajectories: reading ATIF and mini-swe-agent's forms, `repairgym trajectories`, and the replies that SFT gets."""

import gzip
import json
import random
from pathlib import Path

import pytest

from repairgym.common import InputError, write_rows
from repairgym.envs import AgentEnv, EnvConfig
from repairgym.envs.agents.tool_calls import ToolCall, read_calls, write_call
from repairgym.envs.config import AgentConfig
from repairgym.jobs.store import write_json
from repairgym.jobs.trajectories.mini import split_submission
from repairgym.jobs.trajectories.reading import read_trajectories
from repairgym.jobs.trajectories.replies import NoSuchTool, replies_of
from repairgym.jobs.trajectories.selection import export
from repairgym.tasks import Task, save_tasks
from support import read_lines

FIX, SUBMIT = "sed -i 's/+/*/' main.py", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
PROSE = "The fault is in\n```python\nreturn n + 2\n```\nwhich should multiply."
HERMES = AgentConfig(tool_format="hermes")
TOOLS = AgentEnv(EnvConfig(agent={})).tool_schemas


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(content, indent=2))
    return Path(name)


def only(path):
    [found] = read_trajectories(Path(path))
    return found.trajectory


def reply(prose, name, tool_format="hermes", **arguments):
    return f"{prose}\n{write_call(ToolCall(name, arguments), tool_format)}".lstrip("\n")


def native(text, command):
    call = {"id": "c", "type": "function", "function": {"name": "bash", "arguments": json.dumps({"command": command})}}
    extra = {"actions": [{"command": command, "tool_call_id": "c"}]}
    return [
        {"role": "assistant", "content": text or None, "tool_calls": [call], "extra": extra},
        {"role": "tool", "tool_call_id": "c", "content": "ran"},
    ]


def response(text, command):
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": None},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]},
        {
            "type": "function_call",
            "id": "f",
            "call_id": "c",
            "name": "bash",
            "arguments": json.dumps({"command": command}),
        },
    ]
    return [
        {
            "object": "response",
            "reasoning": {"effort": "low"},
            "output": output,
            "extra": {"actions": [{"command": command}]},
        },
        {"type": "function_call_output", "call_id": "c", "output": "ran"},
    ]


def written(frame, *, has_actions=True, in_parts=False):
    def turn(text, command):
        content = f"{text}\n\n{frame.format(command)}"
        own = {"role": "assistant", "content": [{"type": "text", "text": content}] if in_parts else content}
        extra = {"extra": {"actions": [{"command": command}]}} if has_actions else {}
        return [own | extra, {"role": "user", "content": "ran"}]

    return turn


FORMS = {
    "tool calls": native,
    "responses": response,
    "backticks": written("```mswea_bash_command\n{}\n```"),
    "xml": written("<mswea_bash_command>{}</mswea_bash_command>"),
    "tags of the user's": written("<run>{}</run>"),
    "parts": written("```mswea_bash_command\n{}\n```", in_parts=True),
    "version 1": written("```bash\n{}\n```", has_actions=False),
}


def mini(*turns):
    messages = [{"role": "system", "content": "Repair."}, {"role": "user", "content": "Mend it."}]
    messages += [message for turn in turns for message in turn]
    return {"info": {"exit_status": "Submitted"}, "messages": messages, "trajectory_format": "mini-swe-agent-1.1"}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_mini_swe_agent_gives_the_same_replies(form):
    turn = FORMS[form]
    trajectory = only(save("t.traj.json", mini(turn(PROSE, FIX), turn("Done.", f"{SUBMIT} && cat patch.txt"))))
    assert replies_of(trajectory, HERMES) == [reply(PROSE, "shell", command=FIX), reply("Done.", "submit")]
    step = trajectory.replies[0]
    assert [(each.source_call_id, each.content) for each in step.results] == [(step.tool_calls[0].tool_call_id, "ran")]
    assert (trajectory.outcome.task_id, trajectory.outcome.ending) == ("t", "done")


def test_a_bare_list_of_messages_is_one_trajectory():
    turn = FORMS["version 1"]
    messages = mini(turn("", FIX), turn("", "echo MINI_SWE_AGENT_FINAL_OUTPUT"))["messages"]
    replies = replies_of(only(save("t.json", messages)), HERMES)
    assert replies == [reply("", "shell", command=FIX), reply("", "submit")]


@pytest.mark.parametrize(
    ("command", "work", "submits"),
    [
        (f"{FIX} && {SUBMIT}", FIX, True),
        (f"{SUBMIT}; {FIX}", FIX, True),
        (f"{FIX} && {SUBMIT} && touch a", f"{FIX} && touch a", True),
        (f"cat <<E > a\nx\nE\n{SUBMIT}\n", "cat <<E > a\nx\nE", True),
        (f"cd /testbed && {SUBMIT} && git add -A && git diff --cached", "", True),
        ("echo 'COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT'", "", True),
        ("grep -r COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "grep -r COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", False),
    ],
)
def test_a_command_that_submits_keeps_its_work(command, work, submits):
    assert split_submission(command) == (work, submits)


@pytest.mark.parametrize("form", ["tool calls", "backticks"])
def test_only_the_commands_that_ran_are_played(form):
    turn = FORMS[form]
    asked, result = turn("Remove it.", "rm main.py")
    padding = [result | {"extra": {"exception_info": "action was not executed"}}] if form == "tool calls" else []
    refused = [asked, *padding, {"role": "user", "content": "No.", "extra": {"interrupt_type": "UserRejection"}}]
    malformed = [{"role": "user", "content": "One action!", "extra": {"interrupt_type": "FormatError"}}]
    typed = [{"role": "user", "content": "User command", "extra": {"actions": [{"command": "ls"}]}}, result]
    saved = mini(refused, malformed, typed, turn("", f"false && {SUBMIT}"), turn("", f"{FIX} && {SUBMIT}"))
    last = f"{reply('', 'shell', command=FIX)}\n{reply('', 'submit')}"
    expected = [reply("", "shell", command="ls"), reply("", "shell", command="false"), last]
    assert replies_of(only(save("t.json", saved)), HERMES) == expected


def atif(*calls, **more):
    steps = [{"source": "user", "message": "Mend it."}]
    for name, arguments in calls:
        call = {"tool_call_id": "c", "function_name": name, "arguments": arguments}
        observation = {"results": [{"source_call_id": "c", "content": "ran"}]}
        steps.append({"source": "agent", "message": "", "tool_calls": [call], "observation": observation})
    steps.append({"source": "agent", "message": "Mended.", "reasoning_content": "So.", "metrics": {"cost_usd": 0.5}})
    steps = [{"step_id": number, **step} for number, step in enumerate(steps, 1)]
    return {"schema_version": "ATIF-v1.6", "agent": {"name": "other", "version": "1"}, "steps": steps, **more}


@pytest.mark.parametrize(
    ("name", "arguments", "ours"),
    [
        ("Bash", {"command": "ls", "description": "List"}, ToolCall("shell", {"command": "ls"})),
        (
            "shell",
            {"command": ["bash", "-lc", "ls"], "workdir": "a b"},
            ToolCall("shell", {"command": "cd 'a b' && ls"}),
        ),
        ("bash_command", {"keystrokes": "ls\n", "duration": 1}, ToolCall("shell", {"command": "ls"})),
        ("Read", {"file_path": "a", "offset": 9}, ToolCall("view", {"path": "a", "start": 9})),
        (
            "edit",
            {"filePath": "a", "oldString": "x", "newString": "y"},
            ToolCall("edit", {"path": "a", "old": "x", "new": "y"}),
        ),
        ("str_replace_editor", {"command": "view", "path": "a"}, ToolCall("view", {"path": "a"})),
        (
            "Write",
            {"file_path": "d/a", "content": "x y"},
            ToolCall("shell", {"command": "mkdir -p d && printf %s 'x y' > d/a"}),
        ),
    ],
)
def test_the_calls_of_other_agents_become_ours_and_their_last_words_submit(name, arguments, ours):
    trajectory = only(save("t.json", atif(("TodoWrite", {}), (name, arguments))))
    assert replies_of(trajectory, HERMES) == [write_call(ours, "hermes"), reply("Mended.", "submit")]
    assert replies_of(trajectory, HERMES, "<think>")[1] == "<think>\nSo.\n</think>\n\n" + reply("Mended.", "submit")
    external = HERMES.model_copy(update={"external": "a:b"})
    assert replies_of(trajectory, external)[1:] == [write_call(ToolCall(name, arguments), "hermes"), "Mended."]


def test_a_command_that_harbor_left_in_the_message_is_found():
    content = atif(agent={"name": "mini-swe-agent", "version": "2"})
    content["steps"][-1]["message"] = f"So.\n```mswea_bash_command\n{FIX}\n```"
    assert replies_of(only(save("t.json", content)), HERMES, "<think>") == [reply("So.", "shell", command=FIX)]


def test_a_call_that_the_agent_cannot_make_is_named():
    with pytest.raises(NoSuchTool, match="its call of `WebFetch`"):
        replies_of(only(save("t.json", atif(("WebFetch", {"url": "x"})))), HERMES)
    with pytest.raises(NoSuchTool, match="needs `shell`"):
        replies_of(only(save("t.json", atif(("Bash", {"command": "ls"})))), AgentConfig(tools=("edit", "submit")))


def test_a_harbor_job_gives_its_tasks_verdicts_and_continuations(capsys):
    save("job/result.json", {"n_total_trials": 3})
    for name, reward in {"good": 1.0, "bad": 0}.items():
        verdict = {
            "task_name": f"org/{name}",
            "verifier_result": {"rewards": {"reward": reward}},
            "exception_info": None,
        }
        save(f"job/{name}__x/result.json", verdict)
        save(f"job/{name}__x/agent/sessions/log.json", {"other": 1})
        first = atif(("Bash", {"command": "ls"}), continued_trajectory_ref="trajectory.cont-1.json")
        save(f"job/{name}__x/agent/trajectory.json", first)
        rest = atif(("Bash", {"command": "ls"}), ("Bash", {"command": FIX}), extra={"status": 3})
        rest["steps"][1]["is_copied_context"] = True
        save(f"job/{name}__x/agent/trajectory.cont-1.json", rest)
    save("job/crashed__x/trial.log", "")
    tally = export([Path("job")], Path("out"), "atif", keep_all=False)
    assert (tally.kept, tally.reasons()) == (["good"], ["1 left out because it did not pass (failed): bad"])
    assert "crashed__x is left out" in capsys.readouterr().err
    expected = [reply("", "shell", command="ls"), reply("Mended.", "shell", command=FIX), reply("Mended.", "submit")]
    assert replies_of(only("out"), HERMES) == expected
    kept = json.loads(Path("out/good.1.json").read_text())
    assert (kept["steps"][-1]["metrics"], kept["extra"]["status"]) == ({"cost_usd": 0.5}, 3)
    assert only("job/good__x/agent").outcome.task_id == "good"
    with pytest.raises(InputError, match="its history was summarised"):
        export([Path("job")], Path("chat.jsonl"), "messages", keep_all=False)


def evaluation(tool_format, episodes, prompt=({"role": "user", "content": "Mend it."},)):
    """The folder of an evaluation. An episode is its task, its status, its ending and its transcript."""
    write_json(Path("eval/settings.json"), {"model": "m", "agent": {"tool_format": tool_format}})
    rows, results = [], []
    for task, status, ending, transcript in episodes:
        own = {"task_id": task, "sample": sum(row["task_id"] == task for row in rows), "ending": ending}
        rows.append(own | {"transcript": transcript} | ({"prompt": prompt, "tools": TOOLS} if prompt else {}))
        results += [{"task_id": task, "status": status}] if status else []
    write_rows(Path("eval/completions.jsonl"), reversed(rows))
    write_rows(Path("eval/results.jsonl"), results)
    return Path("eval")


def test_only_what_passed_is_kept_and_the_rest_is_accounted_for():
    said = [[{"role": "assistant", "content": reply(f"Try {n}.", "submit")}] for n in range(2)]
    episodes = [("a", "failed", "done", said[0]), ("a", "passed", "done", said[1]), ("a", "passed", "done", said[1])]
    episodes += [
        ("b", "passed", "max_turns", said[0]),
        ("c", None, "done", said[0]),
        ("d", "failed", "prompt_too_long", []),
    ]
    folder = evaluation("hermes", episodes)
    tally = export([folder], Path("sft.jsonl"), "atif", keep_all=False)
    assert dict(tally.left_out) == {
        "it did not pass (failed)": ["a"],
        "it repeats another episode": ["a"],
        "it passed, but did not finish (max_turns)": ["b"],
        "it has no verdict (give --results, or --all)": ["c"],
        "the agent wrote no reply": ["d"],
    }
    assert replies_of(only("sft.jsonl"), HERMES) == [reply("Try 1.", "submit")]
    assert len(export([folder], Path("all.jsonl"), "atif", keep_all=True).kept) == len(read_lines("all.jsonl")) == 5


def test_results_of_grade_give_the_verdicts():
    for name in "ab":
        save(f"run/{name}/{name}.traj.json", mini(native("", FIX), native("", SUBMIT)))
    save("run/preds.json", {"a": {"model_patch": ""}})
    with pytest.raises(InputError, match=r"no episode is kept.*\n2 left out because it has no verdict"):
        export([Path("run")], Path("sft.jsonl"), "atif", keep_all=False)
    assert not Path("sft.jsonl").exists()
    write_rows(Path("r.jsonl"), [{"task_id": "a", "status": "failed"}, {"task_id": "b", "status": "passed"}])
    assert export([Path("run")], Path("sft.jsonl"), "atif", keep_all=False, results=Path("r.jsonl")).kept == ["b"]
    with pytest.raises(InputError, match="a has several"):
        export([Path("run")] * 2, Path("sft.jsonl"), "atif", keep_all=False, results=Path("r.jsonl"))


def test_an_evaluation_that_stored_no_prompts_gets_them_again():
    folder = evaluation("text", [("a", "passed", "done", [{"role": "assistant", "content": "<submit/>"}])], prompt=None)
    task = Task(
        id="a", description="Double it.", files={"main.py": ""}, tests={"kind": "asserts", "cases": ["assert 1"]}
    )
    save_tasks(folder / "tasks.jsonl", [task])
    first, second = only(folder).steps
    assert first.message == AgentEnv(EnvConfig(agent={})).messages(task)[0]["content"]
    assert second.tool_calls[0].function_name == "submit"


def random_episode(rng, tool_format):
    """A transcript, and each turn's reasoning, prose and calls."""

    def text():
        words = [
            "a",
            "é",
            "漢",
            "🙂",
            '"',
            "\\",
            "{",
            "}",
            "\n",
            " ",
            "\t",
            "```",
            "<b>",
            "null",
            "7",
            "\u2028",
            "\r\n",
        ]
        return f"x{''.join(rng.choices(words, k=rng.randrange(8)))}y"

    def call():
        shell, view = {"command": text()}, {"path": text(), "start": rng.randrange(2, 99)}
        edit = {"path": text(), "old": text(), "new": text()}
        return ToolCall(*rng.choice([("shell", shell), ("view", view), ("edit", edit), ("test", {})]))

    rounds = [[call() for _ in range(rng.randint(1, 3))] for _ in range(rng.randrange(4))] + [[ToolCall("submit")]]
    turns, transcript = [(rng.choice(["", text()]), rng.choice(["", text()]), calls) for calls in rounds], []
    for turn in turns:
        transcript.append({"role": "assistant", "content": spelt(*turn, tool_format)})
        roles = ["user"] if tool_format == "text" else ["tool"] * len(turn[2])
        transcript += [{"role": role, "content": text()} for role in roles if turn is not turns[-1]]
    return transcript, turns


def spelt(reasoning, prose, calls, tool_format):
    answer = "\n".join(filter(None, [prose, *(write_call(call, tool_format) for call in calls)]))
    return f"<think>\n{reasoning}\n</think>\n\n{answer}" if reasoning else answer


@pytest.mark.parametrize("tool_format", ["text", "hermes", "qwen3_xml"])
def test_episodes_survive_the_round_trip_through_either_format(tool_format):
    rng = random.Random(tool_format)
    episodes = [random_episode(rng, tool_format) for _ in range(60)]
    folder = evaluation(tool_format, [(f"t/{n}", "passed", "done", each) for n, (each, _) in enumerate(episodes)])
    for source, out, form in [(folder, "a.jsonl", "atif"), ("a.jsonl", "b", "atif"), ("b", "c.jsonl.gz", "messages")]:
        export([Path(source)], Path(out), form, keep_all=False)
        found = {each.task_id: each.trajectory for each in read_trajectories(Path(out))}
        assert len(found) == len(episodes)
        for number, (transcript, turns) in enumerate(episodes):
            trajectory = found[f"t/{number}"]
            results = [result.content for step in trajectory.steps for result in step.results]
            assert results == [each["content"] for each in transcript if each["role"] != "assistant"]
            for wanted in ("text", "hermes", "qwen3_xml"):
                replies = replies_of(trajectory, AgentConfig(tool_format=wanted), "<think>")
                assert replies == [spelt(*turn, wanted) for turn in turns]
    export([Path("a.jsonl")], Path("again.jsonl"), "atif", keep_all=False)
    assert read_lines("again.jsonl") == read_lines("a.jsonl")
    assert ("tools" in json.loads(gzip.decompress(Path("c.jsonl.gz").read_bytes()).splitlines()[0])) == (
        tool_format != "text"
    )


def test_a_call_that_cannot_be_read_is_recorded_but_not_imitated():
    broken = '<tool_call>{"name": "view", </tool_call>'
    transcript = [("assistant", broken), ("tool", "Error."), ("assistant", reply("", "submit"))]
    folder = evaluation("hermes", [("a", "passed", "done", [{"role": r, "content": c} for r, c in transcript])])
    step = only(folder).replies[0]
    assert (step.extra.text_with_calls, step.tool_calls, step.results[0].content) == (broken, None, "Error.")
    [last] = replies_of(only(folder), HERMES)
    assert read_calls(last, "hermes", {}) == [ToolCall("submit")]


def test_a_table_of_conversations_may_hold_json_in_strings_and_nulls():
    use = {"type": "tool_use", "id": "u", "name": "Bash", "input": {"command": FIX, "timeout": None}}
    messages = [
        {"role": "user", "content": "Mend it.", "tool_calls": None},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "u", "content": "ran"}]},
    ]
    tools = [{"type": "function", "function": {"name": "Bash", "parameters": None}}]
    trajectory = only(save("a.json", {"instance_id": 7, "messages": json.dumps(messages), "tools": json.dumps(tools)}))
    assert (trajectory.outcome.task_id, trajectory.steps[-1].results[0].content) == ("7", "ran")
    assert replies_of(trajectory, HERMES, "<think>") == [
        spelt("Hm.", "", [ToolCall("shell", {"command": FIX})], "hermes")
    ]


def changed(step, **fields):
    content = atif(("Bash", {"command": "ls"}))
    content["steps"][step] |= fields
    return content


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ([], "is empty"),
        ({"history": []}, "it is not a trajectory"),
        ({"messages": []}, "it has no messages"),
        ({"messages": [{"content": "a"}]}, "messages.0: a message needs a role"),
        ({"messages": "[{"}, "messages: Expecting"),
        (atif(schema_version="ATIF-v2.0"), "schema_version"),
        (changed(1, step_id=5), "step 2 has the step_id 5"),
        (changed(1, tool_calls=None), "steps.1: a result answers 'c'"),
        (changed(0, reasoning_content="a"), "only the agent's steps"),
        (atif(continued_trajectory_ref="t.json"), "must be a further file"),
        (atif(continued_trajectory_ref="../other.json"), "in the same folder"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_the_cause(content, problem):
    with pytest.raises(InputError, match=rf"^t\.json.*{problem}"):
        only(save("t.json", content))


@pytest.mark.parametrize(
    ("out", "problem"), [("a.json", "give a .jsonl"), ("in/a.jsonl", "would change the source"), ("in", "not an empty")]
)
def test_an_output_that_would_mislead_or_destroy_is_refused(out, problem):
    save("in/t.json", atif())
    with pytest.raises(InputError, match=problem):
        export([Path("in")], Path(out), "atif", keep_all=True)
