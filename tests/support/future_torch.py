"""Uses the package on a torch that has lost a private name.

    echo '[["torch._C:_has_storage", ["calls", "models"]]]' | python tests/support/future_torch.py

Torch is imported once, and each entry's names are lost in a fork, which runs these `CHECKS`. It
prints what went wrong for each, as JSON. A later torch would have stopped using a name too, so
only the package misses it.
"""

import copy
import functools
import gc
import importlib
import io
import json
import os
import pkgutil
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from released_models import MODELS
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

RELEASED = Path(__file__).parents[1] / "released"
# The forks share the package's bytecode, wherever Python has been told to write none.
BYTECODE = tempfile.TemporaryDirectory()


def is_ours(frame):
    while frame.f_globals["__name__"] == "pkgutil" or frame.f_code.co_name == "hidden_get":
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("torch_pad_ext")


def lose(path):
    """A class loses the attribute for its instances, and failing that for itself."""
    module, _, attributes = path.partition(":")
    if not attributes:
        return lose_module(module)
    *owners, name = attributes.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(owners)}")
    if isinstance(owner, types.ModuleType):
        kind = type("Module", (type(owner),), {})
        types.ModuleType.__setattr__(owner, "__class__", kind)
        owner = kind
    elif name in (
        "CPU",
        "Mkldnn",
        "MkldnnEmpty",
        "SKIP",
        "DEFAULT",
        "_compiled_autograd_key",
        "_use_count",
        "_cdata",
        "_version",
    ):
        return setattr(owner, name, HiddenInClass(getattr(owner, name)))

    def hiding(read):
        def hidden_get(self, key):
            if key == name and is_ours(sys._getframe(1)):
                raise AttributeError(name)
            return read(self, key)

        return hidden_get

    for method in "__getattribute__", "__getattr__":
        if hasattr(owner, method):
            setattr(owner, method, hiding(getattr(owner, method)))


class HiddenInClass:
    def __init__(self, value):
        self.value = value

    def __get__(self, instance, kind):
        if is_ours(sys._getframe(1)):
            raise AttributeError
        binds = instance is not None and hasattr(self.value, "__get__")
        return self.value.__get__(instance, kind) if binds else self.value


def lose_module(name):
    def import_module(wanted, package=None, real=importlib.import_module):
        if wanted == name and is_ours(sys._getframe(1)):
            raise ModuleNotFoundError(name)
        return real(wanted, package)

    importlib.import_module = import_module


def stop_calling_conv_forward():
    def forward(self, x):
        mode = self.padding_mode.replace("zeros", "constant")
        padded = F.pad(x, [each for each in self.padding[::-1] for _ in range(2)], mode)
        return F.conv2d(padded, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)

    del nn.Conv1d._conv_forward, nn.Conv2d._conv_forward, nn.Conv1d.__base__._conv_forward
    nn.Conv2d.forward = forward


def stop_keeping_widths():
    def construct(self, *arguments, real=nn.Conv1d.__base__.__init__, **keywords):
        real(self, *arguments, **keywords)
        del self._reversed_padding_repeated_twice

    nn.Conv1d.__base__.__init__ = construct
    stop_calling_conv_forward()
    nn.Conv1d._conv_forward = nn.Conv2d._conv_forward = None


# Our layers have their own of these names, so it is stock's that must change.
CHANGES = {
    "_conv_forward": stop_calling_conv_forward,
    "_reversed_padding_repeated_twice": stop_keeping_widths,
}


def assert_same(actual, expected, *leaves):
    assert_close(actual, expected)
    grad = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (actual, expected)))


def check_calls(tpe):
    x = torch.randn(2, 2, 9, dtype=torch.float64, requires_grad=True)
    w = torch.randn(2, 2, 3, dtype=torch.float64, requires_grad=True)
    mirrored = torch.cat([x[..., :2].flip(-1), x, x[..., -1:]], -1)
    assert_same(tpe.pad(x, (2, 1), "symmetric"), mirrored, x)
    assert tpe.pad(torch.tensor([1, 2], dtype=torch.uint16), (1, 0), "wrap").tolist() == [2, 1, 2]
    assert tpe.conv_transpose1d(x[..., :0], w, stride=3).shape == (2, 2, 0)
    assert_same(tpe.conv_transpose1d(x, w, stride=2), F.conv_transpose1d(x, w, stride=2), x, w)

    def stock(x):
        return F.conv1d(F.pad(x, (2, 0), "reflect"), w)

    assert_same(tpe.conv1d(x, w, padding="causal", padding_mode="reflect"), stock(x), x, w)
    layer = tpe.Conv1d(2, 2, 3, padding="causal", padding_mode="reflect", bias=False)
    layer.weight = nn.Parameter(w.detach())
    assert_close(layer(x), stock(x))
    assert tpe.explain(layer, x).algorithm == "aten"

    def operator(x, w):
        return torch.ops.torch_pad_ext.padded_conv(x, w, None, [9], [1], [2], [1], 1, [1])

    assert_same(operator(x, w), stock(x), x, w)
    with torch.autocast("cpu"):
        assert operator(x.float(), w.float()).dtype == torch.bfloat16
    with tpe.enable(), torch.no_grad():
        assert_close(stock(x), operator(x, w))
    assert torch.ops._torch_pad_ext.pads_run() == 0


