"""Asks the selector, in csrc/select, about a call. Nothing here weighs one way against another."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._reference.stock_pad import has_gradient, usable_call
from .._spec import checks
from .._spec.geometry import Geometry, PaddedGeometry
from .._spec.operands import arguments_for
from . import cuda, settings
from .rules.autocast import is_lowered
from .settings import STOCK
from .torch_private import PLAIN_TYPES, is_real, is_recording, without_modes

_ops = torch.ops._torch_pad_ext

ALGORITHMS = tuple(bytes(_ops.algorithm_names()).decode().split())
# In the order of csrc/cpu/runtime/instruction_set.h, and of `Basis` in csrc/select/select.h.
INSTRUCTION_SETS = "baseline", "avx2", "avx512"
BASES = "rule", "estimate", "timing", "force"


class Choice(NamedTuple):
    """What makes one pass: an algorithm of ours, or `STOCK`."""

    name: str
    chosen_by: str = "rule"
    reason: str = ""  # The rule that leaves a call to stock under `enable`.
    scratch_bytes: int = 0
    seconds: float = 0.0  # Estimated.

    @classmethod
    def read(cls, answer: list[int]) -> "Choice":
        """From the numbers of csrc/bindings/device/answer.h."""
        basis, scratch, nanoseconds, *text = answer
        name, _, reason = bytes(text).decode().partition(": ")
        return cls(name, BASES[basis], reason, scratch, nanoseconds * 1e-9)

    def __str__(self) -> str:
        if self.name != STOCK:
            return self.name
        return f"{STOCK}: {self.reason or 'stock is faster'}"


class StockCall(NamedTuple):
    """A layer as a pad, if it has any `widths`, and stock's own function with its autograd."""

    chosen_by: str
    padding: list[int]
    output_padding: list[int]
    widths: list[int]


def instruction_set() -> str:
    """The one that the CPU kernels use."""
    return INSTRUCTION_SETS[_ops.instruction_set()]


def choice(input: Tensor, weight: Tensor, geometry: Geometry | PaddedGeometry) -> Choice:
    """For the forward pass of our operator on CPU tensors."""
    transposed, arguments = arguments_for(input, weight, geometry)
    with without_modes():
        answer = _ops.explain(_as_cast(input), _as_cast(weight), transposed, *arguments)
    return Choice.read(answer)


def cuda_choice(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry | PaddedGeometry
) -> Choice:
    """For the forward pass of our operator on CUDA tensors."""
    transposed, arguments = arguments_for(input, weight, geometry)
    with without_modes():
        tensors = _as_cast(input), _as_cast(weight), None if bias is None else _as_cast(bias)
        return Choice.read(_ops.cuda_explain(*tensors, transposed, *arguments))


def pad_choice(input: Tensor, widths: list[int], modes: list[int]) -> Choice:
    """For our operator, which compares with stock only on CUDA and under `tune()`."""
    if input.is_cuda and settings.TUNES.value and len({*modes}) == 1:
        with without_modes():
            answer = _ops.explain_stock_pad(None, input.detach(), widths, len(modes), modes[0])
        if not (found := Choice.read(answer)).reason:
            return found
    return Choice("copy")


def stock_call(input: Tensor, weight: Tensor, transposed: bool, arguments: Any) -> StockCall | None:
    """For a call of our operator with these `arguments`, if it goes to stock whole."""
    # Stock saves both factors even if only one has a gradient, and then forbids writes to either.
    trains = has_gradient(input)
    if not input.is_cpu or trains != has_gradient(weight):
        return None
    with without_modes():
        answer = _ops.stock_call(_as_cast(input), _as_cast(weight), trains, transposed, *arguments)
    if not answer:
        return None
    (basis, *lists), rank = answer, weight.dim() - 2
    return StockCall(BASES[basis], lists[:rank], lists[rank : 2 * rank], lists[2 * rank :])


def _as_cast(tensor: Tensor) -> Tensor:
    """Stands for what autocast makes of it. The selector reads no values, so it touches no page."""
    device_type = tensor.device.type
    if torch.is_autocast_enabled(device_type) and is_lowered(tensor):
        return torch.empty_like(tensor, dtype=torch.get_autocast_dtype(device_type))
    return tensor.detach()


def keeps_to_our_operator(input: Tensor) -> bool:
    """Whether the device alone decides for our operator, in all but a remembered eager call."""
    return input.is_cpu or input.is_meta or (settings.forces_ours() and cuda.has_kernels(input))


def runs_our_pad(
    input: Tensor,
    widths: list[int],
    modes: list[int],
    keeps_layout: bool = True,
    may_save: bool = False,
) -> bool:
    """For a plain tensor, while no graph is being recorded. See csrc/cpu/pad/stock.h."""
    if not input.is_cpu:
        if cuda.has_kernels(input):
            return cuda.takes_pad(input, widths, modes, keeps_layout)
        return input.is_meta
    may_lose = has_gradient(input) or any(modes)
    if not (may_lose and is_real(input) and input.dtype in checks.KERNEL_DTYPES):
        return True
    stocks, mode = usable_call(input, widths, modes)
    # Autocast would make the result of stock's mirroring pads float32.
    mirrors = mode in ("reflect", "replicate") and not torch.is_autocast_enabled("cpu")
    if not (mirrors or mode == "constant"):
        return True
    with without_modes():
        return not _ops.stock_pads(input.detach(), stocks, mirrors, has_gradient(input), may_save)


def runs_our_kernels(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry | PaddedGeometry
) -> bool:
    """Whether our operator can make this convolution, and off the CPU whether it should."""
    return (
        type(input) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and (bias is None or type(bias) in PLAIN_TYPES)
        and not is_recording()
        and input.dtype in checks.KERNEL_DTYPES
        and not input.is_mkldnn
        and (
            input.is_cpu
            or input.is_meta
            or (cuda.has_kernels(input) and cuda.takes_convolution(input, weight, geometry))
        )
    )
