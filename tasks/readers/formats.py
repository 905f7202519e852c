"""Tells which published format a row is in."""

from collections.abc import Set
from typing import Any

from repairgym.tasks.readers.contests import AppsRow, CodeContestsRow
from repairgym.tasks.readers.evalplus import EvalPlusHubRow, EvalPlusRow
from repairgym.tasks.readers.published import HumanEvalFixRow, MbppRow, QuixBugsRow
from repairgym.tasks.readers.row import PublishedRow
from repairgym.tasks.readers.swe_bench import SweBenchRow
from repairgym.tasks.readers.swe_sets import R2eGymRow, SweBenchLiveRow, SweRebenchRow, SweSmithRow
from repairgym.tasks.task import Task

_NOT_IN_THE_ROW = "its test commands and log parsers are in its own harness, and not in its rows"
_REFUSED: list[tuple[Set[str], str, str]] = [
    ({"org", "f2p_tests"}, "Multi-SWE-bench", _NOT_IN_THE_ROW),
    ({"dockerhub_tag"}, "SWE-bench Pro", _NOT_IN_THE_ROW),
    ({"before_repo_set_cmd"}, "SWE-bench Pro", _NOT_IN_THE_ROW),
    ({"image_assets", "instance_id"}, "SWE-bench Multimodal", "its issues are told in pictures"),
    ({"private_test_cases"}, "LiveCodeBench", "it has no programs to repair, and its tests may be pickles"),
]
_BY_OWN_COLUMNS: list[tuple[Set[str], type[PublishedRow]]] = [
    ({"install_config"}, SweRebenchRow),
    ({"test_cmds"}, SweBenchLiveRow),
    ({"parsed_commit_content"}, R2eGymRow),
    ({"expected_output_json"}, R2eGymRow),
    ({"plus_input"}, EvalPlusRow),
    ({"test_list", "test"}, EvalPlusHubRow),
    ({"public_tests"}, CodeContestsRow),
    ({"input_output"}, AppsRow),
]
_BY_MOST_COLUMNS: list[type[PublishedRow]] = [HumanEvalFixRow, MbppRow, QuixBugsRow, SweBenchRow]


def task_from_fields(fields: dict[str, Any]) -> Task:
    """Reads a task in our format or a benchmark's. Raises ValueError, or Unusable."""
    given = {name: value for name, value in fields.items() if value is not None}  # Tables fill gaps with null.
    is_ours = "files" in given or "repository" in given
    reader = None if is_ours else _reader_for(given)
    return reader.model_validate(given).task() if reader else Task.model_validate(given)


def _reader_for(row: dict[str, Any]) -> type[PublishedRow] | None:
    """A few columns are enough to choose a format, so that a row that lacks another is told which."""
    columns = row.keys()
    for own, name, reason in _REFUSED:
        if own <= columns:
            raise ValueError(f"this is a row of {name}, which is not supported: {reason}")
    if reader := next((reader for own, reader in _BY_OWN_COLUMNS if own <= columns), None):
        return reader
    # Its `patch` is the bug. A row that adds tests is an issue, whose `patch` is the fix.
    if {"image_name", "patch"} <= columns and not row.get("test_patch"):
        return SweSmithRow
    if {"prompt", "canonical_solution", "entry_point"} <= columns and not {"declaration", "buggy_solution"} & columns:
        return EvalPlusHubRow

    def share(reader: type[PublishedRow]) -> float:
        required = {field.alias or name for name, field in reader.model_fields.items() if field.is_required()}
        return len(required & columns) / len(required)

    best = max(_BY_MOST_COLUMNS, key=share)
    return best if share(best) > 0.5 else None
