"""The crops, boundaries and ranks that stock lacks equal compositions of stock operators."""

import itertools

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from by_hand import MODES, assert_same, leaf, upsample
from onnx import TensorProto, helper

import torch_pad_ext as tpe


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "kernel, stride, dilation, padding, crop",
    [
        (4, 2, 1, "same", (1, 1)),
        (5, 2, 1, "same", (1, 2)),
        (3, 2, 2, "same", (1, 2)),
        (2, 3, 1, "same", (0, -1)),
        (6, 3, 1, "causal", (0, 3)),
        (1, 2, 1, "causal", (0, -1)),
        (5, 2, 1, "valid", (0, 0)),
        (5, 2, 1, [(4, 1)], (4, 1)),
    ],
)
def test_each_padding_in_each_mode(kernel, stride, dilation, padding, crop, mode, device):
    leaves = [leaf(*shape, device=device) for shape in [(2, 4, 7), (4, 3, kernel), (6,)]]
    y = tpe.conv_transpose1d(*leaves, stride, padding, 0, 2, dilation, padding_mode=mode)
    assert y.is_contiguous() and y.untyped_storage().nbytes() == y.nbytes
    assert_same(y, upsample(*leaves, [stride], [crop], [mode], 2, [dilation]), *leaves)


@pytest.mark.parametrize("modes", list(itertools.permutations(("zeros", *MODES[1:]), 3))[::7])
def test_a_layer_with_a_crop_and_a_mode_for_each_axis(modes, device):
    stride, crops = (2, 1, 3), [(0, 2), (1, 1), (3, 0)]
    layer = tpe.ConvTranspose3d(2, 3, (4, 3, 5), stride, [(0, 2), 1, (3, 0)], padding_mode=modes)
    x, parameters = leaf(2, 2, 4, 5, 3, device=device), [*layer.to(device).double().parameters()]
    assert_same(layer(x), upsample(x, *parameters, stride, crops, modes), x, *parameters)


def test_bigvgans_upsampler_is_one_call(device):
    x, taps = leaf(2, 24, 50, device=device), leaf(1, 1, 12, device=device)
    weight, options = taps.expand(24, 1, 12), {"stride": 2, "groups": 24}
    with torch.profiler.profile() as profile:
        y = tpe.conv_transpose1d(x, weight, padding="same", padding_mode="replicate", **options)
    ours = [event.name for event in profile.events() if event.name.startswith("torch_pad_ext")]
    assert ours == ["torch_pad_ext::conv_transpose"]
    full = F.conv_transpose1d(F.pad(x, (5, 5), "replicate"), taps.expand(24, 1, 12), **options)
    assert_same(y, full[..., 15:-15], x, taps)


