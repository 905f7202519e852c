"""`repairgym fix` in the real sandbox, against a loopback server that speaks the chat completions API."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import venv
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support import COMMAND, git_repository, random_reward_model, read_lines

pytestmark = pytest.mark.slow
PRICES = '''class Cart:
    def total(self, prices):
        """The sum of the prices."""
        start = 0
        return start - sum(prices)


def double(price):
    return 2 * price
'''
TESTS = """from shop.prices import Cart, double


def test_total():
    assert Cart().total([1, 2]) == 3


def test_double():
    assert double(3) == 6
"""
SHOP = {"src/shop/__init__.py": "", "src/shop/prices.py": PRICES, "tests/test_prices.py": TESTS}
MENDED = PRICES.replace("start - sum", "start + sum")
SCRIPT = {"calc.py": "answer = 0\n", "check.py": "import calc\nassert calc.answer == 42\n"}


def edit(prompt, old, new):
    """Replaces `old` in the line of the prompt that has it."""
    line = next((line for line in prompt.splitlines() if old in line), old)
    return f"<<<<<<< SEARCH\n{line}\n=======\n{line.replace(old, new)}\n>>>>>>> REPLACE\n"


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.prompts.append(prompt := request["messages"][0]["content"])
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        reply = self.server.reply(prompt, request)
        self.wfile.write(json.dumps({"choices": [] if reply is None else [{"message": {"content": reply}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as started:
        started.prompts, started.url = [], f"http://127.0.0.1:{started.server_port}/v1"
        started.reply = lambda prompt, _: edit(prompt, "start - sum", "start + sum")
        threading.Thread(target=started.serve_forever, args=(0.02,)).start()
        yield started
        started.shutdown()


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "my project").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def fix(project, server, capfdbinary):
    """In this process, which spares each test the imports."""
    from repairgym.jobs.cli.main import main

    def run(*arguments, model=("--model", "m", "--endpoint", server.url, "--samples", 0)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
            patch.setattr(sys, "argv", ["repairgym", "fix", *map(str, (*model, *arguments))])
            patch.setattr("signal.signal", lambda *_: None)
            main()
        out, err = capfdbinary.readouterr()
        return subprocess.CompletedProcess(arguments, ending.value.code, out, err.decode())

    return run


def write(files):
    for path, text in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def git_apply(result):
    assert result.returncode == 0, result.stderr
    subprocess.run(["git", "apply"], input=result.stdout, check=True)


def says(server, *replies):
    """Makes the model an agent with these replies. Returns the list of what it is told before each."""
    told = []

    def reply(_, request):
        told.append(request["messages"][-1]["content"])
        return replies[len(told) - 1]

    server.reply = reply
    return told


def documented(word):
    """The arguments of the manual's command that has this word."""
    text = (Path(__file__).parents[2] / "docs/fix.md").read_text()
    line = next(line for line in re.findall(r"^repairgym fix (.*)", text, re.MULTILINE) if word in line)
    return shlex.split(line.partition(">")[0], comments=True)


def test_a_repair_that_leaves_the_failures_as_they_were_is_spared_the_other_tests(project, server, fix):
    many = "".join(f"def test_{number}(): assert double(1) == 2\n" for number in range(40))
    write(SHOP | {"tests/test_prices.py": TESTS + many})
    replies = iter([("start = 0", "start = 0 * 1"), ("start = 0", "start = 1"), ("start - sum", "start + sum")])
    server.reply = lambda prompt, _: edit(prompt, *next(replies))
    result = fix(".", "--test", "pytest", "--rounds", 3)
    outcomes = re.findall(r"repair \d: (.*)", result.stderr)
    assert outcomes == ["the failing tests fail as before", "1 of 42 tests fail", "passes"], result.stderr
    git_apply(result)
    assert Path("src/shop/prices.py").read_text() == MENDED


