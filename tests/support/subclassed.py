"""Subclasses of convolutions as models write them. Each mixin goes before a layer of any rank."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_pad_ext as tpe


class Bare:
    pass


class Causal:
    """Pads by itself, as video autoencoders do."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._padding, self.padding = (2 * self.padding[-1], 0), (*self.padding[:-1], 0)
        self._reversed_padding_repeated_twice = (0, 0, *self._reversed_padding_repeated_twice[2:])

    def forward(self, x, scale=0.5):
        return super().forward(F.pad(x, self._padding)) * scale


class Cast:
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x.to(weight.dtype), weight, None) + 0.5


class Standardised:
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Masked:
    """Zeroes a tap at each call, behind torch's back, as PixelCNN does."""

    def forward(self, x):
        self.weight.data[0, 0, ..., 1] = 0
        return super().forward(x)


class Functional:
    def forward(self, x):
        ones = [1] * (x.dim() - 2)
        return torch.convolution(
            x, self.weight, self.bias, ones, ones, ones, False, [0], self.groups
        )


class Clashing:
    """Has a name that our layers use too."""

    def forward(self, x):
        self._geometry = x.shape
        return super().forward(x) + len(self._geometry)


class OwnType:
    def forward(self, x):
        return super(type(self), self).forward(x)


class Trimmed:
    def forward(self, x):
        return super().forward(x).flip(-1)


class Extended:
    def _output_padding(self, *arguments):
        return [step - 1 for step in self.stride]


def subclass(mixin, base):
    """It is a global of this module, so that it can be pickled."""
    name = f"{mixin.__name__}{'Our' * base.__module__.startswith(tpe.__name__)}{base.__name__}"
    if name not in globals():
        # `super(type(self), self)` works only in the class itself.
        namespace = {"forward": mixin.forward} if mixin is OwnType else {}
        bases = (base,) if mixin is OwnType else (mixin, base)
        globals()[name] = type(name, bases, {"__module__": __name__, **namespace})
    return globals()[name]


PLAIN = Bare, Causal, Cast, Standardised, Masked, Functional, Clashing, OwnType
TRANSPOSED = Bare, Trimmed, Extended, Masked, Clashing, OwnType


class MaskingParent(nn.Sequential):
    def forward(self, x):
        self[0].weight.data[0, 0, ..., 1] = 0
        return super().forward(x)
