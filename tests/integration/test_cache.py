"""Inductor's caches serve a graph of ours again, but never to another version of this package."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close

import torch_pad_ext as tpe
from torch_pad_ext._ops import cache_key


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def hits(function, backend):
    """Trains it as a new process would. The graph has only library calls, so no C++ is compiled."""
    x, w = torch.randn(2, 4, 9, requires_grad=True), torch.randn(4, 4, 3, requires_grad=True)
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.config.patch(cache_key_tag="the user's"):
        y, expected = torch.compile(function, backend=backend)(x, w), F.conv_transpose1d(x, w)
        grad = torch.randn_like(y)
        assert_close(*(torch.autograd.grad(each, (x, w), grad) for each in (y, expected)))
        assert torch.compiler.config.cache_key_tag.startswith("the user's")
    assert_close(y, expected)
    return counters["aot_autograd"]["autograd_cache_hit"]


@pytest.mark.parametrize(
    "function, backend",
    [
        (lambda x, w: tpe.conv_transpose1d(x, w), "inductor"),
        (lambda x, w: F.conv_transpose1d(x, w), "torch_pad_ext"),
    ],
    ids=["inductor", "torch_pad_ext"],
)
def test_a_graph_is_cached_until_an_upgrade(function, backend, monkeypatch):
    assert [hits(function, backend) for _ in range(2)] == [0, 1]
    monkeypatch.setattr(cache_key, "__version__", "99.0")
    monkeypatch.setattr(cache_key, "_tag", cache_key._tag.__wrapped__)
    assert hits(function, backend) == 0


def test_eager_and_meta_calls_leave_the_key_alone():
    with torch.compiler.config.patch(cache_key_tag=""):
        for device in "cpu", "meta":
            tpe.pad(torch.ones(1, 3, device=device), (1, 1), "symmetric")
        assert torch.compiler.config.cache_key_tag == ""