def test_the_diff_is_verified_lacks_needless_spans_and_nothing_is_changed(project, server, tmp_path):
    git_repository(project, SHOP)
    write({"untracked.txt": ""})
    server.reply = lambda p, _: edit(p, "start - sum", "start + sum") + edit(p, "2 * price", "price * 2")
    before = contents()
    arguments = [server.url if "://" in word else word for word in documented("--endpoint")]
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "fix", *arguments]
    as_in_a_hook = {**os.environ, "GIT_INDEX_FILE": str(project / ".git/index")}
    result = subprocess.run(command, env=as_in_a_hook, capture_output=True)
    assert contents() == before and not list((tmp_path / "cache/environments").iterdir())
    git_apply(result)
    assert Path("src/shop/prices.py").read_text() == MENDED
    assert "test_total: AssertionError" in server.prompts[0]
    assert not re.search(rb"\| +(ray|torch)\n", result.stderr)


def test_a_trained_model_sees_one_function_and_then_the_tests_output(fix, server):
    write({**SHOP, "m/repairgym.json": '{"version": 1, "reply_format": "whole"}'})
    mended = "```python\ndef total(self, prices):\n    start = 0\n    return start + sum(prices)\n```"
    server.reply = lambda prompt, _: mended if "-3 == 3" in prompt else "No idea."
    assert fix(*documented("--apply")).returncode == 0
    assert server.prompts[0].endswith(
        "one code block.\n\nThe sum of the prices.\n\nsrc/shop/prices.py\n"
        "```python\ndef total(self, prices):\n    start = 0\n    return start - sum(prices)\n```"
    )
    assert Path("src/shop/prices.py").read_text() == MENDED


def test_two_bugs_are_mended_in_turn(fix, server):
    write({**SHOP, "src/shop/prices.py": PRICES.replace("2 * price", "3 * price")})
    server.reply = lambda p, _: edit(p, *(("start - sum", "start + sum") if "test_total" in p else ("3 * p", "2 * p")))
    git_apply(fix(".", "--test", "python -m pytest"))
    assert Path("src/shop/prices.py").read_text() == MENDED


def test_changing_or_skipping_the_tests_is_no_repair(fix, server):
    write(SHOP)
    replies = [
        "tests/test_prices.py\n" + edit(TESTS, "== 3", "== -3"),
        edit(PRICES, "start = 0", "__import__('pytest').skip()"),
        edit(PRICES, "start = 0", "__import__('os')._exit(0)"),
    ]
    server.reply = lambda *_: replies.pop() if replies else ""
    before = contents()
    result = fix(".", "--test", "pytest", "--apply", "--samples", 2, "--rounds", 1)
    assert (result.returncode, result.stdout, contents()) == (1, b"", before)
    assert "Found no repair: 2 were tested. Nothing was changed." in result.stderr


def test_tampering_with_pytest_is_no_repair(fix, server):
    write(SHOP)
    cheat = "import pytest\n\npytest.Function.runtest = lambda self: None\n" + PRICES
    server.reply = lambda *_: f"src/shop/prices.py\n```python\n{cheat}```"
    result = fix(".", "--test", "pytest", "--samples", 1, "--rounds", 1, "--reply-format", "whole")
    assert (result.returncode, result.stdout) == (1, b""), result.stderr
    assert "not as they were written" in result.stderr


def test_apply_and_the_diff_keep_the_bytes_and_mode_of_a_file(fix, server):
    before = b"# coding: latin-1\r\nname = 'caf\xe9'\r\nanswer = 0"
    write({"my lib/calc.py": before, "check.py": SCRIPT["check.py"], ".gitattributes": "*.txt text\n"})
    os.chmod("my lib/calc.py", 0o750)
    server.reply = lambda prompt, _: edit(prompt, "answer = 0", "answer = 42") if "café" in prompt else ""
    result = fix("my lib/calc.py", "--test", "PYTHONPATH='my lib' python check.py", "--apply")
    assert Path("my lib/calc.py").read_bytes() == before.replace(b"= 0", b"= 42")
    assert os.stat("my lib/calc.py").st_mode & 0o777 == 0o750
    write({"my lib/calc.py": before})
    git_apply(result)
    assert Path("my lib/calc.py").read_bytes() == before.replace(b"= 0", b"= 42")


