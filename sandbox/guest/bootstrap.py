"""The container's first process. It reads the other guest modules from standard input, so no image needs them."""

import json
import sys
import types


def start() -> None:
    package = sys.modules["_guest"] = types.ModuleType("_guest")
    for name, source in json.loads(sys.stdin.buffer.readline()):
        module = sys.modules["_guest." + name] = types.ModuleType("_guest." + name)
        module.__package__ = "_guest"
        exec(compile(source, "<guest>/" + name, "exec"), module.__dict__)
        setattr(package, name, module)
    package.runner.serve()


if __name__ == "__main__":
    start()
