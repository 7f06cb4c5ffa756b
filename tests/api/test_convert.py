"""`convert` and `revert` change the classes of layers, and nothing else."""

import copy

import pytest
import torch
from models import assert_same_training_step, image, stock_and_ours
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import torch_pad_ext as tpe


def test_a_converted_model_gives_the_same_answers(device):
    stock, ours = stock_and_ours(device=device)
    for theirs, mine in zip(stock, ours, strict=True):
        assert type(mine) is getattr(tpe, type(theirs).__name__, nn.Tanh)
    assert_same_training_step(ours, stock, image(device=device))


@pytest.mark.parametrize("name", [name for name in tpe.__all__ if name in nn.modules.__all__])
def test_every_namesake_converts_and_reverts(name):
    stock = getattr(nn, name)
    if "Pad" in name:
        layer = stock(1, 0.5) if "Constant" in name else stock(1)
    else:
        layer = stock(2, 2, 1) if "Transpose" in name else stock(2, 2, 1, padding_mode="reflect")
    assert tpe.convert(layer) is layer and type(layer) is getattr(tpe, name)
    assert type(tpe.convert(layer)) is getattr(tpe, name)
    assert tpe.revert(layer) is layer and type(layer) is stock


def test_parameters_hooks_sharing_and_mode_are_kept():
    layer, seen = nn.ConvTranspose1d(2, 2, 3).eval(), []
    model = nn.Sequential(layer, nn.Sequential(layer))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    handle = layer.register_forward_hook(lambda module, *_: seen.append(type(module)))
    tpe.convert(model)(torch.ones(1, 2, 3))
    handle.remove()
    model(torch.ones(1, 2, 3))
    assert seen == [tpe.ConvTranspose1d] * 2
    assert model[0] is model[1][0] is layer and not layer.training
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys


def test_subclasses_and_zero_padded_convolutions_are_left_alone():
    class Mine(nn.ConvTranspose1d):
        pass

    class MineToo(tpe.ConvTranspose1d):
        pass

    normed = parametrizations.weight_norm(Mine(1, 1, 1))
    model = nn.Sequential(Mine(1, 1, 1), MineToo(1, 1, 1), normed, nn.Conv1d(1, 1, 3, padding=1))
    classes = list(map(type, model))
    assert list(map(type, tpe.convert(model))) == classes
    assert list(map(type, tpe.revert(model))) == classes


def test_a_parametrized_layer_converts_apart_from_its_copies():
    stock = parametrizations.weight_norm(nn.ConvTranspose2d(2, 3, 2))
    ours, x = tpe.convert(copy.deepcopy(stock)), image()
    assert not isinstance(stock, tpe.ConvTranspose2d)
    assert not isinstance(tpe.revert(copy.deepcopy(ours)), tpe.ConvTranspose2d)
    parametrize.remove_parametrizations(ours, "weight")
    assert type(ours) is tpe.ConvTranspose2d
    torch.testing.assert_close(ours(x), stock(x))


def test_a_frozen_model_reverts():
    stock, x = stock_and_ours()[0], image()
    reverted = tpe.revert(tpe.freeze(stock))
    assert [(type(m), vars(m).keys()) for m in reverted] == [
        (type(m), vars(m).keys()) for m in stock
    ]
    assert torch.equal(reverted(x), stock(x))


def test_revert_leaves_what_stock_cannot_express():
    model = nn.Sequential(
        tpe.SymmetricPad1d(1),
        tpe.ConvTranspose1d(1, 1, 4, 2, "causal"),
        tpe.ConvTranspose1d(1, 1, 4, 2, [(0, 1)]),
        tpe.ConvTranspose1d(1, 1, 4, 2, 1, padding_mode="reflect"),
        tpe.Conv1d(1, 1, 3, padding=1, padding_mode="symmetric"),
    )
    classes = list(map(type, model))
    assert list(map(type, tpe.revert(model))) == classes


@pytest.mark.parametrize("padding", [0, (1, 2), "same", "valid"])
def test_zero_padded_convolutions_convert_on_request(padding):
    stock = nn.Sequential(nn.Conv2d(2, 3, 3, padding=padding), nn.Conv2d(3, 2, 1))
    ours = tpe.convert(copy.deepcopy(stock), convolutions=True)
    assert list(map(type, ours)) == [tpe.Conv2d] * 2
    assert_same_training_step(ours, stock, image())
    assert list(map(type, tpe.revert(ours))) == [nn.Conv2d] * 2
    with pytest.raises(TypeError, match="convolutions must be True or False, got 'all'"):
        tpe.convert(ours, convolutions="all")
