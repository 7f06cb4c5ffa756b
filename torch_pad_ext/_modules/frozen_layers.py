"""What a frozen convolution adds to its class: a watched weight, and calls that use it packed."""

import marshal
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._functional.conv import resolve_layer
from .._ops import packed, route, torch_private, watching
from .._spec.geometry import Geometry, PaddedGeometry
from .._spec.neighbours import Epilogue
from .._spec.operands import arguments_for

_REMEMBERED = 4096
# How the hooks of weight norms, spectral norms and pruning name their sources.
_SOURCE_ENDS = "_g", "_v", "_u", "_orig", "_mask"


class Call(NamedTuple):
    """A call of a layer on a batched input, as far as it follows from shapes and attributes."""

    geometry: Any
    arguments: Any


# Streaming models make many small calls, so an eager one is worked out once.
_calls: dict[Any, Call | None] = {}


def _stands_in(layer: nn.Module, name: str, value: Any) -> bool:
    """Whether `name` is a source of a weight that `freeze` computed, which then follows `value`."""
    if not name.endswith(_SOURCE_ENDS) or not isinstance(value, Tensor | None):
        return False
    hooks = map(torch_private.bare_hook, torch_private.weight_hooks(layer)[2].values())
    recipes = [hook for hook in hooks if hasattr(hook, "stand_in")]
    return any(each.stand_in(torch_private.parameters_of(layer), name, value) for each in recipes)


class Frozen(nn.Module):
    """A layer whose weight the operator keeps packed. It has no state that its class lacks."""

    _laid_out: Any
    _call_attributes: Any
    _our_methods: tuple[Any, ...]

    def _own_geometry(self, weight: Tensor) -> Any:
        """That of a call with nothing but an input."""
        raise NotImplementedError

    def _is_one_call(self) -> bool:
        """Whether our layer makes nothing but a call with `_own_geometry`."""
        return True

    @classmethod
    def _methods(cls) -> tuple[Any, ...]:
        """Those that lead from a call of a layer to its convolution."""
        return cls.__call__, cls.forward, getattr(cls, "_conv_forward", None)

    def _has_our_methods(self) -> bool:
        return self._methods() == self._our_methods

    def _watch(self) -> None:
        watching.watch_afresh(torch_private.parameters_of(self).get("weight"))

    def _call_for(self, input: Any, weight: Any, geometry: Any = None) -> Call | None:
        """What `_fused` needs for a call that `packed.takes`, or None if it cannot make it.

        A stream's step gives a `geometry` of its own.
        """
        if torch.compiler.is_compiling():
            return self._new_call(input, weight, geometry)
        watching.watch(weight)
        try:
            layer = self._call_attributes() if geometry is None else marshal.dumps((*geometry,), 2)
            key = input.shape, weight.shape, self.transposed, layer
            call = _calls.get(key)
        except (TypeError, ValueError):  # A size is symbolic, or an attribute is a list.
            return self._new_call(input, weight, geometry)
        if call is None:
            if len(_calls) >= _REMEMBERED:
                _calls.clear()
            call = _calls[key] = self._new_call(input, weight, geometry)
        return call

    def _new_call(self, input: Tensor, weight: Tensor, geometry: Any) -> Call | None:
        if geometry is None:
            if input.dim() != weight.dim() or not self._is_one_call():
                return None
            geometry = self._own_geometry(weight)
        return Call(geometry, arguments_for(input, weight, geometry))

    def _fused(
        self, input: Tensor, weight: Tensor, bias: Any, call: Call, epilogue: Epilogue | None = None
    ) -> Tensor:
        geometry, arguments = call
        output = packed.convolve(input, weight, bias, arguments, epilogue)
        return (
            output if len(geometry.stride) == 1 else self._laid_out(output, input, weight, geometry)
        )

    def _from_packed(self, input: Tensor, weight: Tensor, bias: Any, geometry: Any) -> Tensor:
        """A call with a geometry of its own, such as a stream's step."""
        call: Any = self._call_for(input, weight, geometry)
        return packed.convolve(input, weight, bias, call.arguments)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        super()._apply(*arguments, **keywords)
        self._watch()
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._watch()

    def __setattr__(self, name: str, value: Any) -> None:
        """`functional_call` sets the tensors that a module lacks, and deletes them afterwards."""
        if _stands_in(self, name, value):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        _stands_in(self, name, None)
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch()


class FrozenPlain(Frozen):
    def _shortcut(self, input: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if not packed.takes(input, weight, bias):
            return super()._shortcut(input, weight, bias)  # type: ignore[misc]
        layer: Any = self
        is_usual = torch.compiler.is_compiling() and input.dim() == weight.dim() < 5
        if is_usual and layer.padding_mode == "zeros":
            # Each method that Dynamo sees a layer use is one more guard before every call.
            attributes = layer.stride, layer.padding, layer.dilation, layer.groups
            arguments = arguments_for(input, weight, resolve_layer(weight, *attributes, "zeros"))
            return packed.convolve(input, weight, bias, arguments)
        call = self._call_for(input, weight)
        return None if call is None else self._fused(input, weight, bias, call)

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
        call = self._call_for(input, weight) if size is None else None
        return None if call is None else self._fused(input, weight, bias, call)

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if packed.takes(input, weight, bias):
                return self._from_packed(input, weight, bias, geometry)
        return route.conv_transpose(input, weight, bias, geometry)

    def _own_geometry(self: Any, weight: Tensor) -> Any:
        return self._geometry(weight, self.output_padding)
