"""A packed weight follows every write, in eager and in compiled code."""

import io

import pytest
import torch
from forcing import PRIVATE
from torch import nn
from torch.testing import assert_close

import torch_pad_ext as tpe


def step(kind, one_element):
    def write(layer, new):
        layer.weight.grad = torch.zeros_like(new) if one_element else new
        layer.weight.grad[0, 0, 1] = 1
        optimizer = kind([layer.weight], lr=0.5, fused=True)
        optimizer.step()
        optimizer.zero_grad()

    return write


def in_inference_mode(layer, new):
    with torch.inference_mode():
        layer.load_state_dict({"weight": new * 2}, strict=False, assign=True)
        layer(torch.ones(1, 48, 300))
        layer.weight[0, 0, 1] = 1


def through_an_earlier(alias_of):
    def write(layer, new):
        alias = alias_of(layer.weight)
        for _ in range(3):
            layer(torch.ones(1, 48, 300))
        alias[0, 0, 1] = 1

    return write


def resized(layer, new):
    """As FSDP frees a weight, and gathers it again."""
    storage = layer.weight.untyped_storage()
    storage.resize_(0), storage.resize_(new.nbytes)
    layer.weight.copy_(new)


def grown(layer, new):
    """Asking for the address first ends the sharing, which torch's own resizing does not."""
    layer.weight.data_ptr()
    layer.weight.resize_(2 * new.numel()).resize_(new.shape).copy_(new)


WRITES = {
    "grown": grown,
    "one element": lambda layer, new: layer.weight[0, 0, 1].fill_(1),
    "data": lambda layer, new: layer.weight.data[5, 7].fill_(1),
    "swap_tensors": lambda layer, new: torch.utils.swap_tensors(
        layer.weight, nn.Parameter(new, requires_grad=False)
    ),
    "set_": lambda layer, new: layer.weight.set_(new),
    "new data": lambda layer, new: nn.utils.vector_to_parameters(new.flatten(), [layer.weight]),
    "new parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new, False)),
    "assign": lambda layer, new: layer.load_state_dict({"weight": new}, False, assign=True),
    "inference tensor": in_inference_mode,
    "foreach": lambda layer, new: torch._foreach_add_([layer.weight], [new]),
    "numpy": lambda layer, new: layer.weight.numpy().__setitem__((0, 0, 1), 1),
    "DLPack": lambda layer, new: torch.from_dlpack(layer.weight)[0, 0, 1].fill_(1),
    "storage": lambda layer, new: layer.weight.untyped_storage().copy_(new.untyped_storage()),
    "resized storage": resized,
    "shared memory": through_an_earlier(lambda weight: weight.share_memory_()),
    "earlier array": through_an_earlier(torch.Tensor.numpy),
    "earlier DLPack": through_an_earlier(torch.from_dlpack),
    "earlier view": through_an_earlier(lambda weight: weight.data[:2]),
    "fused Adam": step(torch.optim.Adam, False),
    "fused SGD, one element": step(torch.optim.SGD, True),
}


def frozen_layer():
    return tpe.freeze(nn.ConvTranspose1d(48, 40, 8, 4)), torch.randn(1, 48, 300)


def assert_current(output, layer, x):
    expected = torch.conv_transpose1d(x.double(), layer.weight.double(), layer.bias.double(), 4)
    assert_close(output, expected.float(), rtol=1e-4, atol=1e-4)


def call(layer, x):
    return layer(x)


COMPILED = {
    "eager": call,
    "the backend": torch.compile(call, backend="torch_pad_ext"),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("route", COMPILED)
def test_a_packed_weight_is_never_stale(write, route):
    (layer, x), run = frozen_layer(), COMPILED[route]
    before = run(layer, x)
    assert PRIVATE.packed_size(layer.weight) > 0
    WRITES[write](layer, torch.randn_like(layer.weight) / 20)
    assert not torch.allclose(before, run(layer, x), atol=0.01)
    assert_current(run(layer, x), layer, x)


def test_another_backend_follows_writes_before_and_between_its_calls():
    layer, x = frozen_layer()
    compiled = torch.compile(layer, backend="aot_eager")
    for tap in range(2):
        layer(x)
        layer.weight.data[5, 7, tap] = 3
        assert_current(compiled(x), layer, x)


@pytest.mark.parametrize("route", COMPILED)
def test_a_weight_is_packed_again_after_writes_and_after_saving(route):
    (layer, x), run = frozen_layer(), COMPILED[route]
    for _ in range(6):
        layer.weight.data[0, 0, 0] += 1
        assert_current(run(layer, x), layer, x)
    torch.save(layer.state_dict(), io.BytesIO())
    for _ in range(8):
        run(layer, x)
    assert PRIVATE.packed_size(layer.weight) > 0


def test_watching_copies_nothing():
    layer, x = frozen_layer()
    address = torch._C._data_address(layer.weight)
    layer(x), COMPILED["the backend"](layer, x), layer.state_dict()
    assert torch._C._is_cow_tensor(layer.weight) and torch._C._data_address(layer.weight) == address


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_loaded_weight_is_packed_and_can_be_written(is_zip):
    (layer, x), file = frozen_layer(), io.BytesIO()
    torch.save(layer, file, _use_new_zipfile_serialization=is_zip)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_current(COMPILED["the backend"](loaded, x), layer, x)
    assert PRIVATE.packed_size(loaded.weight) > 0
    loaded.weight.mul_(2)
    assert_current(loaded(x), loaded, x)
