"""A small stock model with each kind of layer that `convert` swaps, and its converted twin."""

import copy

import torch
from torch import nn

import torch_pad_ext as tpe


def stock_and_ours(stock=None, **placement):
    """`placement` is the device and dtype. The default model takes `image()`."""
    if stock is None:
        stock = nn.Sequential(
            nn.ReflectionPad2d((1, 2, 0, 1)),
            nn.ConvTranspose2d(2, 4, (3, 4), 2, 1, (1, 0)),
            nn.Tanh(),
            nn.CircularPad2d(1),
            nn.Conv2d(4, 4, 3, 2, 1, padding_mode="replicate"),
            nn.ConstantPad2d((1, -1, 0, 1), 0.5),
            nn.Tanh(),
            nn.ConvTranspose2d(4, 2, 2, groups=2, dilation=2, bias=False),
        )
    return stock.to(**placement), tpe.convert(copy.deepcopy(stock))


def image(batch=2, height=3, width=4, **placement):
    return torch.randn(batch, 2, height, width, **placement)


def output_and_gradients(model, x, run=None):
    """`run` stands in for the model's own call."""
    x = x.detach().requires_grad_()
    y = (run or model)(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def assert_same_training_step(ours, stock, x, run=None, **tolerances):
    expected = output_and_gradients(stock, x)
    tolerances = tolerances or ({"rtol": 1e-4, "atol": 1e-4} if x.dtype == torch.float32 else {})
    torch.testing.assert_close(output_and_gradients(ours, x, run), expected, **tolerances)


class Extras(nn.Module):
    """What stock cannot do: each output exercises one feature. It takes `image()`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                tpe.SymmetricPad2d((2, 11, 1, 0)),
                tpe.ReflectionPad2d((13, 1, -1, 9)),
                tpe.CircularPad2d((-1, 9, 7, 0)),
                tpe.PadNd({-1: (1, 2), 1: (1, 0), 2: (2, 2)}, ["replicate", "constant", "wrap"], 3),
                tpe.PadNd([(0, 0), (0, 1), (1, 0), (2, 2)], "symmetric"),
                tpe.PadToMultiple((4, 3), (2, 3), "reflect", side="both"),
                tpe.PadToMultiple(4, value=0.5),
                tpe.Conv2d(2, 2, 3, padding=(1, 2), padding_mode=("symmetric", "zeros")),
                tpe.Conv2d(2, 2, (5, 1), (1, 2), "same"),
                tpe.Conv2d(2, 2, (2, 4), (1, 2), "same", 2, 2, padding_mode="replicate"),
                tpe.Conv2d(2, 2, 3, 1, "causal", (1, 2)),
                tpe.Conv2d(2, 2, 2, 1, [(3, 0), (1, 2)], padding_mode=("wrap", "zeros")),
                tpe.ConvTranspose2d(2, 2, (5, 1), 2, "same"),
                tpe.ConvTranspose2d(2, 2, (4, 1), (2, 3), "causal", padding_mode="replicate"),
                tpe.ConvTranspose2d(2, 2, 3, 2, [(2, 0), 1], padding_mode=("zeros", "circular")),
            ]
        )
        self.hyper = tpe.ConvTransposeNd(1, 2, (2, 1, 3, 2), 2, (1, 0, 1, 0))
        self.plain = tpe.ConvNd(1, 2, (2, 1, 3, 2), (1, 1, 1, 2), "same", padding_mode="reflect")

    def forward(self, x):
        outputs = [layer(x) for layer in self.layers]
        x = x.unsqueeze(1).unsqueeze(3)
        outputs.append(self.hyper(x))
        outputs.append(self.plain(x))
        return outputs
