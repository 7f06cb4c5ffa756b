"""Makes the shortcuts of eager calls: each a checked call of our operator, or of stock's."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._reference import stock, stock_pad
from .._reference.pad import scalar
from .._spec import checks
from .._spec.geometry import (
    Geometry,
    PaddedGeometry,
    output_size,
    padded_output_size,
)
from .._spec.layout import memory_format
from .._spec.operands import arguments_for
from . import cuda, select, torch_private
from .rules.autocast import lowered
from .rules.autograd import ConvTranspose, Pad, PaddedConv, call, call_eager
from .shortcuts import ByShape, Shortcut

AnyGeometry = Geometry | PaddedGeometry

MODEST_WIDTH = 2**16


def _in_operator(function: Any, attributes: tuple[Any, ...], *tensors: Any) -> Shortcut:
    """`tensors` stand for those of the calls to come."""
    if not all(map(torch_private.is_real, tensors)):
        return lambda *tensors: call(function, tensors, attributes)
    has_function_mode = torch_private.has_function_mode

    def run(*tensors: Any) -> Tensor:
        if has_function_mode():
            return function.op(*tensors, *attributes)
        return call_eager(function, tensors, attributes)

    return run


def _allocated(name: str, tensor: Any) -> Any:
    """Stock's CPU kernels crash on a bias, pad or copy whose storage FSDP has freed."""
    if tensor is not None and tensor.untyped_storage().nbytes() == 0:
        raise RuntimeError(f"{name} of shape {list(tensor.shape)} has a storage of 0 bytes")
    return tensor


def pad(
    input: Tensor,
    widths: list[int],
    modes: list[int],
    fill: Any = (),
    keeps_layout: bool = True,
    may_save: bool = False,
) -> Shortcut:
    """Without `keeps_layout`, the result may have stock's layout. `select` passes `may_save` on."""
    widths, modes = list(widths), list(modes)
    checks.pad_lists(input.dim(), widths, modes)
    if select.runs_our_pad(input, widths, modes, keeps_layout, may_save):
        return _in_operator(Pad, (widths, modes, *fill), input)
    stocks, mode = stock_pad.usable_call(input, widths, modes)
    # A call with a new shape pays for this shortcut, so what stock checks as well is left to it.
    if mode and min(widths, default=0) >= 0 and max(widths, default=0) < MODEST_WIDTH:
        checks.fill(input, *fill)
    else:
        checks.pad(input, widths, modes, *fill)
    value = scalar(input, *fill)
    if not mode:
        return lambda input: stock_pad.padded(input, widths, modes, value)
    if mode == "constant" and input.is_cpu:
        return lambda input: torch.constant_pad_nd(_allocated("input", input), stocks, value)
    if mode == "constant":
        return lambda input: torch.constant_pad_nd(input, stocks, value)
    if mode == "circular":
        return lambda input: F.pad(input, stocks, mode)
    return _mirrored(input, stocks, mode)


def _mirrored(input: Tensor, widths: list[int], mode: str) -> Shortcut:
    """Stock's reflection or replication, which like our pad does not keep its input.

    Stock saves the input for its shape alone, and then forbids `h += layer(h)`. It gets one
    repeated element instead.
    """
    shape, native = input.shape, torch_private.native_functional.pad

    @torch.inference_mode(False)
    def stand_in(placement: tuple[torch.device, torch.dtype]) -> Tensor:
        return torch.empty_strided(shape, [0] * len(shape), device=placement[0], dtype=placement[1])

    kept: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def cached(placement: tuple[torch.device, torch.dtype]) -> Tensor:
        tensor = kept.get(placement)
        if tensor is None:
            tensor = stand_in(placement)
            if torch_private.is_plain_eager((tensor,)):  # Later calls must not get a fake one.
                kept[placement] = tensor
        return tensor

    pack = attrgetter("device", "dtype")
    push, pop = torch_private.push_saved_tensor_hooks, torch_private.pop_saved_tensor_hooks

    def run(input: Tensor) -> Tensor:
        if not input.requires_grad:
            return native(input, widths, mode)
        try:
            # A fake tensor belongs to one mode, and cannot be kept.
            push(pack, stand_in if type(input) is torch_private.FakeTensor else cached)
        except RuntimeError:  # The caller has disabled such hooks.
            return native(_allocated("input", input).clone(), widths, mode)
        try:
            return native(input, widths, mode)
        finally:
            pop()

    return run


class Convolution(NamedTuple):
    run: Shortcut
    in_stock: bool
    is_by_shape: bool = False

    @property
    def shortcut(self) -> Shortcut | ByShape:
        return ByShape(self.run) if self.is_by_shape else self.run


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: AnyGeometry,
    is_layer: bool = False,
) -> Convolution | None:
    """The input need not be batched. The result of a layer may have the layout of stock's."""
    if input.dim() not in (weight.dim(), weight.dim() - 1) or input.layout != torch.strided:
        return None
    if not (
        select.keeps_to_our_operator(input)
        or select.runs_our_kernels(input, weight, bias, geometry)
    ):
        found = _in_stock(input, weight, geometry, is_layer)
        if found is not None and cuda.has_kernels(input) and cuda.may_take(weight):
            return found._replace(is_by_shape=False)
        return found
    if input.dtype not in checks.KERNEL_DTYPES or not all(
        map(torch_private.is_real, (input, weight, bias))
    ):
        return None
    with torch_private.without_modes():
        batch = input if input.dim() == weight.dim() else input.unsqueeze(0)
        transposed, arguments = arguments_for(batch, weight, geometry)
    if whole := select.stock_call(batch, weight, transposed, arguments):
        checks.forward_shape(transposed, batch, weight, bias, *arguments)
        run = _stock_call(batch, weight, geometry, whole, is_layer)
    else:
        run = _in_operator(
            ConvTranspose if transposed else PaddedConv, arguments, input, weight, bias
        )
        if not input.is_meta and torch.is_autocast_enabled(input.device.type):
            run = partial(_autocast, run, input.device.type)
    return Convolution(run if batch is input else partial(_unbatched, run), whole is not None)


