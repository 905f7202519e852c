"""`repairgym grade` on a mix of well and badly behaved programs, at one size and at ten times that.

It prints time, memory over the run, wrong verdicts, and what was left behind. The last line is JSON.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from repairgym.common.rows import read_rows, write_rows

TASK = {
    "id": "add",
    "files": {"main.py": ""},
    "tests": {"kind": "stdio", "cases": [{"input": "1 2\n", "output": "3\n"}]},
    "limits": {"cpu_seconds": 0.2, "memory_mb": 128, "output_mb": 1, "disk_mb": 16, "processes": 16},
}
RIGHT = "print(sum(map(int, input().split())))\n"
# How many in a thousand, the program, and the status that it should get.
MIX = [
    (600, RIGHT, "passed"),
    (200, "print(4)\n", "failed"),
    (50, "raise ValueError\n", "failed"),
    (50, "def (\n", "build_error"),
    (30, "open('/tmp/litter', 'w').write('x' * 100_000)\n" + RIGHT, "passed"),
    (20, "import os, time\nif not os.fork():\n    os.setsid()\n    time.sleep(999)\n" + RIGHT, "passed"),
    (20, "bytearray(512 << 20)\n", "out_of_memory"),
    (10, "import os\nos.kill(os.getpid(), 11)\n", "failed"),
    (10, "while True:\n    print('x' * 10_000)\n", "output_limit"),
    (5, "while True:\n    pass\n", "timeout"),
    (5, "hoard = []\nwhile True:\n    hoard.append(b'x' * (48 << 20))\n", "out_of_memory"),
]


def containers(image: str | None) -> set[str]:
    return set(subprocess.check_output(["docker", "ps", "--all", "--quiet"], text=True).split() if image else ())


def sandboxed() -> dict[int, psutil.Process]:
    """Processes outside our PID namespace, whoever their parent is by now."""
    own, found = os.readlink("/proc/self/ns/pid"), {}
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/ns/pid") != own:
                found[process.pid] = process
    return found


def lasting_megabytes(driver: psutil.Process, others: set[int]) -> float:
    """The command and its warm runners. A run's own memory comes and goes."""
    total = 0
    for process in [driver, *(process for pid, process in sandboxed().items() if pid not in others)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss if process is driver or time.time() - process.create_time() > 3 else 0
    return total / 1e6


def soak(count: int, image: str | None) -> dict[str, object]:
    mix = [(code, status) for share, code, status in MIX for _ in range(share * count // 1000)]
    random.Random(0).shuffle(mix)
    with tempfile.TemporaryDirectory() as folder:
        tasks, predictions, out, scratch = (Path(folder, name) for name in ("tasks", "predictions", "out", "tmp"))
        scratch.mkdir()
        write_rows(tasks, [TASK])
        rows = ({"task_id": "add", "files": {"main.py": f"{code}# {n}\n"}} for n, (code, _) in enumerate(mix))
        write_rows(predictions, rows)
        command = [Path(sys.executable).with_name("repairgym"), "grade", tasks, predictions, "--out", out]
        old_processes, old_containers, began, memory = set(sandboxed()), containers(image), time.monotonic(), []
        driver = psutil.Popen([*command, *(["--image", image] if image else [])], env=os.environ | {"TMPDIR": scratch})
        while driver.poll() is None:
            memory.append(lasting_megabytes(driver, old_processes))
            with contextlib.suppress(psutil.TimeoutExpired):
                driver.wait(1)
        seconds = time.monotonic() - began
        statuses = [row.fields["status"] for row in read_rows(out)]
        return {
            "runs": len(mix),
            "seconds": round(seconds, 1),
            "peak_megabytes_by_fifth": [
                round(max(memory[n * len(memory) // 5 : (n + 1) * len(memory) // 5], default=0)) for n in range(5)
            ],
            "wrong_verdicts": sum(got != wanted for got, (_, wanted) in zip(statuses, mix, strict=True)),
            "processes_left": len(sandboxed().keys() - old_processes),
            "containers_left": len(containers(image) - old_containers),
            "files_left": len(list(scratch.iterdir())),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50_000, help="the larger size")
    parser.add_argument("--image", help="a Docker image with Python, in place of bubblewrap")
    options = parser.parse_args()
    small, large = (soak(count, options.image) for count in (options.runs // 10, options.runs))
    print(json.dumps({"small": small, "large": large, "time_ratio": round(large["seconds"] / small["seconds"], 2)}))
