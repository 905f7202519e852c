"""What is known of a repository's suite with one reference. Each node finds that out once."""

import threading
from dataclasses import astuple, dataclass, field

from repairgym.sandbox.grading.candidate import Finding
from repairgym.sandbox.selection.call_record import CallRecord
from repairgym.sandbox.warm.kept_files import KeptFile
from repairgym.tasks.analysis.importers import Importers
from repairgym.tasks.making.whole_suite import Batch


@dataclass
class Measurement:
    """The lock lets one thread measure the suite while the others wait."""

    runs_before_recording: int
    file: KeptFile | None = None
    """Where the node's other processes find the batches, the records and the findings."""
    modules: dict[str, str] = field(default_factory=dict)
    batches: list[Batch] | None = None
    records: dict[Batch, CallRecord | None] = field(default_factory=dict)
    importers: Importers | None = None
    findings: set[Finding] = field(default_factory=set)
    control_runs: dict[bytes, frozenset[str]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def load(self) -> None:
        if self.file is not None and (kept := self.file.read()):
            self.batches = [Batch(*batch) for batch in kept["batches"]]
            self.records = {Batch(*batch): CallRecord(**record) for batch, record in kept["records"].items()}
            self.findings.update(Finding(*finding) for finding in kept["findings"])

    def save(self) -> None:
        if self.file is not None and self.batches:
            records = {astuple(batch): vars(record) for batch, record in self.records.items() if record is not None}
            findings = [astuple(finding) for finding in self.findings.copy()]
            self.file.write({"batches": list(map(astuple, self.batches)), "records": records, "findings": findings})
