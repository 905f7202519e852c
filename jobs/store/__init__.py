"""What commands keep on disk: run folders, logs, results and resumable JSON Lines files."""

from repairgym.jobs.store.folders import exclusive_folder, read_json, write_json
from repairgym.jobs.store.jsonl import JsonlCache, JsonlStore, Row, digest
from repairgym.jobs.store.results import verdict_row
from repairgym.jobs.store.run_folder import FOLDER_LINE, MARKER, PROMPTING_FILE, RunFolder, locate, trained_env
