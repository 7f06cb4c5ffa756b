"""Trains a U-Net to denoise photographs, with stock's kernels and under `enable()`.

Run with: python -m benchmarks.training [--steps 300]

Training amplifies any change of rounding. So a third run, of stock with its first weights moved by
one part in a million, shows how far two equally good runs drift apart.
"""

import argparse

import skimage.data
import torch
from torch import Tensor

import torch_pad_ext as tpe
from torch_pad_ext._demo import UNet
from torch_pad_ext._ops.select import ALGORITHMS

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")


def losses(steps: int, width: int = 32, size: int = 48, nudge: float = 0.0) -> Tensor:
    """The loss at each step. Every run starts from the same weights, and sees the same crops."""
    photos = [torch.tensor(getattr(skimage.data, name)()).movedim(2, 0) for name in PHOTOGRAPHS]
    torch.manual_seed(0)
    model = UNet(width, levels=3)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1 + nudge * torch.randn_like(parameter)
    optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    for _ in range(steps):
        crops = []
        for photo in photos:
            top, left = (int(torch.randint(length - size, ())) for length in photo.shape[1:])
            crops.append(photo[:, top : top + size, left : left + size] / 255)
        clean = torch.stack(crops).contiguous()
        loss = (model(clean + 0.1 * torch.randn_like(clean)) - clean).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    stock, nudged = losses(steps), losses(steps, nudge=1e-6)
    with tpe.enable():
        ours = losses(steps)
    ran = torch.ops._torch_pad_ext.algorithms_run()
    print("Ran:", ", ".join(name for bit, name in enumerate(ALGORITHMS) if ran >> bit & 1))
    print("| Steps | Stock's mean loss | Under `enable()` | Stock, nudged |\n|---|---|---|---|")
    for span in torch.arange(steps).chunk(6):
        means = " | ".join(f"{curve[span].mean():.5f}" for curve in (stock, ours, nudged))
        print(f"| {span[0] + 1} to {span[-1] + 1} | {means} |")
    for name, curve in ("enable()", ours), ("the nudge", nudged):
        print(f"Largest change of one step's loss by {name}: {(curve / stock - 1).abs().max():.2%}")


if __name__ == "__main__":
    main()
