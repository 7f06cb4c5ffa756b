"""Decodes audio frame by frame, as a codec does on a call, and saves it.

    python examples/streaming_decoder.py [--output out/streaming_decoder.wav]

Each 20 ms frame holds the loudness of eight notes, and a causal decoder of EnCodec's shape turns it
into 320 samples: a convolution, two upsampling layers that are each followed by residual blocks,
and a last convolution. The weights are set by formula; a trained decoder streams in the same way.
"""

import argparse
import time
import wave
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_pad_ext as tpe

RATE, HOP = 16000, 160
# A just major scale in Hz. Each note has whole periods in a frame, so frames join in phase.
NOTES = torch.tensor([1200, 1350, 1500, 1600, 1800, 2000, 2250, 2400])
TUNE = [0, 2, 4, 7, 4, 5, 3, 1, 0]
FRAMES_A_NOTE = 12

Apply = Callable[[nn.Module, Tensor], Tensor]


class Residual(nn.Module):
    """Adds two soft echoes of each channel to its neighbour."""

    @torch.no_grad()
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.delay = tpe.Conv1d(channels, channels, 3, 1, "causal", dilation, bias=False)
        self.mix = tpe.Conv1d(channels, channels, 1, padding="causal", bias=False)
        self.delay.weight[:] = torch.eye(channels)[..., None] * torch.tensor([0.1, 0.25, 0])
        self.mix.weight[..., 0] = torch.eye(channels).roll(1, 0)


class Decoder(nn.Module):
    @torch.no_grad()
    def __init__(self) -> None:
        super().__init__()
        notes = len(NOTES)
        soften = tpe.Conv1d(notes, notes, 3, padding="causal", bias=False)
        soften.weight[:] = torch.eye(notes)[..., None] * torch.tensor([0.1, 0.2, 0.7])

        tones = tpe.ConvTranspose1d(notes, notes, 2 * HOP, HOP, "causal", groups=notes, bias=False)
        seconds = torch.arange(2 * HOP) / (RATE / 2)
        waves = torch.sin(2 * torch.pi * NOTES[:, None] * seconds)
        tones.weight[:, 0] = waves * torch.hann_window(2 * HOP)

        double = tpe.ConvTranspose1d(notes, 4, 32, 2, "causal", bias=False)
        lowpass = torch.sinc(torch.arange(-16, 16) / 2) * torch.hann_window(32)
        double.weight[:] = torch.eye(4).repeat(2, 1)[..., None] * lowpass

        last = tpe.Conv1d(4, 1, 3, padding="causal", bias=False)
        last.weight[:] = torch.tensor([0.25, 0.5, 0.25])

        low = [Residual(notes, dilation) for dilation in (160, 480)]
        high = [Residual(4, dilation) for dilation in (640, 1920)]
        self.layers = nn.ModuleList([soften, tones, *low, double, *high, last])

    def forward(self, x: Tensor, apply: Apply = nn.Module.__call__) -> Tensor:
        """`apply` runs each convolution."""
        for layer in self.layers:
            if isinstance(layer, Residual):
                x = x + apply(layer.mix, apply(layer.delay, x).tanh())
            else:
                x = apply(layer, x)
        return x.tanh()


class Stream:
    """Runs each layer a step at a time, and keeps its state between frames."""

    def __init__(self) -> None:
        self.states: dict[nn.Module, Tensor] = {}

    def __call__(self, layer: nn.Module, chunk: Tensor) -> Tensor:
        state = self.states[layer] if layer in self.states else layer.initial_state(len(chunk))
        output, self.states[layer] = layer.step(chunk, state)
        return output


def with_stock(layer: nn.Module, x: Tensor) -> Tensor:
    if layer.transposed:
        y = F.conv_transpose1d(x, layer.weight, stride=layer.stride, groups=layer.groups)
        return y[..., : x.shape[2] * layer.stride[0]]
    past = (layer.kernel_size[0] - 1) * layer.dilation[0]
    return F.conv1d(F.pad(x, (past, 0)), layer.weight, dilation=layer.dilation)


def frames() -> Tensor:
    fade = 0.5 * 0.8 ** torch.arange(FRAMES_A_NOTE)
    return (F.one_hot(torch.tensor(TUNE), len(NOTES)).T[..., None] * fade).flatten(1)[None]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("out/streaming_decoder.wav"))
    output = parser.parse_args().output

    decoder, codes, stream = Decoder(), frames(), Stream()
    start = time.perf_counter()
    pieces = [decoder(frame, stream) for frame in codes.split(1, dim=2)]
    each = (time.perf_counter() - start) / len(pieces)
    audio = torch.cat(pieces, dim=2)
    torch.testing.assert_close(audio, decoder(codes))
    torch.testing.assert_close(audio, decoder(codes, with_stock))

    output.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(output), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((audio * 32767).short().numpy().tobytes())
    print(f"{len(pieces)} frames of 20 ms took {each * 1e3:.2f} ms each")
    print(f"the stream equals one pass, ours and stock's; saved {output}")


if __name__ == "__main__":
    main()
