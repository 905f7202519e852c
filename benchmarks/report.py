"""Times the report of a run whose samples are repeated up to some number: writing it, opening it, and searching it."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

from playwright.sync_api import sync_playwright

FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


def lengthen(run, folder, num_samples):
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("model", "checkpoints", "tensorboard", "eval"))
    rows = [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]
    num_steps = max(row["step"] for row in rows)
    repeated = (row | {"step": row["step"] + lap * num_steps} for lap in count() for row in rows)
    (folder / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in islice(repeated, num_samples)))


@contextmanager
def timed(what, cpu_seconds):
    """Prints the wall time, and the CPU time, which other work on the machine disturbs far less."""
    used, began = cpu_seconds(), time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began:.2f} s, {cpu_seconds() - used:.2f} s of CPU")


def page_clock(page):
    """Returns a function that gives the CPU time of the page's main thread."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    return lambda: {m["name"]: m["value"] for m in session.send("Performance.getMetrics")["metrics"]}["TaskDuration"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--samples", type=int, default=100_000)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder, out = Path(scratch, "run"), Path(scratch, "report.html")
        lengthen(options.run, folder, options.samples)
        with timed("write", lambda: os.times().children_user + os.times().children_system):
            command = [sys.executable, "-m", "repairgym.jobs.cli.main", "report", folder, "--out", out]
            subprocess.run([*command, *flags], check=True)
        print(f"size: {out.stat().st_size / 1e6:.1f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS).new_page(offline=True)
        clock = page_clock(page)
        with timed("open", clock):
            page.goto(out.as_uri())
            page.wait_for_selector("article")
        with timed("search", clock):
            page.get_by_label("Search").fill("assertionerror")
        with timed("sort", clock):
            page.get_by_label("Order").select_option("lowest reward")
        with timed("next page", clock):
            page.get_by_role("button", name="Next").click()


if __name__ == "__main__":
    main()