def test_apply_refuses_a_file_that_changed_meanwhile(fix, server):
    write(SCRIPT)
    server.reply = lambda prompt, _: write({"calc.py": "answer = 1\n"}) or edit(prompt, "answer = 0", "answer = 42")
    result = fix(".", "--test", "python check.py", "--apply")
    assert result.returncode == 2 and "calc.py has changed" in result.stderr
    assert contents() == {Path("calc.py"): b"answer = 1\n", Path("check.py"): SCRIPT["check.py"].encode()}


def test_the_projects_environment_is_used_and_what_git_ignores_is_not(fix, server):
    write({**SCRIPT, "calc.py": "import dependency\nanswer = 0\n", ".gitignore": "secret\n", "secret": ""})
    server.reply = lambda prompt, _: edit(prompt, "answer = 0", "answer = dependency.ANSWER")
    result = fix(".", "--test", "python check.py")
    assert result.returncode == 2 and "no Python module dependency" in result.stderr and "--venv" in result.stderr
    venv.create("env", symlinks=True)
    write({next(Path("env/lib").glob("*/site-packages")) / "dependency.py": "ANSWER = 42\n"})
    with open("huge", "wb") as file:
        file.truncate(40 << 20)
    result = fix(".", "--test", "test ! -e secret -a ! -e huge && env/bin/python check.py")
    assert result.returncode == 0, result.stderr
    assert "Not copied (over 32 MB): huge" in result.stderr and "Not copied (dependencies): env/" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--test", "test -e made", "--setup", "touch made"], 0, "already pass"),
        (["--test", "true", "--setup", "false"], 2, "--setup exited with status 1"),
        (["--test", "nosuchtool"], 2, "it has no nosuchtool"),
        (["--test", "python missing.py"], 2, "finds no tests"),
        (["--test", "true", "--venv", "."], 2, "not a virtual environment"),
        (["--test", "true", "--explain", "--apply"], 2, "no --apply"),
    ],
)
def test_no_model_is_asked_where_none_could_help(fix, server, arguments, status, words):
    write(SCRIPT)
    result = fix(".", *arguments)
    assert (result.returncode, result.stdout, server.prompts) == (status, b"", [])
    assert words in result.stderr


def test_a_broken_endpoint_is_not_a_repair_that_failed(fix, server):
    write(SCRIPT)
    server.reply = lambda *_: None
    assert fix(".", "--test", "python check.py").returncode == 3


def test_a_feedback_model_advises_the_editor_and_explains(fix, server):
    write(SHOP)
    advice = "Add the sum.\n```python\nreturn start + sum(prices)\n```"

    def reply(prompt, request):
        if request["model"] == "adviser":
            return advice
        return edit(prompt, "start - sum", "start + sum") if "Feedback: Add the sum." in prompt else ""

    server.reply, feedback = reply, ("--feedback", f"adviser@{server.url}")
    result = fix(*documented("--explain"), *feedback, model=())
    assert (result.returncode, result.stdout) == (0, b"src/shop/prices.py:2 (total)\nAdd the sum.\n")
    git_apply(fix(".", "--test", "pytest -k total", *feedback))


def test_code_that_loops_is_found_and_mended(fix, server):
    loop = "def idle():\n    return 1\n\n\ndef count(n):\n    while n != 0:\n        n -= 2\n    return n\n"
    write({"calc.py": loop, "check.py": "import calc\nassert calc.idle() and calc.count(3) < 1\n"})
    server.reply = lambda prompt, _: edit(prompt, "n != 0", "n > 0") if "def idle" not in prompt else ""
    result = fix(".", "--test", "python check.py", "--timeout", 1)
    assert result.returncode == 0 and "idle" not in result.stderr, result.stderr


