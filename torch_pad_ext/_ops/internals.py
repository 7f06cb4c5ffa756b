"""The private names of torch that this package relies on."""

import copy
import sys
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
from torch.utils._python_dispatch import TorchDispatchMode

Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket
StockConv = torch.nn.modules.conv._ConvNd
StockConvTranspose = torch.nn.modules.conv._ConvTransposeNd
DispatchMode = TorchDispatchMode
GradModes = tuple[bool, bool]

# Fake and functional tensors stand in for plain ones while torch traces a program.
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor})

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

below_autograd = torch._C._AutoDispatchBelowAutograd
without_autocast = torch._C._DisableAutocast
any_autocast_enabled = torch._C._is_any_autocast_enabled
allow_function_in_transform = enable_single_level_autograd_function
without_modes = torch._C._DisableTorchDispatch
scoped_library = torch.library._scoped_library
weight_norm = torch._weight_norm
map_leaves = torch.utils._pytree.tree_map
# A traced model calls the second, which starts with the first's arguments.
CONVOLUTIONS = torch.ops.aten.convolution.default, torch.ops.aten._convolution.default
native_functional = torch._C._nn  # What the wrappers in torch.nn.functional call.
# The `__module__` of tensor methods and of the functions that are written in C++.
NATIVE_MODULES = (
    "torch._tensor",
    *[f"torch._C._{name}" for name in ("nn", "fft", "linalg", "special")],
)

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_tracing = torch._C._is_tracing
_transforms_active = torch._C._are_functorch_transforms_active
_has_storage = torch._C._has_storage
_function_mode_enabled = torch._C._is_torch_function_mode_enabled
_compiler = torch.compiler
_Parameter = torch.nn.Parameter
_module = torch.nn.modules.module
_parametrizations = torch.nn.utils.parametrizations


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


def is_intercepting() -> bool:
    """Whether Dynamo or a `__torch_function__` mode must see a call, which `boxed` would hide."""
    return _is_dynamo_compiling() or _function_mode_enabled()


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


def version(tensor: Tensor) -> int | None:
    """A count of the writes to `tensor`, or None if it was made in inference mode and has none."""
    try:
        return None if tensor.is_inference() else tensor._version
    except RuntimeError:  # It has been given ordinary data since.
        return None


def may_be_unfilled(tensor: Tensor) -> bool:
    """Whether `tensor` is from `torch.load`'s old format, which fills tensors after unpickling."""
    return torch._C._has_storage(tensor) and hasattr(
        tensor.untyped_storage(), "_torch_load_uninitialized"
    )


def only_runs_forward(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward`, with no hook or wrapper around it."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The table of its own parameters. Reading it runs no parametrization."""
    return module._parameters


def untie(module: torch.nn.Module) -> None:
    """Gives a shallow copy its own tensors, and points its hooks before loading at itself."""
    module._parameters, module._buffers = copy.deepcopy((module._parameters, module._buffers))
    hooks = module._load_state_dict_pre_hooks = copy.copy(module._load_state_dict_pre_hooks)
    for key, hook in hooks.items():
        if isinstance(hook, _module._WrappedHook) and hook.with_module:
            hooks[key] = _module._WrappedHook(hook.hook, module)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The table of its children, which lists a repeated one each time."""
    return module._modules


def weight_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """Its hooks before `forward`, after `state_dict` and before loading, by id."""
    return module._forward_pre_hooks, module._state_dict_hooks, module._load_state_dict_pre_hooks


def bare_hook(hook: Any) -> Any:
    """The function that was registered as a hook before loading."""
    return hook.hook if isinstance(hook, _module._WrappedHook) else hook


def pruned_name(hook: Any) -> str:
    return hook._tensor_name


def weight_norm_axis(parametrizations: Any) -> int | None:
    """The `dim` of a list of parametrizations that is just a weight norm."""
    alone = [type(each) for each in parametrizations] == [_parametrizations._WeightNorm]
    return parametrizations[0].dim if alone else None


def is_weight_norm_loader(hook: Any) -> bool:
    """Whether `parametrizations.weight_norm` registered this hook, which cannot be pickled."""
    return getattr(hook, "__qualname__", "") == "weight_norm.<locals>._weight_norm_compat_hook"


def stock_conv_format(input: Tensor, weight: Tensor, *arguments: Any) -> torch.memory_format:
    """The layout of `torch.convolution(input, weight, None, *arguments)`, without running it."""
    backend = torch._C._select_conv_backend(input, weight, None, *arguments)
    return torch._C._conv_determine_backend_memory_format(input, weight, backend)


def stock_uses_onednn(input: Tensor, weight: Tensor, *arguments: Any) -> bool:
    """Whether `torch.convolution(input, weight, None, *arguments)` would run in oneDNN."""
    backend: Any = torch._C._select_conv_backend(input, weight, None, *arguments)
    return backend.name in ("Mkldnn", "MkldnnTranspose")


def has_other_threads() -> bool:
    """Whether another thread is running Python code, be it one that `threading` does not know."""
    return len(sys._current_frames()) > 1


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
