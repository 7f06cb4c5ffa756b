"""Runs a call with stock's kernels and with `enable()`'s, and compares all that can be seen."""

import torch

import torch_pad_ext as tpe
from torch_pad_ext._ops.select import ALGORITHMS
from torch_pad_ext._ops.settings import force

PRIVATE = torch.ops._torch_pad_ext
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-11, torch.bfloat16: 4e-2, torch.float16: 1e-2}


def ran():
    """The names of our kernels that have run since the last call."""
    bits = PRIVATE.algorithms_run()
    names = {name for bit, name in enumerate(ALGORITHMS) if bits >> bit & 1}
    return names | ({"copy"} if PRIVATE.pads_run() else set())


def forced(algorithm="direct"):
    """Sends calls of any size to our kernels, or with "aten" to stock's."""
    return force(algorithm)


def outcome(call):
    """A list of its results, or the type and message of its error."""
    try:
        result = call()
    except Exception as error:
        return type(error), str(error)
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_same(ours, stock, note=""):
    if isinstance(ours, tuple) or isinstance(stock, tuple):
        assert ours == stock, (
            note,
            *(r if isinstance(r, tuple) else "results" for r in (ours, stock)),
        )
        return
    for place, (found, expected) in enumerate(zip(ours, stock, strict=True)):
        where = f"result {place} of {note}"
        assert (found is None) == (expected is None), where
        if expected is None:
            continue
        seen = [(t.shape, t.stride(), t.dtype, t.requires_grad) for t in (found, expected)]
        assert seen[0] == seen[1], (seen, where)
        found, expected = found.detach(), expected.detach()
        part = expected.real.dtype
        scale = max(float(expected.abs().nan_to_num(0, 0).max()), 1) if expected.numel() else 1
        tolerance = TOLERANCES.get(part, 0) * scale
        torch.testing.assert_close(
            found, expected, rtol=0, atol=tolerance, equal_nan=True, msg=lambda m, w=where: m + w
        )


def compare(call, algorithm="direct", note="", exact=None):
    """Asserts that `enable()` changes only rounding. Returns the kernels that ran.

    Where ours ran, the values of `exact()` stand in for stock's, which keep their strides.
    """
    stock = outcome(call)
    ran()
    with tpe.enable(), forced(algorithm):
        ours = outcome(call)
    kernels = ran()
    if exact and kernels and isinstance(stock, list):
        stock = [result.copy_(values) for result, values in zip(stock, exact(), strict=True)]
    assert_same(ours, stock, note)
    return kernels


def with_gradients(function, *arguments, **options):
    """Its result, and the gradients of those of its arguments that need one."""
    output = function(*arguments, **options)
    leaves = [t for t in arguments if isinstance(t, torch.Tensor) and t.requires_grad]
    if not leaves:
        return [output]
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad(output, leaves, weights.to(output.dtype))]
