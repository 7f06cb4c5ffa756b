"""Lists the pads and convolutions that a model calls, each with the module that calls it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._ops import internals, library, packed, select
from .._reference import pad as pad_reference
from .._reference import stock
from .._spec.geometry import Geometry, PaddedGeometry, output_size
from .enable import verdict

_aten = torch.ops.aten
_STOCK_PADS = {
    _aten.constant_pad_nd.default,
    *(
        getattr(_aten, f"{mode}_pad{rank}d").default
        for mode in ("reflection", "replication")
        for rank in (1, 2, 3)
    ),
}
_OUR_CONVOLUTIONS = library.padded_conv, library.conv_transpose, packed.fused_conv

Replay = Callable[[], Any]


@dataclass(frozen=True, eq=False)
class Operation:
    """An operator on tensors of certain shapes, however often and wherever that occurs."""

    name: str
    shapes: tuple[tuple[int, ...], ...]  # The input's, any weight's, and the output's.
    algorithm: str
    stock: Replay
    ours: Replay  # It is to run under `enable`.
    is_ours: bool = False  # Whether the model calls our operator already.


def _stock_operation(op: Any, args: Any, output: Tensor) -> Operation:
    replay = functools.partial(op, *args)
    if op is _aten.convolution.default:
        name = f"conv{'_transpose' * args[6]}{args[1].dim() - 2}d"
        return Operation(name, _shapes(*args[:2], output), verdict(op, args), replay, replay)
    name = op.overloadpacket.__name__
    return Operation(name, _shapes(args[0], output), verdict(op, args), replay, replay)


def _circular_pad(input: Tensor, widths: Any, output: Tensor) -> Operation:
    replay = functools.partial(F.pad, input, widths, "circular")
    reason = "aten: a circular pad is made of copies, which only convert and the backend replace"
    return Operation("circular_pad", _shapes(input, output), reason, replay, replay)


def _our_pad(args: Any, output: Tensor) -> Operation:
    input, widths, modes, *fill = args
    value = pad_reference.scalar(input, *fill)
    theirs = functools.partial(pad_reference.padded, input, widths, modes, value)
    ours, algorithm = functools.partial(library.pad, *args), "copy" if input.is_cpu else "cuda"
    return Operation("pad", _shapes(input, output), algorithm, theirs, ours, is_ours=True)


def _our_convolution(op: Any, args: Any, output: Tensor) -> Operation:
    input, weight, bias, *_, size, stride, before, dilation, groups, modes = args
    data, transposed = (args[3], args[6]) if op is packed.fused_conv else (None, False)
    kernel, nothing = list(weight.shape[2:]), [0] * len(size)
    # The operators take the output's size, and the stock form the widths after each axis.
    uncut = Geometry(stride, before, nothing, dilation, groups, modes)
    geometry: Any
    if transposed or op is library.conv_transpose:
        whole = output_size(input.shape, weight.shape, uncut)
        geometry = uncut._replace(after=[a - b for a, b in zip(whole, size, strict=True)])
        name, function = "conv_transpose", stock.conv_transpose
    else:
        read = output_size(list(output.shape), weight.shape, uncut)
        after = [max(a - b, 0) for a, b in zip(read, input.shape[2:], strict=True)]
        geometry = PaddedGeometry(stride, before, after, dilation, groups, modes, "")
        name, function = "conv", stock.conv  # type: ignore[assignment]
    algorithm = select.choice(input, weight, data, geometry).name if input.is_cpu else "cuda"
    return Operation(
        f"{name}{len(size)}d",
        _shapes(input, weight, output),
        "aten: stock is faster" if algorithm == "aten" else algorithm,
        functools.partial(function, input, weight, bias, kernel, geometry),
        functools.partial(op, *args),
        is_ours=True,
    )


def _shapes(*tensors: Tensor) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else repr(value)


class _Recorder(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.paths = [""]
        self.counts: dict[tuple[str, Operation], int] = {}
        self._known: dict[Any, Operation] = {}

    def note(self, describe: Callable[..., Operation], *arguments: Any) -> None:
        """Only the first call of each kind keeps its tensors alive."""
        key = describe, _signature(arguments)
        if key not in self._known:
            with internals.without_modes():
                self._known[key] = describe(*arguments)
        place = self.paths[-1], self._known[key]
        self.counts[place] = self.counts.get(place, 0) + 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **(kwargs or {}))
        if op in internals.CONVOLUTIONS:
            self.note(_stock_operation, _aten.convolution.default, args[:9], output)
        elif op in _STOCK_PADS:
            self.note(_stock_operation, op, args, output)
        elif op in _OUR_CONVOLUTIONS:
            self.note(_our_convolution, op, args, output)
        elif op is library.pad:
            self.note(_our_pad, args, output)
        return output


class _CircularPads(TorchFunctionMode):
    """They have no operator of their own for the dispatcher to show."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is F.pad and kwargs.get("mode") == "circular":
            self.recorder.note(_circular_pad, *args[:2], output)
        return output


@contextlib.contextmanager
def recording(model: nn.Module) -> Iterator[dict[tuple[str, Operation], int]]:
    """Counts the calls of each operation by each module's path, in the order of their first."""
    recorder = _Recorder()

    def leave(*_: Any) -> None:
        recorder.paths.pop()

    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                enter = functools.partial(lambda path, *_: recorder.paths.append(path), path)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
        with _CircularPads(recorder), recorder:
            yield recorder.counts
