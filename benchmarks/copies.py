"""What a run's clean copy of a large repository costs, beside a full copy. The last line is JSON.

A container's first run makes a full copy. Later ones put back what the run before has changed, here ten files.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.tasks import Patch, Submission, Task


def make_repository(folder: Path, megabytes: int, num_files: int) -> None:
    for number in range(num_files):
        (path := folder / f"{number % 20}/{number % 500}/{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{number:08}\n" * (megabytes * 1_000_000 // num_files // 9))
    user = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost")
    for arguments in (("init", "-q"), ("add", "."), (*user, "commit", "-qm", "Files")):
        subprocess.run(["git", *arguments], cwd=folder, check=True)


def run_seconds(config: SandboxConfig, task: Task, paths: list[str], count: int) -> list[float]:
    times = []
    with LocalGrader(config) as grader:
        grader.tree_of(task)
        for _ in range(count):
            patch, began = Patch.from_files(dict.fromkeys(random.sample(paths, 10), "changed")), time.perf_counter()
            [verdict] = grader.grade([Submission(task, patch)])
            times.append(time.perf_counter() - began)
            assert verdict.status == "passed", verdict
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--image", help="a Docker image with Python, in place of bubblewrap")
    options = parser.parse_args()
    config = SandboxConfig(slots=1, **({"backend": "docker", "image": options.image} if options.image else {}))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REPAIRGYM_CACHE"] = f"{folder}/cache"
        make_repository(top := Path(folder, "repository"), options.megabytes, options.files)
        paths, tests = (
            [str(path.relative_to(top)) for path in top.glob("*/*/*.txt")],
            {"kind": "command", "command": "true"},
        )
        task = Task.model_validate({"id": "large", "repository": {"path": str(top)}, "tests": tests})
        empty = Task.model_validate({"id": "empty", "files": {"a": ""}, "tests": tests})
        (large, bare) = ([run_seconds(config, each, paths, 8) for _ in range(3)] for each in (task, empty))
    full = median(own[0] for own in large) - median(own[0] for own in bare)
    later = median(each for own in large for each in own[1:]) - median(each for own in bare for each in own[1:])
    print(json.dumps({"full_ms": round(1000 * full), "later_ms": round(1000 * later), "ratio": round(later / full, 3)}))
