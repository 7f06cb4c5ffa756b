"""How the CUDA library is loaded and chosen. None of this needs a GPU."""

import ctypes
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import torch_pad_ext
from torch_pad_ext._ops import cuda, library

# Where setup.py should have built the library, a missing one is a failure.
builds_cuda = shutil.which("nvcc") and os.environ.get("TORCH_PAD_EXT_CUDA") != "0"
needs_cuda_build = pytest.mark.skipif(
    torch.version.cuda is None or not (library.CUDA_BINARY.exists() or builds_cuda),
    reason="needs a CUDA build of torch, and the CUDA library",
)


@needs_cuda_build
@pytest.mark.parametrize("op", library.REFERENCES, ids=str)
def test_a_compiled_cuda_kernel_is_registered(op):
    table = torch._C._dispatch_dump(op.name()).splitlines()
    (kernel,) = [line for line in table if line.startswith("CUDA:")]
    assert "bindings/cuda/device.cpp" in kernel


@needs_cuda_build
def test_torch_has_the_stream_function_that_the_library_looks_up():
    loaded = ctypes.CDLL("libtorch_cuda.so", os.RTLD_LAZY | os.RTLD_NOLOAD)
    assert hasattr(loaded, "aoti_torch_get_current_cuda_stream")


# Dispatching under the CUDA key runs what a CUDA tensor would run.
WITHOUT_THE_LIBRARY = """
import warnings, torch
torch.version.cuda = torch.version.cuda or "13.0"
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import torch_pad_ext
    assert not [w for w in caught if "nvcc" in str(w.message)]
    keys, ops = torch.DispatchKeySet(torch.DispatchKey.CUDA), torch.ops.torch_pad_ext
    x = torch.tensor([[[1.0, 2.0]]])
    assert ops.pad.default.redispatch(keys, x, [1, 1], [0], 7.0).tolist() == [[[7, 1, 2, 7]]]
    y = ops.conv_transpose.default.redispatch(keys, x, x, None, [3], [1], [0], [1], 1, [0])
    assert y.tolist() == [[[1, 4, 4]]]
(warning,) = [str(w.message) for w in caught if "nvcc" in str(w.message)]
assert "reference" in warning and "_cuda.abi3.so" in warning
"""


def test_without_the_library_the_reference_runs_and_warns_once(tmp_path):
    package = Path(torch_pad_ext.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("_cuda.*"))
    subprocess.run([sys.executable, "-c", WITHOUT_THE_LIBRARY], cwd=tmp_path, check=True)


@needs_cuda_build
def test_stocks_calls_pass_through_us_only_once_they_may_be_tuned():
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", REGISTRATION], check=True)


# That they are registered also shows that each of stock's functions was found.
REGISTRATION = """
import torch, torch_pad_ext as tpe
def ours():
    names = "convolution", "convolution_backward", "reflection_pad2d", "replication_pad1d_backward"
    tables = [torch._C._dispatch_dump("aten::" + name).splitlines() for name in names]
    kernels = [line for table in tables for line in table if line.startswith("CUDA:")]
    return sum("cuda/enable.cpp" in line for line in kernels)
with tpe.tune():
    assert ours() == 0
with tpe.enable():
    assert ours() == 0
    with tpe.tune():
        assert ours() == 4
assert not torch.cuda.is_initialized()
"""


def test_a_device_that_cannot_run_our_code_is_asked_once_and_not_chosen(monkeypatch):
    asked = []

    def obstacle(index):
        asked.append(index)
        return list(b"no kernel image" * (index == 1))

    monkeypatch.setattr(cuda, "IS_LOADED", True)
    monkeypatch.setattr(cuda, "_ops", SimpleNamespace(cuda_obstacle=obstacle))
    monkeypatch.setattr(cuda, "_obstacle", functools.cache(cuda._obstacle.__wrapped__))
    with FakeTensorMode():
        tensors = [torch.empty(4, device=f"cuda:{index}") for index in (0, 1, 1, 0)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.warns(UserWarning, match="on cuda:1 .no kernel image") as caught:
        assert [cuda.has_kernels(tensor) for tensor in tensors] == [True, False, False, True]
    assert len(caught) == 1 and asked == [0, 1]