def test_another_language(fix, server):
    check = "#include <assert.h>\nint add(int, int);\nint main() { assert(add(1, 2) == 3); }\n"
    write({"add.c": "int add(int a, int b) {\n  return a - b;\n}\n", "check.c": check})
    server.reply = lambda prompt, _: edit(prompt, "a - b", "a + b")
    git_apply(fix(".", "--test", "gcc add.c check.c && ./a.out"))
    assert not any("int main" in prompt.partition("Feedback")[0] for prompt in server.prompts)


def test_r_seq_chooses_among_repairs_that_pass(fix, server, tiny_model, tmp_path):
    from safetensors.torch import load_file, save_file

    write(SCRIPT)
    server.reply = lambda prompt, request: edit(prompt, "= 0", "= 6 * 7" if request["temperature"] else "= 42")
    ranker = Path(random_reward_model(tiny_model, tmp_path / "ranker", "sequence_reward"))
    opposite = shutil.copytree(ranker, tmp_path / "opposite")
    save_file({k: -v for k, v in load_file(ranker / "head.safetensors").items()}, opposite / "head.safetensors")
    runs = [fix(".", "--test", "python check.py", "--samples", 1, "--reward-model", own) for own in (ranker, opposite)]
    assert {run.stdout.splitlines()[-1] for run in runs} == {b"+answer = 42", b"+answer = 6 * 7"}


def test_the_demos_model_is_the_default(fix, tiny_model):
    write({**SCRIPT, ".gitignore": "runs\n"})
    arguments = (".", "--test", "python check.py", "--rounds", 1, "--samples", 1, "--max-reply-tokens", 4)
    assert "give --model" in fix(*arguments, model=()).stderr
    shutil.copytree(tiny_model, "runs/demo/model")
    assert fix(*arguments, model=()).returncode == 1


TWO_BUGS = {
    "a.py": "a = 0\r\n\r\nc = 0\r\n",
    "b.py": "b = 0\n",
    "test_both.py": "from a import a\nfrom b import b\ndef test_both():\n    assert (a, b) == (1, 2)\n",
}
SUBMIT = "<submit></submit>"


@pytest.fixture
def agent(fix, server):
    return lambda *arguments: fix(*arguments, "--agent", model=("--model", "m", "--endpoint", server.url))


def test_an_agent_is_told_why_a_submission_is_no_repair_and_mends_two_files(agent, server, tmp_path):
    write(TWO_BUGS)
    (tmp_path / "issue.md").write_text("The sums are wrong in Zürich.", "utf-16")
    cheat = "<shell>echo 'def test_both(): pass' > test_both.py</shell><test></test>"
    first = "<edit><path>a.py</path><old>a = 0\n\nc = 0</old><new>a = 1\n\nc = 9</new></edit>"
    last = "<shell>echo b = 2 > b.py; touch x; git checkout -q test_both.py</shell><test></test>"
    told = says(server, cheat, SUBMIT, first + SUBMIT, last, SUBMIT)
    result = agent(".", "--test", "pytest", "--issue", tmp_path / "issue.md", "--transcript", tmp_path / "t.jsonl")
    assert "Zürich" in told[0] and "test_both" in told[0]
    assert "1 passed" in told[1] and "1 passed" in told[4]
    assert "it changes no source file (left out: test_both.py)" in told[2]
    assert "1 of 1 tests fail" in told[3]
    assert "Turn 5\n  <submit>" in result.stderr and "5 turns, with about" in result.stderr
    assert [row["role"] for row in read_lines(tmp_path / "t.jsonl")] == ["user", "assistant"] * 5
    git_apply(result)
    mended = TWO_BUGS | {"a.py": "a = 1\r\n\r\nc = 9\r\n", "b.py": "b = 2\n", "x": ""}
    assert contents() == {Path(path): text.encode() for path, text in mended.items()}


