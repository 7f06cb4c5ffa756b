"""The transposed convolution layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._functional import subclasses
from .._functional.arguments import Ints, Modes, is_sequence, padding_modes, per_axis
from .._functional.conv_arguments import (
    Padding,
    is_batched,
    kernel_rank,
    literal,
    padding_pairs,
    stream_frames,
    with_any_batch,
)
from .._functional.conv_transpose import (
    conv_transpose,
    missing_outputs,
    named_crops,
    output_padding_for,
    resolve_layer,
)
from .._ops import eager, route, shortcuts
from .._ops.shortcuts import Made
from .._ops.torch_private import StockConvTranspose
from .._spec.geometry import Geometry
from .layout import contiguous, is_always_contiguous, keeps_layout
from .patches import is_being_quantized, is_patched, name_namesakes


def _is_stocks(padding: Any, mode: Any) -> bool:
    pairs = is_sequence(padding) and any(is_sequence(item) for item in padding)
    return not (isinstance(padding, str) or pairs) and mode == "zeros"


def _make_shortcut(
    input: Tensor, weight: Tensor, bias: Tensor | None, size: Any, *attributes: Any
) -> Made:
    """That of a layer with these `_call_attributes`, which is asked for an output of `size`."""
    if size is not None:
        stride, padding, _, *rest = attributes
        least = resolve_layer(weight, stride, padding, 0, *rest)
        attributes = stride, padding, tuple(missing_outputs(input, weight, size, least)), *rest
    geometry = resolve_layer(weight, *attributes)
    # On the CPU, a layer that stock cannot express has the layout of a function's result.
    is_layer = not input.is_cpu or _is_stocks(attributes[1], attributes[-1])
    found = eager.convolution(input, weight, bias, geometry, is_layer)
    if found is None:
        return None
    # Only a 3-D layer may have to change its result's layout, which `_laid_out` then decides.
    is_final = found.in_stock or weight.dim() != 5 or is_always_contiguous(input, weight)
    return found.shortcut if is_final else None


class _ConvTranspose(StockConvTranspose):
    """It holds no state that stock lacks: `convert` only changes the class."""

    padding: Any
    output_padding: Any
    padding_mode: Any
    _namesake = ""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: Modes = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rank = self._spatial_rank(kernel_size)
        kernel = per_axis("kernel_size", kernel_size, rank)
        strides = per_axis("stride", stride, rank)
        extra = per_axis("output_padding", output_padding, rank)
        dilations = per_axis("dilation", dilation, rank)
        padding_modes(padding_mode, rank)
        if isinstance(padding, str):
            named_crops(padding, kernel, strides, dilations, extra)
        else:
            before, after = padding_pairs(padding, rank)
            padding = tuple(before) if before == after else tuple(zip(before, after, strict=True))
        # Stock's constructors for one rank only spread their arguments and call this one.
        StockConvTranspose.__init__(
            self,
            in_channels,
            out_channels,
            tuple(kernel),
            tuple(strides),
            (0,) * rank,
            tuple(dilations),
            True,
            tuple(extra),
            groups,
            bias,
            "zeros",
            device,
            dtype,
        )
        self.padding = padding
        self.padding_mode = padding_mode if isinstance(padding_mode, str) else tuple(padding_mode)

    def _spatial_rank(self, kernel_size: Ints) -> int:
        raise NotImplementedError

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, _ConvTranspose):  # Something kept this method across `revert`.
                return type(self).forward(self, input, output_size)
            if is_patched(self._namesake) and self._stock_can_express():
                sizes = () if output_size is None else (output_size,)
                return getattr(nn, self._namesake).forward(self, input, *sizes)
        weight, bias = self.weight, self.bias  # Read once: a parametrization runs at each read.
        if not torch.jit.is_scripting():
            result = self._shortcut(input, weight, bias, output_size)
            if result is not None:
                return result
            if is_being_quantized(input) and self._namesake and self._stock_can_express():
                return getattr(nn, self._namesake).forward(self, input, output_size)
            if isinstance(input, Proxy) or isinstance(weight, Proxy):
                return self._fx_node(input, weight, bias, output_size)
            if subclasses.are_among(input, weight, bias):
                arguments = input, weight, bias, output_size
                return subclasses.beneath(self._to_size, arguments, weight, self._in_stocks_place)
        return self._to_size(input, weight, bias, output_size)

    def _in_stocks_place(self, input: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        """Takes the arguments of stock's function."""
        geometry = resolve_layer(weight, *rest, "zeros")
        return with_any_batch(input, weight, bias, self._convolve, geometry)

    def _to_size(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None
    ) -> Tensor:
        if output_size is None:
            geometry = self._geometry(weight, self.output_padding)
        else:
            extra = missing_outputs(input, weight, output_size, self._geometry(weight, [0]))
            geometry = self._geometry(weight, extra)
        batched = is_batched(input, weight)
        batch = input if batched else input.unsqueeze(0)
        output = self._convolve(batch, weight, bias, geometry)
        output = self._laid_out(output, batch, weight, geometry)
        return output if batched else output.squeeze(0)

    def _shortcut(self, input: Any, weight: Tensor, bias: Any, size: Any) -> Tensor | None:
        """The result of a call that has a remembered shortcut."""
        listed = (*size,) if type(size) is torch.Size else size
        shortcut = shortcuts.find(
            _make_shortcut, (listed, *self._call_attributes()), input, weight, bias
        )
        return None if shortcut is None else shortcut(input, weight, bias)

    def _call_attributes(self) -> tuple[Any, ...]:
        """All that a call reads, in the order of `resolve_layer`."""
        padding, extra = self.padding, self.output_padding
        return self.stride, padding, extra, self.groups, self.dilation, self.padding_mode

    def _laid_out(
        self, output: Tensor, input: Tensor, weight: Tensor, geometry: Geometry
    ) -> Tensor:
        """`output`, made contiguous if the stock layer's would be."""
        return output

    def _stock_can_express(self) -> bool:
        return _is_stocks(self.padding, self.padding_mode)

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        """Where `forward` and `step` end, with a batched input."""
        return route.conv_transpose(input, weight, bias, geometry)

    def _geometry(self, weight: Tensor, output_padding: list[int]) -> Geometry:
        stride, dilation = self.stride, self.dilation
        padding, mode = self.padding, self.padding_mode
        if not torch.jit.is_scripting():
            extra = tuple(output_padding) if type(output_padding) is list else output_padding
            return resolve_layer(weight, stride, padding, extra, self.groups, dilation, mode)
        # A scripted function cannot take apart a tuple whose length it does not know.
        listed = list(padding) if isinstance(padding, tuple) else padding
        modes = list(mode) if isinstance(mode, tuple) else mode
        return resolve_layer(weight, stride, listed, output_padding, self.groups, dilation, modes)

    def _fx_node(
        self, input: Tensor, weight: Tensor, bias: Any, output_size: list[int] | None
    ) -> Tensor:
        attributes = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        stride, padding, extra, groups, dilation = map(literal, attributes)
        if output_size is not None:
            extra = output_padding_for(input, weight, output_size, stride, padding, dilation)
        arguments = bias, stride, padding, extra, groups, dilation
        return conv_transpose(input, weight, *arguments, padding_mode=self.padding_mode)


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d`, with the `padding` and `padding_mode` of `conv_transpose`.

    A layer with `padding="causal"` can also take its input in chunks:

        state = layer.initial_state(batch)
        for chunk in chunks:
            output, state = layer.step(chunk, state)
    """

    def _spatial_rank(self, kernel_size: Ints) -> int:
        return 1

    def _streaming(self, weight: Tensor) -> tuple[Geometry, int]:
        """The geometry of one pass, and the past input frames that can reach a new output."""
        causal = self.padding == "causal" if isinstance(self.padding, str) else False
        if not causal:
            raise RuntimeError(f"streaming needs padding='causal', got {self.padding}")
        geometry = self._geometry(weight, self.output_padding)
        return geometry, (self.kernel_size[0] - 1) * geometry.dilation[0] // geometry.stride[0]

    def initial_state(self, batch: int) -> Tensor:
        """The state before the first chunk: zeros of shape `(batch, in_channels, frames)`.

        Zeroing a row of a later state starts that row's stream again.
        """
        weight = self.weight
        return weight.new_zeros((batch, self.in_channels, self._streaming(weight)[1]))

    def step(self, chunk: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The `stride` outputs of each frame of `chunk`, and the next state."""
        weight = self.weight
        whole, context = self._streaming(weight)
        stride, _, after, dilation, groups, modes = whole
        if modes[0] != 0:
            raise RuntimeError(f"streaming needs padding_mode='zeros', got {self.padding_mode}")
        frames, past = stream_frames(chunk, state, context)
        geometry = Geometry(stride, [context * stride[0]], after, dilation, groups, modes)
        return self._convolve(frames, weight, self.bias, geometry), past


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d`, with the `padding` and `padding_mode` of `conv_transpose`."""

    def _spatial_rank(self, kernel_size: Ints) -> int:
        return 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d`, with the `padding` and `padding_mode` of `conv_transpose`."""

    def _spatial_rank(self, kernel_size: Ints) -> int:
        return 3

    def _laid_out(
        self, output: Tensor, input: Tensor, weight: Tensor, geometry: Geometry
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not self._stock_can_express() or keeps_layout(output, input, weight, geometry):
                return output
        return contiguous(output)

    def _fx_node(
        self, input: Tensor, weight: Tensor, bias: Any, output_size: list[int] | None
    ) -> Tensor:
        output = super()._fx_node(input, weight, bias, output_size)
        return contiguous(output) if self._stock_can_express() else output


class ConvTransposeNd(_ConvTranspose):
    """A transposed convolution with one spatial axis for each item of `kernel_size`."""

    def _spatial_rank(self, kernel_size: Ints) -> int:
        return kernel_rank(kernel_size)


class LazyConvTranspose1d(nn.LazyConvTranspose1d, ConvTranspose1d):  # type: ignore[misc]
    """A `ConvTranspose1d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(nn.LazyConvTranspose2d, ConvTranspose2d):  # type: ignore[misc]
    """A `ConvTranspose2d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(nn.LazyConvTranspose3d, ConvTranspose3d):  # type: ignore[misc]
    """A `ConvTranspose3d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose3d


name_namesakes(globals())
