"""What a saved reward model says about itself."""

from pathlib import Path
from typing import Literal

from repairgym.common import InputError
from repairgym.common.schema import Record, validating
from repairgym.rewards.models.calibration import Calibration
from repairgym.rewards.models.examples import Change, Reads

CARD_FILE, HEAD_FILE = "reward_model.json", "head.safetensors"


class ModelCard(Record):
    """The kind of a saved reward model, the text that it reads, and how its outputs become a score."""

    version: Literal[1] = 1
    kind: Literal["sequence_reward", "line_reward"]
    reads: Reads
    change: Change = "diff"
    pooling: Literal["last", "mean"] = "last"
    likelihood: float = 0.0
    calibration: Calibration | None = None

    def calibrated(self, score: float) -> float:
        return score if self.calibration is None else self.calibration(score)

    @classmethod
    def read(cls, folder: Path, kind: str | None = None) -> "ModelCard":
        try:
            with validating(folder / CARD_FILE):
                card = cls.model_validate_json((folder / CARD_FILE).read_bytes())
        except OSError:
            raise InputError(f"{folder} is no earlier stage, nor a reward model's folder, with {CARD_FILE}") from None
        if kind not in (None, card.kind):
            raise InputError(f"{folder} holds a {card.kind} model, where a {kind} model is needed")
        return card
