"""Runs Liger's real kernels in Triton's interpreter. That must be chosen before a process imports Triton."""

import os
from unittest.mock import patch


def use_interpreter():
    """The interpreter would pass a kernel Python's floats, where the compiler passes Triton's own scalars."""
    os.environ["TRITON_INTERPRET"] = "1"
    import numpy
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(argument):
        if isinstance(argument, float):
            return tl.tensor(interpreter.TensorHandle(numpy.array([argument], numpy.float32), tl.float32), tl.float32)
        return plain(argument)

    plain, interpreter._implicit_cvt = interpreter._implicit_cvt, convert
    from liger_kernel.ops import rms_norm

    rms_norm.rsqrt = lambda values: tl.math.rsqrt(values)  # The interpreter has no libdevice.


def fused_kernels_for(architecture, folder, *, is_wrong=False):
    import torch
    from architectures import save_tiny_model
    from transformers import AutoConfig

    from repairgym.actors.learner.config import LearnerConfig
    from repairgym.actors.learner.modeling import fused
    from repairgym.actors.learner.modeling.kernels import choose_kernels

    config, right = AutoConfig.from_pretrained(save_tiny_model(architecture, folder)).get_text_config(), fused._swiglu
    with patch.object(fused, "_swiglu", lambda layer, hidden: right(layer, -hidden if is_wrong else hidden)):
        return choose_kernels(LearnerConfig(flash_attention=False), config, torch.device("cpu"), torch.float32)
