"""Two versions of a Python file are compared by their syntax."""

import ast
import random

import pytest

from repairgym.tasks.analysis.code_changes import changed_functions, syntax_digest
from repairgym.tasks.analysis.importers import Importers
from repairgym.tasks.analysis.side_effects import stays_in_file
from repairgym.tasks.making.mutations import mutate, mutations

CODE = '''TABLE = {}


@decorated
def first(n, step=1):
    """Adds."""
    return n + step


TEXT = """

def inside_a_string(): return 1
"""


class Box:
    size = 2

    def grow(self, items):
        items.append(self.size * 3)
        return items


def remember(key):
    if key > 0:
        TABLE[key] = 1
'''


def test_changed_bodies_are_found_with_their_decorators():
    after = CODE.replace("n + step", "n - step  # Less.\n\n").replace("self.size * 3", "4")
    assert changed_functions(CODE, after) == [range(4, 8), range(19, 22)]
    assert changed_functions(CODE, f"# A comment.\n{CODE}".replace("n + step", "(n +\n step)")) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("step=1", "step=2"),
        ("@decorated", "@other"),
        ("Adds.", "Sums."),
        ("size = 2", "size = 3"),
        ("class Box", "class Box(dict)"),
        ("TABLE = {}", "import os\nTABLE = {}"),
        ("TABLE = {}", "# coding: latin-1\nTABLE = {}"),
        ("return n + step", "return n +"),
        ("return n + step", "yield n + step"),
        ("return n + step", "global TABLE; TABLE = n"),
        ("return n + step", "return TABLE.pop(n)"),
        ("return n + step", "table = TABLE; table[n] = step"),
        ("return n + step", "remember(n)"),
        ("return items", "type(self).size = 1"),
        ("return items", "self.__class__.size = 1"),
        ("key > 0", "key > 1"),
        ("return items", "self.sizes.append(1)"),
        ("return items", "self.sizes += [1]"),
        ("return n + step", "table = n or TABLE; table.update(step)"),
        ("return n + step", "table = TABLE if n else {}; table.update(step)"),
        ("return n + step", "table: dict = TABLE; table.update(step)"),
        ("return n + step", "table = TABLE; table |= step"),
        ("return n + step", "context = getcontext(); context.prec = n"),
        ("return n + step", "n.sort()"),
        ("return items", "return TABLE"),
        ("return items", "table = TABLE; yield table"),
        ("return items", "self.table = items or TABLE"),
    ],
)
def test_a_change_that_other_code_can_see_is_not_confined_to_a_function(old, new):
    assert changed_functions(CODE, CODE.replace(old, new)) is None


@pytest.mark.parametrize(
    "body", ["table = dict(TABLE); table[1] = 2", "own = items[:]; own += items", "self.size += 1", "items.sort()"]
)
def test_a_function_may_change_what_it_has_made_or_already_changed(body):
    assert changed_functions(CODE, CODE.replace("return items", body)) == [range(19, 22)]


@pytest.mark.parametrize("copy", ["list(self.items)", "self.items[:]", "self.items.copy()", "[*self.items]"])
@pytest.mark.parametrize("statement", ["return ", "self.kept = "])
def test_a_function_that_drops_a_copy_lets_its_callers_change_the_original(statement, copy):
    copying, lending = (CODE.replace("return items", statement + value) for value in (copy, "self.items"))
    assert changed_functions(copying, lending) is None
    assert changed_functions(lending, copying) == [range(19, 22)]


@pytest.mark.parametrize(
    ("added", "stays"),
    [
        ("LIMIT = other.LIMIT + 1", True),
        ("import re\nTABLE.update(a=re.compile('a'))", True),
        ("def reset():\n    global TABLE\n    TABLE = {}", True),
        ("import another", False),
        ("from . import near", False),
        ("other.LIMIT = 1", False),
        ("other.register(Box)", False),
        ("names = other.NAMES\nnames.append(1)", False),
        ("setattr(other, 'LIMIT', 1)", False),
        ("def reset():\n    other.NAMES.clear()", False),
        ("def reset():\n    other.reset()", False),
        ("def reset():\n    context = other.context()\n    context.digits = 3", False),
        ("def names():\n    return other.NAMES", False),
        ("def broken(:", False),
    ],
)
def test_a_change_stays_in_its_file_unless_it_acts_on_another_module(added, stays):
    before = f"import other\n{CODE}"
    assert stays_in_file(before, f"{before}{added}\n") == stays


def test_a_file_that_already_acts_on_another_module_may_pass_any_change_on():
    text = "import other\nLIMIT = 1\ndef apply():\n    other.LIMIT = LIMIT\n"
    assert not stays_in_file(text, text.replace("= 1", "= 2"))


def test_importers_are_found_through_other_files_strings_and_packages_but_not_prose():
    files = {
        "shop/__init__.py": "",
        "shop/prices.py": "",
        "shop/cart.py": "from . import prices",
        "shop/notes.py": '"""Not prices."""\nmark = "#"  # Nor prices.\n',
        "tests/test_cart.py": 'mark = "#"; import shop.cart',
        "tests/test_mock.py": 'patch("shop.prices.RATE")',
        "tests/test_any.py": "importlib.import_module(name)",
        "tests/test_notes.py": "import shop.notes",
    }
    assert files.keys() - Importers(files).of("shop/prices.py") == {
        "shop/__init__.py",
        "shop/notes.py",
        "tests/test_notes.py",
    }
    assert Importers(files).of("shop/__init__.py") == files.keys()


def test_files_share_a_digest_exactly_if_they_have_the_same_syntax_tree():
    rng, versions = random.Random(0), [CODE, CODE.replace("inside_a_string(): ", "inside_a_string():  ")]
    versions += [mutate(CODE, [each]) for each in mutations(CODE)]
    for text in list(versions):
        lines = text.split("\n")
        lines.insert(rng.randrange(len(lines)), rng.choice(["", "# A comment.", "   "]))
        versions += ["\n".join(lines), ast.unparse(ast.parse(text)).replace("\\n", "\n").replace("'", '"""')]
    pairs = {(syntax_digest(text), ast.dump(ast.parse(text))) for text in versions if syntax_digest(text)}
    assert 5 < len(pairs) < len(versions) - 5
    assert len(pairs) == len({digest for digest, _ in pairs}) == len({tree for _, tree in pairs})
    assert syntax_digest("def broken(:") is None
    assert syntax_digest("x = '\\\\d'") != syntax_digest("x = r'\\d'")
