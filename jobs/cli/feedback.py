"""`reward-accuracy`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from repairgym.common.errors import InputError
from repairgym.jobs.cli.options import Address, Backend, Concurrency, Image, MaxTimeouts, Slots, Tasks, sandbox_config

_MODEL = "A Hugging Face name or folder, or NAME@URL for an OpenAI-compatible API."


def reward_accuracy(
    tasks: Tasks,
    editor: Annotated[list[str] | None, Option(help=f"Scores feedback by the tests of its edit. {_MODEL}")] = None,
    judge: Annotated[list[str] | None, Option(help=f"Scores feedback by rating it from 1 to 5. {_MODEL}")] = None,
    out: Annotated[Path, Option(help="The folder for replies and results.")] = Path("runs/reward-accuracy"),
    edits: Annotated[int, Option(min=1, help="Edits of each feedback, whose scores are averaged.")] = 1,
    temperature: Annotated[float, Option(min=0, max=100, help="The editors'.")] = 0.4,
    seed: int = 0,
    concurrency: Concurrency = 8,
    max_prompt_tokens: Annotated[int, Option(min=1)] = 4096,
    max_reply_tokens: Annotated[int, Option(min=1)] = 1024,
    max_timeouts: MaxTimeouts = None,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Compare how well editors and judges tell the tasks' correct feedback from their wrong feedback."""
    from repairgym.envs.editor import Editing
    from repairgym.jobs.cli.display import show_reward_accuracy
    from repairgym.jobs.evaluation.cached_policy import open_cached
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.jobs.evaluation.scorers import JUDGE_TOKENS, judge_editor, judge_judge, paired_feedback
    from repairgym.jobs.store.folders import exclusive_folder, write_json
    from repairgym.jobs.store.run_folder import trained_env
    from repairgym.tasks.sources import load_tasks

    if not editor and not judge:
        raise InputError("give at least one --editor or --judge")
    loaded = load_tasks(tasks)
    requests, editing = paired_feedback(loaded, seed), Editing(edits=edits, temperature=temperature)
    sandbox = sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=max_timeouts)
    named = [*(("editor", each) for each in editor or ()), *(("judge", each) for each in judge or ())]
    models = []
    for kind, source in named:
        limit = max_reply_tokens if kind == "editor" else min(max_reply_tokens, JUDGE_TOKENS)
        env = trained_env(
            source if kind == "editor" else None, max_prompt_tokens=max_prompt_tokens, max_reply_tokens=limit
        )
        models.append(open_cached(source, concurrency, env, out, len(named)))
    with (
        exclusive_folder(out, marker=".repairgym-accuracy", kind="a comparison's folder"),
        open_grader(sandbox, loaded, address) as grader,
    ):
        scorers = [
            {"kind": kind, "model": model.model}
            | (judge_editor(model, requests, editing, grader) if kind == "editor" else judge_judge(model, requests))
            for (kind, _), model in zip(named, models, strict=True)
        ]
        write_json(out / "summary.json", summary := {"num_tasks": len(requests) // 2, "scorers": scorers})
    show_reward_accuracy(summary, out)
