"""Whole models in eval mode, with seeded random weights, each with its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .backbones import BACKBONES, TIMM

Workload = tuple[nn.Module, Tensor]


def _from_transformers(name: str, config: str, **settings: Any) -> Any:
    import transformers

    return getattr(transformers, name)(getattr(transformers, config)(**settings))


class _HiddenState(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).last_hidden_state


def hifigan() -> Workload:
    """SpeechT5's vocoder, on a second."""
    return _from_transformers("SpeechT5HifiGan", "SpeechT5HifiGanConfig"), torch.randn(1, 60, 80)


def encodec() -> Workload:
    """The 24 kHz decoder, on two seconds."""
    return _from_transformers("EncodecModel", "EncodecConfig").decoder, torch.randn(1, 128, 150)


def dac() -> Workload:
    """The decoder."""
    return _from_transformers("DacModel", "DacConfig").decoder, torch.randn(1, 1024, 24)


def bigvgan() -> Workload:
    """Qwen2.5-Omni's vocoder from 512 channels, on half a second."""
    from transformers.models.qwen2_5_omni import configuration_qwen2_5_omni as configuration
    from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

    config = configuration.Qwen2_5OmniBigVGANConfig(upsample_initial_channel=512)
    return modeling.Qwen2_5OmniToken2WavBigVGANModel(config), torch.randn(1, 80, 50)


def mimi() -> Workload:
    """The convolutional decoder, on one streaming step of 80 ms."""
    from transformers.models.mimi import MimiConfig, modeling_mimi

    return modeling_mimi.MimiDecoder(MimiConfig()), torch.randn(1, 512, 2)


def nnunet() -> Workload:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3), torch.randn(1, 1, 48, 48, 48)


def wan() -> Workload:
    """The video autoencoder's decoder, on one frame of 64 x 64."""
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan().decoder, torch.randn(1, 16, 1, 8, 8)


def unet() -> Workload:
    from monai.networks.nets import BasicUNet

    model = BasicUNet(2, 3, 2, (64, 64, 128, 256, 512, 64), act="relu", norm="batch")
    return model, torch.randn(1, 3, 128, 128)


def transformer() -> Workload:
    """Four of BERT's layers, on 128 tokens."""
    model = _from_transformers("BertModel", "BertConfig", num_hidden_layers=4, vocab_size=1000)
    return _HiddenState(model), torch.randint(1000, (1, 128))


def mobilenet() -> Workload:
    model = _from_transformers("MobileNetV2Model", "MobileNetV2Config")
    return _HiddenState(model), torch.randn(1, 3, 224, 224)


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def cyclegan() -> Workload:
    """The generator with six residual blocks, on a 128 x 128 picture."""

    def mirrored(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel)]

    def active(channels: int) -> list[nn.Module]:
        return [nn.InstanceNorm2d(channels), nn.ReLU(inplace=True)]

    layers = [*mirrored(3, 64, 7), *active(64)]
    for width in (64, 128):
        layers += [nn.Conv2d(width, 2 * width, 3, 2, 1), *active(2 * width)]
    for _ in range(6):
        block = [*mirrored(256, 256, 3), *active(256), *mirrored(256, 256, 3)]
        layers.append(_Residual(*block, nn.InstanceNorm2d(256)))
    for width in (128, 64):
        layers += [nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1), *active(width)]
    layers += [*mirrored(64, 3, 7), nn.Tanh()]
    return nn.Sequential(*layers), torch.randn(1, 3, 128, 128)


def dcgan() -> Workload:
    """The generator and the discriminator, on 16 pictures of 64 x 64."""
    layers: list[nn.Module] = [nn.ConvTranspose2d(100, 512, 4, bias=False)]
    for inputs, outputs in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True)]
        layers.append(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False))
    layers += [nn.Tanh(), nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2)]
    for width in (64, 128, 256):
        layers.append(nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False))
        layers += [nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2)]
    layers.append(nn.Conv2d(512, 1, 4, bias=False))
    return nn.Sequential(*layers), torch.randn(16, 100, 1, 1)


def _named(*builders: Callable[[], Workload]) -> dict[str, Callable[[], Workload]]:
    return {builder.__name__: builder for builder in builders}


# Means are taken over the first two groups. The third has little or nothing for us to speed up.
GROUPS = {
    "main": _named(hifigan, encodec, dac, bigvgan, mimi, nnunet, wan, unet),
    "backbones": BACKBONES,
    "unhelped": _named(transformer),
    "other": _named(mobilenet, cyclegan, dcgan),
}
BUILDERS = {name: builder for group in GROUPS.values() for name, builder in group.items()}
# The models whose training step is timed too, with its batch if that is not the input's.
TRAINED = dict.fromkeys(["hifigan", "dac", "nnunet", "unet", "dcgan"]) | dict.fromkeys(TIMM, 8)


def with_batch(input: Tensor, batch: int | None) -> Tensor:
    """Each sample is the first one, rolled along its last axis."""
    if batch is None:
        return input
    return torch.stack([input[0].roll(sample, -1) for sample in range(batch)])


@torch.no_grad()
def build(name: str, batch: int | None = None) -> Workload:
    """With the libraries' initial weights an output would be nearly constant, and check nothing.

    So convolutions get stock's, residual branches that start at zero get a small scale, and
    BatchNorms get the statistics of the input.
    """
    torch.manual_seed(0)
    model, input = BUILDERS[name]()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d):
            layer.reset_parameters()
    for key, scale in model.named_parameters() if name in TIMM else ():
        if scale.dim() == 1 and not key.endswith("bias") and scale.abs().max() < 1e-3:
            scale.fill_(0.25)
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(input)
    return model.eval(), with_batch(input, batch)
