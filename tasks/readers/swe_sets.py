"""Reads the task sets that followed SWE-bench: SWE-rebench, SWE-bench Live, SWE-smith and R2E-Gym."""

import re
import shlex
from datetime import datetime
from typing import Annotated

from pydantic import AliasPath, BaseModel, BeforeValidator, Field

from repairgym.tasks.languages import is_test_path
from repairgym.tasks.patches.diffs import read_diff, reverse_diff, write_diff
from repairgym.tasks.patches.patch import PatchError
from repairgym.tasks.readers.row import Encoded, PublishedRow, Unusable
from repairgym.tasks.readers.swe_bench import ACTIVATE, BUILD_LIMITS, LIMITS, IssueRow
from repairgym.tasks.task import CommandTests, PytestTests, Repository, Task

Commands = Annotated[list[str], BeforeValidator(lambda cell: [cell] if isinstance(cell, str) else cell)]
_ACTIVATE_ANY = "source /opt/miniconda3/bin/activate || source /opt/conda/bin/activate\nconda activate testbed"
_MAX_NAMED_TESTS = 10


def _bash(*lines: str) -> tuple[str, ...]:
    return "bash", "-c", "\n".join(["exec 2>&1", *lines])


class _InstallConfig(BaseModel):
    """How SWE-rebench runs a row's tests."""

    test_cmd: Commands
    log_parser: str


class SweRebenchRow(IssueRow):
    """An issue from SWE-rebench, whose first edition has `docker_image`, and whose second has `image_name`."""

    install_config: Encoded[_InstallConfig]
    docker_image: str | None = None
    image_name: str | None = None
    language: str | None = None
    """Only the second edition has it. There the code is in a folder that is named after the repository."""

    def task(self) -> Task:
        if not (image := self.docker_image or self.image_name):
            raise Unusable("SWE-rebench has published no image for them")
        lines, folder = self.install_config.test_cmd, None
        if self.language is None:
            modules = sorted(path for path in read_diff(self.test_patch).paths if path.endswith(".py"))
            lines = [_ACTIVATE_ANY, *lines[:-1], f"{lines[-1]} {shlex.join(modules)}"]
        else:
            lines, folder = ["set -e", *lines], f"/{self.repo.rpartition('/')[2]}"
        return self.task_with(
            language=self.language or "python",
            image=image,
            repository=Repository(writable=True, folder=folder),
            tests=CommandTests(**self.lists, command=_bash(*lines), log_parser=self.install_config.log_parser),
            limits=BUILD_LIMITS,
        )


class SweBenchLiveRow(IssueRow):
    """An issue from the Python set of SWE-bench Live."""

    test_cmds: Commands
    log_parser: str
    docker_image: str | None = None

    def task(self) -> Task:
        if self.log_parser.lower() != "pytest":
            raise ValueError("log_parser: only the Python set of SWE-bench Live is supported, whose parser is pytest")
        published = f"starryzhang/sweb.eval.x86_64.{self.instance_id.replace('__', '_1776_')}:latest".lower()
        return self.task_with(
            image=self.docker_image or published,
            repository=Repository(writable=True),
            tests=CommandTests(**self.lists, command=_bash(*self.test_cmds), log_parser="parse_log_pytest"),
        )


class SweSmithRow(IssueRow):
    """A bug from SWE-smith. Its `patch` makes the bug, in an image that all the bugs of a repository share."""

    image_name: str
    test_patch: str = ""
    problem_statement: str = ""

    def task(self) -> Task:
        if not all(".py::" in name for name in self.fail_to_pass):
            raise Unusable("their tests are not pytest's, and SWE-smith keeps other test commands in its own harness")
        try:
            reference = reverse_diff(self.patch)
        except PatchError as error:
            raise ValueError(f"patch: {error}") from None
        is_described = bool(self.problem_statement.strip())
        failing = "\n".join(["These tests fail:", *self.fail_to_pass[:_MAX_NAMED_TESTS]])
        return self.task_with(
            description=self.problem_statement if is_described else failing,
            described_by=None if is_described else "tests",
            image=self.image_name,
            repository=Repository(patch=self.patch),
            reference_patch=reference,
            tests=PytestTests(**self.lists, activate=ACTIVATE),
        )


class _ChangedFile(BaseModel):
    """A file before and after a commit. It is empty on the side where it does not exist."""

    path: str = Field(validation_alias=AliasPath("header", "file", "path"))
    old_file_content: str
    new_file_content: str


class _Commit(BaseModel):
    """The commit that fixed a bug."""

    file_diffs: list[_ChangedFile]
    new_commit_hash: str
    commit_date: datetime | None = None


class R2eGymRow(PublishedRow):
    """A commit from R2E-Gym. Its tests are in its image, and their results must all be the recorded ones."""

    repo_name: str
    docker_image: str
    parsed_commit_content: Encoded[_Commit]
    expected_output_json: Encoded[dict[str, str]]
    problem_statement: str = ""

    def task(self) -> Task:
        commit, issue = self.parsed_commit_content, re.search(r"(?s)\[ISSUE\](.*)\[/ISSUE\]", self.problem_statement)
        files = {each.path: each for each in commit.file_diffs}
        fixed = {path: each for path, each in files.items() if path.endswith(".py") and not is_test_path(path)}
        before = {path: each.old_file_content for path, each in fixed.items() if each.old_file_content}
        # Older images keep the script in the code's folder.
        command = _bash(
            "rm -rf r2e_tests && ln -s /r2e_tests r2e_tests",
            "if [ -f /run_tests.sh ]; then bash /run_tests.sh; else bash run_tests.sh; fi",
        )
        return Task(
            id=f"{self.repo_name}-{commit.new_commit_hash[:12]}",
            description=(issue[1] if issue else self.problem_statement).strip(),
            date=commit.commit_date.date() if commit.commit_date else None,
            image=self.docker_image,
            repository=Repository(writable=True, hidden=("/r2e_tests", "/run_tests.sh", "/testbed/r2e_tests")),
            reference_patch=write_diff(before, {path: each.new_file_content or None for path, each in fixed.items()}),
            tests=CommandTests(command=command, log_parser="r2e_gym", expected=self.expected_output_json),
            limits=LIMITS,
        )
