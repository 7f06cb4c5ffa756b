"""The classes that `freeze` gives to layers, sequences and blocks.

Each is made of a mixin and the class that it replaces. Pickles name `blank`, so that function stays
in this module for good.
"""

import functools
import itertools
import typing
from typing import Any

import torch
from torch import nn

from .._ops import torch_private
from . import folded, followers
from .conv import Conv1d, Conv2d, Conv3d, ConvNd
from .conv_transpose import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, ConvTransposeNd
from .frozen_layers import FrozenPlain, FrozenTransposed
from .patches import is_patched

_TRANSPOSED = ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, ConvTransposeNd
LAYERS = (Conv1d, Conv2d, Conv3d, ConvNd, *_TRANSPOSED)


class FrozenSequence(nn.Sequential):
    """Runs a layer and its followers as one, in calls where nothing could see the difference.

    It keeps no state and decides at each call. So its children stay whole, and it can be sliced,
    edited, hooked or trained like any sequence.
    """

    # It takes any type, as stock's does, and TorchScript reads no annotation as Tensor.
    @typing.no_type_check
    def forward(self, input):
        if not torch.jit.is_scripting():
            if is_patched("Sequential"):
                return nn.Sequential.forward(self, input)
            if not torch.compiler.is_compiling():  # A compiler folds by itself.
                return followers.run(list(self), input)
            if torch.compiler.is_dynamo_compiling():
                return followers.traced(list(self), input)
        for layer in self:
            input = layer(input)
        return input

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        children = torch_private.children_of(self)
        for first, second in itertools.pairwise(list(children)):
            layer, norm = type(children[first]), type(children[second])
            if thawed_class(layer) in _TRANSPOSED and norm in followers.NORM_RANKS:
                folded.unfold(self, first, second, state, prefix, errors=rest[-1])


def our_base(kind: type) -> type | None:
    """The one of our convolutions that `kind` derives from, or whose stock namesake it does."""
    found = [ours for ours in LAYERS if issubclass(kind, getattr(nn, ours.__name__, ours))]
    return found[0] if len(found) == 1 else None


def _reduce(module: Any, protocol: Any) -> Any:
    # The state follows the object, so that hooks and wrappers can refer back to it.
    return blank, (module._thawed, *type(module)._mixins), module.__getstate__()


@functools.cache
def frozen_class(kind: Any, *mixins: type) -> type:
    """The class that stands for `kind` in a frozen model.

    A user's subclass of a layer keeps its own methods, and finds our frozen layer's behind them.
    Any module that is neither a layer nor a sequence gets its `mixins`.
    """
    ours = our_base(kind)
    namespace = {
        "__module__": __name__,
        "__reduce_ex__": _reduce,
        "_thawed": kind,
        "_mixins": mixins,
    }
    # Models find their own blocks by name, for example to keep each on one device.
    if mixins:
        return type(kind.__name__, (*mixins, kind), namespace)
    if ours is None:
        return type(kind.__name__, (FrozenSequence, kind), namespace)
    if kind is not ours:
        return type(kind.__name__, (kind, frozen_class(ours)), namespace)
    mixin = FrozenTransposed if kind in _TRANSPOSED else FrozenPlain
    made: Any = type(f"Frozen{kind.__name__}", (mixin, kind), namespace)
    made._our_methods = made._methods()
    return made


def thawed_class(kind: type) -> type:
    """The class that `frozen_class` made `kind` of. Any other class stands for itself."""
    return vars(kind).get("_thawed", kind)


def blank(kind: type, *mixins: type) -> nn.Module:
    """A frozen `kind` that is yet to get its state."""
    return object.__new__(frozen_class(kind, *mixins))


# Pickles of the classes themselves look them up here.
globals().update({kind.__name__: kind for kind in map(frozen_class, LAYERS)})
