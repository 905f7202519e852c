"""The task and the chat template that the tests of agents share."""

from repairgym.tasks import Task

FILES = {"main.py": "from a import a\nfrom b import b\n", "a.py": "a = 0\n", "b.py": "b = 0\n"}
TESTS = {"kind": "asserts", "cases": ["assert a == 1", "assert b == 22"], "held_back": [1]}
TASK = Task(
    id="t", description="Two are wrong.", files=FILES, reference={"a.py": "a = 1\n", "b.py": "b = 22\n"}, tests=TESTS
)
# Like Qwen3's, it has tools of its own, gathers their results into one turn, and drops the thinking of earlier replies.
NATIVE = """{% if tools %}<|reply|>system\n{{ tools | tojson }}<|end|>\n{% endif %}{% for m in messages %}
{%- if m.role == 'tool' %}{{ '<|reply|>user' if loop.previtem.role != 'tool' }}{{ '\n<r>' + m.content + '</r>' }}
{{- '<|end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
{%- else %}{{ '<|reply|>' + m.role + '\n' + m.content.split('</think>')[-1] + '<|end|>\n' }}{% endif %}{% endfor %}
{{- '<|reply|>assistant\n' if add_generation_prompt }}"""
