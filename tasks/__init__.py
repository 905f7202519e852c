"""The records (task, patch, verdict) and their sources."""

from repairgym.tasks.patches.diffs import read_diff, read_fenced_diff, read_whole_diff, write_diff
from repairgym.tasks.patches.diffs import reference_changes, reference_of
from repairgym.tasks.replies.edits import DIVIDER, REPLACE, SEARCH
from repairgym.tasks.replies.fences import fence
from repairgym.tasks.analysis.functions import Function, find_functions, names_in
from repairgym.tasks.projects.git import Commit, Git, Snapshot, run_git
from repairgym.tasks.patches.patch import Changes, Hunk, MAX_PATCH_BYTES, Patch, PatchError, bare_lines, split_lines
from repairgym.tasks.patches.patch import Blob, EXECUTABLE, LINK, MAX_CHANGED_BYTES, REGULAR, mode_of
from repairgym.tasks.predictions import Prediction, read_predictions
from repairgym.tasks.replies.reply import Form, Reply, ReplyFormat, code_blocks, read_reply, write_reply
from repairgym.tasks.sources import load_tasks, save_tasks
from repairgym.tasks.patches.spans import Span, find_spans, undo_spans
from repairgym.tasks.analysis.syntax import nodes_of, parse_module, statements_of, try_parse
from repairgym.tasks.task import AssertTests, CommandTests, Feedback, Identifier, JunitTests, Language, Limits
from repairgym.tasks.task import MAIN_FILES, PytestTests, RelativePath, Repository, StdioCase, StdioTests, SuiteTests
from repairgym.tasks.task import HarborTests, Task, Tests
from repairgym.tasks.replies.thinking import TAGS, answer_of, answer_start
from repairgym.tasks.verdict import Detail, Frame, Grader, SKIPPED, Status, Submission, TestResult, TestStatus, Verdict
