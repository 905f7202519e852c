"""What every process sets in transformers before it loads a model."""

import sys

import transformers

_GPU_KERNELS = ("fla", "causal_conv1d")


def set_up_transformers(*, on_gpu: bool) -> None:
    """Silences transformers. On a CPU, it also hides the packages whose kernels transformers would call there too."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not on_gpu:
        for package in _GPU_KERNELS:
            sys.modules.setdefault(package, None)  # type: ignore[arg-type]
