"""Trains seeded layers with every pass inside the envelope handed to stock, against float64.

    python tests/support/hand_offs.py FIRST_SEED COUNT

It goes on until COUNT layers have had a pass handed over. It prints each layer before it runs, so
that the last line names one that crashes. MALLOC_PERTURB_=85 shows reads of unwritten memory.
"""

import random
import sys
from collections import Counter

import torch
from torch.nn import functional as F

import torch_pad_ext as tpe
from torch_pad_ext._ops.settings import STOCK, force

CHANNELS = [1, 1, 2, 3, 3, 4, 5, 8, 12, 16, 16, 16, 17, 24, 32, 32, 48, 64]
SIZES = {1: [1, 2, 5, 16, 50, 333, 2000], 2: [1, 2, 3, 5, 7, 8, 14, 33, 96], 3: [1, 2, 4, 6, 7, 12]}
DTYPES = [torch.float32] * 12 + [torch.bfloat16] * 6 + [torch.float16, torch.float64]
# As shares of a result's largest magnitude.
TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-11, torch.bfloat16: 0.1, torch.float16: 0.02}
MOST_PRODUCTS = 4e6


def draw(rng):
    """A layer's arguments, or None if it has no output or is too large to be quick."""
    rank, transposed = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.3

    def per_axis(values):
        return rng.choices(values, k=rank) if rng.random() < 0.4 else [rng.choice(values)] * rank

    groups, (inputs, outputs) = rng.choice([1] * 6 + [2, 3, 4, 8]), rng.choices(CHANNELS, k=2)
    if rng.random() < 0.15:
        groups, inputs, outputs = rng.choice(CHANNELS), 1, rng.choice([1, 1, 1, 2])
    kernel, stride = per_axis([1, 1, 2, 3, 3, 3, 4, 5, 7]), per_axis([1, 1, 1, 2, 2, 2, 3, 4, 8])
    if rank < 3 and rng.random() < 0.15:  # Frames of audio, and patches of a picture.
        stride = [rng.choice([5, 10, 16, 160, 512] if rank == 1 else [14, 16, 32])] * rank
        kernel = [stride[0] * rng.choice([1, 1, 2, 4])] * rank
    size, dilation = per_axis(SIZES[rank]), per_axis([1] * 6 + [2, 3])
    if rng.random() < 0.7:  # Most layers are near the envelope, or in it.
        stride = [min(s, max(k, 2)) for s, k in zip(stride, kernel, strict=True)]
        size = [n + (k + s) * (n < k + s) for n, k, s in zip(size, kernel, stride, strict=True)]
    padding, extra, positions = [], [], 1
    for n, k, s, d in zip(size, kernel, stride, dilation, strict=True):
        reach = (k - 1) * d + 1
        padding.append(rng.choice([0, reach // 2, reach // 2, rng.randrange(reach + 1)]))
        extra.append(rng.choice([0, rng.randrange(max(s, d))]))
        both = 2 * padding[-1]
        made = (n - 1) * s + reach - both if transposed else (n + both - reach) // s + 1
        positions *= max(n * k, made) * (made > 0) if transposed else max(made, 0) * k
    batch = rng.choice([1, 1, 1, 2, 2, 3, 16])
    if not 0 < batch * positions * groups * inputs * outputs <= MOST_PRODUCTS:
        return None
    mode = rng.choice(["zeros"] * 9 + ["reflect", "replicate", "circular"])
    if transposed or any(p >= n for p, n in zip(padding, size, strict=True)):
        mode = "zeros"
    channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"output_padding": extra} if transposed else {}
    return [batch, groups * inputs, *size], channels + kernel, [groups * outputs], options, mode


def laid_out(rng, shape, dtype, channels_last):
    """Mostly in the layer's layout. Some have the other one, gaps, or odd strides on unit axes."""
    if rng.random() < 0.15:
        channels_last = not channels_last
    order = [0, *range(2, len(shape)), 1] if channels_last else range(len(shape))
    kind, strides, step = rng.choice(["usual"] * 8 + ["odd", "gaps"]), [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = rng.choice([1, 2, step, 7]) if kind == "odd" and shape[axis] == 1 else step
        step *= shape[axis] + (kind == "gaps")
    return torch.randn(step).to(dtype).as_strided(shape, strides)


def expected(x, w, bias, options, mode):
    if "output_padding" in options:
        return getattr(F, f"conv_transpose{x.dim() - 2}d")(x, w, bias, **options)
    if mode != "zeros":
        x = F.pad(x, [width for width in options["padding"][::-1] for _ in "ab"], mode)
        options = options | {"padding": 0}
    return getattr(F, f"conv{x.dim() - 2}d")(x, w, bias, **options)


def check(seed):
    """Returns how the layer of this seed was made: "whole", "passes", or "ours"."""
    rng = random.Random(seed)
    while (layer := draw(rng)) is None:
        pass
    *shapes, options, mode = layer
    dtype, threads = rng.choice(DTYPES), rng.choice([1, 2])
    channels_last = len(shapes[0]) > 3 and rng.random() < 0.55
    torch.manual_seed(seed)
    x, w = (laid_out(rng, shape, dtype, channels_last) for shape in shapes[:2])
    tensors = [x, w, torch.randn(shapes[2]).to(dtype)]
    print(seed, layer, dtype, f"{threads} threads, strides", x.stride(), w.stride(), flush=True)

    # With one gradient at a time, each pass is handed over inside our operators.
    torch.set_num_threads(threads)
    function = tpe.conv_transpose if "output_padding" in options else tpe.conv
    found, handed, grad = [None] * 4, 0, None
    for trained in rng.choice([[(0, 1, 2)], [(0,), (1, 2)]]):
        leaves = [t.detach().requires_grad_(place in trained) for place, t in enumerate(tensors)]
        found[0] = function(*leaves, **options, padding_mode=mode)
        grad = laid_out(rng, found[0].shape, dtype, channels_last) if grad is None else grad
        handed += not torch.ops._torch_pad_ext.algorithms_run()
        for place, gradient in zip(
            trained, torch.autograd.grad(found[0], [leaves[p] for p in trained], grad), strict=True
        ):
            found[1 + place] = gradient
        handed += not torch.ops._torch_pad_ext.algorithms_run()
    if not handed:
        return "ours"

    torch.set_num_threads(1)
    wide = [torch.empty(t.shape, dtype=torch.float64).copy_(t).requires_grad_() for t in tensors]
    wanted = [expected(*wide, options, mode)]
    wanted += torch.autograd.grad(wanted[0], wide, torch.empty_like(wanted[0]).copy_(grad))
    for name, ours, exact in zip(["output", "dx", "dw", "db"], found, wanted, strict=True):
        error, scale = (ours - exact).abs().max(), max(exact.abs().max(), grad.abs().max())
        assert error <= TOLERANCES[dtype] * scale, f"{name} is off by {error:.3g} in {scale:.3g}"
    return "whole" if type(found[0].grad_fn).__name__.startswith("Convolution") else "passes"


if __name__ == "__main__":
    seed, count = map(int, sys.argv[1:])
    made = Counter()
    with force(STOCK):
        while made["whole"] + made["passes"] < count:
            made[check(seed)] += 1
            seed += 1
    print(f"torch {torch.__version__}:", dict(made))
