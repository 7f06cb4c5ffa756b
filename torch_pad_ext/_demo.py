"""The demo: a U-Net in plain torch, checked and timed with and without `enable()`."""

import statistics
import timeit

import torch
from torch import Tensor, nn

from . import __version__, disable, enable, report
from ._ops.select import instruction_set


def _block(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Maps a picture to one of the same size. Each level below the first doubles `width`."""

    def __init__(self, width: int = 64, levels: int = 4) -> None:
        super().__init__()
        widths = [width << level for level in range(levels)]
        self.down = nn.ModuleList(map(_block, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in widths[-2::-1])
        self.merge = nn.ModuleList(_block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


@torch.no_grad()
def demo() -> None:
    torch.manual_seed(0)
    model, picture = UNet(), torch.randn(1, 3, 128, 128)
    for _ in range(20):  # Gives the norms statistics, without which the signal fades to the bias.
        model(picture[..., :32, :32])
    model.eval()
    print(
        f"torch_pad_ext {__version__}, torch {torch.__version__}, "
        f"{torch.get_num_threads()} threads, {instruction_set()}"
    )
    print(f"A U-Net of 64 to 512 features in plain torch, on a picture of {list(picture.shape)}")

    print(report(model, picture, time_backend=False), end="\n\n")

    with disable():
        expected = model(picture)
    with enable():
        error = float((model(picture) - expected).norm() / expected.norm())
    if not error < 1e-4:
        raise SystemExit(f"The result differs from stock's by {error:.1e} of its norm")
    print(f"Matches stock PyTorch: the relative error is {error:.1e}")

    def milliseconds(switch: type[enable | disable]) -> float:
        with switch():
            return 1e3 * timeit.timeit(lambda: model(picture), number=1)

    turns = [(milliseconds(disable), milliseconds(enable)) for _ in range(9)]
    before, after = (statistics.median(times) for times in zip(*turns, strict=True))
    print(f"Stock {before:.0f} ms, enable() {after:.0f} ms: a speed-up of {before / after:.1f}x")
