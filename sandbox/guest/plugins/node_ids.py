"""Matches pytest's node ids to the names in a task's lists. The host uses it too. It suits Python 3.6."""

import re
from typing import List


def aliases(node_id: str) -> List[str]:
    """The names by which a task may list a test. Old pytest adds `()` to a class.

    SWE-bench cuts ids at a space, and shortens a parameter that is an absolute path to its last part.
    """
    cut = node_id.split(" ")[0]
    shortened = re.sub(r"\[/(?!/)[^*]*/([^*/]*\])$", r"[/\1", cut)
    return sorted({node_id, cut, node_id.replace("::()", ""), node_id.partition("[")[0], shortened})
