"""Puts Liger's fused kernels into a model: RMSNorm, SwiGLU and rotary embeddings.

Liger's own patches change classes for the whole process and cannot be undone, so these change one network only. The
output head has fused kernels of its own, in `head.py`.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

_FUSED = "wants_fused_rope"


def use_fused_kernels(network: Any) -> None:
    """Patches one network, which must be of one of the `SHARED_ARCHITECTURES`."""
    for module in network.modules():
        kind = type(module).__name__
        if kind.endswith("RMSNorm"):
            module.forward = partial(_rms_norm, module)
        elif kind.endswith("MLP") and hasattr(module, "gate_proj") and network.config.hidden_act == "silu":
            module.forward = partial(_swiglu, module)
    if not network.config.model_type.startswith(("qwen3_5", "gpt_oss")):  # These lay out their angles differently.
        modeling: Any = sys.modules[type(network).__module__]
        if not isinstance(modeling.apply_rotary_pos_emb, partial):
            modeling.apply_rotary_pos_emb = partial(_rope, modeling.apply_rotary_pos_emb)
        network.base_model.rotary_emb.register_forward_hook(lambda _, __, angles: setattr(angles[0], _FUSED, True))


def _rms_norm(layer: Any, hidden: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_rms_norm

    kind = type(layer).__name__
    if kind.startswith("Qwen3_5"):  # Its weights are centred on zero.
        return liger_rms_norm(hidden, layer.weight, layer.eps, 1.0, "gemma", in_place=False)
    casting = "gemma" if kind.startswith("GptOss") else "llama"
    return liger_rms_norm(hidden, layer.weight, layer.variance_epsilon, 0.0, casting, in_place=False)


def _swiglu(layer: Any, hidden: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_swiglu

    return layer.down_proj(liger_swiglu(layer.gate_proj(hidden), layer.up_proj(hidden)))


def _rope(plain: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """Uses Liger if the angles are marked as a patched network's. All models of an architecture share this call."""
    if not hasattr(cos, _FUSED):
        return plain(query, key, cos, sin)
    from liger_kernel.transformers.functional import liger_rope

    return liger_rope(query, key, cos, sin)
