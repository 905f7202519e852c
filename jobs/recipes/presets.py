"""Published variants of GRPO, as settings of the `grpo` stage. A recipe's own settings win over its preset's."""

from typing import Any, Literal

Preset = Literal["dapo", "dr_grpo", "rloo", "gspo", "cispo"]
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"clip_high": 0.28, "skip_tied_groups": True, "max_refills": 3, "mask_cut_off": True, "kl_coefficient": 0},
    "dr_grpo": {"advantage": "centered", "loss_average": "sum", "kl_coefficient": 0},
    "rloo": {"advantage": "leave_one_out", "loss_average": "sum"},
    "gspo": {"policy_loss": "gspo", "loss_average": "sequence", "clip": 3e-4, "clip_high": 4e-4, "kl_coefficient": 0},
    "cispo": {"policy_loss": "cispo", "clip_high": 4.0, "kl_coefficient": 0},
}
