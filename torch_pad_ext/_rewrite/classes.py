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
from .._modules import calling, computed, frozen, sized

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


def mixins_for(block: nn.Module) -> list[type]:
    """What a module gains that has no frozen class as a layer or a sequence."""
    kind, found = type(block), list[type]()
    is_shallow = not any(True for child in block.children() for _ in child.children())
    has_sizes = bool(sizes_of(block))
    used = _names_in_forward(kind) if is_shallow or has_sizes else set()
    convolves = any(each.__name__ in used for each in calling.CONVOLUTIONS)
    # A mode that the module keeps as an attribute is the one that it uses.
    modes = {each for each in vars(block).values() if type(each) is str} & PAD_MODES.keys() or used
    if is_shallow and (convolves or ("pad" in used and not modes.isdisjoint(calling.PAD_MODES))):
        found.append(calling.Calling)
    if has_sizes and "pad" in used:
        found.append(sized.Sized)
    if any(recipe.hooks for recipe in computed.recipes_of(block)):
        found.append(computed.Computed)
    if not found or isinstance(block, LazyModuleMixin) or not _can_subclass(block):
        return []
    return [] if _SPECIAL_IN_BLOCKS & _defined(_own_bases(kind)) else found


def _names_in_forward(kind: type) -> set[str]:
    return {each.argval for each in _instructions(kind, ["forward"])}


def sizes_of(block: nn.Module) -> dict[str, int]:
    held = vars(block) | dict(block.named_buffers(recurse=False, remove_duplicate=False))
    return {name: int(value) for name, value in held.items() if sized.is_size(value)}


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
