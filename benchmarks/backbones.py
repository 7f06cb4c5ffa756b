"""Five image backbones and a speech encoder, with random weights, each with its input."""

import functools
import importlib.util
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor, nn

TIMM = "resnet50", "resnext50_32x4d", "convnext_tiny", "efficientnet_b0", "mobilenetv3_large_100"


# timm brings torchvision, which transformers then imports too. It describes native operators that
# load only beside its own build of torch, and no model here needs them.
if importlib.util.find_spec("torchvision"):
    with mock.patch("torch.library.register_fake", lambda name: lambda function: function):
        importlib.import_module("torchvision")


def _from_timm(name: str) -> tuple[nn.Module, Tensor]:
    import timm

    return timm.create_model(name), torch.randn(1, 3, 224, 224)


def wav2vec2() -> tuple[nn.Module, Tensor]:
    """The feature encoder, on two seconds."""
    from transformers.models.wav2vec2 import modeling_wav2vec2 as modeling

    return modeling.Wav2Vec2FeatureEncoder(modeling.Wav2Vec2Config()), torch.randn(1, 32000)


BACKBONES: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    **{name: functools.partial(_from_timm, name) for name in TIMM},
    "wav2vec2": wav2vec2,
}
