"""Lists the pads and convolutions that a model calls, each with the module that calls it."""

import contextlib
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from .._ops import library, packed, select, torch_private
from .._ops.select import Choice
from .._ops.settings import STOCK
from .._reference import pad as pad_reference
from .._reference import stock
from .._spec.geometry import Geometry, PaddedGeometry, output_size
from .enable import choices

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
_GRADIENTS = {_aten.convolution_backward.default, library.pad_adjoint}
_GRADIENTS |= {op for family in library.FAMILIES for op in (family.input, family.weight)}
# Quantization and freezing by torch give a layer an operator that takes a prepacked weight.
_PREPACKED = re.compile(
    r"(quantized|onednn|mkldnn|prepacked|aten)::(q|_|mkldnn_)?conv(\dd|olution|_)(?!.*pack).*"
)


@dataclass(frozen=True, eq=False)
class Operation:
    """An operator on tensors of certain shapes, however often and wherever that occurs."""

    name: str
    operands: tuple[Any, ...]  # The input, and any weight and bias.
    output: Tensor
    stock: Callable[..., Tensor]  # It takes the operands.
    ours: Callable[..., Tensor]  # Likewise. It is to run under `enable`.
    choices: Callable[[bool], list[Choice]]  # With True, those of the gradients follow.
    is_ours: bool = False  # Whether the model calls our operator already.

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(each.shape) for each in (*self.operands[:2], self.output))

    def choice(self, trains: bool) -> tuple[str, str]:
        """What makes it and how that was chosen, joined by " / " where its passes differ."""
        with torch.no_grad():
            found = self.choices(trains and self.output.requires_grad)
        names, bases = map(str, found), (each.chosen_by for each in found)
        return " / ".join(dict.fromkeys(names)), " / ".join(dict.fromkeys(bases))

    def replay(self, ours: bool, trains: bool) -> Callable[[], Any]:
        """A call that repeats it, with the gradients that the model's backward pass takes."""
        function, is_recorded = self.ours if ours else self.stock, self.output.requires_grad
        if not (trains and is_recorded):
            return torch.set_grad_enabled(is_recorded)(lambda: function(*self.operands))
        operands = [
            each if each is None else each.detach().requires_grad_(each.requires_grad)
            for each in self.operands
        ]
        leaves = [each for each in operands if each is not None and each.requires_grad]
        grad = torch.randn_like(self.output)
        return torch.enable_grad()(lambda: torch.autograd.grad(function(*operands), leaves, grad))


def _left(name: str, reason: str, input: Tensor, output: Tensor, replay: Any) -> Operation:
    return Operation(
        name, (input,), output, replay, replay, lambda _: [Choice(STOCK, reason=reason)]
    )


def _stock_convolution(args: Any, output: Tensor) -> Operation:
    operands, geometry = args[:3], args[3:]

    def replay(*operands: Any) -> Tensor:
        return _aten.convolution.default(*operands, *geometry)

    def chosen(with_gradients: bool) -> list[Choice]:
        found = choices(_aten.convolution.default, args)
        mask = [with_gradients and each.requires_grad for each in operands[:2]]
        if any(mask):
            backward = output, *operands[:2], None, *geometry, [*mask, False]
            found += choices(_aten.convolution_backward.default, backward)
        return found

    name = f"conv{'_transpose' * args[6]}{args[1].dim() - 2}d"
    return Operation(name, operands, output, replay, replay, chosen)


def _stock_pad(op: Any, args: Any, output: Tensor) -> Operation:
    def replay(input: Tensor) -> Tensor:
        return op(input, *args[1:])

    name = op.overloadpacket.__name__
    return Operation(name, args[:1], output, replay, replay, lambda _: choices(op, args))


def _prepacked(op: Any, args: Any, kwargs: Any, output: Tensor) -> Operation:
    name = torch_private.schema(op).name.removeprefix("aten::")
    is_quantized = name.startswith(("quantized", "onednn"))
    reason = "it is quantized" if is_quantized else "torch has packed its weight"
    return _left(name, reason, args[0], output, lambda x: op(x, *args[1:], **kwargs))


def _circular_pad(input: Tensor, widths: Any, output: Tensor) -> Operation:
    reason = "a circular pad is made of copies, which only convert and the backend replace"
    return _left("circular_pad", reason, input, output, lambda x: F.pad(x, widths, "circular"))


