import pytest

from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.context import hides_the_repair, retrieve
from repairgym.envs.repair import RepairEnv
from repairgym.tasks.patches.diffs import write_diff
from repairgym.tasks.task import Task

BIG = "".join(f"value_{number} = {number}\n" for number in range(400))
TREE = {"big.py": BIG, "dates.py": "def parseDate(text):\n    pass\n", "tests/test_dates.py": "parse date " * 9}
FIXED = BIG.replace("value_333 = 333", "value_333 = 0")
TASK = Task(
    id="t",
    description="It cannot parse a date.",
    repository={"path": "."},
    reference_patch=write_diff(TREE, {"big.py": FIXED}),
    tests={"kind": "command", "command": "true"},
)


def shown(retrieval, budget):
    return retrieve(TASK, TREE, retrieval).fill(lambda task: sum(map(len, task.context.values())) <= budget)


@pytest.mark.parametrize("budget", [100, 800, 2000, 99_999])
def test_bm25_shows_the_relevant_source_within_the_budget_and_never_tests(budget):
    context = shown("bm25", budget).context
    assert context["dates.py"] == TREE["dates.py"]
    assert min(budget, len(BIG)) - 800 < sum(map(len, context.values())) <= budget
    assert "tests/test_dates.py" not in context


def test_the_oracle_shows_the_changed_lines_first_and_marks_what_is_left_out():
    [(path, text)] = shown("oracle", 800).context.items()
    assert path == "big.py"
    assert text.startswith("[... line 321 ...]\n")
    assert text.endswith("value_359 = 359\n[...]\n")
    assert shown("oracle", 99_999).context == {"big.py": BIG}


def test_a_prompt_that_lacks_the_changed_lines_is_noticed():
    assert hides_the_repair(shown("bm25", 800))
    assert not hides_the_repair(shown("bm25", 99_999))
    assert not hides_the_repair(shown("oracle", 800))


def test_a_demonstration_applies_to_the_repository_even_where_retrieval_missed():
    env, task = RepairEnv(EnvConfig()), shown("bm25", 100)
    assert env.read(task, env.demonstration(task)).patch.apply(TREE) == {"big.py": FIXED}


@pytest.mark.parametrize("retrieval", ["bm25", "oracle"])
def test_the_function_that_a_description_names_comes_first(retrieval):
    decoys = "".join(f"def check_{n}():\n    return 'The bug is in Cart.total of shop.py'\n" for n in range(99))
    right = decoys + "class Cart:\n    def total(self):\n        net = 1 + 2\n        return net\n" + decoys
    task = TASK.model_copy(
        update={
            "description": "The bug is in `Cart.total` of shop.py.",
            "files": {"shop.py": right.replace("1 + 2", "1 - 2")},
            "reference_patch": None,
            "reference": {"shop.py": right},
        }
    )
    context = retrieve(task, TREE, retrieval).fill(lambda own: own.context["shop.py"].count("\n") <= 82).context
    assert "    def total(self):\n        net = 1 - 2\n        return net\n" in context["shop.py"]
