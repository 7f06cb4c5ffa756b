"""Reads a model's own classes, to find what `freeze` may do with each module."""

import abc
import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from .._functional.arguments import PAD_MODES
from .._modules import frozen
from .._modules.calling import Calling
from .._modules.sized import Sized, is_size
from .._ops import torch_private

_CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
# A class with one of these may notice that it has been subclassed, or copy itself in its own way.
_SPECIAL = {"__init_subclass__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__slots__"}
# A module with one of these keeps or finds its attributes in its own way.
_SPECIAL_IN_BLOCKS = {"__getstate__", "__deepcopy__", "__getattr__", "__getattribute__"}
# A layer with one of the others counts on a call that ours do not make.
_SPECIAL_IN_LAYERS = {*_SPECIAL_IN_BLOCKS, "weight", "bias", "_output_padding"}


def can_freeze_sequence(sequence: nn.Module) -> bool:
    return (
        isinstance(sequence, nn.Sequential)
        and type(sequence).forward is nn.Sequential.forward
        and _can_subclass(sequence)
    )


def blocks(modules: list[nn.Module]) -> Iterator[tuple[nn.Module, list[type]]]:
    """The model's own modules that gain by a mixin, with those."""
    kinds = {*map(type, modules)}
    names = {kind: {each.argval for each in _instructions(kind, ["forward"])} for kind in kinds}
    # Code that asks for a module's exact class may compare it with any class that it names.
    compared = set().union(
        *[used for used in names.values() if "type" in used or "__class__" in used]
    )
    for block in modules:
        kind, used, mixins = type(block), names[type(block)], list[type]()
        # A mode that the module keeps as an attribute is the one that it uses.
        modes = {each for each in vars(block).values() if type(each) is str} & PAD_MODES.keys()
        if used & _CONVOLUTIONS or ("pad" in used and (modes or used) & {"reflect", "replicate"}):
            mixins.append(Calling)
        # Dynamo cannot trace all code under a mode, so what would run under it must be known.
        is_known = all(not _own_bases(type(each)) for each in block.children())
        is_known = is_known and not any(True for each in block.children() for _ in each.children())
        if "pad" in used and sizes_of(block) and is_known and "unflatten" not in used:
            mixins.append(Sized)
        if not mixins or kind.__name__ in compared or isinstance(block, LazyModuleMixin):
            continue
        if _can_subclass(block) and not _SPECIAL_IN_BLOCKS & _defined(_own_bases(kind)):
            yield block, mixins


def sizes_of(block: nn.Module) -> dict[str, int]:
    held = vars(block) | torch_private.buffers_of(block)
    return {name: int(value) for name, value in held.items() if is_size(value)}


def can_freeze_layer(layer: nn.Module) -> bool:
    """Whether it is one of our convolutions, or a subclass that keeps its ways on top of one."""
    kind = type(layer)
    if kind in frozen.LAYERS:
        return True
    ours = frozen.our_base(kind)
    if ours is None or isinstance(layer, LazyModuleMixin) or not _can_subclass(layer):
        return False
    if _SPECIAL_IN_LAYERS & _defined(_own_bases(kind)) or not _reaches_its_base(kind):
        return False
    inherited = ours if isinstance(layer, ours) else getattr(nn, ours.__name__)
    added = {*dir(frozen.frozen_class(ours))} - {*dir(inherited)}
    added = {name for name in added if not name.startswith("__")}
    # A method may set an attribute later, which matters if our own code reads it.
    used = {each.argval for each in _instructions(kind, _defined(_own_bases(kind)))}
    return not added & {*dir(layer), *(name for name in used if name.startswith("_"))}


def _can_subclass(module: nn.Module) -> bool:
    kind = type(module)
    return (
        frozen.thawed_class(kind) is kind
        and type(kind) in (type, abc.ABCMeta)
        and not _SPECIAL & _defined(kind.__mro__[:-1])
        and not parametrize.is_parametrized(module)
        and not _asks_super_of_own_type(kind)
    )


def _asks_super_of_own_type(kind: type) -> bool:
    """In a subclass, `super(type(self), self)` finds the method that it stands in."""
    # Newer Pythons read a plain `super()` as `super(__class__, self)`, from a closure.
    listed = _instructions(kind, _defined(_own_bases(kind)))
    names = " ".join(each.argval for each in listed if each.opname != "LOAD_DEREF")
    return "super type self" in names or "super self __class__" in names


def _reaches_its_base(kind: type) -> bool:
    """One that calls `F.conv2d` itself would never use a packed weight."""
    for name in "forward", "_conv_forward":
        if name in _defined(_own_bases(kind)):
            used = {each.argval for each in _instructions(kind, [name])}
            if not used & {name, "_conv_forward"}:
                return False
    return True


def _own_bases(kind: type) -> list[type]:
    """The bases that come from neither `torch.nn` nor this package."""
    others = "torch.nn.", "torch_pad_ext."
    return [base for base in kind.__mro__[:-1] if not f"{base.__module__}.".startswith(others)]


def _defined(bases: Iterable[type]) -> set[str]:
    return {name for base in bases for name in vars(base)}


def _instructions(kind: type, methods: Iterable[str]) -> Iterator[dis.Instruction]:
    """Those that name something, in these methods of its own bases and in the ones they name."""
    waiting, seen = list(methods), set(methods)
    while waiting:
        name = waiting.pop()
        for base in _own_bases(kind):
            method = vars(base).get(name)
            code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
            for instruction in _named_in(code) if isinstance(code, CodeType) else ():
                yield instruction
                if instruction.argval not in seen:
                    seen.add(instruction.argval)
                    waiting.append(instruction.argval)


def _named_in(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _named_in(instruction.argval)
        elif isinstance(instruction.argval, str):
            yield instruction
