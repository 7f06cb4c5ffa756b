"""`freeze` packs plain convolutions and subclasses, and folds what follows them."""

import copy
import itertools
import pickle

import pytest
import subclassed as sub
import torch
from calls import Calls
from forcing import PRIVATE
from torch import nn
from torch.testing import assert_close

import torch_pad_ext as tpe

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def close(actual, expected):
    assert_close(actual, expected.to(actual.dtype), rtol=1e-4, atol=2e-5, equal_nan=True)


def in_float64(model, x):
    return copy.deepcopy(model).double().eval()(x.double())


def operators(model, x):
    with Calls() as calls:
        model(x)
    return calls.names


def unfolded(model, x):
    return [name for name in operators(model, x) if name != "fused_conv"]


def conv(kind=nn.Conv2d, **options):
    return kind(32, 32, 3, padding=1, **options)


def norm():
    layer = nn.BatchNorm2d(32)
    for tensor in layer.weight, layer.bias, layer.running_mean:
        nn.init.uniform_(tensor, -1, 1)
    return layer


def maps():
    return torch.randn(2, 32, 9, 11)


@pytest.mark.parametrize("axis", [2, 3, 4])
@pytest.mark.parametrize("leading", [1, 3])
def test_zeros_at_the_start_of_any_of_four_axes(leading, axis):
    layer, x = tpe.ConvNd(4, 4, (leading, 3, 3, 3)), torch.randn(2, 4, leading, 3, 3, 6)
    x.narrow(axis, 0, min(2, x.shape[axis])).zero_()
    weight = layer.weight.detach().double()
    sums = sum(torch.conv3d(x[:, :, k].double(), weight[:, :, k]) for k in range(leading))
    close(tpe.freeze(layer)(x)[:, :, 0], sums + layer.bias.detach().view(-1, 1, 1, 1))


@pytest.mark.parametrize("pads_itself, spoiled", [(True, False), (False, False), (False, True)])
def test_a_video_layer_packs_the_taps_that_its_frames_reach(pads_itself, spoiled):
    layer = tpe.Conv3d(32, 32, 3, padding=[(2 * pads_itself, 0), (1, 1), (1, 1)])
    frozen, sizes = tpe.freeze(layer), []
    for frames in 1, 2, 4, 1, 1:
        x = torch.randn(2, 32, frames + 2, 12, 12)
        x[:, :, :2] = 0
        expected = torch.conv3d(
            x.double(), frozen.weight.double(), frozen.bias.double(), 1, (0, 1, 1)
        )
        found = frozen(x[:, :, 2:] if pads_itself else x)
        close(found, expected)
        assert found.is_contiguous()
        sizes.append(PRIVATE.packed_size(frozen.weight))
        if spoiled and len(sizes) == 4:
            frozen.weight[1, 2, 0, 1, 1] = torch.inf
    assert 0 < sizes[0] < sizes[1] < sizes[2] == sizes[3]


@pytest.mark.parametrize(
    "make, sizes",
    [
        (lambda: nn.Conv1d(48, 40, 7, padding=9, dilation=3), [(1,), (20,), (301,)]),
        (lambda: nn.Conv1d(24, 40, 8, 4, 3, padding_mode="reflect"), [(4,), (7,), (302,)]),
        (lambda: nn.Conv2d(35, 21, 3, padding="same"), [(1, 1), (5, 9), (31, 17)]),
        (lambda: nn.Conv2d(40, 48, 4, 2, 1, groups=2, bias=False), [(2, 3), (19, 23)]),
        (lambda: nn.Conv3d(16, 16, 3, 1, 1, padding_mode="circular"), [(1, 1, 1), (5, 6, 7)]),
        (lambda: nn.Conv2d(24, 24, 3, 2, 1, groups=24), [(1, 2), (14, 15)]),
        (lambda: tpe.Conv1d(32, 32, 7, 3, "same"), [(1,), (90,), (91,), (92,)]),
        (lambda: tpe.Conv2d(32, 32, 3, 2, "same"), [(20, 20), (20, 21), (21, 21)]),
        (lambda: tpe.ConvNd(8, 16, (2, 2, 1, 3), padding="causal"), [(3, 2, 4, 5)]),
    ],
)
def test_a_plain_layer_takes_any_size(make, sizes):
    layer = make()
    frozen = tpe.freeze(layer)
    for size in sizes:
        x = torch.randn(2, layer.in_channels, *size)
        close(frozen(x), in_float64(layer, x))
        close(frozen(x[0]), in_float64(layer, x[0]))
        assert operators(frozen, x)[0] == "fused_conv"


