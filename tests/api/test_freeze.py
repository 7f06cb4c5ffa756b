"""`freeze` gives the same answers from weights packed once, and `explain` tells how."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import Calls
from forcing import PRIVATE
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import torch_pad_ext as tpe


def dense():
    return nn.ConvTranspose1d(48, 40, 8, stride=4, padding=2)


def batch_norm(channels, **options):
    norm = nn.BatchNorm2d(channels, **options)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 2)
    return norm


def close(actual, expected):
    assert_close(actual, expected.to(actual.dtype), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "make, sizes",
    [
        (dense, [(1,), (7,), (301,)]),
        (lambda: nn.ConvTranspose2d(35, 21, 4, 2, 1), [(1, 1), (5, 9), (31, 17)]),
        (lambda: nn.ConvTranspose2d(40, 48, 3, 2, 1, 1, groups=2), [(2, 1), (19, 23)]),
        (lambda: nn.ConvTranspose3d(16, 16, (2, 1, 4), 2), [(1, 1, 1), (5, 6, 7)]),
        (lambda: nn.ConvTranspose1d(8, 8, 12, 2, groups=8), [(3,), (70,)]),
    ],
)
def test_takes_any_size_and_leaves_the_original_alone(make, sizes, device):
    stock = make().to(device)
    frozen = tpe.freeze(stock)
    assert isinstance(frozen, type(stock)) and type(stock).__module__.startswith("torch.nn")
    assert stock.training and stock.weight.requires_grad
    assert not frozen.training and not frozen.weight.requires_grad
    for size in sizes:
        x = torch.randn(2, stock.in_channels, *size, device=device)
        close(frozen(x), copy.deepcopy(stock).double()(x.double()))


def test_packs_once():
    frozen, x = tpe.freeze(dense()), torch.randn(1, 48, 16384)
    with Calls() as calls:
        frozen(x)
    assert calls.names == ["fused_conv"]
    size = PRIVATE.packed_size(frozen.weight)
    frozen(x)
    assert PRIVATE.packed_size(frozen.weight) == size > 0


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        pruned,
    ],
)
def test_folds_norms_of_the_weight(wrap, device):
    model = nn.Sequential(wrap(dense()), wrap(nn.Conv1d(40, 4, 3))).to(device).eval()
    x = torch.randn(2, 48, 50, device=device)
    expected, keys = model(x), list(model.state_dict())
    frozen = tpe.freeze(model)
    assert sorted(dict(frozen.named_parameters())) == ["0.bias", "0.weight", "1.bias", "1.weight"]
    assert_close(frozen(x), expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())
    assert list(model.state_dict()) == keys and torch.equal(model(x), expected)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_folds_a_following_batch_norm(bias, affine, device):
    layer = nn.ConvTranspose2d(32, 32, 4, 2, 1, groups=2, bias=bias)
    model = nn.Sequential(layer, batch_norm(32, affine=affine), nn.ReLU(), layer).to(device).eval()
    frozen, x = tpe.freeze(model), torch.randn(2, 32, 5, 6, device=device)
    with Calls() as calls:
        frozen(x)
    assert any("batch_norm" in name for name in calls.names) == (device != "cpu")
    close(frozen(x), model(x))  # The second use of the layer has no norm after it.


def test_leaves_batch_norms_that_cannot_be_folded():
    class Residual(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return y + self[1](y)

    hooked = nn.ConvTranspose2d(4, 4, 2, 2)
    hooked.register_forward_hook(lambda layer, inputs, output: output.relu())
    model = nn.Sequential(
        Residual(nn.ConvTranspose2d(4, 4, 2, 2), batch_norm(4)),
        nn.ConvTranspose2d(4, 4, 2, 2),
        batch_norm(4, track_running_stats=False),
        hooked,
        batch_norm(4),
    ).eval()
    frozen, x = tpe.freeze(model), torch.randn(2, 4, 3, 3)
    assert sum(type(layer) is nn.BatchNorm2d for layer in frozen.modules()) == 3
    close(frozen(x), model(x))


def test_saves_plain_weights_and_packs_again():
    stock, x = dense(), torch.randn(1, 48, 300)
    frozen = tpe.freeze(stock)
    assert list(frozen.state_dict()) == ["weight", "bias"]
    saved = pickle.dumps(frozen)
    assert len(saved) < 1.2 * stock.weight.nbytes
    file = io.BytesIO()
    torch.save(nn.Sequential(frozen), file)
    file.seek(0)
    reloaded = tpe.freeze(dense())
    reloaded.load_state_dict(stock.state_dict())
    copies = pickle.loads(saved), torch.load(file, weights_only=False), copy.deepcopy(frozen)
    for model in (*copies, reloaded, tpe.freeze(frozen)):
        with Calls() as calls:
            assert torch.equal(model(x), frozen(x))
        assert calls.names == ["fused_conv", "fused_conv", "equal"]


def test_follows_changes_to_the_layer():
    stock, x = dense().requires_grad_(False), torch.randn(1, 48, 300)
    frozen = tpe.freeze(stock)
    other = {"weight": dense().weight.detach()}
    close(torch.func.functional_call(frozen, other, x), torch.func.functional_call(stock, other, x))
    close(frozen.double()(x.double()), stock.double()(x.double()))
    for layer in (frozen, stock):
        layer.weight.mul_(2)
    close(frozen(x.double()), stock(x.double()))


def test_survives_a_change_of_layout_through_data():
    stock, x = nn.ConvTranspose2d(128, 128, 2, 2), torch.randn(1, 128, 16, 16)
    frozen = nn.utils.convert_conv2d_weight_memory_format(tpe.freeze(stock), torch.channels_last)
    close(frozen(x), stock(x))


def test_gradients_transforms_and_autocast_still_work():
    stock, x = dense(), torch.randn(2, 48, 100, requires_grad=True)
    frozen = tpe.freeze(stock)
    close(*(torch.autograd.grad(layer(x).square().sum(), x)[0] for layer in (frozen, stock)))
    x = x.detach()
    close(*(torch.func.jvp(layer, (x,), (x,))[1] for layer in (frozen, stock)))
    close(torch.vmap(frozen)(x), stock(x))
    with torch.autocast("cpu"):
        assert frozen(x).dtype == torch.bfloat16
    with torch.inference_mode():
        close(tpe.freeze(stock)(x), stock(x))


def test_compiles_exports_and_scripts():
    torch.compiler.reset()
    stock, x = dense(), torch.randn(2, 48, 100)
    frozen, graphs = tpe.freeze(stock), []
    torch.compile(frozen, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(x)
    assert "fused_conv" in graphs[0].code
    close(torch.compile(frozen, fullgraph=True, dynamic=True)(x), stock(x))
    exported = torch.export.export(frozen, (x,))
    assert "torch_pad_ext" not in exported.graph_module.code
    close(exported.module()(x), stock(x))
    close(torch.jit.script(frozen)(x), stock(x))


def test_streams():
    layer = tpe.ConvTranspose1d(48, 32, 8, stride=4, padding="causal")
    frozen, x = tpe.freeze(layer), torch.randn(2, 48, 400)
    state, outputs = frozen.initial_state(2), []
    for chunk in x.split([1, 150, 9, 240], dim=2):
        output, state = frozen.step(chunk, state)
        outputs.append(output)
    close(torch.cat(outputs, 2), layer(x))


def test_serves_several_threads_at_once():
    frozen = tpe.freeze(dense())
    inputs = [torch.randn(1, 48, 10 + 13 * i) for i in range(32)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(frozen, inputs))
    assert all(torch.equal(y, frozen(x)) for x, y in zip(inputs, outputs, strict=True))


def test_explains():
    layer = tpe.ConvTranspose2d(64, 64, 4, 2, 1)
    x = torch.randn(1, 64, 48, 48)
    plain, frozen = tpe.explain(layer, x), tpe.explain(tpe.freeze(layer), x)
    assert plain.algorithm == frozen.algorithm == "winograd"
    assert plain.instruction_set in ("baseline", "avx2", "avx512")
    assert 0 < frozen.scratch_bytes < plain.scratch_bytes
    assert tpe.explain(tpe.SymmetricPad2d(1), x) == ("copy", plain.instruction_set, 0)
    whole = tpe.ConvTranspose1d(1, 1, 1).requires_grad_(False)
    whole.weight.data = torch.ones(1, 1, 1, dtype=torch.int64)
    assert tpe.explain(whole, torch.ones(1, 3, dtype=torch.int64)).algorithm == "aten"


def test_names_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got str"):
        tpe.freeze("model")
    with pytest.raises(TypeError, match=r"layer must be .* got torch\.nn.*ConvTranspose1d"):
        tpe.explain(dense(), torch.ones(1, 48, 2))
    with pytest.raises(RuntimeError, match="input must have 48 channels"):
        tpe.explain(tpe.convert(dense()), torch.ones(1, 5, 2))
