"""The `sitecustomize` of an agent's commands: it hands a pytest that is starting to the warm one. It suits Python 3.6.

Every Python in the session compiles this file, so it is short.
"""

import os
import sys


def _customize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours
    with open("/proc/self/cmdline", "rb") as file:
        words = [os.fsdecode(word) for word in file.read().split(b"\0")[1:-1]]
    is_script = bool(words) and words[0].endswith(("/bin/pytest", "/bin/py.test"))
    if is_script or words[:2] == ["-m", "pytest"]:
        sys.path.append(here)
        try:
            if os.path.exists(here + "/repairgym_session_client.py"):
                __import__("repairgym_session_client").run(words, here)
            __import__("repairgym_session_bytecode").keep()
        finally:
            sys.path.remove(here)


if __name__ == "sitecustomize":
    _customize()
