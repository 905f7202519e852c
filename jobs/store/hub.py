"""Pushes a trained model, or its adapter, to the Hugging Face Hub."""

import json
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx

from repairgym.actors.peft_format import ADAPTER_CONFIG
from repairgym.common import Bucket, InfrastructureError, InputError, as_input_error, is_remote, local_copy
from repairgym.jobs.store.run_folder import MARKER


def export(source: str, repository: str, *, public: bool = False, base_model: str | None = None) -> str:
    """Uploads a model's folder, an adapter's, or a run's final model, in one commit. Returns the repository's URL."""
    is_run = (
        Bucket(source).read(MARKER) is not None if is_remote(source) else Path(source, MARKER).expanduser().exists()
    )
    folder = Path(local_copy(f"{source.rstrip('/')}/model" if is_run else source)).expanduser()
    if not any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
        raise InputError(
            f"{source} has no finished model" if is_run else f"{source} is not a run, a model or an adapter"
        )
    paths = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files: dict[str, Path | bytes] = {str(name): path for name, path in paths.items() if name.parts[0][0] != "."}
    config = folder / ADAPTER_CONFIG
    if config.exists():
        with as_input_error(f"{config} is not an adapter's configuration", ValueError, LookupError, RecursionError):
            adapter = json.loads(config.read_bytes())
            base = base_model or adapter["base_model_name_or_path"]
        if is_remote(base) or Path(base).is_absolute():
            raise InputError(f"the adapter's base is the folder {base}; export that, and give its name as --base-model")
        files[ADAPTER_CONFIG] = json.dumps(adapter | {"base_model_name_or_path": base}, indent=2).encode()
    elif base_model is not None:
        raise InputError(f"--base-model is for an adapter, and {source} holds a whole model")
    hub, additions = HfApi(), [CommitOperationAdd(name, content) for name, content in files.items()]
    try:
        with as_input_error(f"cannot name a repository {repository!r}", ValueError):
            url = hub.create_repo(repository, private=not public, exist_ok=True)
        is_private = hub.model_info(url.repo_id).private
        if is_private and public:
            raise InputError(f"{url.repo_id} exists and is private; make it public on the Hub, or leave out --public")
        if not is_private and not public:
            raise InputError(f"{url.repo_id} exists and is public; add --public to publish the model there")
        hub.create_commit(url.repo_id, additions, commit_message="Upload a model trained with RepairGym")
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise InputError(f"the Hub refuses to write {repository}; run `hf auth login` with a write token") from None
        raise InfrastructureError(f"the Hub answered with an error: {error}") from None
    except httpx.TransportError as error:
        raise InfrastructureError(f"cannot reach the Hub at {hub.endpoint}: {error}") from None
    return str(url)
