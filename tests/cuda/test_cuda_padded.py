"""The padded convolution's operators on each CUDA algorithm: on a GPU, or on the host stand-in."""

from dataclasses import replace

import cases
import families
import oracle
import pytest
import test_cuda_algorithms
import torch
from cases import CIRCULAR, CONSTANT, REFLECT, REPLICATE, SYMMETRIC, ConvCase
from test_cuda_algorithms import (
    CONVOLUTIONS,
    DEVICE,
    LONG_CONVOLUTIONS,
    assert_matches,
    drawn_cases,
    forced,
    in_both_layouts,
    layer,
    ops,
)

pytestmark = test_cuda_algorithms.pytestmark

FORWARD, INPUT, WEIGHT = families.PADDED
# The kernel of few positions computes y alone, which is the input's gradient here.
FOLDING = [algorithm for algorithm in CONVOLUTIONS if algorithm != "few_positions"]


def operators_run(algorithm, case, dtype=torch.float32):
    """Checks the three operators with the algorithm forced, and names those that it took."""
    calls, taken = families.calls(case, dtype, DEVICE), []
    for name in families.PADDED:
        with forced(algorithm) as ran:
            actual = getattr(ops, name)(*calls[name])
        assert_matches(actual, getattr(oracle, name)(*calls[name]), f"{name} on {case}")
        # The direct kernel may have summed only the bias's gradient.
        if algorithm in ran and (name, ran) != (WEIGHT, {"direct", "general"}):
            taken.append(name)
    return taken


def bordered(mode):
    """Layers whose borders mirror or wrap once. The padded family reads `output_size` positions."""
    return in_both_layouts(
        [
            layer((2, 3, 37), 1, 12, 2, 5, groups=3, mode=mode),
            layer((1, 4, 7, 11), 3, 3, 1, 2, groups=2, mode=mode, dilation=2),
            # Causal on the first axis, cropped on the second, and one tap on the third.
            ConvCase(
                *(2, 2, 1, 2, (3, 3, 10), (3, 2, 1), (3, 6, 7), (1, 2, 1), (2, -1, 2), (1, 1, 1)),
                modes=(mode, (mode + 1) % 5, (mode + 2) % 5),
            ),
        ]
    )


@pytest.mark.parametrize("algorithm", FOLDING)
@pytest.mark.parametrize("mode", range(5), ids=oracle.MODES)
def test_every_mode(algorithm, mode):
    for case in bordered(mode):
        assert operators_run(algorithm, case) == [FORWARD, INPUT, WEIGHT], case


@pytest.mark.parametrize("algorithm", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", cases.FLOATS, ids=str)
def test_convolutions(algorithm, dtype):
    expected = [FORWARD, INPUT, WEIGHT] if algorithm in FOLDING else [INPUT]
    # The other types share float32's index arithmetic, so one long layer is enough for them.
    for case in LONG_CONVOLUTIONS[algorithm][: None if dtype == torch.float32 else 1]:
        assert operators_run(algorithm, case, dtype) == expected, case
    seed = 100 + 10 * CONVOLUTIONS.index(algorithm) + cases.FLOATS.index(dtype)
    taken = [operators_run(algorithm, case, dtype) for case in drawn_cases(algorithm, 8, seed)]
    assert expected in taken


@pytest.mark.parametrize("mode", [REFLECT, SYMMETRIC, CIRCULAR])
def test_a_border_wider_than_its_axis_goes_to_the_general_kernel(mode):
    case = ConvCase(2, 2, 1, 2, (4, 9), (2, 5), (3, 3), (1, 2), (1, 9), (1, 1), (REPLICATE, mode))
    assert operators_run("direct", case) == [INPUT]


@pytest.mark.parametrize("algorithm", FOLDING)
@pytest.mark.parametrize("power", [20, 27, 31, 40])
def test_far_offsets_strides_and_dilations(algorithm, power):
    """Past either end of a replicated axis, all positions read the same element."""

    def calls(far):
        for stride, offset, dilation in [(1, far, 1), (1, -far, 1), (far, far - 2, 1), (1, 1, far)]:
            geometry = (stride,), (offset,), (dilation,), (REPLICATE,)
            case = ConvCase(2, 1, 2, 3, (2,), (2,), (5,), *geometry)
            arguments = families.calls(case, device=DEVICE)
            yield from ((name, arguments[name]) for name in (FORWARD, WEIGHT))

    for (name, far), (_, near) in zip(calls(2**power), calls(20), strict=True):
        with forced(algorithm):
            assert_matches(getattr(ops, name)(*far), getattr(oracle, name)(*near))


@pytest.mark.parametrize("algorithm", FOLDING)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinity_reaches_only_its_own_terms(algorithm):
    case = replace(layer((1, 2, 3, 4), 2, 5, 2, 2), modes=(CONSTANT, REFLECT))
    calls = families.calls(case, device=DEVICE)
    for name in families.PADDED:
        for poisoned in range(2):
            arguments = [*(tensor.abs() + 1 for tensor in calls[name][:2]), *calls[name][2:]]
            arguments[poisoned][0, 0, 0, 1] = torch.inf
            with forced(algorithm) as ran:
                actual = getattr(ops, name)(*arguments)
            assert algorithm in ran
            assert_matches(actual, getattr(oracle, name)(*arguments))


@pytest.mark.parametrize("name", [FORWARD, WEIGHT])
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (layer((1, 24, 300), 1, 12, 2, 5, groups=24, mode=REPLICATE), "direct"),
        (layer((1, 3, 20, 20), 1, 7, 1, 3, groups=3, mode=REFLECT), "direct"),
        (layer((1, 16, 12, 12), 4, 3, 1, 1, groups=4, mode=CIRCULAR), "direct"),
        (layer((1, 4, 20), 2, 3, 2, 2, groups=2, mode=SYMMETRIC, dilation=2), "direct"),
        (layer((2, 24, 16, 16), 12, 4, 1, 1, groups=2, mode=REFLECT), "thin"),
    ],
)
def test_narrow_groups_take_one_kernel_and_no_pad(case, expected, name):
    with forced() as ran:
        getattr(ops, name)(*families.calls(replace(case, bias=False), device=DEVICE)[name])
    assert ran == {expected}
