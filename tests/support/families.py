"""A case of `cases.py` as calls of both families of convolution operators."""

import cases
import torch

PADDED = "padded_conv", "padded_conv_input", "padded_conv_weight"
NAMES = ("conv_transpose", "conv", "conv_weight", *PADDED)


def calls(case, dtype=torch.float32, device="cpu"):
    """The arguments of each operator, by its name. The padded family runs from y to x."""
    x, w, _, y = case.tensors(dtype, device)
    bias = cases.random_tensor(w.shape[:1], case.seed + 4, dtype, device, case.layouts[1])
    return case.calls(dtype, device) | {
        "padded_conv": (y, w, bias if case.bias else None, case.size, *case.geometry),
        "padded_conv_input": (x, w, case.output_size, *case.geometry),
        "padded_conv_weight": (y, x, case.bias, case.kernel, *case.geometry),
    }
