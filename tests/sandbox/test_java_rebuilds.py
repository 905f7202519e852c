"""Compiling only a repair's changed files gives the very classes, and the errors, of compiling everything."""

import uuid

import pytest

from repairgym.sandbox.containers.command import BuildError
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.kinds import junit
from repairgym.sandbox.grading.languages import java
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.task import Task
from support import grade

pytestmark = pytest.mark.slow
LIB = """package p;
class Lib {
    static final int LIMIT = 3; // é
    static int f(int n) { return new Object() { int get() { return n; } }.get(); }
    static class Inner { private int g() { return 1; } }
}"""
TEST = """package p;
public class LibTest {
    @org.junit.Test public void a() { org.junit.Assert.assertEquals(3, Lib.f(Lib.LIMIT)); }
}"""
BODY = "return new Object() { int get() { return n; } }.get();"
FILES = {"src/p/Lib.java": LIB, **{f"src/p/C{n}.java": f"package p;\nclass C{n} {{}}" for n in range(8)}}


@pytest.mark.parametrize(
    ("old", "new", "status", "is_partial"),
    [
        (BODY, "return n;", "passed", True),
        (BODY, "return new Inner().g() + new C1().hashCode() * 0;", "failed", True),
        (BODY, 'class Local {} return "}".length() + n - 1;', "passed", True),
        (BODY, "return Helper.THREE;", "passed", True),
        (BODY, "return n; \\u007d static void more() \\u007b", "passed", False),
        ("LIMIT = 3", "LIMIT = 4", "failed", False),
        ("int f(", "long f(", "passed", False),
        ("int f(int n)", "int f(int n) throws Exception", "build_error", False),
        (BODY, "return missing;", "build_error", False),
        (BODY, "return (;", "build_error", False),
    ],
)
def test_the_classes_are_those_of_a_whole_compilation(grader, monkeypatch, old, new, status, is_partial):
    helper = {"test/p/Helper.java": "package p;\nclass Helper { static int THREE = 3; }"}
    tests = {"kind": "junit", "sources": ["src"], "test_sources": ["test"], "files": {"test/p/LibTest.java": TEST}}
    task = Task(id=uuid.uuid4().hex, language="java", files=FILES | helper, tests=tests)
    assert grade(grader, task).status == "passed"

    compile_project, build, compared, counts = junit.compile_project, Candidate.build, [], []

    def counting(candidate, command):
        classes = build(candidate, command)
        counts.append(len(command.ask.partition("\t--\t")[2].split("\t")))
        return classes

    def comparing(candidate, sources, classpath, options):
        try:
            whole = java.compile_sources(candidate, sources, {}, ("-cp", ":".join(classpath), *options))
        except BuildError as error:
            whole = str(error)
        with monkeypatch.context() as patch:
            patch.setattr(Candidate, "build", counting)
            try:
                classes = compile_project(candidate, sources, classpath, options)
            except BuildError as error:
                compared.append((str(error), whole))
                raise
        compared.append((classes, whole))
        return classes

    monkeypatch.setattr(junit, "compile_project", comparing)
    assert grade(grader, task, Patch.from_files({"src/p/Lib.java": LIB.replace(old, new)})).status == status
    [(ours, whole)] = compared
    assert ours == whole
    assert (counts == [1]) == is_partial


def test_a_change_to_a_source_that_is_compiled_only_when_used_is_seen(grader):
    test = TEST.replace("Lib.LIMIT", "Helper.three()")
    helper = "package p;\nclass Helper { static int three() { return 3; } }"
    tests = {"kind": "junit", "sources": ["src"], "test_sources": ["test"], "files": {"test/p/LibTest.java": test}}
    task = Task(id=uuid.uuid4().hex, language="java", files=FILES | {"test/p/Helper.java": helper}, tests=tests)
    assert grade(grader, task).status == "passed"
    other = task.model_copy(update={"files": FILES | {"test/p/Helper.java": helper.replace("3", "4")}})
    assert grade(grader, other).status == "failed"
