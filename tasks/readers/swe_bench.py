"""Reads SWE-bench, its Multilingual set and SWE-Gym, whose tasks run in the official images."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import AliasChoices, Field

from repairgym.tasks.languages import main_language
from repairgym.tasks.patches.diffs import read_diff
from repairgym.tasks.readers.row import Encoded, PublishedRow, Unusable
from repairgym.tasks.task import CommandTests, Limits, PytestTests, Repository, Task

ACTIVATE = "source /opt/miniconda3/bin/activate\nconda activate testbed"
LIMITS = Limits(cpu_seconds=1800, wall_seconds=1800, memory_mb=8192, output_mb=64, disk_mb=2048, processes=1024)
BUILD_LIMITS = LIMITS.model_copy(update={"disk_mb": 16384})
_MARKER = re.compile(r"^(?::|echo) '>>>>> (?:Start|End) Test Output'$", re.MULTILINE)
_HERE_DOCUMENT = re.compile(r"<<'(EOF\w*)'\n.*?\n\1\n", re.DOTALL)
_SETTING = ("source ", "conda ", "export ")
_OUR_PART = re.compile(r"#|\{? ?set [-+]|git (config|status|show|-c|checkout|apply)\b|rm -f |cd /testbed$|$")
"""The lines that log, or that put the patches in place, which we do ourselves."""
_INSTALLS_ITSELF = re.compile(r"python -m pip install (-\S+ )*\.(\[\w+\])?( -\S+)*$")
_DOWNLOADS = re.compile(r"python -m pip install (-q )?'?[A-Za-z]|npm install$|composer (install|update)$")
_SWE_BENCH_REPOSITORIES = {
    *("astropy/astropy", "django/django", "matplotlib/matplotlib", "mwaskom/seaborn", "pallets/flask", "psf/requests"),
    *("pydata/xarray", "pylint-dev/pylint", "pytest-dev/pytest", "scikit-learn/scikit-learn", "sphinx-doc/sphinx"),
    *("sympy/sympy", "marshmallow-code/marshmallow", "pvlib/pvlib-python", "pydicom/pydicom", "pylint-dev/astroid"),
    *("pyvista/pyvista", "sqlfluff/sqlfluff"),
}
_SWE_GYM_REPOSITORIES = {
    *("bokeh/bokeh", "conan-io/conan", "dask/dask", "facebookresearch/hydra", "getmoto/moto", "iterative/dvc"),
    *("modin-project/modin", "pandas-dev/pandas", "project-monai/monai", "pydantic/pydantic", "python/mypy"),
}
_COMPILED = {"astropy/astropy", "matplotlib/matplotlib", "scikit-learn/scikit-learn", "pandas-dev/pandas"}
"""Those of the known repositories that have extension modules."""
_TOOLS = "/opt/build-tools"
_FETCH_TOOLS = f"""python -c 'from pip._vendor import tomli
print(*tomli.loads(open("pyproject.toml").read())["build-system"]["requires"], sep="\\n")' >/tmp/build-tools &&
python -m pip install --quiet --retries 1 --target {_TOOLS} -r /tmp/build-tools || true"""
"""What pip would download for each isolated build. Only the build imports from there."""
_REBUILD = f"""built=$(find . -name '*.so' -printf '%T@ %p\\n' | sort -n | tail -n 1 | cut -d ' ' -f 2-)
sources='.*\\.(c|cc|cpp|cxx|h|hpp|f|f90|pyx|pxd|pxi)(\\.in|\\.tp|\\.templ)?'
if [ -n "$built" ] && [ -n "$(find . -regextype egrep -regex "$sources" -newer "$built")" ]; then
  version=$(find . -maxdepth 3 -name PKG-INFO -exec sed -n 's/^Version: //p' {{}} + | head -n 1)
  SETUPTOOLS_SCM_PRETEND_VERSION=$version PYTHONPATH={_TOOLS} python setup.py build_ext --inplace
fi"""
"""The part of `pip install -e .` that compiles, if a source is newer than every module. It writes only to the code."""
_NEEDS_NETWORK = {
    "its tests call httpbin.org": [f"psf__requests-{number}" for number in (1724, 1766, 1921, 2317)],
    "its tests check links to real sites": [f"sphinx-doc__sphinx-{number}" for number in (7985, 8269, 8475)],
    "its tests wait for an address on the network to time out": ["psf__requests-2931", "psf__requests-5414"],
}


class IssueRow(PublishedRow):
    """The columns of SWE-bench that later task sets have kept."""

    instance_id: str
    repo: str
    patch: str
    test_patch: str
    problem_statement: str
    fail_to_pass: Encoded[list[str]] = Field(alias="FAIL_TO_PASS")
    pass_to_pass: Encoded[list[str]] = Field(alias="PASS_TO_PASS")
    created_at: datetime | object = Field(default=None, union_mode="left_to_right")
    """It may be unreadable. Only a split by date needs it, and that says when one is missing."""

    @property
    def lists(self) -> dict[str, Any]:
        return {"patch": self.test_patch or None, "fail_to_pass": self.fail_to_pass, "pass_to_pass": self.pass_to_pass}

    @property
    def changed_language(self) -> str:
        """The language of the fix. Headers alone do not tell C from C++, but the tests do."""
        fixed, tested = (main_language(sorted(read_diff(text).paths)) for text in (self.patch, self.test_patch))
        return "cpp" if (fixed, tested) == ("c", "cpp") else fixed or tested or "text"

    def task_with(self, **fields: Any) -> Task:
        day = self.created_at.date() if isinstance(self.created_at, datetime) else None
        own = {"id": self.instance_id, "description": self.problem_statement, "reference_patch": self.patch}
        return Task.model_validate({**own, "date": day, "limits": LIMITS, **fields})


@dataclass(frozen=True)
class _Script:
    """The parts of a row's `eval_script`."""

    steps: list[str]
    """What comes before the tests, without logging and patching."""
    command: str
    is_traced: bool

    @classmethod
    def parse(cls, text: str) -> "_Script":
        before, *rest = _MARKER.split(_HERE_DOCUMENT.sub("\n", text.replace("\r\n", "\n")))
        if not rest:
            raise ValueError("eval_script: the start of the test output is not marked")
        steps = [line for line in before.split("\n") if not _OUR_PART.match(line)]
        return cls(steps, rest[0].strip(), is_traced="set +x" not in before)

    @property
    def activate(self) -> str:
        return "\n".join(dict.fromkeys(line for line in self.steps if line.startswith(_SETTING)))

    def downloads(self, *, with_build_tools: bool) -> str | None:
        """The steps that need the network, which a repair's run does not have."""
        lines = [line for line in self.steps if _DOWNLOADS.match(line)]
        is_isolated = any(_INSTALLS_ITSELF.match(line) and "--no-build-isolation" not in line for line in self.steps)
        if with_build_tools and is_isolated:
            lines.append(_FETCH_TOOLS)
        return "\n".join([self.activate, "cd /testbed", *lines]) if lines else None

    @property
    def build(self) -> list[str]:
        return [line for line in self.steps if not _DOWNLOADS.match(line)]