@pytest.mark.parametrize("shape", [(512, 512, 3, 3), (64, 64, 3, 3, 3), (256, 256, 11), (8, 8, 3)])
def test_packing_is_bounded(shape):
    layer = getattr(nn, f"Conv{len(shape) - 2}d")(*shape[:2], shape[2:])
    frozen = tpe.freeze(layer)
    assert PRIVATE.packed_size(frozen.weight) == 0
    for size in 12, 13, 17, 24:
        frozen(torch.randn(1, shape[1], *[size] * (len(shape) - 2)))
    assert PRIVATE.packed_size(frozen.weight) <= 2 * (max(2.5 * layer.weight.nbytes, 4 << 20) + 64)


def test_a_frozen_plain_layer_streams():
    layer, x = tpe.Conv1d(32, 48, 8, 4, "causal"), torch.randn(2, 32, 400)
    frozen = tpe.freeze(layer)
    state, outputs = frozen.initial_state(2), []
    for chunk in x.split([4, 152, 244], dim=2):
        output, state = frozen.step(chunk, state)
        outputs.append(output)
    close(torch.cat(outputs, 2), in_float64(layer, x))


PACKED = sub.Bare, sub.Causal, sub.Cast, sub.Standardised, sub.Trimmed, sub.Masked
SUBCLASSES = [
    *itertools.product(sub.PLAIN, [nn.Conv2d]),
    *itertools.product(sub.TRANSPOSED, [nn.ConvTranspose2d]),
    (sub.Causal, tpe.Conv2d),
    (sub.Trimmed, tpe.ConvTranspose2d),
]


@pytest.mark.parametrize("mixin, base", SUBCLASSES)
def test_a_subclass_keeps_its_behaviour(mixin, base):
    kind, x = sub.subclass(mixin, base), maps()
    model = nn.Sequential(conv(kind, stride=2), norm(), nn.ReLU()).eval()
    frozen = tpe.freeze(model)
    for each in frozen, pickle.loads(pickle.dumps(frozen)), tpe.freeze(frozen):
        assert isinstance(each[0], kind) and type(each[0]).__name__ == kind.__name__
        close(each(x), in_float64(model, x))
        assert ("fused_conv" in operators(each, x)) == (mixin in PACKED)
    assert (unfolded(frozen, x) == []) == (mixin is sub.Bare)
    assert type(tpe.revert(frozen)[0]) is kind and PRIVATE.packed_size(frozen[0].weight) == -1


def test_a_subclass_keeps_a_buffer_that_is_named_like_a_method_of_ours():
    layer = conv(sub.subclass(sub.Bare, nn.Conv1d))
    layer.register_buffer("step", torch.tensor(3))
    assert tpe.freeze(layer).step == 3


def test_a_parent_or_a_hook_may_mask_a_weight():
    def mask(layer, inputs):
        layer.weight.data[0, 0, 0, 1] = 0

    torch.compiler.reset()
    x, parent, hooked = maps(), sub.MaskingParent(conv()), conv()
    hooked.register_forward_pre_hook(mask)
    close(tpe.freeze(hooked)(x), in_float64(hooked, x))
    close(torch.compile(tpe.freeze(parent), backend="eager")(x), in_float64(parent, x))


def test_a_conv_forward_that_is_replaced_on_the_layer_still_runs():
    frozen, x = tpe.freeze(nn.Sequential(conv(), nn.ReLU())), maps()
    frozen[0]._conv_forward = lambda x, weight, bias: x * 2
    assert torch.equal(frozen(x), (x * 2).relu())


def test_a_layer_with_wrong_attributes_freezes_and_raises_when_called():
    layer = conv()
    layer.stride = (0, 0)
    with pytest.raises(RuntimeError, match="stride"):
        tpe.freeze(nn.Sequential(layer, nn.ReLU()))(maps())


