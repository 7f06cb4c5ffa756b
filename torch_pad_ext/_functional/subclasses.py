"""Runs our kernels beneath a tensor subclass's `__torch_function__`.

Such a subclass knows only stock's functions, and may do anything with them. So it is shown stock's
call. If it passes that call on, as one that only carries metadata does, our function answers in
stock's place, and the subclass wraps the result as it would have wrapped stock's.

A subclass that is known to do nothing else need not see each call, so layers fuse beneath it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._ops import torch_private

Function = Callable[..., Tensor]

# Our function for each of stock's, which takes the same arguments. Each module adds its own.
NAMESAKES: dict[Function, Function] = {}
_QUERIES = {"__get__", "dim", "numel", "size", "stride", "is_complex", "is_floating_point"}
# The modules of the `__torch_function__`s that pass each call on, and copy the input's metadata.
_CARRIERS = Tensor.__torch_function__.__module__, "monai.data.meta_tensor"


def are_among(*operands: Any) -> bool:
    """Whether a call has such a subclass, and none that acts at the level of operators."""
    found = False
    for operand in operands:
        if isinstance(operand, Tensor) and type(operand) not in torch_private.PLAIN_TYPES:
            if torch_private.is_recording() or not torch_private.is_shallow(operand):
                return False
            found = True
    return found


def call(function: Function, *arguments: Any) -> Tensor:
    """`function(*arguments)`, with our kernels beneath any such subclass among them."""
    if not are_among(*arguments):
        return function(*arguments)
    return beneath(function, arguments)


@torch_private.hide_from_dynamo
def beneath(function: Function, arguments: Any, weight: Any = None, own: Any = None) -> Tensor:
    """The same for a call that has one. A layer's `own` function answers the calls on its `weight`.

    Where Dynamo can follow the subclass, its graph gets stock's call, which the backend replaces.
    Where it cannot, as with MONAI's, it leaves this function to run eagerly, and so on our kernels.
    """
    if torch_private.is_capturing():
        return function(*arguments)
    input, *rest = arguments
    if only_carries(input) and not are_among(*rest):
        return carried(lambda input: function(input, *rest), input)
    with _OursBeneath(weight, own):
        return function(*arguments)


def only_carries(input: Any) -> bool:
    """Whether it is of a subclass that wraps every result alike, in an eager call."""
    if not are_among(input) or torch_private.is_capturing():
        return False
    return getattr(type(input).__torch_function__, "__module__", None) in _CARRIERS


def carried(function: Function, input: Tensor) -> Tensor:
    """`function` of the plain tensor, wrapped by a subclass that `only_carries`."""

    def on_plain(input: Tensor) -> Tensor:
        return function(input.as_subclass(Tensor))

    return input.__torch_function__(on_plain, (type(input),), (input,))


def _plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if are_among(value) else value


class _OursBeneath(TorchFunctionMode):
    """Within it, a stock pad or convolution that the subclasses pass on becomes ours."""

    def __init__(self, weight: Tensor | None, own: Function | None) -> None:
        super().__init__()
        self.weight, self.own = weight, own

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in NAMESAKES:
            if getattr(function, "__name__", "") in _QUERIES:
                # The weights of per-sample gradients refuse even to tell their rank.
                with torch_private.without_subclasses():
                    answer = function(*args, **kwargs)
                if not isinstance(answer, Tensor):
                    return answer
            return function(*args, **kwargs)
        # Stock's layers pass tuples, and subclasses count on that.
        args = tuple(tuple(each) if type(each) is list else each for each in args)
        subclasses = [kind for kind in types if kind is not Tensor]
        for kind in subclasses:
            with self:  # Torch has left this mode for the time of the call.
                result = kind.__torch_function__(function, types, args, kwargs)
            if result is not NotImplemented:
                return result
        if subclasses:
            return function(*args, **kwargs)  # It raises torch's error.
        is_own = len(args) > 6 and args[1] is self.weight and not kwargs
        ours = self.own if is_own and self.own else NAMESAKES[function]
        return ours(*map(_plain, args), **{name: _plain(each) for name, each in kwargs.items()})
