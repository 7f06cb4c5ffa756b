"""The models behind the files in `released`, whose pickles name the classes here."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune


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


def same(**options):
    return nn.Conv2d(2, 2, 3, padding=1, **options)


class Doubled(nn.Conv2d):
    """A user's subclass with a `forward` of its own."""

    def forward(self, x):
        return 2 * super().forward(x)


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


class Sound(nn.Sequential):
    def __init__(self):
        first = parametrizations.weight_norm(nn.Conv1d(2, 4, 3, dilation=2), dim=2)
        last = nn.ConvTranspose1d(4, 2, 4, 2)
        super().__init__(nn.Flatten(2), nn.ReflectionPad1d(2), first, nn.LeakyReLU(0.1), last)


def followed():
    inner = nn.Sequential(nn.Dropout(), norm(2), nn.LeakyReLU(0.2))
    rest = up(), norm(2), same(padding_mode="reflect", groups=2), nn.ReLU()
    return nn.Sequential(same(bias=False), inner, *rest)


def then_norm(layer):
    return nn.Sequential(layer, norm(2), nn.ReLU())


# Format 2 holds these as well as `MODELS`.
LATER_MODELS = {
    "followed": followed,
    "sized": Sized,
    "hooked": Parent,
    "sound": Sound,
    "volume": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 2)), nn.Conv3d(2, 2, 2), nn.ConvTranspose3d(2, 2, 2)
    ),
    "subclass": lambda: then_norm(Doubled(2, 2, 3)),
    "weight norm": lambda: then_norm(parametrizations.weight_norm(same())),
    "hooked weight norm": lambda: then_norm(nn.utils.weight_norm(same())),
    "spectral norm": lambda: then_norm(parametrizations.spectral_norm(same())),
    "hooked spectral norm": lambda: then_norm(nn.utils.spectral_norm(up())),
    "pruned": lambda: then_norm(prune.l1_unstructured(same(), "weight", 0.5)),
    "parametrized": lambda: then_norm(
        parametrize.register_parametrization(same(), "weight", Halved())
    ),
}
