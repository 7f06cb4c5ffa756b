"""The private names of torch that this package relies on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.jit.annotations import BroadcastingList1  # noqa: F401

Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket
StockConv = torch.nn.modules.conv._ConvNd
StockConvTranspose = torch.nn.modules.conv._ConvTransposeNd
GradModes = tuple[bool, bool]

# Fake and functional tensors stand in for plain ones while torch traces a program.
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor})

below_autograd = torch._C._AutoDispatchBelowAutograd
without_autocast = torch._C._DisableAutocast
any_autocast_enabled = torch._C._is_any_autocast_enabled
allow_function_in_transform = enable_single_level_autograd_function
native_functional = torch._C._nn  # What the wrappers in torch.nn.functional call.

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_tracing = torch._C._is_tracing
_transforms_active = torch._C._are_functorch_transforms_active
_has_storage = torch._C._has_storage
_function_mode_enabled = torch._C._is_torch_function_mode_enabled
_compiler = torch.compiler
_Parameter = torch.nn.Parameter


def is_recording() -> bool:
    """Whether `torch.export`, `torch.jit.trace` or an ONNX exporter is recording this call."""
    # torch 2.11 answers True to `is_exporting()` under torch.compile too, so read its flag.
    return _compiler._is_exporting_flag or (not _is_dynamo_compiling() and _is_tracing())


def is_capturing() -> bool:
    """Whether a graph is being recorded, by those or by `torch.compile`."""
    return _is_dynamo_compiling() or _compiler._is_exporting_flag or _is_tracing()


def is_plain_eager(tensors: tuple[Any, ...]) -> bool:
    """Whether reverse-mode autograd is all that must see a call on these optional tensors."""
    if is_capturing() or _transforms_active() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        kind = type(tensor)
        # The wrappers of vmap and torch.func have type Tensor too, but no storage.
        if not (kind is _Parameter or tensor is None or (kind is Tensor and _has_storage(tensor))):
            return False
    return not _function_mode_enabled()


def boxed(op: Operator) -> Callable[..., Any]:
    """`op` without its search for `__torch_function__`, which plain eager calls do not need."""
    return partial(torch._C._dispatch_call_boxed, op._handle)


def hide_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo from compiling a kernel's frames, without importing it or wrapping the call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def single_level_apply(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd Function that acts at the current level of torch.func only."""
    methods["_compiled_autograd_key"] = torch.autograd.Function._compiled_autograd_key
    namespace = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name, (torch.autograd.function._SingleLevelFunction,), namespace)
    return function.apply


def grad_modes() -> GradModes:
    """Whether reverse mode and forward mode are on."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


@contextmanager
def using_grad_modes(reverse: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
        yield


def primal(tensor: Tensor) -> Tensor:
    """`tensor` without its tangent. Compiled code opens a dual level behind Python's back."""
    return forward_ad.unpack_dual(tensor, level=0).primal


def is_differentiating(tensors: tuple[Any, ...]) -> bool:
    """Whether autograd, in either mode, or torch.func may act on a call on these tensors."""
    if _transforms_active() or forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def version(tensor: Tensor) -> int:
    """A count of the writes to `tensor`. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def schema(op: Operator) -> torch.FunctionSchema:
    return op._schema


def inductor(
    mode: str | None, options: dict[str, Any] | None, decompositions: dict[Any, Any]
) -> Callable[..., Any]:
    """The backend that `torch.compile` makes of these arguments, with more decompositions."""
    from torch._inductor import compile_fx, config, decomposition

    # The last one is `dynamic`, which only Dynamo acts on.
    settings = torch._TorchCompileInductorWrapper(mode, options, None).config

    def compile(module: torch.fx.GraphModule, inputs: Any) -> Any:
        with config.patch(settings):
            table = decomposition.select_decomp_table() | decompositions
        # The caches' keys leave decompositions out, and would serve what stock compiled.
        tag = f"{torch.compiler.config.cache_key_tag}+torch_pad_ext"
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return compile_fx.compile_fx(
                module, inputs, config_patches=settings, decompositions=table
            )

    return compile
