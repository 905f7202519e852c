"""The data files of a Hugging Face data set."""

import re
from pathlib import Path

from repairgym.common.errors import InputError
from repairgym.common.rows import data_files


def hub_files(source: str) -> list[Path]:
    """`owner/name`, then any words that the files' paths must hold, such as `:python:test`.

    Without a word that names a split, `test` is taken where there is one.
    """
    from huggingface_hub import snapshot_download

    name, *words = source.split(":")
    patterns = [f"*{words[0] if words else ''}*{suffix}" for suffix in (".parquet", ".jsonl", ".jsonl.gz")]
    try:
        root = Path(snapshot_download(name, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # The client's errors have no common base.
        reason = str(error).partition("\n")[0]
        raise InputError(f"{name} is not a file or folder, and cannot be fetched from Hugging Face: {reason}") from None
    labelled = {path: set(re.split(r"[/.-]", str(path.relative_to(root)))) for path in data_files(root)}
    chosen = [path for path, labels in labelled.items() if labels.issuperset(words)]
    chosen = [path for path in chosen if "test" in labelled[path]] or chosen
    return [path for path in chosen if path.suffix == ".parquet"] or chosen
