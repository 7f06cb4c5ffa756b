"""The private names of torch that this package relies on.

Each is looked up by `find` or `has`, above `COMPLETE`. If one is missing, no tensor counts as
plain, so every call goes to stock operators. Only the names that such calls still need have a
substitute.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from . import cache_key, lookup, substitutes
from .lookup import find, has

_CONVOLUTION = torch.ops.aten.convolution.default

if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
    from torch._ops import OpOverloadPacket as OperatorPacket
    from torch.nn.modules.conv import _ConvNd as StockConv
    from torch.nn.modules.conv import _ConvTransposeNd as StockConvTranspose
else:
    Operator, OperatorPacket = type(_CONVOLUTION), type(torch.ops.aten.convolution)
    StockConv, StockConvTranspose = nn.Conv1d.__base__, nn.ConvTranspose1d.__base__
GradModes = tuple[bool, bool]

BroadcastingList1 = find("torch.jit.annotations:BroadcastingList1", substitutes.BroadcastingList)
DispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", object)
FakeTensor = find("torch._subclasses.fake_tensor:FakeTensor")
below_autograd = find("torch._C:_AutoDispatchBelowAutograd")
without_autocast = find("torch._C:_DisableAutocast", substitutes.without_autocast)
any_autocast_enabled = find("torch._C:_is_any_autocast_enabled", substitutes.any_autocast_enabled)
allow_function_in_transform = find("torch._functorch.utils:enable_single_level_autograd_function")
without_modes = find("torch._C:_DisableTorchDispatch")
scoped_library = find("torch.library:_scoped_library")
weight_norm = find("torch:_weight_norm", substitutes.weight_norm)
map_leaves = find("torch.utils._pytree:tree_map", substitutes.map_leaves)
# A traced model calls the second, which starts with the first's arguments.
CONVOLUTIONS = _CONVOLUTION, getattr(find("torch:ops.aten._convolution"), "default", None)
native_functional = find("torch._C:_nn")  # What the wrappers in torch.nn.functional call.
# The `__module__` of tensor methods and of the functions that are written in C++.
NATIVE_MODULES = (
    "torch._tensor",
    *[f"torch._C._{name}" for name in ("nn", "fft", "linalg", "special")],
)

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_Parameter = nn.Parameter
_LOAD = inspect.unwrap(nn.Module.load_state_dict).__code__
_module = nn.modules.module
_compiler: Any = (
    torch.compiler if has(torch.compiler, "_is_exporting_flag") else substitutes.Compiler()
)
_is_tracing = find("torch._C:_is_tracing", substitutes.is_tracing)
_transforms_active = find("torch._C:_are_functorch_transforms_active")
_has_storage = find("torch._C:_has_storage")
_function_mode_enabled = find("torch._C:_is_torch_function_mode_enabled")
has_storage, has_function_mode = _has_storage, _function_mode_enabled
push_saved_tensor_hooks = find("torch._C:_autograd._push_saved_tensors_default_hooks")
pop_saved_tensor_hooks = find("torch._C:_autograd._pop_saved_tensors_default_hooks")
is_cudnn_enabled = find("torch._C:_get_cudnn_enabled")
without_function_modes = find("torch._C:DisableTorchFunction")
without_subclasses = find("torch._C:DisableTorchFunctionSubclass")
_is_fwd_grad_enabled = find("torch._C:_is_fwd_grad_enabled")
_call_boxed = find("torch._C:_dispatch_call_boxed")
_select_conv_backend = find("torch._C:_select_conv_backend")
_conv_backend_format = find("torch._C:_conv_determine_backend_memory_format")
_set_strategy = find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_SKIP = find("torch._C:_dynamo.eval_frame._FrameAction.SKIP")
_AS_USUAL = find("torch._C:_dynamo.eval_frame._FrameAction.DEFAULT")
_SingleLevelFunction = find("torch.autograd.function:_SingleLevelFunction")
_compiled_autograd_key = find("torch.autograd:Function._compiled_autograd_key")
_FunctionalTensor = find("torch._subclasses.functional_tensor:FunctionalTensor")
_WeightNorm = find("torch.nn.utils.parametrizations:_WeightNorm")
lazy_clone = find("torch:_lazy_clone")
is_copy_on_write = find("torch._C:_is_cow_tensor", lambda tensor: False)
_storage_holders = find("torch._C:_storage_Use_Count")
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"

has(torch, "_check")  # For _spec/symbolic.py.
has(Tensor, "_use_count", "_version")
has(torch.UntypedStorage, "_cdata")
has(forward_ad, "_current_level", "_set_fwd_grad_enabled")
has(_CONVOLUTION, "_handle", "_schema")
has(_module, *[f"_global{name}" for name in _HOOKS])
_layer = nn.Conv1d.__new__(nn.Conv1d)
_layer.reset_parameters = lambda: None  # type: ignore[method-assign] # It draws random numbers.
nn.Conv1d.__init__(_layer, 1, 1, 1, device="meta")
# Our layers override or read these.
has(_layer, "_conv_forward", "_reversed_padding_repeated_twice", "_apply", "_load_from_state_dict")
_HAS_TABLES = has(_layer, "_parameters", "_buffers", "_modules")
_HAS_HOOKS = has(_layer, *_HOOKS, "_state_dict_hooks", "_load_state_dict_pre_hooks")
_WrappedHook: Any = ()  # The class in which torch keeps a hook before loading.
if _HAS_HOOKS:
    _layer.register_load_state_dict_pre_hook(print)
    (_hook,) = _layer._load_state_dict_pre_hooks.values()
    _WrappedHook = type(_hook) if has(_hook, "hook", "with_module") else ()

COMPLETE = not lookup.missing
if not COMPLETE:
    lookup.warn_once("its functions and layers run on stock operators, and enable() does nothing")

# Fake and functional tensors stand in for plain ones while torch traces a program.
PLAIN_TYPES = frozenset({Tensor, _Parameter, FakeTensor, _FunctionalTensor} if COMPLETE else ())


def is_recording() -> bool:
    """Whether `torch.export`, `torch.jit.trace` or an ONNX exporter is recording this call."""
    # torch 2.11 answers True to `is_exporting()` under torch.compile too, so read its flag.
    return _compiler._is_exporting_flag or (not _is_dynamo_compiling() and _is_tracing())


@contextmanager
def not_exporting() -> Iterator[None]:
    """AOTInductor counts as an export while it compiles, but its graph may hold our operators."""
    before, _compiler._is_exporting_flag = _compiler._is_exporting_flag, False
    try:
        yield
    finally:
        _compiler._is_exporting_flag = before


def is_capturing() -> bool:
    """Whether a graph is being recorded, by those or by `torch.compile`."""
    return _is_dynamo_compiling() or _compiler._is_exporting_flag or _is_tracing()


def is_plain_eager(tensors: tuple[Any, ...]) -> bool:
    """Whether reverse-mode autograd is all that must see a call on these optional tensors."""
    if not COMPLETE or is_capturing() or _transforms_active() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        kind = type(tensor)
        # The wrappers of vmap and torch.func have type Tensor too, but no storage.
        if not (kind is _Parameter or tensor is None or (kind is Tensor and _has_storage(tensor))):
            return False
    return not _function_mode_enabled()


def is_transforming() -> bool:
    """Whether a graph is being captured, or torch.func or forward mode is at work."""
    return (
        _is_dynamo_compiling()
        or _compiler._is_exporting_flag
        or _is_tracing()
        or _transforms_active()
        or forward_ad._current_level >= 0
    )


def is_real(tensor: Any) -> bool:
    """Whether this optional tensor is neither a subclass nor a wrapper of torch.func."""
    return tensor is None or (type(tensor) in (Tensor, _Parameter) and _has_storage(tensor))


def is_shallow(tensor: Tensor) -> bool:
    """Whether a subclass leaves operators alone, so that its storage holds its values."""
    return COMPLETE and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_intercepting() -> bool:
    """Whether Dynamo or a `__torch_function__` mode must see a call, which `boxed` would hide."""
    return _is_dynamo_compiling() or _function_mode_enabled()


def boxed(op: Operator) -> Callable[..., Any]:
    """`op` without its search for `__torch_function__`, which plain eager calls do not need."""
    return partial(_call_boxed, op._handle) if COMPLETE else op


def hide_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo from compiling a kernel's frames, without importing it or wrapping the call."""
    if COMPLETE:
        _set_strategy(kernel.__code__, _Strategy(_SKIP, _SKIP))
    return kernel


