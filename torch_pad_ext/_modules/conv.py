"""The plain convolution layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._functional import subclasses
from .._functional.arguments import Ints, Modes, is_sequence, padding_modes, per_axis
from .._functional.conv import conv, flat_widths, named_widths, resolve_layer
from .._functional.conv_arguments import (
    Padding,
    is_batched,
    kernel_rank,
    literal,
    padding_pairs,
    stream_frames,
    with_any_batch,
)
from .._functional.pad import pad
from .._ops import eager, route, shortcuts
from .._ops.shortcuts import Made
from .._ops.torch_private import COMPLETE, StockConv, is_differentiating
from .._spec.geometry import PaddedGeometry
from .layout import is_always_contiguous, like_stock_conv
from .patches import is_being_quantized, is_patched, name_namesakes


def _has_pairs(padding: Any) -> bool:
    return is_sequence(padding) and any(map(is_sequence, padding))


def _safe_to_overwrite(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry
) -> Tensor:
    """`input`, or a copy of it if the weight's gradient will read it.

    A layer with a padding mode lets its caller write to the input before the backward pass, as
    `h += layer(h)` does.
    """
    if not torch.is_grad_enabled():
        return input
    if not torch.jit.is_scripting():
        if not is_differentiating((weight,)):
            return input
        if route.pads_a_copy(input, weight, bias, geometry):
            return input
        return route.opaque_copy(input) if torch.compiler.is_compiling() else input.clone()
    return input.clone() if weight.requires_grad else input


class _WidthsOfPadding:
    """A layer's `_reversed_padding_repeated_twice`, where the layer itself holds none."""

    def __get__(self, layer: Any, _: type) -> Any:
        if layer is None:
            return self
        if isinstance(layer.padding, str):
            steps = list(layer.stride), list(layer.dilation)
            return flat_widths(*named_widths(layer.padding, list(layer.kernel_size), *steps))
        return flat_widths(*padding_pairs(layer.padding, len(layer.kernel_size)))


