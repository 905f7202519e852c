"""SWE-bench and SWE-Gym. Each task runs in its official image."""

import json
import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from repairgym.tasks.readers.published import PublishedRow
from repairgym.tasks.task import CommandTests, Limits, PytestTests, Repository, Task

_ACTIVATE = "source /opt/miniconda3/bin/activate\nconda activate testbed"
_START, _END = ": '>>>>> Start Test Output'", ": '>>>>> End Test Output'"
_HERE_DOCUMENT = re.compile(r"<<'(EOF\w*)'\n.*?\n\1\n", re.DOTALL)
_LIMITS = Limits(cpu_seconds=1800, wall_seconds=1800, memory_mb=8192, output_mb=64, disk_mb=2048, processes=1024)
TestIds = Annotated[list[str], BeforeValidator(lambda ids: json.loads(ids) if isinstance(ids, str) else ids)]


class SweBenchRow(PublishedRow):
    instance_id: str
    repo: str
    patch: str
    test_patch: str
    problem_statement: str
    fail_to_pass: TestIds = Field(alias="FAIL_TO_PASS")
    pass_to_pass: TestIds = Field(alias="PASS_TO_PASS")
    environment_setup_commit: str | None = None
    """SWE-Gym's rows have none."""
    image: str | None = None
    eval_script: str | None = None
    log_parser: str | None = None

    def task(self) -> Task:
        return Task(
            id=self.instance_id,
            description=self.problem_statement,
            image=self.image or self._official_image(),
            repository=Repository(),
            reference_patch=self.patch,
            tests=self._tests(),
            limits=_LIMITS,
        )

    def _official_image(self) -> str:
        owner, separator = ("swebench", "_1776_") if self.environment_setup_commit else ("xingyaoww", "_s_")
        return f"{owner}/sweb.eval.x86_64.{self.instance_id.replace('__', separator)}:latest".lower()

    def _tests(self) -> PytestTests | CommandTests:
        shared = {"patch": self.test_patch, "fail_to_pass": self.fail_to_pass, "pass_to_pass": self.pass_to_pass}
        if self.eval_script is None:
            if not all("::" in name for name in self.fail_to_pass):
                raise ValueError("eval_script: these tests are not pytest's, so use an edition that has this column")
            return PytestTests.model_validate({**shared, "activate": _ACTIVATE})
        before, found, rest = _HERE_DOCUMENT.sub("\n", self.eval_script).partition(_START)
        if not found:
            raise ValueError("eval_script: the start of the test output is not marked")
        # We apply the patches ourselves, and a run has no network to install with.
        settings = [line for line in before.split("\n") if line.startswith(("source ", "conda ", "export "))]
        activate, command = "\n".join(dict.fromkeys(settings)), rest.partition(_END)[0].strip()
        if command.startswith("pytest ") and "\n" not in command:
            return PytestTests.model_validate({**shared, "activate": activate})
        script = f"exec 2>&1\n{activate}\ncd /testbed\n{command}"
        return CommandTests.model_validate({**shared, "command": ("bash", "-c", script), "log_parser": self.log_parser})
