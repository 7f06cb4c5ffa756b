"""What a frozen convolution adds to its class: a packed weight, and the calls that use it."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops import internals, packed, route
from .._spec.geometry import Geometry, PaddedGeometry
from .packing import Packing


class Frozen(nn.Module):
    """A layer with a packed weight. That is no parameter or buffer, so it is never saved."""

    _packing: Any = None
    _laid_out: Any

    def _own_geometry(self, weight: Tensor) -> Any:
        """That of a call with nothing but an input."""
        raise NotImplementedError

    def _is_one_call(self) -> bool:
        """Whether the `forward` of our class is nothing but a call with `_own_geometry`."""
        return True

    def _pack(self) -> None:
        weight, self._packing = internals.parameters_of(self).get("weight"), None
        if weight is None:  # It is computed, and so another tensor at each call.
            return
        try:
            self._packing = Packing(weight, self._own_geometry(weight))
        except (RuntimeError, TypeError, ValueError):
            return  # A layer whose attributes are wrong says so when it is called.

    def _packed(self, weight: Tensor, geometry: Any) -> Tensor | None:
        packing = self._packing
        if packing is None or weight is not packing.weight:
            return None
        if torch.compiler.is_compiling():
            return packing.data if packing.fits(geometry) else None
        if not packing.is_current(geometry):
            packing = self._packing = Packing(weight, geometry)
        return packing.data

    def _fusable(self, input: Any) -> tuple[Tensor, Tensor | None, Any] | None:
        """The weight, bias and geometry of `self(input)`, if `_fused` can make that call."""
        parameters = internals.parameters_of(self)
        weight, bias = parameters.get("weight"), parameters.get("bias")
        if weight is None or "bias" not in parameters or not self._is_one_call():
            return None
        if type(input) not in internals.PLAIN_TYPES or not packed.takes(input, weight, bias):
            return None
        return (weight, bias, self._own_geometry(weight)) if input.dim() == weight.dim() else None

    def _fused(self, input: Tensor, call: Any, affine: Tensor | None, slope: float) -> Tensor:
        """`self(input)`, then a scale and a shift for each channel, then a leaky ReLU."""
        weight, bias, geometry = call
        data = self._packed(weight, geometry)
        output = packed.convolve(input, weight, bias, data, geometry, affine, slope)
        return self._laid_out(output, input, weight, geometry)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        super()._apply(*arguments, **keywords)
        self._pack()
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._pack()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_packing", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pack()
        if self._packing is not None and internals.may_be_unfilled(self._packing.weight):
            self._packing.outdate()


class FrozenPlain(Frozen):
    def _own_geometry(self: Any, weight: Tensor) -> Any:
        return self._geometry(weight)

    def _is_one_call(self: Any) -> bool:
        replaced = "_conv_forward" in self.__dict__
        return not replaced and (self.padding_mode == "zeros" or not self._pads_apart())

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if packed.takes(input, weight, bias):
                return packed.convolve(
                    input, weight, bias, self._packed(weight, geometry), geometry
                )
        return route.conv(input, weight, bias, geometry)


class FrozenTransposed(Frozen):
    bias: Tensor | None

    def _own_geometry(self: Any, weight: Tensor) -> Any:
        return self._geometry(weight, self.output_padding)

    def _convolve(self, input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        bias = self.bias
        if not torch.jit.is_scripting():  # noqa: SIM102
            if packed.takes(input, weight, bias):
                return packed.convolve(
                    input, weight, bias, self._packed(weight, geometry), geometry
                )
        return route.conv_transpose(input, weight, bias, geometry)
