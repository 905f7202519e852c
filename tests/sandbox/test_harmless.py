"""A decoy is offered without a fork only as far as that changes nothing."""

import operator
from collections import Counter, UserDict, defaultdict

import pytest

from repairgym.sandbox.guest.plugins.harmless import answer_of


def holder(body):
    namespace = {"Counter": Counter, "defaultdict": defaultdict}
    start = "def __init__(self): self.items, self.counts, self.reads = [1], defaultdict(int), 0"
    exec(
        f"class Holder:\n {start}\n def note(self): self.reads += 1\n def __contains__(self, key):\n  {body}", namespace
    )
    return namespace["Holder"]()


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ("return key in self.items", False),
        ("return isinstance(key, int) and len(self.items) > 0", True),
        ("return key.missing", False),
        ("try: return self.items[key]\n  except IndexError: return False", False),
        ("try: self.note()\n  except: self.note()", None),
        ("return self.inner.counts[key]", None),
        ("self.reads += 1", None),
        ("return self.note()", None),
        ("return self.items.append(key)", None),
        ("return self.counts[key]", None),
        ("return [self.items.pop() for _ in 'a']", None),
        ("try: self.note()\n  except BaseException: self.note()", None),
    ],
)
def test_an_answer_comes_only_from_code_that_changes_nothing(body, answer):
    value = holder(body)
    type(value).inner = value
    assert answer_of(operator.contains, value, 7) is answer
    assert vars(value) == {"items": [1], "counts": {}, "reads": 0}


def test_a_check_against_an_abstract_class_is_harmless():
    assert answer_of(operator.eq, UserDict(), object()) is False
