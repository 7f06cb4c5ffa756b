"""Infinities and NaNs reach exactly the results that they reach in the direct sum."""

import dataclasses
import math
import random

import cases
import families
import numpy as np
import oracle
import pytest
import torch
from cases import ConvCase
from forcing import OPS, PIECES, forced, operators_of, run_by, traced

from torch_pad_ext._ops.select import ALGORITHMS

VALUES = [math.nan], [math.inf], [math.inf, -math.inf], [math.inf, -math.inf, math.nan]


def spoil(rng, tensor):
    """One element, a few or most, or one position in every channel."""
    if 0 in tensor.stride():
        return
    values = torch.tensor(rng.choice(VALUES), dtype=tensor.dtype)
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    chosen = torch.rand(tensor.shape, generator=generator) < rng.choice([0, 0, 0.003, 0.05, 0.9])
    place = [rng.choice([0, -1, rng.randrange(size)]) for size in tensor.shape]
    if rng.random() < 0.3:
        place[1] = slice(None)
    chosen[tuple(place)] = True
    tensor[chosen] = values[torch.randint(len(values), [int(chosen.sum())], generator=generator)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_random_cases(algorithm):
    rng, checked = random.Random(0), 0
    family, names = cases.family_for(algorithm), sorted(operators_of(algorithm))
    for index, case in enumerate(cases.conv_cases(180, 500 + ALGORITHMS.index(algorithm), family)):
        name = names[index % len(names)]
        call = families.calls(cases.suited(algorithm, case), cases.FLOATS[index // 6 % 4])[name]
        if rng.random() < 0.3:  # Infinities of one sign then do not cancel.
            call = (call[0].abs(), call[1].abs(), *call[2:])
        for operand in rng.choice([[0], [0], [1], [0, 1]]):
            spoil(rng, call[operand])
        with forced(algorithm, form=PIECES if algorithm != "winograd" and index % 4 == 0 else -1):
            actual, ran = traced(getattr(OPS, name), *call)
        if ran == {algorithm}:
            checked += 1
            with np.errstate(invalid="ignore"):
                expected = getattr(oracle, name)(*call)
            both = (actual, expected) if name.endswith("weight") else ([actual], [expected])
            for tensor, array in zip(*both, strict=True):
                oracle.assert_close(tensor, array)
    assert checked >= 25


LARGE = ConvCase(2, 1, 70, 40, (31, 37), (4, 4), (62, 74), (2, 2), (1, 1), (1, 1), (0, 0))


@pytest.mark.parametrize("algorithm", ["winograd", "phase_gemm", "phase_rows", "overlap_add"])
@pytest.mark.parametrize("threads", [1, 5])
def test_other_results_keep_every_bit(algorithm, threads):
    """So the call was not redone in another way, whichever thread met the value."""
    calls = families.calls(LARGE)
    for call in calls.values():
        call[0][1, 3, -1, -1] = call[0][0, 33, 9, 20] = 0
    with forced(algorithm, threads=1):
        clean = run_by(algorithm, calls)
    for call in calls.values():
        call[0][1, 3, -1, -1], call[0][0, 33, 9, 20] = math.nan, -math.inf
    with forced(algorithm, threads=threads):
        spoiled = run_by(algorithm, calls)
    assert set(spoiled) == set(families.NAMES)
    for name, (actual, *_) in spoiled.items():
        finite = actual.isfinite()
        assert 0.9 < finite.float().mean() < 1 and actual.isinf().any() and actual.isnan().any()
        assert torch.equal(actual[finite], clean[name][0][finite]), name


def test_an_overflow_in_winograds_transforms_is_not_seen():
    case = ConvCase(1, 1, 16, 16, (24, 24), (3, 3), (24, 24), (1, 1), (1, 1), (1, 1), (0, 0))
    for name, (first, second, *rest) in families.calls(
        dataclasses.replace(case, bias=False)
    ).items():
        call = first.sign() * 3e38, second * 1e-5, *rest
        with forced("winograd"):
            actual = getattr(OPS, name)(*call)
        expected = getattr(oracle, name)(*call)
        both = (actual[0], expected[0]) if name.endswith("weight") else (actual, expected)
        oracle.assert_close(*both)


def test_a_nan_beside_a_mode_and_a_dilation_far_longer_than_the_input():
    x, grad = torch.randn(2, 1, 32, 16, 16)
    x[0, 1, 2, 3], grad[0, 0, 0, 0] = math.inf, math.nan
    with forced("phase_gemm"):
        far, near = (
            OPS.conv_weight(x, grad, False, [3, 3], [1, 1], [d, d], [d, d], 1, [4, 4])[0]
            for d in (1_600_001, 1)
        )
    assert far.isnan().any() and far.isinf().any()
    torch.testing.assert_close(far, near, equal_nan=True, rtol=0, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["phase_gemm", "overlap_add", "winograd"])
def test_an_infinite_term_outweighs_a_sum_that_float16_cannot_hold(algorithm):
    x, grad = torch.full((2, 1, 16, 512), 20.0).half()
    x[0, 0, 100] = -math.inf
    with forced(algorithm):
        weight, _ = OPS.conv_weight(x, grad, False, [3], [1], [1], [1], 1, [0])
    assert (weight[0] == -math.inf).all() and (weight[1:] == math.inf).all()


def test_threads_change_no_bit_beside_an_infinite_weight():
    x, w = torch.randn(1, 64, 40, 40), torch.randn(64, 64, 3, 3)
    w[0, 0, 0, 0] = math.inf
    results = []
    for threads in 1, 16:
        with forced("phase_gemm", threads=threads, form=PIECES):
            results += [
                OPS.padded_conv(x, w, None, [40, 40], [1, 1], [24, 24], [24, 24], 1, [0, 0])
            ]
    assert torch.equal(*results)
