"""TorchScript and `torch.fx.symbolic_trace` take our layers and functions."""

import io
import pickle

import pytest
import torch
from models import Extras, assert_same_training_step, image, stock_and_ours
from torch import Tensor, nn

import torch_pad_ext as tpe

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.")
traces_quietly = pytest.mark.filterwarnings("error::torch.jit.TracerWarning")


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


CAPTURES = {
    "script": lambda model, x: saved_and_loaded(torch.jit.script(model)),
    "trace": lambda model, x: saved_and_loaded(torch.jit.trace(model, x, strict=False)),
    "fx": lambda model, x: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
}
every_capture = pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)


@every_capture
@traces_quietly
def test_a_converted_model_trains_at_another_size(capture, device):
    stock, ours = stock_and_ours(device=device)
    captured = capture(ours, image(device=device))
    for _ in range(3):  # TorchScript optimizes after two runs.
        assert_same_training_step(captured, stock, image(3, 6, 5, device=device))


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 3, 3, 3))

    def forward(self, x):
        w = self.weight
        return [
            tpe.pad(x, (1, 2)),
            tpe.pad(x, [1, x.size(2), 0, 1], mode=["symmetric", "constant"], value=2.5),
            tpe.pad(x.long(), (1, 0), value=9007199254740993),
            tpe.pad_axes(x, {1: (1, 0), -1: (0, 2)}, {-1: "edge", 1: "wrap"}),
            tpe.pad_to_multiple(x, 4, dims=(2, 3), side="before"),
            tpe.conv_transpose(x, w, stride=2, padding="same", padding_mode="reflect"),
            tpe.conv_transpose1d(x[:, :, 0], w[:, :, 0], None, 2, [(0, 1)]),
            tpe.conv_transpose2d(x[0], w, stride=(2, 3), padding=(1, 0), output_padding=1),
            tpe.conv_transpose3d(x.unsqueeze(2), w.unsqueeze(2), groups=2, dilation=[1, 2, 1]),
            tpe.conv(x, w.transpose(0, 1), None, 2, "same", padding_mode=["reflect", "zeros"]),
            tpe.conv1d(x[:, :, 0], w[:, :1, 0], w[:, 0, 0, 0], 1, [(2, 0)], groups=2),
            tpe.conv2d(x[0], w[:, :2], stride=(2, 3), padding=(1, 0)),
            tpe.conv3d(x.unsqueeze(2), w[:, :2].unsqueeze(2), padding="causal", dilation=[1, 2, 1]),
        ]


@every_capture
@traces_quietly
@pytest.mark.parametrize("build", [Extras, Functions])
def test_layers_that_stock_lacks_and_functions_in_a_users_code(build, capture, device):
    model, x = build().to(device), image(3, 8, 7, device=device)
    torch.testing.assert_close(capture(model, image(device=device))(x), model(x))


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = tpe.ConvTranspose2d(2, 2, 3, 2, 1)

    def forward(self, x):
        return self.up(x[:, :, ::2, ::2], output_size=x.size())


@every_capture
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # Stock's range check warns too.
def test_output_size_follows_the_input(capture, device):
    model, x = Sized().to(device), image(3, 8, 7, device=device)
    torch.testing.assert_close(capture(model, image(device=device))(x), model(x))


def test_a_scripted_model_can_stream(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = tpe.ConvTranspose1d(2, 3, 5, 2, "causal")

        def forward(self, x):
            first, state = self.up.step(x[:, :, :3], self.up.initial_state(x.size(0)))
            return torch.cat([first, self.up.step(x[:, :, 3:], state)[0]], 2)

    model, x = Model().to(device), torch.randn(2, 2, 7, device=device)
    torch.testing.assert_close(torch.jit.script(model)(x), model.up(x))


def test_scripted_code_calls_the_operators_with_keyword_attributes(device):
    def function(x: Tensor, w: Tensor) -> Tensor:
        x = torch.ops.torch_pad_ext.pad(x, widths=[1, 0], modes=[0], real=5.0)
        return torch.ops.torch_pad_ext.conv_transpose(
            x, w, None, output_size=[4], stride=[2], offset=[0], dilation=[1], groups=1, modes=[0]
        )

    x, w = torch.ones(1, 1, 1, device=device), torch.tensor([[[1.0, 10.0]]], device=device)
    assert torch.jit.script(function)(x, w).tolist() == [[[5, 50, 1, 10]]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: tpe.ConvTranspose1d(2, 2, 3, 2, output_padding=2), "output_padding must be"),
        (lambda: tpe.ConvTranspose3d(2, 2, 3), "input must have 5 axes"),
        (lambda: tpe.Conv1d(2, 2, 4), "does not fit an input"),
        (lambda: tpe.PadNd([(1, 1)]), "input's 3 axes"),
        (lambda: tpe.ConvTranspose1d(2, 2, 1, padding=2), "padding crops"),
        (
            lambda: torch.nn.Sequential(tpe.ZeroPad1d((-3, 0)), tpe.ConvTranspose1d(2, 2, 3)),
            "empty spatial axis",
        ),
    ],
)
def test_scripted_code_keeps_the_checks(body, message):
    with pytest.raises(torch.jit.Error, match=message):
        torch.jit.script(body())(torch.ones(1, 2, 3))


def test_a_scripted_fill_must_fit_only_where_it_is_written():
    x = torch.tensor([1, 2, 3], dtype=torch.uint8)
    assert torch.jit.script(tpe.ConstantPad1d((0, -1), -1))(x).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="without overflow"):
        torch.jit.script(tpe.ConstantPad1d((1, -1), -1))(x)


@pytest.mark.parametrize(
    "name", [name for name in tpe.__all__ if "Pad" in name and name[-2].isdigit()]
)
def test_every_pad_layer_scripts(name):
    layer = getattr(tpe, name)(*((1, 3) if "Constant" in name else (1,)))
    x = image()
    assert torch.equal(torch.jit.script(layer)(x), layer(x))
