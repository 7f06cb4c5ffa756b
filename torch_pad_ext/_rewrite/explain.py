"""Tells how a layer would run."""

from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from .._functional.conv_arguments import is_batched
from .._modules import pad
from .._modules.conv import _Conv
from .._modules.conv_transpose import _ConvTranspose
from .._modules.frozen_layers import Frozen
from .._ops import packed, select, watching
from .._ops.torch_private import PLAIN_TYPES, is_real
from .._spec.operands import arguments_for


class _Fields(NamedTuple):
    algorithm: str
    instruction_set: str
    scratch_bytes: int | None


class Explanation(_Fields):
    """It unpacks and compares as its three fields. `chosen_by` is one of `select.BASES`."""

    chosen_by = "rule"

    def by(self, basis: str) -> "Explanation":
        explained = Explanation(*self)
        explained.chosen_by = basis
        return explained

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, chosen_by={self.chosen_by!r})"


vars(packed)["Explanation"] = Explanation  # Pickles of earlier releases look it up there.

_PADS = tuple(
    value
    for value in vars(pad).values()
    if isinstance(value, type) and issubclass(value, nn.Module)
)
_STOCK = Explanation("aten", "aten", None)
_CUDA = Explanation("cuda", "cuda", None)


def explain(layer: nn.Module, input: Tensor) -> Explanation:
    """The `algorithm`, `instruction_set` and `scratch_bytes` of `layer(input)`, without running it.

    `layer` is one of our pads or convolutions. "aten" means that PyTorch's own operators do the
    work. The scratch is for all threads together, and None off the CPU kernels. `chosen_by` is
    "estimate", "timing", or "rule" where there was nothing to compare.
    """
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
    if isinstance(layer, _Conv | _ConvTranspose):
        return _explain_convolution(layer, input)
    if not isinstance(layer, _PADS):
        raise TypeError(
            "layer must be one of our pads or convolutions, got "
            f"{type(layer).__module__}.{type(layer).__name__}; `convert` makes stock layers ours"
        )
    if type(input) not in PLAIN_TYPES or input.is_meta:
        return _STOCK
    # A layer that has a stock namesake may give the layout of stock's.
    keeps_layout = not isinstance(layer, pad._Reflection | pad._Replication | pad._Circular)
    widths, modes = cast(Any, layer)._operator_lists(input)
    if not select.runs_our_pad(input, widths, modes, keeps_layout):
        return _STOCK
    if input.is_cpu:
        return Explanation("copy", select.instruction_set(), 0)
    return _on_cuda(select.pad_choice(input, widths, modes)) if is_real(input) else _CUDA


def _on_cuda(found: select.Choice) -> Explanation:
    return (_STOCK if found.name == _STOCK.algorithm else _CUDA).by(found.chosen_by)


def _explain_convolution(layer: Any, input: Tensor) -> Explanation:
    weight = layer.weight
    input = input if is_batched(input, weight) else input.unsqueeze(0)
    if isinstance(layer, _ConvTranspose):
        geometry: Any = layer._geometry(weight, layer.output_padding)
    else:
        geometry = layer._geometry(weight)
        if not layer._has_mode("zeros") and layer._pads_apart():
            input = layer._padded(input)
    if input.is_complex():  # It runs as four real products.
        input, weight = input.real, weight.real
    if input.is_meta or not select.runs_our_kernels(input, weight, None, geometry):
        return _STOCK
    if input.is_cuda:
        if not (is_real(input) and is_real(weight)):
            return _CUDA
        bias = layer.bias.real if layer.bias is not None else None
        return _on_cuda(select.cuda_choice(input, weight, bias, geometry))
    if isinstance(layer, Frozen) and packed.takes(input, weight, None):
        watching.watch(weight)
    elif is_real(input) and is_real(weight):
        whole = select.stock_call(input, weight, *arguments_for(input, weight, geometry))
        if whole is not None:
            return _STOCK.by(whole.chosen_by)
    found = select.choice(input, weight, geometry)
    ours = Explanation(found.name, select.instruction_set(), found.scratch_bytes)
    return (_STOCK if found.name == _STOCK.algorithm else ours).by(found.chosen_by)
