"""The container's first process. It reads the other guest modules from standard input, so no image needs them."""

import json
import sys
import types


def start() -> None:
    package = sys.modules["_guest"] = types.ModuleType("_guest")
    # shutil would load these libraries, and every fork pays for each one that is mapped.
    archivers = [name for name in ("zlib", "bz2", "lzma") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(archivers))  # type: ignore[arg-type]
    for name, source in json.loads(sys.stdin.buffer.readline()):
        module = sys.modules["_guest." + name] = types.ModuleType("_guest." + name)
        module.__package__ = "_guest"
        exec(compile(source, "<guest>/" + name, "exec"), module.__dict__)
        setattr(package, name, module)
    for name in (*archivers, "shutil"):  # A repair gets a shutil of its own, which can read archives.
        del sys.modules[name]
    package.runner.serve()


if __name__ == "__main__":
    start()
