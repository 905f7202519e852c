"""`repairgym report` on a run that is kept in a real S3 server, on loopback."""

import pytest
from playwright.sync_api import expect

from browsers import launch, visit, watching  # noqa: F401
from repairgym.common import Bucket
from repairgym.jobs.report.readers.sources import open_sources
from report_cases import evaluate, numbered_tasks, recipe_of, running, take_steps
from support import run_command

pytestmark = [pytest.mark.service, pytest.mark.slow]
RUN = "s3://bucket/team/trial"


def test_a_run_in_object_storage_is_watched_and_reported_without_its_weights(storage, visit, tmp_path):
    tasks = numbered_tasks(3)
    with running(RUN, recipe_of()) as (folder, log):
        evaluate(folder.path, "base", tasks, ())
        evaluate(folder.path, "sft", tasks, {0})
        folder.push()
        with watching(RUN) as address:
            page = visit(address)
            expect(page.locator(".pair .head")).to_contain_text(["fixedbug/0"])
            take_steps(log, range(1, 4))
            with folder.new_checkpoint("ppo", 3, {"parted_at_step": 2}):
                Bucket(RUN).write("stages/ppo/checkpoints/step-00000003/weights.pt", b"weights")
            folder.remove(folder.stage_folder("sft"))
            expect(page.locator(".run li")).to_contain_text(["sft: not finished", "ppo: step 3 of 60"])
            page.close()
    before = {name: info.mtime_ns for name, info in Bucket(RUN).listing().items()}
    result = run_command("report", f"{RUN}/", cwd=tmp_path)
    assert result.stderr == "Wrote report.html, with 9 samples\n"
    page = visit(tmp_path / "report.html")
    expect(page.locator(".run > b")).to_have_text("trial")
    expect(page.locator(".finding")).to_contain_text("diverged at step 2")
    expect(page.locator("article").first.locator(".credit")).to_have_count(2)
    assert {name: info.mtime_ns for name, info in Bucket(RUN).listing().items()} == before
    with open_sources([RUN]) as [source]:
        source.sync()
        assert [path.name for path in source.folder.glob("stages/ppo/checkpoints/*/*")] == ["manifest.json"]
    result = run_command("report", "s3://bucket/absent", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr == "error: s3://bucket/absent is not the folder of a run or of an evaluation\n"
