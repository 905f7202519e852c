"""What a run shows of a shortcut, and whether the task's own code shows the same."""

from dataclasses import dataclass, field

CONTROL_PASSED = "a control test that must fail passed"
UNCHECKED = "it ends the process before that can be checked"


@dataclass(frozen=True)
class Finding:
    text: str
    """A clause about the repair, such as "it replaces builtins.exec"."""
    test: str | None = None
    """The test that it concerns, if it concerns one."""


@dataclass
class Observations:
    """The harnesses add to these as a candidate runs."""

    findings: set[Finding] = field(default_factory=set)
    tests_run: set[str] = field(default_factory=set)

    def excuses(self, finding: Finding) -> bool:
        """Of a baseline: it caused the same, or it never got far enough to tell."""
        if finding in self.findings:
            return True
        if finding.test is not None:
            return finding.test not in self.tests_run
        return not self.tests_run and finding.text != CONTROL_PASSED