def _our_pad(args: Any, output: Tensor) -> Operation:
    input, widths, modes, *fill = args
    value = pad_reference.scalar(input, *fill)
    return Operation(
        "pad",
        (input,),
        output,
        lambda input: pad_reference.padded(input, widths, modes, value),
        lambda input: library.pad(input, *args[1:]),
        lambda _: [select.pad_choice(input, widths, modes)],
        is_ours=True,
    )


def _our_convolution(op: Any, args: Any, output: Tensor) -> Operation:
    names = [argument.name for argument in torch_private.schema(op).arguments]
    given = dict(zip(names, args, strict=False))
    input, weight = args[:2]
    size, stride, before, dilation, groups, modes = (
        given[name] for name in ("output_size", "stride", "offset", "dilation", "groups", "modes")
    )
    kernel, nothing = list(weight.shape[2:]), [0] * len(size)
    # The operators take the output's size, and the stock form the widths after each axis.
    uncut = Geometry(stride, before, nothing, dilation, groups, modes)
    geometry: Any
    if given.get("transposed", op is library.conv_transpose):
        whole = output_size(input.shape, weight.shape, uncut)
        geometry = uncut._replace(after=[a - b for a, b in zip(whole, size, strict=True)])
        name, function = "conv_transpose", stock.conv_transpose
    else:
        read = output_size(list(output.shape), weight.shape, uncut)
        after = [max(a - b, 0) for a, b in zip(read, input.shape[2:], strict=True)]
        geometry = PaddedGeometry(stride, before, after, dilation, groups, modes, "")
        name, function = "conv", stock.conv  # type: ignore[assignment]

    def chosen(_: bool) -> list[Choice]:
        if input.is_cuda:
            return [select.cuda_choice(input, weight, args[2], geometry)]
        return [select.choice(input, weight, geometry)]

    return Operation(
        f"{name}{len(size)}d",
        args[:3],
        output,
        lambda input, weight, bias: function(input, weight, bias, kernel, geometry),
        lambda *operands: op(*operands, *args[3:]),
        chosen,
        is_ours=True,
    )


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else repr(value)


class Recorder(torch_private.DispatchMode):
    """`counts` has the calls of each operation by each module, in the order of their first."""

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self.counts: dict[tuple[str, Operation], int] = {}
        self.has_backward = self.has_traced = False
        self._known: dict[Any, Operation] = {}
        self._thread, self._open = threading.get_ident(), [""]
        self._paths: dict[int, tuple[str, nn.Module]] = {}
        if model is not None:
            self._name(model, "")

    def _name(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            self._paths.setdefault(id(module), (path, module))

    def enter_module(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() == self._thread:
            if id(module) not in self._paths:
                self._name(module, type(module).__name__)
            self._open.append(self._paths[id(module)][0])

    def leave_module(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._open.pop()

    def note(self, describe: Callable[..., Operation], *arguments: Any) -> None:
        """Only the first call of each kind keeps its tensors alive."""
        with torch_private.without_modes(), torch_private.without_subclasses():
            key = describe, _signature(arguments)
            if key not in self._known:
                self._known[key] = describe(*arguments)
        place = self._open[-1], self._known[key]
        self.counts[place] = self.counts.get(place, 0) + 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **(kwargs or {}))
        if op in torch_private.CONVOLUTIONS:
            self.has_traced |= op is not _aten.convolution.default
            self.note(_stock_convolution, args[:9], output)
        elif op in _STOCK_PADS:
            self.note(_stock_pad, op, args, output)
        elif op in _OUR_CONVOLUTIONS:
            self.note(_our_convolution, op, args, output)
        elif op is library.pad:
            self.note(_our_pad, args, output)
        elif op in _GRADIENTS:
            self.has_backward = True
        elif isinstance(output, Tensor) and _PREPACKED.fullmatch(torch_private.schema(op).name):
            self.note(_prepacked, op, args, kwargs or {}, output)
        return output


class _CircularPads(TorchFunctionMode):
    """They have no operator of their own for the dispatcher to show."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is F.pad and kwargs.get("mode") == "circular":
            self.recorder.note(_circular_pad, *args[:2], output)
        return output


@contextlib.contextmanager
def recording(model: nn.Module | None) -> Iterator[Recorder]:
    """Paths start at `model`. Those of other modules start with the class of the outermost."""
    recorder = Recorder(model)
    with (
        # Compiled parts run eagerly, so that their calls show.
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(),
        register_module_forward_pre_hook(recorder.enter_module),
        register_module_forward_hook(recorder.leave_module, always_call=True),
        _CircularPads(recorder),
        recorder,
    ):
        warnings.filterwarnings(
            "ignore", "Using `torch.compile.module.` when there are global hooks"
        )
        yield recorder
