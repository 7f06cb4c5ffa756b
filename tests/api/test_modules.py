"""Each layer stands in for its stock namesake."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from models import assert_same_training_step, image, stock_and_ours
from torch import nn
from torch.nn.utils import parametrizations, prune

import torch_pad_ext as tpe

# The name without its rank, and the constructor's arguments.
LAYERS = [
    ("ConstantPad", (2, 3.5), {}),
    ("ZeroPad", (1,), {}),
    ("ReflectionPad", (2,), {}),
    ("ReplicationPad", (2,), {}),
    ("CircularPad", (2,), {}),
    ("ConvTranspose", (4, 6, 3), {}),
    ("ConvTranspose", (4, 6, 3, 2, 1, 1, 2, False, 2), {}),
    ("Conv", (4, 6, 3, 2, 1), {}),
    ("Conv", (4, 6, 3, 2, 1), {"padding_mode": "reflect"}),
    ("Conv", (4, 6, 2), {"padding": "same", "dilation": 3, "padding_mode": "circular"}),
]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("name", "arguments", "options"), LAYERS)
def test_a_layer_is_its_namesake(name, arguments, options, rank, device):
    layers = []
    for package in (nn, tpe):
        torch.manual_seed(3)
        layers.append(getattr(package, f"{name}{rank}d")(*arguments, **options).to(device))
    stock, ours = layers
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    assert vars(ours).keys() == vars(stock).keys()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, 4, *(3, 4, 5)[:rank], device=device)
    assert_same_training_step(ours, stock, x)
    assert_same_training_step(ours, stock, x[0])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_symmetric_layers_equal_numpy(rank, device):
    x, layer = torch.randn(2, 3, 4), getattr(tpe, f"SymmetricPad{rank}d")
    pairs = [(0, 0)] * (3 - rank) + [(1, 2)] * rank
    assert layer((1, 2) * rank)(x.to(device)).tolist() == np.pad(x, pairs, "symmetric").tolist()
    assert repr(layer(1)) == f"SymmetricPad{rank}d({(1, 1) * rank})"
    with pytest.raises(ValueError, match=r"got \(1, 2, 3\)"):
        layer((1, 2, 3))


@pytest.mark.parametrize("size", [(7, 10), (8, 12), (2, 3, 8, 11), torch.Size([7, 11])])
def test_output_size(size, device):
    stock, ours = stock_and_ours(nn.ConvTranspose2d(2, 3, 3, (2, 3), (0, 1)), device=device)
    x = image(device=device)
    torch.testing.assert_close(ours(x, output_size=size), stock(x, output_size=size))
    torch.testing.assert_close(ours(x[0], size[-3:]), stock(x[0], size[-3:]))


def test_a_layer_reads_its_weight_and_attributes_at_each_call(device):
    stock, ours = stock_and_ours(nn.ConvTranspose2d(2, 3, 3), device=device)
    x = image(device=device)
    ours(x)
    for layer in (stock, ours):
        layer.weight.data.mul_(2)
        layer.stride, layer.padding = (2, 1), (1, 0)
    torch.testing.assert_close(ours(x), stock(x))
    stock.weight = ours.weight = nn.Parameter(torch.randn(2, 3, 2, 5, device=device))
    torch.testing.assert_close(ours(x), stock(x))


def test_state_dicts_load_both_ways(device):
    (stock, _), (_, ours) = stock_and_ours(device=device), stock_and_ours(device=device)
    other, x = stock_and_ours(device=device)[0], image(device=device)
    ours.load_state_dict(stock.state_dict())
    other.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(x), stock(x))
    assert torch.equal(other(x), stock(x))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_copies_keep_their_classes_and_values(clone, device):
    ours = stock_and_ours(device=device)[1]
    ours.extend([tpe.SymmetricPad2d(1), tpe.PadNd({0: (1, 0)}, "wrap"), tpe.PadToMultiple(4)])
    cloned, x = clone(ours), image(device=device)
    assert list(map(type, cloned)) == list(map(type, ours))
    assert torch.equal(cloned(x), ours(x))


def test_pickles_name_no_private_module():
    for name in tpe.__all__:
        assert b"torch_pad_ext._" not in pickle.dumps(getattr(tpe, name))


def test_meta_device_and_skip_init(device):
    stock, ours = stock_and_ours(device="meta")
    assert ours(image(device="meta")).shape == stock(image(device="meta")).shape
    with torch.device("meta"):
        assert tpe.ConvTranspose1d(2, 3, 4).weight.is_meta
    state = torch.get_rng_state()
    for kind, kernel in [(tpe.ConvTranspose2d, 3), (tpe.Conv2d, 3), (tpe.ConvTransposeNd, (3, 3))]:
        layer = nn.utils.skip_init(kind, 2, 2, kernel, device=device)
        assert layer.weight.device.type == device and layer.weight.shape == (2, 2, 3, 3)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_lazy_layers(rank, device):
    name, x = f"ConvTranspose{rank}d", torch.randn(2, 4, *[3] * rank, device=device)
    stock, ours = (
        getattr(p, f"Lazy{name}")(6, 3, 2, 1, groups=2, device=device) for p in (nn, tpe)
    )
    assert isinstance(ours, type(stock))
    outputs = []
    for layer in (stock, ours, tpe.convert(type(stock)(6, 3, 2, 1, groups=2, device=device))):
        torch.manual_seed(1)
        outputs.append(layer(x))
        assert type(layer) is getattr(nn if layer is stock else tpe, name)
        torch.testing.assert_close(outputs[-1], outputs[0])


WRAPPERS = {
    "old weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("convert_first", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_reparametrized_weights(wrapper, convert_first, device):
    def build(before, after):
        torch.manual_seed(2)
        return after(WRAPPERS[wrapper](before(nn.ConvTranspose2d(2, 5, 3, 2, device=device))))

    stock = build(tpe.revert, tpe.revert)
    ours = build(tpe.convert, lambda m: m) if convert_first else build(tpe.revert, tpe.convert)
    assert isinstance(ours, tpe.ConvTranspose2d)
    for _ in range(2):  # Each call advances spectral_norm's power iteration, by one step.
        assert_same_training_step(ours, stock, image(device=device))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
