"""Forces the CPU kernels' algorithm, and tells which ones ran."""

import contextlib

import families
import torch

from torch_pad_ext._ops.programs import Op, Step, encode, run_program
from torch_pad_ext._ops.select import ALGORITHMS, INSTRUCTION_SETS
from torch_pad_ext._ops.settings import OURS, force
from torch_pad_ext._spec.geometry import Geometry
from torch_pad_ext._spec.layout import is_channels_last

OPS, PRIVATE = torch.ops.torch_pad_ext, torch.ops._torch_pad_ext
AVAILABLE = INSTRUCTION_SETS[: PRIVATE.force_instruction_set(-1) + 1]
# Each row of csrc/cpu/simd/toom_cook.h, on one axis and then on two.
FORMS = range(PRIVATE.force_scheme(-1))
# The polyphase algorithms' form that stages a dilated layer's source in pieces.
PIECES = 2


@contextlib.contextmanager
def forced(algorithm=None, instruction_set=None, threads=None, form=-1):
    before = torch.get_num_threads()
    PRIVATE.force_instruction_set(
        INSTRUCTION_SETS.index(instruction_set) if instruction_set else -1
    )
    PRIVATE.force_scheme(form)
    torch.set_num_threads(threads or before)
    try:
        with force(algorithm or OURS):
            yield
    finally:
        PRIVATE.force_instruction_set(-1)
        PRIVATE.force_scheme(-1)
        torch.set_num_threads(before)


@contextlib.contextmanager
def bands(rows):
    """Has programs make every chain that they can, in bands of so many rows. 0 makes none."""
    PRIVATE.force_bands(rows)
    try:
        yield
    finally:
        PRIVATE.force_bands(-1)


@contextlib.contextmanager
def packed(weight):
    """Has the fused operators pack `weight`, which must not be written meanwhile."""
    key = PRIVATE.watch(weight)
    try:
        yield
    finally:
        PRIVATE.forget(key)


def fused_layer(x, w, bias, transposed, geometry, epilogue, input_slope=1.0):
    """A program of one layer. `geometry` is an operator's arguments from `output_size` on."""
    sizes, stride, before, dilation, groups, modes = geometry
    after = []
    for axis, outputs in enumerate(sizes):
        reach, size = (w.shape[axis + 2] - 1) * dilation[axis] + 1, x.shape[axis + 2]
        coarse, fine = (size, outputs) if transposed else (outputs, size)
        after.append((coarse - 1) * stride[axis] + reach - fine - before[axis])
    layer = w, bias, w.shape[2:], Geometry(stride, before, after, dilation, groups, modes)
    is_last = is_channels_last(x) or is_channels_last(w)
    step = Step(Op.CONV, x, epilogue, None, *layer, transposed, input_slope, is_last, True)
    return run_program(*encode([step]))[0]


def traced(function, *arguments):
    """The result of a call, and the names of the algorithms that it ran."""
    PRIVATE.algorithms_run()
    result = function(*arguments)
    bits = PRIVATE.algorithms_run()
    return result, {name for index, name in enumerate(ALGORITHMS) if bits >> index & 1}


def run_by(algorithm, calls):
    """The results, as tuples, of those of `families.calls` that `algorithm` alone computed."""
    found = {}
    for name, arguments in calls.items():
        result, ran = traced(getattr(OPS, name), *arguments)
        if algorithm is None or ran == {algorithm}:
            found[name] = result if isinstance(result, tuple) else (result,)
    return found


def operators_of(algorithm):
    """The operators that an algorithm serves."""
    if algorithm == "matrix_vector":
        return {"conv", "padded_conv"}
    lacks_weight = algorithm in ("depthwise_rows", "pointwise", "pixel_gemm")
    return {name for name in families.NAMES if not (lacks_weight and name.endswith("weight"))}
