"""Times the report of a run whose samples are repeated up to some number: writing it, opening it, and searching it."""

import argparse
import json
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
def timed(what):
    began = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--samples", type=int, default=100_000)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder, out = Path(scratch, "run"), Path(scratch, "report.html")
        lengthen(options.run, folder, options.samples)
        with timed("write"):
            command = [sys.executable, "-m", "repairgym.jobs.cli.main", "report", folder, "--out", out]
            subprocess.run([*command, *flags], check=True)
        print(f"size: {out.stat().st_size / 1e6:.1f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS).new_page(offline=True)
        with timed("open"):
            page.goto(out.as_uri())
            page.wait_for_selector("article")
        with timed("search"):
            page.get_by_label("Search").fill("assertionerror")
        with timed("sort"):
            page.get_by_label("Order").select_option("lowest reward")
        with timed("next page"):
            page.get_by_role("button", name="Next").click()


if __name__ == "__main__":
    main()