def _make_shortcut(input: Tensor, weight: Tensor, bias: Tensor | None, *attributes: Any) -> Made:
    """That of a layer with these `_call_attributes`."""
    *_, mode, widths = attributes
    if widths is not None and (len(widths) != 2 * (weight.dim() - 2) or min(widths) < 0):
        return None
    geometry = resolve_layer(weight, *attributes)
    found = eager.convolution(input, weight, bias, geometry, is_layer=True)
    if found is None:
        return None
    if found.is_by_shape and (mode == "zeros" or any(geometry.modes)):
        return found.shortcut
    convolve = found.run
    copies = mode != "zeros" and is_differentiating((weight,))
    copies = copies and not (found.in_stock and any(geometry.modes))
    has_stock_layout = found.in_stock and not (input.is_cpu and any(geometry.modes))
    lays_out = not (has_stock_layout or is_always_contiguous(input, weight))
    if not (copies or lays_out):
        return convolve
    if lays_out and input.dim() != weight.dim():
        return None

    def run(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = convolve(input.clone() if copies else input, weight, bias)
        if not lays_out or output.is_contiguous():
            return output
        return like_stock_conv(output, input, weight, geometry, mode == "circular")

    return run


class _Conv(StockConv):
    """It holds no state that stock lacks: `convert` only changes the class.

    As in stock, a layer whose `padding_mode` is "zeros" reads `padding` at each call, and any other
    reads `_reversed_padding_repeated_twice`.
    """

    padding: Any
    padding_mode: Any
    _namesake = ""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Modes = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        paired = _has_pairs(padding)
        even = 0 if paired or isinstance(padding, str) else padding
        arguments = in_channels, out_channels, kernel_size, stride, even, dilation, groups, bias
        self._construct(*arguments, device=device, dtype=dtype)
        rank = len(self.kernel_size)
        padding_modes(padding_mode, rank)
        self.padding_mode = padding_mode if isinstance(padding_mode, str) else tuple(padding_mode)
        if isinstance(padding, str):
            steps = per_axis("stride", self.stride, rank), per_axis("dilation", self.dilation, rank)
            before, after = named_widths(padding, list(self.kernel_size), *steps)
            self.padding = padding
        elif paired:
            before, after = padding_pairs(padding, rank)
            self.padding = (
                tuple(before) if before == after else tuple(zip(before, after, strict=True))
            )
        else:
            return
        self._reversed_padding_repeated_twice = flat_widths(before, after)

    def _construct(self, *arguments: Any, **placement: Any) -> None:
        """Runs the constructor of the stock namesake."""
        super().__init__(*arguments, **placement)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():
            if is_patched(self._namesake) and self._stock_can_express():
                stocks = getattr(getattr(nn, self._namesake), "_conv_forward", None)
                if stocks is not None:  # A later torch may lack it.
                    return stocks(self, input, weight, bias)
            output = self._shortcut(input, weight, bias)
            if output is not None:
                return output
            if is_being_quantized(input) and self._namesake and self._stock_can_express():
                return getattr(nn, self._namesake)._conv_forward(self, input, weight, bias)
            if isinstance(input, Proxy) or isinstance(weight, Proxy):
                return self._fx_nodes(input, weight, bias)
            if subclasses.are_among(input, weight, bias):
                operands = input, weight, bias
                return subclasses.beneath(
                    self._with_any_batch, operands, weight, self._in_stocks_place
                )
        return self._with_any_batch(input, weight, bias)

    def _in_stocks_place(self, input: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        """Takes the arguments of stock's function."""
        geometry = resolve_layer(weight, *rest, "zeros")
        return with_any_batch(input, weight, bias, self._convolve, geometry)

    def _with_any_batch(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_batched(input, weight):
            return self._batched(input, weight, bias)
        return self._batched(input.unsqueeze(0), weight, bias).squeeze(0)

    def _shortcut(self, input: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """The result of a call that has a remembered shortcut."""
        shortcut = shortcuts.find(_make_shortcut, self._call_attributes(), input, weight, bias)
        return None if shortcut is None else shortcut(input, weight, bias)

    def _call_attributes(self) -> tuple[Any, ...]:
        """All that a call reads, in the order of `resolve_layer`."""
        mode = self.padding_mode
        widths = None if mode == "zeros" else (*self._reversed_padding_repeated_twice,)
        return self.stride, self.padding, self.dilation, self.groups, mode, widths

    def _batched(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = self._geometry(weight)
        if not self._has_mode("zeros"):
            if self._pads_apart():
                input = self._padded(input)
            else:
                input = _safe_to_overwrite(input, weight, bias, geometry)
        return self._laid_out(
            self._convolve(input, weight, bias, geometry), input, weight, geometry
        )

    def _laid_out(
        self, output: Tensor, input: Tensor, weight: Tensor, geometry: PaddedGeometry
    ) -> Tensor:
        if output.dim() == 3 or output.is_contiguous():
            return output
        return like_stock_conv(output, input, weight, geometry, self._has_mode("circular"))

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry
    ) -> Tensor:
        """Where `forward` and `step` end, with a batched input."""
        return route.conv(input, weight, bias, geometry)

    def _geometry(self, weight: Tensor) -> PaddedGeometry:
        stride, dilation, groups = self.stride, self.dilation, self.groups
        padding, mode = self.padding, self.padding_mode
        if not torch.jit.is_scripting():
            if mode == "zeros":
                return resolve_layer(weight, stride, padding, dilation, groups, mode)
            return resolve_layer(
                weight, stride, padding, dilation, groups, mode, (*self._widths(),)
            )
        # A scripted function cannot take apart a tuple whose length it does not know.
        listed = list(padding) if isinstance(padding, tuple) else padding
        modes = list(mode) if isinstance(mode, tuple) else mode
        widths = None if self._has_mode("zeros") else self._widths()
        return resolve_layer(weight, stride, listed, dilation, groups, modes, widths)

    def _has_mode(self, mode: str) -> bool:
        return self.padding_mode == mode if isinstance(self.padding_mode, str) else False

    def _pads_apart(self) -> bool:
        """Whether the widths crop, or are for other axes, which only a pad of its own can do."""
        widths = self._reversed_padding_repeated_twice
        return len(widths) != 2 * len(self.kernel_size) or min(widths) < 0

    def _widths(self) -> list[int]:
        """What a layer with a padding mode leaves to the convolution."""
        if self._pads_apart():
            return [0] * (2 * len(self.kernel_size))
        return list(self._reversed_padding_repeated_twice)

    def _padded(self, input: Tensor) -> Tensor:
        widths = self._reversed_padding_repeated_twice
        if not torch.jit.is_scripting():
            widths = literal(widths)
        if isinstance(self.padding_mode, str):
            return pad(input, widths, self.padding_mode)
        else:
            modes = list(self.padding_mode)[::-1]
            return pad(input, widths, ["constant" if mode == "zeros" else mode for mode in modes])

    def _fx_nodes(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A graph serves training too, so a layer with a padding mode always copies its input."""
        attributes = self.stride, self.padding, self.dilation, self.groups
        (stride, padding, dilation, groups), mode = literal(attributes), "zeros"
        if not self._has_mode("zeros"):
            shaped = torch.empty((0, 0, *self.kernel_size), device="meta")
            if self._geometry(shaped).name == "same":  # Its widths may depend on the input's size.
                input, mode = input.clone(), self.padding_mode
            else:
                input, padding = self._padded(input), 0
        if self._has_mode("circular"):
            input = input.contiguous()
        output = conv(input, weight, bias, stride, padding, dilation, groups, padding_mode=mode)
        return output.contiguous() if len(self.kernel_size) == 3 else output

    def _stock_can_express(self) -> bool:
        if self.padding_mode not in ("zeros", "reflect", "replicate", "circular"):
            return False
        if self.padding == "same":
            return max(per_axis("stride", self.stride, len(self.kernel_size))) == 1
        return self.padding != "causal" and not _has_pairs(self.padding)


class Conv1d(_Conv, nn.Conv1d):
    """`nn.Conv1d`, with the `padding` and `padding_mode` of `conv`.

    A layer with `padding="causal"` can also take its input in chunks:

        state = layer.initial_state(batch)
        for chunk in chunks:
            output, state = layer.step(chunk, state)
    """

    def initial_state(self, batch: int) -> Tensor:
        """The state before the first chunk: zeros of shape `(batch, in_channels, frames)`.

        Zeroing a row of a later state starts that row's stream again.
        """
        weight = self.weight
        return weight.new_zeros((batch, self.in_channels, self._streaming(weight).before[0]))

    def step(self, chunk: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One output for each `stride` frames of `chunk`, and the next state."""
        weight = self.weight
        stride, before, after, dilation, groups, modes, name = self._streaming(weight)
        frames, past = stream_frames(chunk, state, before[0])
        if not torch.jit.is_tracing() and chunk.shape[2] % stride[0] != 0:
            raise RuntimeError(
                f"chunk must hold a multiple of stride {stride[0]} frames, "
                f"got shape {list(chunk.shape)}"
            )
        geometry = PaddedGeometry(stride, [0], after, dilation, groups, modes, name)
        return self._convolve(frames, weight, self.bias, geometry), past

    def _streaming(self, weight: Tensor) -> PaddedGeometry:
        """The geometry of one pass, whose pad a stream's state stands in for."""
        geometry = self._geometry(weight)
        if geometry.name != "causal":
            raise RuntimeError(f"streaming needs padding='causal', got {self.padding}")
        if geometry.modes[0] != 0:
            raise RuntimeError(f"streaming needs padding_mode='zeros', got {self.padding_mode}")
        return geometry


class Conv2d(_Conv, nn.Conv2d):
    """`nn.Conv2d`, with the `padding` and `padding_mode` of `conv`."""


class Conv3d(_Conv, nn.Conv3d):
    """`nn.Conv3d`, with the `padding` and `padding_mode` of `conv`."""


class ConvNd(_Conv):
    """A convolution with one spatial axis for each item of `kernel_size`."""

    def _construct(self, *arguments: Any, **placement: Any) -> None:
        inputs, outputs, kernel_size, stride, padding, dilation, groups, bias = arguments
        rank = kernel_rank(kernel_size)
        lists = (
            per_axis("kernel_size", kernel_size, rank),
            per_axis("stride", stride, rank),
            padding_pairs(padding, rank)[0],
            per_axis("dilation", dilation, rank),
        )
        rest = False, (0,) * rank, groups, bias, "zeros"
        super()._construct(inputs, outputs, *map(tuple, lists), *rest, **placement)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


name_namesakes(globals())
if not COMPLETE:  # Stock's layers may no longer call the first, or set the second.
    _Conv.forward = ConvNd.forward
    _Conv._reversed_padding_repeated_twice = _WidthsOfPadding()  # type: ignore[assignment]
