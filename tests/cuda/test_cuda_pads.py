"""Each CUDA pad kernel against the oracle: on a GPU, or on the host through cuda_stand_in.py."""

import itertools

import cases
import cuda_cases
import oracle
import pytest
import torch
from cases import PadCase
from cuda_cases import DEVICE, PADS, forced, ops, shifted

pytestmark = cuda_cases.needs_kernels


def times_run(algorithm, check, all_cases):
    """Checks every case with the algorithm forced, and counts those that it could take."""
    count = 0
    for case in all_cases:
        with forced(algorithm) as ran:
            check(case)
        count += algorithm in ran
    return count


# Outputs of several blocks, with rows that are and are not whole chunks, in every mode.
LONG_PADS = [
    PadCase(shape, widths, (mode,) * (len(widths) // 2), layout)
    for mode, (shape, widths, layout) in itertools.product(
        range(5),
        [
            ((3, 3001), (5, 2), "contiguous"),
            ((2, 5, 16, 64), (1, 1, 1, 1), "contiguous"),
            ((2, 3, 4, 16), (3, 5, 1, 0), "contiguous"),
            ((2, 3, 9, 32), (16, 16, 0, 2), "contiguous"),
            ((1, 3, 21, 67), (4, 3, 2, 1), "channels_last"),
            ((2, 32, 3, 5, 6), (1, 1, 1, 1, 2, 0), "channels_last"),
        ],
    )
]


@pytest.mark.parametrize("algorithm", PADS)
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.float16, torch.float32, torch.float64, torch.complex128], ids=str
)
def test_pad(algorithm, dtype):
    def check(case, skew=0):
        x = case.input(dtype, DEVICE)
        actual = ops.pad(shifted(x, skew) if skew else x, case.widths, case.modes, 7.0)
        assert (oracle.as_float64(actual) == oracle.pad(x, case.widths, case.modes, 7)).all(), case

    assert times_run(algorithm, check, cases.pad_cases(150)) >= 10
    for skew in (0, 1):
        assert times_run(algorithm, lambda case, n=skew: check(case, n), LONG_PADS) == len(
            LONG_PADS
        )


@pytest.mark.parametrize("algorithm", PADS)
@pytest.mark.parametrize("dtype", [*cases.FLOATS, torch.complex64], ids=str)
def test_pad_adjoint(algorithm, dtype):
    def check(case, skew=0):
        grad = case.grad(dtype, DEVICE)
        actual = ops.pad_adjoint(shifted(grad, skew) if skew else grad, case.widths, case.modes)
        oracle.assert_close(actual, oracle.pad_adjoint(grad, case.widths, case.modes))

    assert times_run(algorithm, check, cases.pad_cases(100)) >= 10
    assert times_run(algorithm, check, LONG_PADS) >= 20
    assert times_run(algorithm, lambda case: check(case, 1), LONG_PADS[-5:]) >= 4
