"""What the tests of the CUDA kernels share. They run on a GPU, or on the host stand-in."""

import contextlib
import ctypes

import cuda_stand_in
import families
import oracle
import pytest
import torch
from cases import CONSTANT, ConvCase

from torch_pad_ext._ops.settings import force

needs_kernels = pytest.mark.skipif(
    not (cuda_stand_in.LIBRARY or torch.cuda.is_available()),
    reason="needs a GPU; test_cuda_host.py runs these on the host",
)
needs_stand_in = pytest.mark.skipif(
    not cuda_stand_in.LIBRARY, reason="test_cuda_host.py runs these on the host"
)

DEVICE = "cpu" if cuda_stand_in.LIBRARY else "cuda"
GEMMS = "gemm_128x128", "gemm_64x256", "gemm_128x64", "gemm_64x128", "gemm_32x256"
PADS, CONVOLUTIONS = ("rows", "rows64", "general"), (*GEMMS, "depthwise", "general")
NARROW = torch.float32, torch.bfloat16, torch.float16
ops, private = torch.ops.torch_pad_ext, torch.ops._torch_pad_ext


@contextlib.contextmanager
def watching():
    """Yields a set that ends up holding the algorithms that ran."""
    ran = set()
    private.cuda_algorithms_run()
    try:
        yield ran
    finally:
        ran.update(bytes(private.cuda_algorithms_run()).decode().split())


@contextlib.contextmanager
def forced(algorithm, allow_tf32=True):
    """`watching`, with this algorithm wherever it applies."""
    if algorithm in GEMMS and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs the tensor cores of sm_80")
    flags = torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32)
    with force(algorithm), flags, watching() as ran:
        yield ran


class Pretence(ctypes.Structure):
    """The GPU that the stand-in pretends to be. host/runtime.cpp explains the fields."""

    _fields_ = [
        *[(name, ctypes.c_int) for name in ("status", "ptx_version", "capturing", "idles")],
        *[(name, ctypes.c_int) for name in ("launches", "waits", "probes")],
        *[(f"{name}_milliseconds", ctypes.c_double) for name in ("stock", "pad", "our")],
    ]


@contextlib.contextmanager
def pretending():
    """Yields the stand-in's `Pretence`. Nothing that was found out under it is remembered."""
    pretence = Pretence.in_dll(ctypes.CDLL(cuda_stand_in.LIBRARY), "pretence")
    before = bytes(pretence)
    pretence.launches = pretence.waits = pretence.probes = 0
    private.cuda_forget()
    try:
        yield pretence
    finally:
        ctypes.memmove(ctypes.byref(pretence), before, len(before))
        private.cuda_forget()


def assert_matches(actual, expected, context=""):
    """Holds an operator's result, which is a tensor or a pair of them, to the oracle's."""
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    try:
        for tensor, array in pairs:
            oracle.assert_close(tensor, array)
    except AssertionError as error:
        raise AssertionError(f"{context}{error}") from None


def shifted(tensor, elements):
    """The same values and strides, that many elements off the allocator's alignment."""
    room = tensor.new_empty(elements + tensor.numel())
    return room.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


def in_tf32(tensor):
    """Cuts float32 values to TF32 in place, so that the tensor cores' products are exact."""
    if tensor.dtype == torch.float32:
        tensor.new_empty(0, dtype=torch.int32).set_(tensor.untyped_storage()).bitwise_and_(-(2**13))
    return tensor


def calls_of(case, dtype=torch.float32, device=DEVICE):
    """The arguments of each of the six operators, by its name."""
    calls = families.calls(case, dtype, device)
    return {name: (in_tf32(a), in_tf32(b), *rest) for name, (a, b, *rest) in calls.items()}


def layer(shape, out_channels, kernel, stride, padding=0, groups=1, mode=CONSTANT, dilation=1):
    """The case of a layer with the same geometry on each axis. `out_channels` are one group's."""
    batch, channels, *size = shape
    outputs = tuple((n - 1) * stride + (kernel - 1) * dilation + 1 - 2 * padding for n in size)
    axes = [(value,) * len(size) for value in (kernel, stride, padding, dilation, mode)]
    return ConvCase(
        batch, groups, channels // groups, out_channels, tuple(size), axes[0], outputs, *axes[1:]
    )
