"""Writes the README.md that says what a trained model is, in the form that the Hugging Face Hub shows."""

import html
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from repairgym.common import is_remote
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.recipes.stages import BASE

CARD_FILE = "README.md"
_PRECISION = """\
## Run it without rounding

It was trained with LoRA, and the adapters are merged in, in float32. Rounding those weights to 16 bits or fewer loses
much of what was learnt. `from_pretrained` keeps float32 unless you give it another `dtype`, but vLLM needs
`--dtype float32`. `repairgym eval`, `fix` and `serve` run it in bfloat16 with the adapters apart, which they read
from `lora/`.
"""


def model_card(recipe: Recipe, stage: str, result: Mapping[str, Any]) -> str:
    """The card of a stage's policy. It is meant to be published, so it names no folder and no address."""
    is_on_hub = recipe.model is not None and not is_remote(recipe.model) and not Path(recipe.model).is_absolute()
    lineage = [stage]
    while (parent := recipe.parent_of(lineage[0])) != BASE:
        lineage.insert(0, parent)
    kinds = [recipe.named_stages[name].kind for name in lineage]
    metadata = ModelCardData(
        base_model=recipe.model if is_on_hub else None,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["repairgym", "code-repair", *dict.fromkeys(kinds)],
    )
    purpose = "explains bugs" if recipe.editor else "repairs code as an agent" if recipe.has_agent else "repairs code"
    start = _text(str(recipe.model)) if is_on_hub else "a local model" if recipe.model else "random weights"
    lines = [
        f"---\n{metadata.to_yaml()}\n---\n",
        f"# A model that {purpose}\n",
        f"RepairGym trained it from {start}, in these stages: {', then '.join(kinds)}.\n",
        "| Tasks | Count | Greedy pass@1 | 95% interval |\n|---|---|---|---|",
        *_score_rows(result),
        "\nThe held-out tasks are of the same kind as the training tasks, so their score may not carry over to others.",
        "Test every repair before you rely on it.\n",
        "`repairgym.json` holds the prompt settings that it was trained with. `repairgym eval` and `fix` read them.\n",
    ]
    if recipe.learner.lora is not None:
        lines.append(_PRECISION)
    return "\n".join(lines)


def _score_rows(result: Mapping[str, Any]) -> Iterator[str]:
    for name, score in [("held-out", result), *result["benchmarks"].items()]:
        low, high = score["interval"]
        count = str(score["num_tasks"])
        if left_out := score.get("left_out"):
            count += f", of which {len(left_out)} could not be prepared"
        yield f"| {_text(name)} | {count} | {score['pass_at_1']:.1%} | {low:.1%} to {high:.1%} |"


def _text(name: str) -> str:
    return re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", html.escape(name))