@pytest.mark.parametrize(
    "channels, groups, size", [(3, 1, 5), (16, 16, 40), (32, 1, 14), (2, 1, 1)]
)
def test_a_circular_layer_commutes_with_shifts(channels, groups, size, device):
    """Small integers make every sum exact, so the order of its terms cannot show."""
    x = torch.randint(-4, 5, (2, channels, size + 1, size), device=device).float()
    weight = torch.randint(-4, 5, (channels, channels // groups, 4, 7), device=device).float()

    def layer(x):
        return tpe.conv_transpose(x, weight, None, (2, 3), "same", 0, groups, padding_mode="wrap")

    for down, right in [(1, 0), (0, 1), (3, -2)]:
        with tpe.allow_winograd(False):
            shifted = layer(x.roll((down, right), (2, 3)))
            assert torch.equal(shifted, layer(x).roll((2 * down, 3 * right), (2, 3)))
        assert torch.equal(shifted, layer(x).roll((2 * down, 3 * right), (2, 3)).round())


@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_rank_four_is_a_sum_of_three_dimensional_layers(mode, device):
    modes = (mode, "zeros", "reflect", "zeros")
    layer = tpe.ConvTransposeNd(4, 2, (4, 2, 3, 4), 2, "same", groups=2, padding_mode=modes)
    x = leaf(2, 4, 3, 3, 4, 3, device=device)
    weight, bias = layer.to(device).double().parameters()
    frames = [bias.view(2, 1, 1, 1)] * 6
    for i, k in itertools.product(range(3), range(4)):
        if mode == "circular" or 0 <= 2 * i + k - 1 < 6:
            crops = [(0, 0), (0, 1), (1, 1)]
            term = upsample(x[:, :, i], weight[:, :, k], None, [2] * 3, crops, modes[1:], 2)
            frames[(2 * i + k - 1) % 6] = frames[(2 * i + k - 1) % 6] + term
    assert_same(layer(x), torch.stack(frames, 2), x, weight, bias)


def test_rank_five_tiles_like_a_kronecker_product(device):
    x, weight = leaf(1, 1, 2, 3, 1, 2, 2, device=device), leaf(1, 1, 2, 1, 3, 2, 2, device=device)
    assert_same(tpe.conv_transpose(x, weight, stride=weight.shape[2:]), x.kron(weight), x, weight)


def run_onnx(x, weight, **attributes):
    node = helper.make_node("ConvTranspose", ["x", "w"], ["y"], **attributes)
    *inputs, output = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "xwy"]
    graph = helper.make_graph([node], "layer", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return torch.from_numpy(session.run(None, {"x": x.numpy(), "w": weight.numpy()})[0])


@pytest.mark.parametrize(
    "attributes, arguments",
    [
        ({"strides": [2, 2], "auto_pad": "SAME_UPPER"}, {"padding": "same"}),
        ({"strides": [2, 1], "dilations": [1, 2], "auto_pad": "SAME_UPPER"}, {"padding": "same"}),
        ({"strides": [2, 1], "auto_pad": "SAME_LOWER"}, {"padding": [(1, 0), (1, 1)]}),
        ({"strides": [3, 2], "auto_pad": "VALID"}, {"padding": "valid"}),
        ({"strides": [3, 2], "pads": [1, 0, 2, 1]}, {"padding": [(1, 2), (0, 1)]}),
        ({"strides": [3, 2], "output_shape": [10, 8]}, {"output_padding": 1}),
        ({"strides": [3, 2], "output_shape": [6, 5]}, {"padding": [(2, 1), (1, 1)]}),
        (
            {"strides": [3, 2], "output_shape": [6, 5], "auto_pad": "SAME_UPPER"},
            {"padding": [(1, 2), (1, 1)]},
        ),
        (
            {"strides": [3, 2], "output_shape": [10, 8], "output_padding": [1, 1]},
            {"output_padding": 1},
        ),
        (
            {"strides": [3, 2], "output_shape": [6, 5], "output_padding": [1, 1]},
            {"padding": [(2, 2), (2, 1)], "output_padding": 1},
        ),
        (
            {"strides": [3, 2], "auto_pad": "SAME_UPPER", "output_padding": [1, 1]},
            {"padding": [(0, 1), (1, 1)], "output_padding": 1},
        ),
        ({"strides": [4, 5], "auto_pad": "SAME_UPPER"}, {"padding": "valid"}),
    ],
)
def test_onnx_attributes_translate_as_the_docs_say(attributes, arguments):
    x, weight = torch.randn(1, 1, 3, 3), torch.randn(1, 2, 3, 3)
    shared = {"stride": attributes["strides"], "dilation": attributes.get("dilations", 1)}
    y = tpe.conv_transpose(x, weight, **shared, **arguments)
    torch.testing.assert_close(y, run_onnx(x, weight, **attributes))


def test_onnx_output_shape_is_a_layers_output_size():
    layer, x = tpe.ConvTranspose2d(1, 2, 3, (3, 2), bias=False), torch.randn(1, 1, 3, 3)
    expected = run_onnx(x, layer.weight.detach(), strides=[3, 2], output_shape=[10, 8])
    torch.testing.assert_close(layer(x, output_size=(10, 8)), expected)
