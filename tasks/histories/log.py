"""Reads a submission log into one trace for each author and problem."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from repairgym.common import InputError, Row
from repairgym.common.schema import Record
from repairgym.tasks.histories import cells
from repairgym.tasks.histories.coffee import is_coffee, read_coffee
from repairgym.tasks.histories.ordering import DateOrder, file_direction, sort_keys
from repairgym.tasks.histories.records import Log, Problem, Trace, Version
from repairgym.tasks.sources import source_files
from repairgym.tasks.tables import column_key, read_table
from repairgym.tasks.task import Language

_ACCEPTED = ("accepted", "ac", "ok", "passed", "pass", "correct", "success", "true", "yes", "1")
_UNJUDGED = {"", "pending", "queued", "inqueue", "running", "testing", "judging", "skipped", "internalerror"}
_LONGEST_CELL = 32_767
"""Spreadsheets cut text at this length."""


class LogConfig(Record):
    """How to read a submission log, where that cannot be detected."""

    columns: dict[str, str] = Field(default_factory=dict)
    """Column names by role, for those that are not recognised."""
    language: Language | None = None
    """The language of rows that name none."""
    accepted: tuple[str, ...] = ()
    """The verdicts that mean a pass, in place of the usual ones."""
    dates: DateOrder | None = None


@dataclass(frozen=True)
class _Entry:
    """One usable row of the log. Its `owner` is its problem, author and language."""

    owner: tuple[str, str, Language]
    when: str
    verdict: str
    row: Row
    columns: dict[str, str]


def read_log(source: str, config: LogConfig) -> Log:
    """Reads a log from a file, a folder of them, or the published Coffee data set."""
    known = cells.known_columns(config.columns)
    tables = [rows for path in source_files(source, (".csv", ".tsv")) if (rows := list(read_table(path, known)))]
    if not tables:
        raise InputError(f"there are no submissions in {source}")
    if is_coffee(tables[0][0]) and not config.columns:
        return read_coffee([row for rows in tables for row in rows])
    notes: list[str] = []
    entries = [entry for rows in tables for entry in _entries(rows, config, notes)]
    if not entries:
        raise InputError(f"no submission in {source} can be used. {' '.join(notes)}")
    passes = _passing_verdicts(entries, config, notes)
    problems: dict[str, Problem] = {}
    for entry in entries:
        if (name := entry.owner[0]) not in problems or not problems[name].description:
            description = cells.text_of(entry.row, entry.columns.get("description"))
            problems[name] = Problem(id=name, description=description.replace("\r\n", "\n"))
    traces = [_trace(own, passes) for own in _in_order(entries, config.dates, notes)]
    return Log(traces, problems, list(dict.fromkeys(notes)))


def _entries(rows: Sequence[Row], config: LogConfig, notes: list[str]) -> list[_Entry]:
    names = dict.fromkeys(name for row in rows for name in row.fields)
    columns = cells.find_columns(rows[0].place.rpartition(", ")[0], names, config.columns)
    notes.append("Columns: " + ", ".join(f"{role}={name}" for role, name in columns.items()) + ".")
    entries, left_out = [], Counter[str]()
    for row in rows:
        code, named = (cells.text_of(row, columns.get(role)) for role in ("code", "language"))
        if not code.strip() or len(code) == _LONGEST_CELL:
            left_out["with code that a spreadsheet has cut short" if code.strip() else "with no code"] += 1
        elif language := cells.language_of(named) if named.strip() else config.language:
            problem, author = (cells.required(row, columns[role]) for role in ("problem", "author"))
            when = cells.required(row, columns.get("order") or columns["time"])
            clock = cells.text_of(row, columns.get("clock"))
            when += f" {clock}" if re.match(r"\s*\d+:\d\d", clock) and ":" not in when else ""
            verdict = cells.text_of(row, columns.get("verdict")).strip()
            entries.append(_Entry((cells.plain_id(problem), author, language), when, verdict, row, columns))
        elif named.strip():
            left_out[f"in {named.strip()[:40]}, which the sandbox does not run"] += 1
        else:
            raise InputError(f"{row.place}: the language is not given; say --language, or --column language=NAME")
    notes += [f"Left out {count} rows {reason}." for reason, count in left_out.items()]
    return entries


def _passing_verdicts(entries: Sequence[_Entry], config: LogConfig, notes: list[str]) -> set[str]:
    counts = Counter(entry.verdict for entry in entries if column_key(entry.verdict) not in _UNJUDGED)
    wanted = {word.strip().casefold() for word in config.accepted or _ACCEPTED}
    passes = {verdict for verdict in counts if verdict.casefold() in wanted}
    rejected = [f"{verdict[:40]} ({n})" for verdict, n in counts.most_common() if verdict not in passes]
    rejections = ", ".join(rejected[:12])
    if counts and not passes:
        raise InputError(f"no verdict is known to mean a pass; name one of {rejections} with --accepted")
    if rejections:
        notes.append(f"Taken as accepted: {', '.join(sorted(passes))}. As rejected: {rejections}.")
    return passes


def _in_order(entries: Sequence[_Entry], dates: DateOrder | None, notes: list[str]) -> list[list[_Entry]]:
    """Groups entries into traces, oldest first. The file's order settles ties if it follows the times elsewhere."""
    by_owner = defaultdict(list)
    for number, entry in enumerate(entries):
        by_owner[entry.owner].append(number)
    traces = list(by_owner.values())
    keys = sort_keys([(entry.row.place, entry.when) for entry in entries], traces, dates)
    direction, ordered, tied = file_direction(keys, traces), [], []
    for trace in traces:
        contents = {(keys[n], entries[n].verdict, entries[n].row.fields[entries[n].columns["code"]]) for n in trace}
        has_tie = len(contents) > len({keys[n] for n in trace})
        if has_tie:
            tied.append(entries[trace[0]].row.place)
        if direction or not has_tie:
            ordered.append([entries[n] for n in sorted(trace, key=lambda n: (keys[n], direction * n))])
    if tied:
        remedy = "They keep the order of the file" if direction else "They are left out; give --column order=NAME"
        notes.append(f"{len(tied)} traces have two submissions at one time, as that of {tied[0]} has. {remedy}.")
    return ordered


def _trace(entries: Sequence[_Entry], passes: set[str]) -> Trace:
    problem, author, language = entries[0].owner
    submissions = tuple(
        Version(
            code=cells.plain_code(cells.text_of(entry.row, entry.columns["code"])),
            accepted=entry.verdict in passes or (None if column_key(entry.verdict) in _UNJUDGED else False),
            place=entry.row.place,
        )
        for entry in entries
    )
    return Trace(problem=problem, author=author, language=language, submissions=submissions)
