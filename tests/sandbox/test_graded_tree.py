"""The tree that is graded is the one that a session left, in each kind of container."""

import os
import shlex
import subprocess
from contextlib import ExitStack, closing

import pytest
from images import image_with

from repairgym.envs import AgentEnv, EnvConfig
from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.tasks import Task, read_diff, read_reply
from support import asserts_task, git_repository, grade

FILES = {
    ".gitignore": "ignored/\n*.log\nbuild/\n",
    "src/build/tracked.py": "x = 1\n",
    "src/target/a.py": "a\n" * 9,
    "src/b.py": "b\n" * 9,
    "dos.txt": "one\r\ntwo\r\nthree",
    "notes.md": "```\n<think>\n```\n",
    "empty": "",
}
PREPARE = r"printf 'caf\351\n' > latin; printf 'a\0b' > data; echo : > run; chmod +x run; ln -s src dir; ln -s no link"
COMMIT = "git add -Af . && git -c user.name=a -c user.email=a@b commit -qm more"
DIGEST = """
import hashlib, os, sys
rows = []
for folder, folders, names in os.walk(b"."):
    names += [name for name in folders if os.path.islink(os.path.join(folder, name))]
    folders[:] = [name for name in folders if name not in (b".git", b"ignored", b"x.log")]
    for path in (os.path.join(folder, name) for name in names if name != b"x.log"):
        if b"/build/" in path and path != b"./src/build/tracked.py":
            continue
        if os.path.islink(path):
            rows.append((path, os.readlink(path)))
        elif os.path.isfile(path):
            rows.append((path, os.stat(path).st_mode & 0o100, open(path, "rb").read()))
print(hashlib.sha256(repr(sorted(rows)).encode()).hexdigest())
sys.exit(1)
"""
OPERATE = r"""
import os, random, shutil, sys
rng = random.Random(sys.argv[1])
NAMES = [b"a.py", b"b.py", b"src", b"dir", b"link", b"a b", b" c ", b'q"\\', b"t\tn\n", b"\xff\xfe"]
NAMES += ["é".encode(), b"-r", b"*", b":x", b"x.log", b"ignored", b"target", b"dev", b"null", b"b"]
LINES = [b"a\n", b"b\n", b"a\r\n", b"\n", b"\r", b"end", b"</think>\n", b"```\n", b"-- a\n", b"++ b\n"]
LINES += [b"\xe9\n", b"\0"]
LINES += [b"<<<<<<< SEARCH\n", b"\\ No newline at end of file\n", b"diff --git a/a b/a\n", "\u2028\x85\f\n".encode()]
def text():
    return b"".join(rng.choices(LINES[:rng.choice([2, 10, 99])], k=rng.choice([0, 1, 3, 12])))
def existing():
    return rng.choice(sorted(os.path.join(top, n) for top, a, b in os.walk(b".") for n in a + b if n != b".gitignore"))
def fresh():
    path = os.path.join(b".", *rng.choices(NAMES, k=rng.randint(1, 3)))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return path
def remove(path):
    shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
    return path
def rewrite(path, change):
    data, before = open(path, "rb").read(), os.stat(path)
    open(path, "wb").write(change(data))
    if rng.random() < 0.5:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
def into_folder(path):
    os.mkdir(remove(path))
    open(os.path.join(path, rng.choice(NAMES)), "wb").write(text())
def splice(data):
    at = rng.randint(0, len(data))
    return data[:at] + text() + data[at + rng.randint(0, 4):]
operations = [
    lambda: open(fresh(), "wb").write(text()),
    lambda: open(remove(existing()), "wb").write(text()),
    lambda: rewrite(existing(), splice),
    lambda: rewrite(existing(), bytes.swapcase),
    lambda: rewrite(existing(), lambda data: data.replace(b"\r", b"")),
    lambda: rewrite(existing(), lambda data: data.replace(b"\n", b"\r\n")),
    lambda: remove(existing()),
    lambda: into_folder(existing()),
    lambda: os.rename(existing(), rng.choice([fresh, existing])()),
    lambda: os.chmod(path, rng.choice([0o755, 0o644])) if os.path.isfile(path := existing()) else None,
    lambda: os.symlink(rng.choice(NAMES), rng.choice([fresh, lambda: remove(existing())])()),
    lambda: os.link(existing(), fresh()),
]
for _ in range(rng.randint(1, 8)):
    try:
        rng.choice(operations)()
    except (OSError, IndexError):
        pass
"""
NUM_SEEDS = int(os.environ.get("REPAIRGYM_TREE_SEEDS", 0))


def python(code, *arguments):
    return shlex.join(["python3", "-c", code, *map(str, arguments)])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    path = git_repository(tmp_path_factory.mktemp("graded") / "project", FILES)
    subprocess.run(f"{PREPARE}; {COMMIT}", shell=True, cwd=path, check=True)
    return path


KINDS = ["bubblewrap", *(pytest.param(kind, marks=pytest.mark.docker) for kind in ("docker", "writable", "bare"))]


@pytest.fixture(scope="module", params=KINDS)
def setting(request, project):
    """A grader and a task. `bare` is a writable image with neither find nor tar."""
    kind, fields = request.param, {"repository": {"path": str(project)}}
    with ExitStack() as stack:
        if kind in ("writable", "bare"):
            files = {f"testbed/{path}": text for path, text in FILES.items()}
            files["testbed/.git/index"] = (project / ".git/index").read_bytes()
            script = f"cd /testbed; chmod 644 {' '.join(FILES)}; {PREPARE}"
            script += "; rm /usr/bin/find /usr/bin/tar" if kind == "bare" else ""
            fields = {"image": stack.enter_context(image_with(files, script)), "repository": {"writable": True}}
        backend, image = "docker" if kind == "docker" else "bubblewrap", os.environ.get("REPAIRGYM_TEST_IMAGE", "")
        grader = stack.enter_context(LocalGrader(SandboxConfig(backend=backend, image=image, slots=1)))
        yield grader, Task(id=kind, tests={"kind": "command", "command": python(DIGEST)}, **fields)


