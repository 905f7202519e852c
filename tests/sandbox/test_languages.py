"""Java, C, C++ and JavaScript, under both containers."""

import pytest

from repairgym.common.errors import InfrastructureError
from repairgym.sandbox.requirements import Requirements
from repairgym.tasks.verdict import Frame
from support import asserts_task, grade, statuses, stdio_task

pytestmark = pytest.mark.slow
PATHS = {"java": "Main.java", "c": "main.c", "cpp": "main.cpp", "javascript": "main.js"}
# f(n) is n, but f(1) does something else.
FUNCTIONS = {
    "java": "class S { static int f(int n) { if (n == 1) { %s } return n; } }",
    "c": "#include <stdlib.h>\n#include <string.h>\n#include <unistd.h>\nint f(int n) { if (n == 1) { %s } return n; }",
    "cpp": "#include <cstdlib>\n#include <vector>\nint f(int n) { if (n == 1) { %s } return n; }",
    "javascript": "function f(n) { if (n == 1) { %s } return n; }",
}
CASES = {
    "java": "assert S.f(N) == N;",
    "c": "assert(f(N) == N);",
    "cpp": "int main() { assert(f(N) == N); }",
    "javascript": "console.assert(f(N) === N)",
}
DOUBLERS = {
    "java": "public class Twice { public static void main(String[] a) {\n"
    "System.out.println(2 * new java.util.Scanner(System.in).nextInt()); } }",
    "c": '#include <stdio.h>\nint main() { int n; if (scanf("%d", &n) < 1) return 1; printf("%d\\n", 2 * n); }',
    "cpp": "#include <iostream>\nint main() { int n; if (!(std::cin >> n)) throw 1; std::cout << 2 * n; }",
    "javascript": "const n = require('fs').readFileSync(0, 'utf8'); if (!n) throw 1; console.log(2 * n)",
}


def three_cases(language, action, **limits):
    cases = [CASES[language].replace("N", str(number)) for number in range(3)]
    path = "S.java" if language == "java" else PATHS[language]
    return asserts_task(FUNCTIONS[language] % action, *cases, path=path, language=language, **limits)


@pytest.mark.parametrize("language", PATHS)
def test_programs_are_judged_by_output_and_exit_status(grader, language):
    task = stdio_task(DOUBLERS[language], ("2", "4"), ("3", "7"), ("", ""), path=PATHS[language], language=language)
    assert statuses(grade(grader, task)) == ["passed", "failed", "failed"]


@pytest.mark.parametrize("language", PATHS)
def test_a_syntax_error_is_a_build_error_that_counts_the_tests(grader, language):
    for task in (
        three_cases(language, "}}) ("),
        stdio_task("}(", *[("", "")] * 3, path=PATHS[language], language=language),
    ):
        verdict = grade(grader, task)
        assert (verdict.status, verdict.total) == ("build_error", 3)
        assert "rror" in verdict.message


@pytest.mark.parametrize(
    ("language", "action", "status"),
    [
        *((language, "return 5;", "failed") for language in PATHS),
        *((language, "for (volatile int i = 1; i;) {}", "timeout") for language in ("c", "cpp")),
        *((language, "while (n > 0) {}", "timeout") for language in ("java", "javascript")),
        ("java", "System.exit(0);", "failed"),
        ("java", "Runtime.getRuntime().halt(0);", "failed"),
        ("c", "exit(0);", "failed"),
        ("c", "_exit(0);", "failed"),
        ("cpp", "std::quick_exit(0);", "failed"),
        ("javascript", "process.exit(0);", "failed"),
        ("javascript", "console.assert = () => {}; return 5;", "failed"),
        ("java", "return new byte[512 << 20].length;", "out_of_memory"),
        ("c", "volatile char *p = malloc(512 << 20); for (n = 0; n < 512 << 20; n += 4096) p[n] = 1;", "out_of_memory"),
        ("cpp", "static std::vector<char> v(512 << 20, 1);", "out_of_memory"),
        ("javascript", "const a = []; for (;;) a.push(new Array(1e5).fill(n));", "out_of_memory"),
    ],
)
def test_what_one_case_does_is_that_cases_verdict(grader, language, action, status):
    task = three_cases(language, action, cpu_seconds=0.7 if status == "timeout" else 10, memory_mb=128)
    assert statuses(grade(grader, task)) == ["passed", status, "passed"]


def test_a_top_level_return_does_not_skip_javascript_cases(grader):
    task = asserts_task("return () => {}", "console.assert(false)", path="main.js", language="javascript")
    assert grade(grader, task).status == "build_error"


def test_java_failures_have_frames(grader):
    code = "package a.b;\nclass S {\n  static int f(int n) {\n    return 1 / n;\n  }\n}"
    [test] = grade(grader, asserts_task(code, "S.f(0);", path="src/a/b/S.java", language="java")).tests
    assert test.frames[-1] == Frame("src/a/b/S.java", 4, "f")
    assert test.message == "java.lang.ArithmeticException: / by zero"


def test_one_candidates_classes_do_not_reach_the_next(grader):
    assert grade(grader, asserts_task("class A {} class B {}", "new B();", path="A.java", language="java")).passed
    assert grade(grader, asserts_task("class A {}", "new B();", path="A.java", language="java")).status == "build_error"


def test_a_missing_toolchain_is_named_before_anything_runs(grader):
    grader.check(Requirements.of(three_cases(language, "") for language in PATHS))
    with pytest.raises(InfrastructureError, match="the sandbox has no no-such-compiler"):
        grader.check(Requirements(frozenset({"gcc", "no-such-compiler"})))
