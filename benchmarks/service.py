"""Many clients send `/run_code` programs whose results are known, to a server of this benchmark's own."""

import argparse
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

import requests

PROGRAMS = {
    "right": ("print(int(input()) * 2)", "Success", "Finished"),
    "raises": ("print(int(input()) * 2); 1 / 0", "Failed", "Finished"),
    "endless": ("print(int(input()) * 2, flush=True)\nwhile True: pass", "Failed", "TimeLimitExceeded"),
}


def client(url: str, seed: int, until: float) -> list[tuple[str, float]]:
    """Each request's outcome and seconds."""
    rng, session, outcomes = random.Random(seed), requests.Session(), []
    session.trust_env = False
    while (began := time.monotonic()) < until:
        [kind], number = rng.choices(list(PROGRAMS), [0.8, 0.198, 0.002]), rng.randrange(10**9)
        code, *expected = PROGRAMS[kind]
        body = {"code": code, "language": "python", "stdin": str(number), "run_timeout": 2}
        reply = session.post(f"{url}/run_code", json=body, timeout=30)
        outcome = f"HTTP {reply.status_code}"
        if reply.ok:
            run = reply.json()["run_result"]
            is_right = [reply.json()["status"], run["status"]] == expected and run["stdout"] == f"{2 * number}\n"
            outcome = "right" if is_right else "wrong"
        outcomes.append((outcome, time.monotonic() - began))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for the server")
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "repairgym.jobs.cli.main", "serve", f"--port={port}", *options.settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = []
            for line in server.stderr:
                said.append(line)
                if line.startswith("Serving"):
                    break
            else:
                sys.exit("".join(said))
            url, until = f"http://127.0.0.1:{port}", time.monotonic() + options.seconds
            with ThreadPoolExecutor(options.clients) as threads:
                runs = threads.map(lambda seed: client(url, seed, until), range(options.clients))
                outcomes = [outcome for own in runs for outcome in own]
        finally:
            server.terminate()
    counts, cuts = Counter(outcome for outcome, _ in outcomes), quantiles([s for _, s in outcomes], n=100)
    print(f"{dict(counts)}; {counts['right'] / options.seconds:.0f} a second")
    print(f"Median {cuts[49]:.2f} s, 99th percentile {cuts[98]:.2f} s")
    sys.exit(bool(counts.keys() - {"right", "HTTP 504"}))


if __name__ == "__main__":
    main()