def check_models(tpe):
    def make():
        return nn.Sequential(
            nn.ReflectionPad2d(1),
            parametrizations.weight_norm(nn.ConvTranspose2d(2, 2, 3, 2)),
            nn.BatchNorm2d(2),
            nn.Conv2d(2, 2, 3, padding=(1, 2), padding_mode="circular"),
            nn.ReLU(),
        ).eval()

    model, x = make(), torch.randn(2, 2, 4, 5, requires_grad=True)
    assert_same(tpe.convert(copy.deepcopy(model))(x), model(x), x)
    frozen = tpe.freeze(make())
    frozen.load_state_dict(tpe.freeze(model).state_dict())
    with torch.no_grad():
        assert_close(frozen(x), model(x))
        assert_close(tpe.revert(frozen)(x), model(x))
        pruned = prune.l1_unstructured(nn.Conv2d(2, 2, 3), "weight", 0.5)
        assert_close(tpe.freeze(pruned)(x), pruned(x))


def check_saved_models(tpe):
    saved = torch.load(RELEASED / "0.1.0.pt", weights_only=False)
    for model in saved["pickled"], saved["frozen"], torch.jit.load(RELEASED / "0.1.0-scripted.pt"):
        assert_close(model(saved["input"]), saved["output"])
    more = torch.load(RELEASED / "0.1.0-more.pt", weights_only=False)
    (state, output), model = more["state_dicts"]["shared"], tpe.freeze(MODELS["shared"]())
    model.load_state_dict(state)
    assert_close(model(more["input"]), output)
    (state, output), model = more["state_dicts"]["nested"], tpe.freeze(MODELS["nested"]())
    model.load_state_dict(state)
    assert_close(model(more["input"]), output)


def check_scripted_models(tpe):
    layer, x = nn.Conv1d(2, 2, 3), torch.randn(2, 2, 9)
    assert_close(tpe.freeze(torch.jit.script(layer))(x), layer(x))


def check_tools(tpe):
    """These take longer, so only some names get them."""
    x, layer = torch.randn(2, 2, 9), tpe.Conv1d(2, 2, 3, padding=1, padding_mode="reflect")

    def stock(x):
        return F.conv1d(F.pad(x, (1, 1), "reflect"), layer.weight, layer.bias)

    file = io.BytesIO()
    torch.jit.save(torch.jit.script(layer), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_same(scripted(x.requires_grad_()), stock(x), x)
    traced = torch.jit.trace(layer, x)
    assert "torch_pad_ext::" not in str(traced.graph)
    assert_close(traced(x[..., 2:]), stock(x[..., 2:]))
    assert_close(tpe.freeze(traced)(x), stock(x))
    assert_close(torch.vmap(layer)(x), stock(x))
    assert "No route" in repr(tpe.report(layer, x))


def check_compiling(tpe):
    """The graph holds only a library call, so Inductor has no C++ to compile."""
    x, w = torch.randn(2, 4, 9), torch.randn(4, 4, 3)
    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(tpe.conv_transpose1d, backend="torch_pad_ext", fullgraph=True)
        assert_close(compiled(x, w), F.conv_transpose1d(x, w))
    assert torch._dynamo.utils.counters["aot_autograd"]["total"] == 2


CHECKS = {
    "calls": check_calls,
    "models": check_models,
    "saved": check_saved_models,
    "scripted": check_scripted_models,
    "tools": check_tools,
    "compiling": check_compiling,
}


def use_without(paths, checks):
    names = [path.replace(":", ".").rpartition(".")[2] for path in paths.split()]
    for name, path in zip(names, paths.split(), strict=True):
        CHANGES.get(name, functools.partial(lose, path))()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with mock.patch.multiple(sys, dont_write_bytecode=False, pycache_prefix=BYTECODE.name):
            import torch_pad_ext

        for check in checks:
            CHECKS[check](torch_pad_ext)
    (message,) = [str(each.message) for each in caught if "torch_pad_ext" in str(each.message)]
    assert all(name in message for name in names)


@functools.cache
def start_inductor():
    """Its first graph takes seconds, which each fork would repeat."""
    x = torch.ones(2, 2)
    torch.compile(lambda x: x @ x)(x)
    torch._dynamo.utils.counters.clear()


def in_a_fork(path, checks):
    """The traceback of what went wrong, or nothing."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        # Torch remakes its pool on the first use after a fork, without a lock. A CUDA build starts
        # many threads for autograd, which would race to do that, and abort.
        torch.set_num_threads(1)
        try:
            use_without(path, checks)
        except BaseException:
            os.write(writing, traceback.format_exc().encode())
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        error = pipe.read()
    status = os.waitpid(child, 0)[1]
    return f"{error}The process ended with status {status}." if status else error


if __name__ == "__main__":
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    # Torch imports much at the first backward pass and comparison, which each fork would repeat.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    assert_close(torch.ones(1), torch.ones(1))
    jobs = json.load(sys.stdin)
    errors = {}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    for path, checks in jobs:
        if "compiling" in checks:
            start_inductor()
        gc.freeze()  # A collection would have each fork copy all of torch's objects.
        errors[path] = in_a_fork(path, checks)
    print(json.dumps(errors))
