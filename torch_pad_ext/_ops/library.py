"""Loads the compiled kernels, and names the operators that they define."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._reference import conv as conv_reference
from .._reference import pad as pad_reference
from .torch_private import COMPLETE, Operator

CPU_BINARY = Path(__file__).parents[1] / ("_C.pyd" if sys.platform == "win32" else "_C.abi3.so")
CUDA_BINARY = CPU_BINARY.with_name("_cuda.abi3.so")

if not CPU_BINARY.exists():
    raise ImportError(
        f"{CPU_BINARY} is missing. Install the package with `pip install .` and run Python outside "
        "the source tree, or build it in place with `pip install --editable .`."
    )
torch.ops.load_library(CPU_BINARY)

pad = torch.ops.torch_pad_ext.pad.default
pad_adjoint = torch.ops.torch_pad_ext.pad_adjoint.default
conv_transpose = torch.ops.torch_pad_ext.conv_transpose.default
conv = torch.ops.torch_pad_ext.conv.default
conv_weight = torch.ops.torch_pad_ext.conv_weight.default
padded_conv = torch.ops.torch_pad_ext.padded_conv.default
padded_conv_input = torch.ops.torch_pad_ext.padded_conv_input.default
padded_conv_weight = torch.ops.torch_pad_ext.padded_conv_weight.default


class Family(NamedTuple):
    """A convolution, and the gradients of its input and of its weight and bias."""

    forward: Operator
    input: Operator
    weight: Operator
    transposed: bool


TRANSPOSED = Family(conv_transpose, conv, conv_weight, transposed=True)
PADDED = Family(padded_conv, padded_conv_input, padded_conv_weight, transposed=False)
FAMILIES = TRANSPOSED, PADDED

REFERENCES: dict[Any, Callable[..., Any]] = {
    pad: pad_reference.pad,
    pad_adjoint: pad_reference.pad_adjoint,
    conv_transpose: conv_reference.conv_transpose,
    conv: conv_reference.conv,
    conv_weight: conv_reference.conv_weight,
    padded_conv: conv_reference.padded_conv,
    padded_conv_input: conv_reference.padded_conv_input,
    padded_conv_weight: conv_reference.padded_conv_weight,
}

registry = torch.library.Library("torch_pad_ext", "IMPL")

# Devices without a kernel of their own get the reference.
for _op, _reference in REFERENCES.items():
    registry.impl(_op, _reference, "CompositeExplicitAutograd")


def _announce_reference(reason: BaseException) -> None:
    """Makes the first call on a CUDA tensor warn that it runs the reference."""

    @functools.cache
    def warn() -> None:
        warnings.warn(
            f"torch_pad_ext could not load its CUDA kernels ({reason}), so CUDA tensors go through "
            "a slower plain-torch reference. The kernels are for Linux: install the x86-64 wheel, "
            "or put nvcc on PATH and build from source with `pip install --no-build-isolation`.",
            stacklevel=2,
        )

    def kernel(reference: Callable[..., Any], *arguments: Any) -> Any:
        warn()
        return reference(*arguments)

    for op, reference in REFERENCES.items():
        registry.impl(op, functools.partial(kernel, reference), "CUDA")


if torch.version.cuda is not None and COMPLETE:
    try:
        torch.ops.load_library(CUDA_BINARY)
    except OSError as _error:
        _announce_reference(_error.__cause__ or _error)