class SweBenchRow(IssueRow):
    """An issue from SWE-bench, SWE-bench Multilingual or SWE-Gym."""

    environment_setup_commit: str | None = None
    """SWE-Gym's rows have none."""
    image: str | None = Field(default=None, validation_alias=AliasChoices("image", "image_name", "docker_image"))
    eval_script: str | None = None
    log_parser: str | None = None
    eval_type: str = "pass_and_fail"

    def task(self) -> Task:
        if self.eval_type != "pass_and_fail":
            raise ValueError(f"eval_type: {self.eval_type}, as in SWE-bench Multimodal, is not supported")
        caveat = next((why for why, names in _NEEDS_NETWORK.items() if self.instance_id in names), None)
        fields = {"image": self.image or self._official_image(), "caveat": caveat}
        if self.eval_script is None:
            if not all("::" in name and ".py" in name for name in self.fail_to_pass):
                remedy = "use an edition that has this column, such as SWE-bench/SWE-bench_Verified"
                raise ValueError(f"eval_script: these tests are not pytest's, so {remedy}")
            tests = PytestTests(**self.lists, activate=ACTIVATE, build=self._rebuild)
            return self.task_with(**fields, repository=Repository(), tests=tests)
        return self.task_with(**fields, **self._from_script(_Script.parse(self.eval_script)))

    @property
    def _rebuild(self) -> str:
        """The build for a Python project that has extension modules, or may have."""
        is_plain = self.repo.lower() in (_SWE_BENCH_REPOSITORIES | _SWE_GYM_REPOSITORIES) - _COMPILED
        return "" if is_plain else _REBUILD

    def _official_image(self) -> str:
        """The name that the publishers' harnesses give the image of a row that has no `image` column."""
        if self.eval_script is None and self.changed_language not in ("python", "text", "c", "cpp"):
            raise ValueError("image: this edition of SWE-bench Multilingual lacks it, and `eval_script`")
        is_swe_bench = self.environment_setup_commit or self.eval_script
        if self.repo.lower() not in (_SWE_BENCH_REPOSITORIES if is_swe_bench else _SWE_GYM_REPOSITORIES):
            raise Unusable("they name no `image`, and their repositories are not SWE-bench's or SWE-Gym's")
        owner, separator = ("swebench", "_1776_") if is_swe_bench else ("xingyaoww", "_s_")
        return f"{owner}/sweb.eval.x86_64.{self.instance_id.replace('__', separator)}:latest".lower()

    def _from_script(self, script: _Script) -> dict[str, Any]:
        """A Python project that only installs itself again needs at most to be compiled, since our copy is imported."""
        is_python = "conda activate" in script.activate or "parse_log_pytest" in (self.log_parser or "")
        is_compiled = any(path.endswith((".c", ".cpp", ".h", ".pyx")) for path in read_diff(self.patch).paths)
        has_steps = any(not (line.startswith(_SETTING) or _INSTALLS_ITSELF.match(line)) for line in script.build)
        writable = has_steps or is_compiled or not is_python
        rebuild = self._rebuild if is_python and any(map(_INSTALLS_ITSELF.match, script.build)) else ""
        downloads = script.downloads(with_build_tools=bool(rebuild) and (is_compiled or self.repo.lower() in _COMPILED))
        fields: dict[str, Any] = {
            "language": "python" if is_python else self.changed_language,
            "repository": Repository(writable=writable, image_setup=downloads),
            "limits": LIMITS if is_python else BUILD_LIMITS,
        }
        if script.command.startswith("pytest ") and "\n" not in script.command and not writable:
            return fields | {"tests": PytestTests(**self.lists, activate=script.activate, build=rebuild)}
        # Maven's parser finds each test's name in the trace of its command.
        trace = "set -x\n" if script.is_traced and not is_python else ""
        command = ("bash", "-c", f"exec 2>&1\n{script.activate}\ncd /testbed\n{trace}{script.command}")
        steps = ["export PIP_NO_INDEX=1", *script.build] if writable and script.build else []
        build = "\n".join([*(steps or [script.activate]), rebuild] if rebuild else steps)
        return fields | {"tests": CommandTests(**self.lists, command=command, log_parser=self.log_parser, build=build)}
