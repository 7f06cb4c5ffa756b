"""What a frozen convolution adds to its class: a packed weight, and the calls that use it."""

import marshal
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._ops import internals, packed, route, shortcuts
from .._spec.geometry import Geometry, PaddedGeometry
from .._spec.operands import arguments_for
from .packing import Packing

# A layer remembers its calls on this many shapes.
_REMEMBERED = 16


class Call(NamedTuple):
    """A call of a layer on a batched input, as far as it follows from the input's shape."""

    weight: Tensor
    data: Tensor | None
    geometry: Any
    arguments: Any


class Frozen(nn.Module):
    """A layer with a packed weight. That is no parameter or buffer, so it is never saved."""

    _packing: Any = None
    _laid_out: Any
    _call_attributes: Any

    def _own_geometry(self, weight: Tensor) -> Any:
        """That of a call with nothing but an input."""
        raise NotImplementedError

    def _is_one_call(self) -> bool:
        """Whether our layer makes nothing but a call with `_own_geometry`."""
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
        if not (packing.fits(geometry) and packing.is_current()):
            packing = self._packing = Packing(weight, geometry)
        return packing.data

    def _call_for(self, input: Any, weight: Any, bias: Any, geometry: Any = None) -> Call | None:
        """What `_fused` needs for a call that `packed.takes`, or None if it cannot make it.

        A stream's step gives a `geometry` of its own. Streaming models make many small calls, so an
        eager one is worked out once for each layout.
        """
        packing = self._packing
        if packing is None or weight is not packing.weight or torch.compiler.is_compiling():
            return self._new_call(input, weight, geometry)
        try:
            layer = self._call_attributes() if geometry is None else marshal.dumps((*geometry,), 2)
            key = input.shape, input.stride(), layer, shortcuts.generation
            call = packing.calls.get(key)
        except (TypeError, ValueError):  # A size is symbolic, or an attribute is a list.
            return self._new_call(input, weight, geometry)
        if call is None or not packing.is_current():
            call, calls = self._new_call(input, weight, geometry), self._packing.calls
            if len(calls) >= _REMEMBERED:
                calls.clear()
            calls[key] = call
        return call

    def _new_call(self, input: Tensor, weight: Tensor, geometry: Any) -> Call | None:
        if geometry is None:
            if input.dim() != weight.dim() or not self._is_one_call():
                return None
            geometry = self._own_geometry(weight)
        arguments = arguments_for(input, weight, geometry)
        return Call(weight, self._packed(weight, geometry), geometry, arguments)

    def _fused(
        self, input: Tensor, bias: Any, call: Call, affine: Tensor | None, slope: float
    ) -> Tensor:
        """`self(input)`, then a scale and a shift for each channel, then a leaky ReLU."""
        weight, data, geometry, arguments = call
        output = packed.convolve(input, weight, bias, data, arguments, affine, slope)
        return (
            output if len(geometry.stride) == 1 else self._laid_out(output, input, weight, geometry)
        )

    def _from_packed(self, input: Tensor, weight: Tensor, bias: Any, geometry: Any) -> Tensor:
        """A call with a geometry of its own, such as a stream's step."""
        call: Any = self._call_for(input, weight, bias, geometry)
        return packed.convolve(input, weight, bias, call.data, call.arguments, None, 1.0)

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
    def _shortcut(self, input: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if not packed.takes(input, weight, bias):
            return super()._shortcut(input, weight, bias)  # type: ignore[misc]
        call = self._call_for(input, weight, bias)
        return None if call is None else self._fused(input, bias, call, None, 1.0)

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: PaddedGeometry
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if packed.takes(input, weight, bias):
                return self._from_packed(input, weight, bias, geometry)
        return route.conv(input, weight, bias, geometry)

    def _own_geometry(self: Any, weight: Tensor) -> Any:
        return self._geometry(weight)

    def _is_one_call(self: Any) -> bool:
        return self.padding_mode == "zeros" or not self._pads_apart()


class FrozenTransposed(Frozen):
    def _shortcut(self, input: Any, weight: Tensor, bias: Any, size: Any) -> Tensor | None:
        if not packed.takes(input, weight, bias):
            return super()._shortcut(input, weight, bias, size)  # type: ignore[misc]
        call = self._call_for(input, weight, bias) if size is None else None
        return None if call is None else self._fused(input, bias, call, None, 1.0)

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if packed.takes(input, weight, bias):
                return self._from_packed(input, weight, bias, geometry)
        return route.conv_transpose(input, weight, bias, geometry)

    def _own_geometry(self: Any, weight: Tensor) -> Any:
        return self._geometry(weight, self.output_padding)
