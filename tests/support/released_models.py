"""The models behind `released/0.1.0-more.pt`. Its pickles name the classes here."""

import torch
from torch import nn
from torch.nn.utils import parametrizations


def image():
    return torch.randn(2, 2, 4, 5)


def norm(channels, **options):
    layer = nn.BatchNorm2d(channels, **options)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return layer


def up(**options):
    return nn.ConvTranspose2d(2, 2, 3, 2, 1, **options)


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad, self.up = nn.ReflectionPad2d(1), up()
        self.conv = nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular")

    def forward(self, x):
        return self.conv(self.up(self.pad(x), output_size=[12, 14]))


class Parent(nn.Module):
    """Returns what its hook on a layer has kept."""

    def __init__(self):
        super().__init__()
        self.up = up()
        self.up.register_forward_hook(self.keep)

    def keep(self, layer, inputs, output):
        self.kept = output

    def forward(self, x):
        self.kept = None
        return self.up(x) + self.kept


class Block(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.add_module("up", parametrizations.weight_norm(up(bias=False)))
        self.add_module("norm", norm(2, affine=False, eps=0.1))


def shared():
    layer, after = up(bias=False), norm(2)
    return nn.Sequential(layer, after, layer, norm(2), layer, nn.Tanh(), after)


def tied():
    first, second = up(), up()
    second.weight = first.weight
    return nn.Sequential(first, norm(2), second)


MODELS = {
    "plain": lambda: nn.Sequential(up(groups=2), norm(2), nn.ReLU()),
    "no bias": lambda: nn.Sequential(up(bias=False), norm(2)),
    "nested": lambda: nn.Sequential(Block(), nn.Sequential(Block(), norm(2))),
    "shared": shared,
    "tied": tied,
}