def graded_digest(grader, task, patch):
    verdict = grade(grader, task, patch)
    return f"{verdict.message} {verdict.tests[0].message}"


@pytest.mark.slow
def test_random_file_operations_are_graded_as_they_were_left(setting, project, tmp_path):
    grader, task = setting
    for seed in range(NUM_SEEDS or (3 if task.repository.writable else 10)):
        with closing(grader.open_session(task)) as session:
            for turn in range(3):
                assert session.run(python(OPERATE, f"{task.id} {seed} {turn}")).output == ""
                diff = session.diff()
            left = session.run(python(DIGEST)).output.strip()
        assert left in graded_digest(grader, task, read_diff(diff)), f"seed {seed}:\n{diff}"
        subprocess.run(["git", "clone", "-q", project, copy := tmp_path / str(seed)], check=True)
        subprocess.run(["git", "apply", "--allow-empty", "--whitespace=nowarn"], input=diff.encode(), cwd=copy)
        applied = subprocess.run(python(DIGEST), shell=True, cwd=copy, capture_output=True, text=True)
        assert applied.stdout.strip() == left, f"git, seed {seed}:\n{diff}"


@pytest.mark.slow
def test_a_tracked_file_counts_whatever_is_ignored_and_litter_displaces_nothing(setting):
    grader, task = setting
    with closing(grader.open_session(task)) as session:
        session.run("""echo x = 2 > src/build/tracked.py; echo new > src/build/new.py; echo n > new.py; mkdir out
            mkdir -p .venv/lib __pycache__; echo '*' > .venv/.gitignore; touch __pycache__/a
            for n in $(seq 1100); do echo $n > .venv/lib/$n; done; head -c 9000000 /dev/urandom > huge""")
        work = session.work()
    assert work.changes == {"new.py": "n\n", "src/build/tracked.py": "x = 2\n"}
    assert work.notes == (
        "Left out, because git ignores it: 1101 files in .venv/, src/build/new.py",
        "Left out, as git has no such kind of file: out/",
        "Left out, because a diff may have 8 MB: huge",
    )


def test_an_edit_of_very_many_files_and_of_very_many_lines_is_graded(grader):
    files = {f"m{number}.py": "old = 1\n" + f"#{'-' * 400}\n" * 20 for number in range(1200)}
    files["same.py"] = "old = 1\n" + "pass\n" * 400
    files["long.py"] = "".join(f"old = {number}\n" + f"# {number}\n" * 8 for number in range(4000))
    task = Task(id="t", files=files, tests={"kind": "command", "command": "! grep -q old *.py"})
    with closing(grader.open_session(task)) as session:
        session.run("sed -i s/old/new/ *.py")
        diff = session.diff()
    assert (grade(grader, task, read_diff(diff)).status, diff.count("pass")) == ("passed", 3)


def test_an_environment_that_nothing_ignores_is_left_out_whole_and_unreadable_files_are_not(grader):
    task = asserts_task("x = 1\n", "assert x == 2")
    with closing(grader.open_session(task)) as session:
        session.run("""mkdir -p pkg/env/lib; echo y > pkg/new.py; echo x = 2 > main.py
            for n in $(seq 100); do head -c 100000 /dev/urandom > pkg/env/lib/$n; done; chmod 0 main.py pkg""")
        work = session.work()
        assert session.run("stat -c %a main.py pkg").output == "0\n0\n"
    assert work.changes == {"main.py": "x = 2\n", "pkg/new.py": "y\n"}
    assert work.notes == ("Left out, because a diff may have 8 MB: 100 files in pkg/env/lib/",)


def test_an_agents_answer_reads_back_whatever_its_files_say_and_its_verdict_names_what_was_left_out(grader):
    files = {"a.md": "```\ncode\n```\n", "b.txt": "b\r\n", ".gitignore": "*.log\n"}
    task = Task(id="t", files=files, tests={"kind": "command", "command": "true"})
    env = AgentEnv(EnvConfig(agent={})).in_sandbox(grader)
    env.task = task
    env.reset(task, 0)
    env.step(r"<shell>printf '</thin%s>\n<<<<<<< SEARCH\n' k >> a.md; echo b > b.txt; touch a.log</shell>")
    attempt = env.result()
    env.close()
    expected = {"a.md": files["a.md"] + "</think>\n<<<<<<< SEARCH\n", "b.txt": "b\n"}
    assert attempt.reply.patch.apply(files) == read_reply(attempt.text, files).patch.apply(files) == expected
    assert grade(grader, task, attempt.reply.patch).message == "Left out, because git ignores it: a.log"


def test_nothing_is_written_through_a_link_that_the_repair_makes(grader):
    link = "diff --git a/to b/to\nnew file mode 120000\n--- /dev/null\n+++ b/to\n@@ -0,0 +1 @@\n+/tmp\n\\ No newline\n"
    through = "diff --git a/to/x b/to/x\nnew file mode 100644\n"
    assert grade(grader, asserts_task("", "assert 1"), read_diff(link + through)).status == "patch_error"


@pytest.mark.slow
def test_a_command_that_closes_its_output_is_still_stopped_at_its_limit(setting):
    grader, task = setting
    with closing(grader.open_session(task)) as session:
        assert session.run("exec >&- 2>&-; sleep 45", seconds=1).limit == "timeout"
        assert session.run("yes").limit == "output_limit"
        assert session.run("echo alive").output == "alive\n"