def _autocast(run: Shortcut, device_type: str, *tensors: Any) -> Tensor:
    cast = lowered(device_type, tensors)
    with torch_private.without_autocast():
        return run(*cast)


def _unbatched(run: Shortcut, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return run(input.unsqueeze(0), weight, bias).squeeze(0)


def _padded_stock(
    geometry: AnyGeometry, padding: list[int], output_padding: list[int], padded: Shortcut | None
) -> Shortcut:
    """Stock's convolution, after a pad if there is one."""
    stride, _, _, dilation, groups = geometry[:5]
    function: Callable[..., Tensor]
    lists: tuple[Any, ...]
    if isinstance(geometry, Geometry):
        function = stock.TRANSPOSED[len(stride) - 1]
        lists = stride, padding, output_padding, groups, dilation
    else:
        function, lists = stock.PLAIN[len(stride) - 1], (stride, padding, dilation, groups)
    if padded is None:
        return lambda input, weight, bias: function(input, weight, bias, *lists)
    return lambda input, weight, bias: function(padded(input), weight, bias, *lists)


def _stock_call(
    input: Tensor, weight: Tensor, geometry: AnyGeometry, whole: select.StockCall, is_layer: bool
) -> Shortcut:
    """On the CPU. A layer's result has stock's layout instead of channels-last."""
    padded, modes = None, geometry.modes[::-1]
    if whole.widths or any(modes):  # With a mode, the caller counts on a copy.
        padded = pad(input, whole.widths or [0, 0] * len(modes), modes, may_save=True)
    convolve = _padded_stock(geometry, whole.padding, whole.output_padding, padded)
    casts, format = torch.is_autocast_enabled("cpu"), memory_format(input, weight)
    lays_out = format != torch.contiguous_format and not is_layer

    def run(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A shortcut's key has neither the weight's device nor the bias. Stock takes a meta one, and
        # returns uninitialised memory.
        if not weight.is_cpu:
            checks.matches("weight", weight.to(input.dtype), input)
        if bias is not None:
            if not (bias.is_cpu and (casts or bias.dtype is input.dtype)):
                checks.matches("bias", bias.to(input.dtype) if casts else bias, input)
            _allocated("bias", bias)
            if bias.requires_grad and not input.requires_grad and torch.is_grad_enabled():
                # Stock saves both factors for the bias's gradient too, which reads neither.
                input = _allocated("input", input).clone()
                weight = _allocated("weight", weight).clone()
        output = convolve(input, weight, bias)
        return output.contiguous(memory_format=format) if lays_out else output

    return run


def _in_stock(
    input: Tensor, weight: Tensor, geometry: AnyGeometry, is_layer: bool
) -> Convolution | None:
    """Off the CPU: stock's convolution, with a pad before and a crop after it only if needed."""
    rank = weight.dim() - 2
    shapes = [0, 0, *input.shape[-rank:]], list(weight.shape)
    if isinstance(geometry, Geometry):
        sizes = output_size(*shapes, geometry)
    else:
        sizes = padded_output_size(*shapes, geometry)
    if rank > 3 or min(*sizes, *shapes[0][2:], *shapes[1]) < 1:
        return None
    modes, crop, extra = geometry.modes[::-1], list[int](), list[int]()
    if isinstance(geometry, Geometry):
        widths, extended = stock.extension(shapes[1][2:], geometry)
        padding, extra, before, after = stock.split_crops(extended, is_portable=False)
        if min(after) < 0:  # The bias would have to reach outputs that stock does not make.
            return None
        for first, last in zip(before, after, strict=True):
            crop[:0] = -first, -last
    else:
        widths, padding = stock.split_widths(*shapes, geometry)
    padded = pad(input, widths, modes, (), not is_layer) if any(modes) or any(widths) else None
    run = _padded_stock(geometry, padding, extra, padded)
    is_by_shape = padded is None or _is_always_stocks(input, widths, modes, not is_layer)
    return Convolution(partial(_cropped, run, crop) if any(crop) else run, True, is_by_shape)


def _is_always_stocks(
    input: Tensor, widths: list[int], modes: list[int], keeps_layout: bool
) -> bool:
    """Whether this pad off the CPU is stock's for any strides, with a gradient or without."""
    if torch.are_deterministic_algorithms_enabled():
        return False
    _, mode = stock_pad.usable_call(input, widths, modes)
    if mode in ("", "constant") or not cuda.has_kernels(input):
        return mode != ""
    return not (keeps_layout or cuda.takes_pad(input, widths, modes, False))


def _cropped(run: Shortcut, crop: list[int], *tensors: Any) -> Tensor:
    return torch.constant_pad_nd(run(*tensors), crop)
