"""MBPP: correct programs, into which bugs can be injected."""

from repairgym.tasks.readers.published import PublishedRow
from repairgym.tasks.task import AssertTests, Limits, Task


class MbppRow(PublishedRow):
    task_id: str
    code: str
    test_list: list[str]
    text: str = ""
    test_setup_code: str = ""
    prompt: str = ""
    """The sanitized edition has this and `test_imports` in place of the two above."""
    test_imports: list[str] = []  # noqa: RUF012

    def task(self) -> Task:
        files = {"main.py": self.code.replace("\r\n", "\n").rstrip() + "\n"}
        setup = "\n".join([*self.test_imports, self.test_setup_code]).strip()
        return Task(
            id=f"mbpp/{self.task_id}",
            description=self.text or self.prompt,
            files=files,
            reference=files,
            tests=AssertTests(cases=tuple(self.test_list), setup=setup),
            limits=Limits(cpu_seconds=2),
        )