def start_dynamo_below(method: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo may inline it, but starts no graph there: all its classes would share one limit."""
    if COMPLETE:
        _set_strategy(method.__code__, _Strategy(_SKIP, _AS_USUAL))
    return method


def constant_in_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def single_level_apply(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd Function that acts at the current level of torch.func only."""
    methods["_compiled_autograd_key"] = _compiled_autograd_key
    namespace = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name, (_SingleLevelFunction,), namespace)
    return function.apply


def grad_modes() -> GradModes:
    """Whether reverse mode and forward mode are on."""
    return torch.is_grad_enabled(), _is_fwd_grad_enabled()


@contextmanager
def using_grad_modes(reverse: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
        yield


def primal(tensor: Tensor) -> Tensor:
    """`tensor` without its tangent. Compiled code opens a dual level behind Python's back."""
    return forward_ad.unpack_dual(tensor, level=0).primal


def is_differentiating(tensors: tuple[Any, ...]) -> bool:
    """Whether autograd, in either mode, or torch.func may act on a call on these tensors."""
    if not COMPLETE or _transforms_active() or forward_ad._current_level >= 0:
        return True
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_held_elsewhere(tensor: Tensor) -> bool:
    """Whether more than its Python object holds `tensor`: a running call, a view, or DLPack."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int:
    """A number that each write in place changes, unless `tensor` is an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def is_storage_shared(storage: torch.UntypedStorage) -> bool:
    """Whether more than one tensor lies in `storage`. A NumPy array of it holds one."""
    return _storage_holders(storage._cdata) > 2


def current_load() -> tuple[dict[str, Any], bool]:
    """The `_metadata` and `strict` of the running `load_state_dict`, which no hook is given."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _LOAD:
        frame = frame.f_back
    given = {} if frame is None else frame.f_locals
    return getattr(given.get("state_dict"), "_metadata", None) or {}, bool(given.get("strict"))


def only_runs_forward(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward`, with no hook or wrapper around it."""
    return COMPLETE and not (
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
    return module._parameters if _HAS_TABLES else dict(module.named_parameters(recurse=False))


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers if _HAS_TABLES else dict(module.named_buffers(recurse=False))


def set_buffers(module: torch.nn.Module, table: dict[str, Any]) -> None:
    if _HAS_TABLES:
        module._buffers = table


def untie(module: torch.nn.Module, original: torch.nn.Module) -> None:
    """Gives a shallow copy its own tensors, and points its hooks before loading at itself."""
    if not (_HAS_TABLES and _WrappedHook):
        return vars(module).update(copy.deepcopy(vars(module), {id(original): module}))
    module._parameters, module._buffers = copy.deepcopy((module._parameters, module._buffers))
    hooks = module._load_state_dict_pre_hooks = copy.copy(module._load_state_dict_pre_hooks)
    for key, hook in hooks.items():
        if isinstance(hook, _WrappedHook) and hook.with_module:
            hooks[key] = _WrappedHook(hook.hook, module)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its children by name, with a repeated one each time."""
    if _HAS_TABLES:
        return dict(module._modules)
    listed = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in listed if name and "." not in name}


def weight_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """Its hooks before `forward`, after `state_dict` and before loading, by id."""
    if not _HAS_HOOKS:
        return {}, {}, {}
    return module._forward_pre_hooks, module._state_dict_hooks, module._load_state_dict_pre_hooks


def bare_hook(hook: Any) -> Any:
    """The function that was registered as a hook before loading."""
    return hook.hook if isinstance(hook, _WrappedHook) else hook


def pruned_name(hook: Any) -> str | None:
    """The tensor that a pruning hook masks. Only a hook in use has the name to look up."""
    if has(hook, "_tensor_name"):
        return hook._tensor_name
    lookup.warn_once("freeze leaves pruned weights to be masked at each call")
    return None


def weight_norm_axis(parametrizations: Any) -> int | None:
    """The `dim` of a list of parametrizations that is just a weight norm."""
    alone = [type(each) for each in parametrizations] == [_WeightNorm]
    return parametrizations[0].dim if alone else None


def is_weight_norm_loader(hook: Any) -> bool:
    """Whether `parametrizations.weight_norm` registered this hook, which cannot be pickled."""
    return getattr(hook, "__qualname__", "") == "weight_norm.<locals>._weight_norm_compat_hook"


def stock_conv_format(input: Tensor, weight: Tensor, *arguments: Any) -> torch.memory_format:
    """The layout of `torch.convolution(input, weight, None, *arguments)`, without running it."""
    backend = _select_conv_backend(input, weight, None, *arguments)
    return _conv_backend_format(input, weight, backend)


def known_number(example: Any) -> Any:
    """What Dynamo knows of a fake tensor without axes: its number, a symbol for that, or None."""
    if type(example) is not FakeTensor or example.dim() > 0:
        return None
    constant = getattr(example, "constant", None)
    return getattr(example, "item_memo", None) if constant is None else constant.item()


def schema(op: Operator) -> torch.FunctionSchema:
    return op._schema


def inductor(
    mode: str | None,
    options: dict[str, Any] | None,
    guard: Callable[[Any], Any],
    for_cpp_wrapper: Callable[[torch.fx.GraphModule], None],
) -> Callable[..., Any] | None:
    """The backend that `torch.compile` makes of these arguments, with `guard` on its loop splits.

    A graph that gets a C++ wrapper goes through `for_cpp_wrapper` first. The result is None if a
    name is missing. These are looked up late, since they import Inductor.
    """
    from unittest import mock

    Wrapper = find("torch:_TorchCompileInductorWrapper")
    compile_fx = find("torch._inductor.compile_fx:compile_fx")
    compile_graph = find("torch._inductor.compile_fx:compile_fx_inner")
    Scheduling = find("torch._inductor.codegen.cpp:CppScheduling")
    wraps_in_cpp = find("torch._inductor.config:cpp_wrapper")
    if not COMPLETE or None in (Wrapper, compile_fx, compile_graph, Scheduling, wraps_in_cpp):
        lookup.warn_once("its torch.compile backend is plain Inductor")
        return None
    # The last one is `dynamic`, which only Dynamo acts on.
    wrapper = Wrapper(mode, options, None)

    def guarded(*arguments: Any, **keywords: Any) -> Any:
        """Inductor calls it for the backward graph too, which it may compile much later."""
        split = getattr(Scheduling, "try_loop_split", None)
        with (
            cache_key.of_the_backend(),
            mock.patch.object(Scheduling, "try_loop_split", guard(split), create=True),
        ):
            return compile_graph(*arguments, **keywords)

    def compile(module: torch.fx.GraphModule, inputs: Any) -> Any:
        if wrapper.config.get("cpp_wrapper", wraps_in_cpp):
            for_cpp_wrapper(module)
        with cache_key.of_the_backend():
            return compile_fx(module, inputs, inner_compile=guarded, config_patches=wrapper.config)

    return compile


def plain_inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """Stock's backend, by either of two names. Without both, a graph runs eagerly."""
    if Wrapper := find("torch:_TorchCompileInductorWrapper"):
        return Wrapper(mode, options, None)
    if named := find("torch._dynamo:lookup_backend"):
        return named("inductor")
    return lambda module, _: module.forward
