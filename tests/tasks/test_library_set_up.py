"""A change counts if a library that was imported ahead would not notice it."""

import pytest

from repairgym.tasks.analysis.library_set_up import changes_set_up

PLOT = "import frames\nimport frames.plots\nfrom tools import draw\ndef f(): return draw(frames.Frame())\n"
MODE = "import os\nos.environ['MODE'] = 'a'\nimport frames\n"


@pytest.mark.parametrize(
    ("before", "after", "counts"),
    [
        (PLOT, PLOT.replace("Frame()", "Frame(1)"), False),
        (PLOT, f"import re\n{PLOT}", False),
        (PLOT, PLOT.replace("from tools import draw\n", ""), False),
        (PLOT, PLOT.replace("import frames.plots\n", ""), True),
        (PLOT, None, True),
        (MODE, f"{MODE}x = 1\n", False),
        (MODE, MODE.replace("'a'", "'b'"), True),
        (MODE, "import os\nimport frames\nos.environ['MODE'] = 'a'\n", True),
    ],
)
def test_only_imports_for_their_effect_and_variables_count(before, after, counts):
    assert changes_set_up({"a.py": before}, {}, {"a.py": after}) == counts