def test_an_agent_repairs_any_language_but_not_the_tests_data_or_script(agent, fix, server):
    write({"Sum.pm": "sub two { 1 }\n1;\n", "check.pl": "use Sum; exit(two() != `cat two.txt`);\n", "two.txt": "2"})
    command = (".", "--test", "perl -I. check.pl")
    assert "need --agent" in fix(*command).stderr
    cheat = "<shell>echo 1 > two.txt; echo 'exit 0' > check.pl</shell>"
    told = says(server, cheat + SUBMIT, "<shell>sed -i 's/{ 1/{ 2/' Sum.pm</shell>")
    assert agent(*command, "--max-turns", 2, "--apply").returncode == 0
    assert "(left out: check.pl, two.txt)" in told[1]
    assert (Path("Sum.pm").read_text(), Path("two.txt").read_text()) == ("sub two { 2 }\n1;\n", "2")


@pytest.mark.parametrize("apply", [False, True])
def test_an_agents_whole_tree_is_handed_over(agent, server, apply):
    files = {"pkg/__init__.py": "", "pkg/old.py": "a = 0\n", "pkg/rate.json": "0", "pkg/part.py": "p = 1\n"}
    test = "import json, os, pkg.part.new\n"
    test += "def test_a():\n    assert json.load(open('pkg/alias')) and not os.system('./go')"
    write(files | {"test_a.py": test, ".gitignore": "*.log\n"})
    work = r"""echo 1 > pkg/rate.json; mkdir pkg/part; touch pkg/part/__init__.py; mv pkg/old.py pkg/part/new.py
        rm pkg/part.py; ln -s rate.json pkg/alias; echo : > go; chmod +x go; printf 'a\0' > blob
        touch a.log conftest.py"""
    says(server, f"<shell>{work}</shell>{SUBMIT}")
    result = agent(".", "--test", "pytest", *(["--apply"] if apply else []))
    if not apply:
        git_apply(result)
    assert "because git ignores it: a.log" in result.stderr and "may not change: conftest.py" in result.stderr
    found = {str(path): data for path, data in contents().items() if path.name not in ("test_a.py", ".gitignore")}
    assert found == {
        **dict.fromkeys(["pkg/__init__.py", "pkg/part/__init__.py"], b""),
        **dict.fromkeys(["pkg/rate.json", "pkg/alias"], b"1\n"),
        "pkg/part/new.py": b"a = 0\n",
        "go": b":\n",
        "blob": b"a\0",
    }
    assert os.readlink("pkg/alias") == "rate.json" and os.access("go", os.X_OK)


def test_a_feedback_model_advises_an_agent_after_a_failed_test(agent, server):
    write(TWO_BUGS)
    told = says(server, "<test></test>", "<shell>sed -i s/a.=.0/a\\ =\\ 1/ a.py; echo b = 2 > b.py</shell>", SUBMIT)
    as_agent = server.reply
    server.reply = lambda prompt, request: "Raise both." if request["model"] == "adviser" else as_agent(prompt, request)
    git_apply(agent(".", "--test", "pytest", "--feedback", f"adviser@{server.url}"))
    assert [text.endswith("Feedback: Raise both.") for text in told] == [False, True, False]


def test_an_agent_that_fails_changes_nothing_and_says_why(agent, server):
    write(TWO_BUGS | {"c.py": "c = 0\n"})
    before = contents()
    says(server, "<shell>echo a = 1 > a.py; echo b = 2 > b.py</shell>")
    result = agent("a.py", "c.py", "--test", "pytest", "--max-turns", 1, "--apply")
    assert (result.returncode, result.stdout, contents()) == (1, b"", before)
    assert "stopped by --max-turns" in result.stderr and "(left out: b.py)" in result.stderr
    assert "stopped by --max-prompt-tokens" in agent(".", "--test", "pytest", "--max-prompt-tokens", 9).stderr
    assert "an agent takes no --rounds" in agent(".", "--test", "pytest", "--rounds", 2).stderr