FOLLOWERS = {
    "norm": lambda: [norm()],
    "relu": lambda: [nn.ReLU()],
    "in place": lambda: [norm(), nn.ReLU(inplace=True)],
    "leaky": lambda: [norm(), nn.LeakyReLU(0.2, inplace=True)],
    "steep": lambda: [nn.LeakyReLU(-3)],
    **{
        kind.__name__: lambda kind=kind: [norm(), kind()]
        for kind in (nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.ELU)
    },
    "clamp": lambda: [nn.Hardtanh(-0.5, 0.25)],
    "tanh GELU": lambda: [nn.GELU("tanh")],
    "nested": lambda: [nn.Sequential(norm(), nn.Dropout(), nn.Identity(), nn.ReLU())],
    "deeper": lambda: [nn.Sequential(nn.Sequential(norm()), nn.Sequential()), nn.ReLU()],
    "next layer": lambda: [nn.Sequential(nn.ReLU(), conv(), nn.ReLU())],
}


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("followers", FOLLOWERS)
def test_followers_are_folded_and_stay_whole(followers, kind):
    model, x = nn.Sequential(conv(kind), *FOLLOWERS[followers]()).eval(), maps()
    x[0, 0, 0, 0], x[1, 3, 8, 5] = torch.nan, -torch.inf
    frozen = tpe.freeze(model)
    assert unfolded(frozen, x) == []
    for index in 0, slice(1, None), slice(None):
        close(frozen[index](x.clone()), in_float64(model[index], x))
    last = x.contiguous(memory_format=torch.channels_last)
    close(frozen(last), in_float64(model, x))


@pytest.mark.parametrize("slope", [0, 0.0, 1e-60, torch.inf])
def test_a_leaky_relu_that_the_kernel_would_misread_is_left(slope):
    model, x = nn.Sequential(nn.Conv1d(1, 1, 1), nn.LeakyReLU(slope)), torch.randn(1, 1, 4)
    x[0, 0, :2] = torch.tensor([torch.inf, -torch.inf])
    close(tpe.freeze(model)(x), model(x))


def test_whatever_could_see_a_fold_stops_it():
    seen, x = [], maps()
    frozen = tpe.freeze(nn.Sequential(conv(), nn.Sequential(nn.Dropout(1), nn.ReLU(True))))
    for module in frozen[0], frozen[1], *frozen[1]:
        with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].min())):
            assert "relu_" in unfolded(frozen, x)
    assert len(seen) == 4 and max(seen) < 0
    assert frozen(x).any() and not frozen.train()(x).any()


def test_a_state_dict_without_the_norm_after_a_plain_layer_is_refused():
    frozen = tpe.freeze(nn.Sequential(conv(), norm()))
    with pytest.raises(RuntimeError, match=r"Missing key.*1\.running_mean"):
        frozen.load_state_dict(frozen[:1].state_dict())


def mixed():
    causal = conv(sub.subclass(sub.Causal, nn.Conv2d))
    head = conv(padding_mode="reflect"), nn.Sequential(norm(), nn.Dropout(), nn.LeakyReLU(0.1))
    return nn.Sequential(*head, causal, conv(nn.ConvTranspose2d), nn.ReLU(True)).eval()


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiles_to_one_graph_of_packed_calls(dynamic):
    torch.compiler.reset()
    model, graphs = mixed(), []
    frozen = tpe.freeze(model)
    compiled = torch.compile(
        frozen, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=dynamic
    )
    for size in (9, 11), (9, 11), (12, 7), (14, 21):
        x = torch.randn(2, 32, *size)
        close(compiled(x), in_float64(model, x))
        frozen(x)
    assert len(graphs) == (1 if dynamic else 2)
    calls = [node for node in graphs[-1].graph.nodes if "fused_conv" in str(node.target)]
    assert len(calls) == 3


def test_is_captured_and_differentiated_with_stock_operators():
    model, x = mixed(), maps()
    frozen, expected = tpe.freeze(model), model(x)
    exported = torch.export.export(frozen, (x,))
    traced = torch.jit.trace(frozen, x)
    assert "torch_pad_ext::" not in str(traced.inlined_graph)
    assert "torch_pad_ext" not in exported.graph_module.code
    for captured in exported.module(), traced, torch.fx.symbolic_trace(frozen):
        close(captured(x), expected)
    close(torch.jit.script(frozen[:2])(x), model[:2](x))
    close(*(torch.func.grad(lambda x, m=m: m[:1](x).sin().sum())(x) for m in (frozen, model)))


@pytest.mark.parametrize("channels, kernel", [(8, 4), (1, 2)])
def test_a_result_that_is_dense_in_both_layouts_has_stocks_strides(channels, kernel):
    x = torch.randn(2, 8, 4, 4).contiguous(memory_format=torch.channels_last)
    in_place = nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Hardswish, nn.Hardsigmoid
    followers = [kind(inplace=inplace) for kind in in_place for inplace in (False, True)]
    for follower in *followers, nn.GELU(), nn.Tanh(), nn.Sigmoid(), nn.BatchNorm2d(channels):
        model = nn.Sequential(nn.Conv2d(8, channels, kernel), follower).eval()
        with torch.no_grad():
            assert tpe.freeze(model)(x).stride() == model(x).stride(), follower
