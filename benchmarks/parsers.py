"""How the time to read a reply or Java source grows with ten times the text, on the shapes that are hardest to read.

With `--fuzz`, it gives one parser to atheris instead, which must be installed.
"""

import argparse
import contextlib
import json
import sys
import time

FILES = {"main.py": "def f(x):\n    return x\n"}
HEADER = "--- a/main.py\n+++ b/main.py\n"
SHAPES = {
    "reply": {
        "prose before hunks": lambda n: "some prose\n" * (n // 22) + "@@\n" * (n // 6),
        "search blocks": lambda n: "<<<<<<< SEARCH\n    return x\n=======\n    return x\n>>>>>>> REPLACE\n" * (n // 66),
        "code blocks": lambda n: "Output:\n  ```python\n  def f(x): (\n  ```\n" * (n // 41),
        "thinking": lambda n: "`</think>` <think>\n" * (n // 19),
        "apply_patch": lambda n: (
            "*** Begin Patch\n*** Update File: a\n" + "@@ a\n-b\n+c\n" * (n // 12) + "*** End Patch"
        ),
    },
    "diff": {
        "binary notice": lambda n: HEADER + "Binary files " + "x and " * (n // 7),
        "git header": lambda n: "diff --git " + "a/x b/ " * (n // 8),
        "hunks": lambda n: HEADER + "@@ -1 +1 @@\n-a\n+b\n" * (n // 19),
    },
    "java": {
        "blank lines": lambda n: "\n" * n,
        "open comments": lambda n: "/* " * (n // 3),
        "open strings": lambda n: '"\\' * (n // 2),
        "annotations": lambda n: "@Test " * (n // 6),
    },
}


def parsers() -> dict:
    from repairgym.sandbox.grading.controls import control_for
    from repairgym.sandbox.grading.kinds.junit import expected_tests
    from repairgym.sandbox.grading.languages import java
    from repairgym.tasks.patches.diffs import normalize_diff, read_diff
    from repairgym.tasks.patches.patch import PatchError
    from repairgym.tasks.replies.reply import read_reply
    from repairgym.tasks.task import JunitTests

    def applied(patch) -> None:
        with contextlib.suppress(PatchError):
            patch.apply(FILES)

    def read_java(text: str) -> None:
        java.package_of(text), java.header_of(text), java.main_class_of(text), control_for(text, "java")
        expected_tests(JunitTests.model_construct(files={"T.java": text}))

    return {
        "reply": lambda text: applied(read_reply(text, FILES, lenient=True).patch),
        "diff": lambda text: [applied(read_diff(each)) for each in (text, normalize_diff(text, "main.py"))],
        "java": read_java,
    }


def seconds(parse, text: str) -> float:
    began = time.process_time()
    parse(text)
    return time.process_time() - began


def fuzz(name: str, arguments: list[str]) -> None:
    import atheris

    with atheris.instrument_imports(include=["repairgym", "unidiff"]):
        parse = parsers()[name]
    # A byte from 128 on stands for a line of the hard shapes, which chance would take long to spell.
    lines = [*dict.fromkeys(line for make in SHAPES[name].values() for line in make(70).splitlines(True))]
    lines += ["\n", *HEADER.splitlines(True), "\\ No newline at end of file\n", "é", "class Main {", "assert f() == 1;"]
    pieces = [chr(byte) if byte < 128 else lines[byte % len(lines)] for byte in range(256)]
    atheris.Setup([sys.argv[0], *arguments], lambda data: parse("".join(map(pieces.__getitem__, data))))
    atheris.Fuzz()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fuzz", choices=SHAPES, help="libFuzzer's options may follow, such as -max_total_time=600")
    options, others = parser.parse_known_args()
    if options.fuzz:
        fuzz(options.fuzz, others)
    for name, parse in parsers().items():
        for shape, make in SHAPES[name].items():
            small, large = (seconds(parse, make(size)) for size in (800_000, 8_000_000))
            print(
                json.dumps(
                    {"parser": name, "shape": shape, "seconds": round(large, 2), "ratio": round(large / small, 1)}
                )
            )
