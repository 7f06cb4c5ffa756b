"""Each CUDA convolution kernel against the oracle: on a GPU, or on the host stand-in."""

from dataclasses import replace

import cases
import cuda_cases
import families
import oracle
import pytest
import torch
from cases import CIRCULAR, CONSTANT, REFLECT, REPLICATE, SYMMETRIC, ConvCase
from cuda_cases import (
    CONVOLUTIONS,
    DEVICE,
    GEMMS,
    NARROW,
    assert_matches,
    calls_of,
    forced,
    layer,
    ops,
    shifted,
)

pytestmark = cuda_cases.needs_kernels

# The shapes of the GEMM share all their code but the two heights of a warp's tile.
KERNELS = "gemm_128x128", "gemm_32x256", "depthwise", "general"
GATHERS = [name for name in families.NAMES if not name.endswith("weight")]


def operators_of(algorithm):
    return GATHERS if algorithm in GEMMS else list(families.NAMES)


def operators_run(algorithm, case, dtype=torch.float32, change=lambda *tensors: tensors):
    """Checks the operators with the algorithm forced, and names those that it took."""
    calls, taken = calls_of(case, dtype), []
    for name in operators_of(algorithm):
        arguments = *change(*calls[name][:2]), *calls[name][2:]
        with forced(algorithm) as ran:
            actual = getattr(ops, name)(*arguments)
        assert_matches(actual, getattr(oracle, name)(*arguments), f"{name} on {case}")
        if algorithm in ran:
            taken.append(name)
    return taken


def check_all_taken(algorithm, case, *more):
    assert operators_run(algorithm, case, *more) == operators_of(algorithm), case


def suited(algorithm, case):
    return replace(case, in_channels=1, out_channels=1) if algorithm == "depthwise" else case


# Each is past one tile in its channels, its positions or its sum, and fills no last tile.
DENSE = [
    layer((1, 131, 9), 67, 3, 2, 1),
    layer((1, 5, 263), 3, 5, 2, 1, mode=REFLECT),
    layer((2, 38, 9, 12), 7, 3, 1, 1, groups=2),
    layer((1, 3, 3, 4, 5), 9, 4, 2, 1, mode=CIRCULAR),
    layer((1, 5, 21), 2, 3, 1, 2, dilation=40),
    layer((1, 3, 6, 7), 4, 7, 1, 3),
    layer((3, 70, 4, 4), 9, 1, 1),
    layer((1, 2, 5), 3, 25, 12, 6),
]
LONG = {
    **dict.fromkeys(GEMMS, DENSE),
    "depthwise": [
        layer((1, 3, 1301), 1, 12, 2, 5, groups=3, mode=REPLICATE),
        layer((2, 35, 9, 11), 1, 4, 2, 1, groups=35),
        layer((3, 2, 70, 68), 1, 7, 1, 3, groups=2),
        layer((1, 6, 3, 4, 9), 1, 3, 2, 1, groups=6, mode=SYMMETRIC),
        layer((1, 2, 19, 21, 22), 1, 3, 1, 1, groups=2),
        layer((1, 2, 67, 70), 1, 2, 1, groups=2, dilation=2),
        layer((5, 3, 130), 1, 31, 1, 15, groups=3),
    ],
    "general": [
        layer((1, 1, 4201), 1, 3, 2, 1, mode=REFLECT),
        layer((1, 2, 9, 5), 3, 5, 4, 2, dilation=6),
        layer((1, 2, 2, 3, 2, 3), 2, 3, 2, 1, mode=CIRCULAR),
    ],
}


@pytest.mark.parametrize("algorithm", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_convolutions(algorithm, dtype):
    # The two half types share their index arithmetic, so a few layers are enough for the second.
    for case in LONG[algorithm][: 2 if dtype == torch.float16 else None]:
        check_all_taken(algorithm, case, dtype)


@pytest.mark.parametrize("algorithm", CONVOLUTIONS)
def test_drawn_layers(algorithm):
    """They have every mode and layout, signed offsets and free output sizes."""
    dtypes = cases.FLOATS if algorithm == "general" else NARROW
    drawn = cases.conv_cases(12 if algorithm in GEMMS else 36, CONVOLUTIONS.index(algorithm))
    taken = [
        operators_run(algorithm, suited(algorithm, case), dtypes[n % len(dtypes)])
        for n, case in enumerate(drawn)
    ]
    assert taken.count(operators_of(algorithm)) >= len(drawn) // 3


@pytest.mark.parametrize("algorithm", KERNELS)
@pytest.mark.parametrize("mode", range(5), ids=oracle.MODES)
def test_every_mode(algorithm, mode):
    for case in [
        layer((2, 3, 37), 1, 12, 2, 5, groups=3, mode=mode),
        layer((1, 4, 7, 11), 3, 3, 1, 2, groups=2, mode=mode, dilation=2),
        # Causal on the first axis, cropped on the second, and one tap on the third.
        ConvCase(
            *(2, 2, 1, 2, (3, 3, 10), (3, 2, 1), (3, 6, 7), (1, 2, 1), (2, -1, 2), (1, 1, 1)),
            modes=(mode, (mode + 1) % 5, (mode + 2) % 5),
        ),
    ]:
        check_all_taken(algorithm, suited(algorithm, case))


@pytest.mark.parametrize("algorithm", KERNELS)
def test_misaligned_operands(algorithm):
    case = suited(algorithm, layer((1, 16, 4, 8), 8, 3, 1, 1, groups=2))
    check_all_taken(algorithm, case, torch.bfloat16, lambda a, b: (shifted(a, 1), shifted(b, 1)))


@pytest.mark.parametrize("algorithm", KERNELS)
@pytest.mark.parametrize("poisoned", [0, 1])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_absent_terms_make_no_nan(algorithm, poisoned):
    def poison(*given):
        tensors = [(tensor.abs() + 1).round() for tensor in given]
        tensors[poisoned][(0,) * tensors[0].dim()] = torch.inf
        # A real zero meets the infinity too, and must still make its NaN.
        tensors[1 - poisoned][(0,) * (tensors[0].dim() - 1) + (1,)] = -0.0
        return tensors

    mixed = replace(layer((1, 2, 3, 4), 2, 5, 2, 2), modes=(CONSTANT, REFLECT))
    for case in layer((1, 3, 5), 4, 3, 2, 1), layer((1, 2, 3, 4), 4, 5, 2, 2), mixed:
        check_all_taken(algorithm, suited(algorithm, case), torch.float32, poison)


@pytest.mark.parametrize("algorithm", KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_are_summed_in_float32(algorithm, dtype):
    ones, geometry = torch.ones(1, 2304, 1, dtype=dtype, device=DEVICE), ([1], [0], [1], 1, [0])
    with forced(algorithm) as ran:
        if algorithm == "depthwise":
            samples = ones.view(-1, 1, 1)
            results = ops.conv_weight(samples, samples, True, [1], *geometry)
        else:
            results = [ops.conv(ones, ones, [1], *geometry)]
    assert ran == {algorithm} and all((result == 2304).all() for result in results)


def test_float32_is_rounded_to_tf32_only_where_cudnn_may():
    x = torch.tensor([1 + 2**-12, 1 + 3 * 2**-12, -1 - 2**-11], device=DEVICE).view(1, 1, 3)
    arguments = x, x.new_ones(2, 1, 1), None, [3], [1], [0], [1], 1, [0]
    with forced(GEMMS[0]) as ran:
        assert ops.padded_conv(*arguments)[0, 1].tolist() == [1, 1 + 2**-10, -1 - 2**-10]
    assert ran == {GEMMS[0]}
    with forced(GEMMS[0], allow_tf32=False) as ran:
        assert torch.equal(ops.padded_conv(*arguments)[:, 1:], x)
    assert ran == {"general"}


@pytest.mark.parametrize("mode", [REFLECT, SYMMETRIC, CIRCULAR])
def test_a_border_wider_than_its_axis_is_refused(mode):
    case = ConvCase(2, 2, 1, 1, (4, 9), (2, 5), (3, 3), (1, 2), (1, 9), (1, 1), (REPLICATE, mode))
    for algorithm in "depthwise", GEMMS[0]:
        assert "padded_conv" not in operators_run(algorithm, case)


@pytest.mark.parametrize("power", [10, 20, 27, 31, 40])
@pytest.mark.parametrize("algorithm", KERNELS)
def test_huge_strides_dilations_and_offsets(algorithm, power):
    far = 2**power
    for size, stride, offset, dilation in [
        (2, far, far - 1, 1),
        (1, far, 0, 1),
        (3, 1, far - 1, far),
        (3, 1, -far, 1),
        (2, far, far - 2, far - 1),
    ]:
        case = ConvCase(2, 1, 2, 3, (size,), (2,), (5,), (stride,), (offset,), (dilation,), (0,))
        operators_run(algorithm, suited(algorithm, case))


@pytest.mark.parametrize("power", [20, 27, 31, 40])
@pytest.mark.parametrize("algorithm", KERNELS)
def test_far_positions_of_a_replicated_axis_read_its_ends(algorithm, power):
    def calls(far):
        for stride, offset, dilation in [(1, far, 1), (1, -far, 1), (far, far - 2, 1), (1, 1, far)]:
            geometry = (stride,), (offset,), (dilation,), (REPLICATE,)
            arguments = calls_of(
                suited(algorithm, ConvCase(2, 1, 2, 3, (2,), (2,), (5,), *geometry))
            )
            yield from ((name, arguments[name]) for name in families.PADDED[::2])

    for (name, far), (_, near) in zip(calls(2**power), calls(20), strict=True):
        with forced(algorithm):
            assert_matches(getattr(ops, name)(*far), getattr(oracle, name)(*near))


def test_more_than_65535_batches_and_channels():
    many = 65_537
    x = torch.ones(many, 2, device=DEVICE)
    assert (ops.pad(x, [1, 1], [REFLECT]) == 1).all()
    assert (ops.pad_adjoint(x.new_ones(many, 4), [1, 1], [REFLECT]) == 2).all()
    for case in layer((many, 1, 2), 1, 2, 2), layer((1, many, 2), 1, 2, 2, groups=many):
        arguments = calls_of(case)["conv_transpose"]
        with forced("depthwise") as ran:
            assert_matches(ops.conv_transpose(*arguments), oracle.conv_transpose(*arguments))
        assert ran == {"depthwise"}


@pytest.mark.parametrize("algorithm", ["depthwise", GEMMS[0]])
@pytest.mark.parametrize(("step", "wide"), [(2**31 - 2**21, False), (2**31 + 8, True)])
def test_a_small_view_of_a_huge_tensor(algorithm, step, wide):
    x, w, *rest = calls_of(layer((2, 2, 20), 1, 4, 2, 1, groups=2), torch.bfloat16)[
        "conv_transpose"
    ]
    view = x.new_empty(step + 40).as_strided(x.shape, (step, 20, 1)).copy_(x)
    arguments = [2, 1], [REFLECT]
    with forced(algorithm) as ran:
        oracle.assert_close(ops.pad(view, *arguments), oracle.pad(x, *arguments))
        oracle.assert_close(ops.pad_adjoint(view, *arguments), oracle.pad_adjoint(x, *arguments))
        oracle.assert_close(ops.conv_transpose(view, w, *rest), oracle.conv_transpose(x, w, *rest))
    assert ran == ({"rows64", "general"} if wide else {"rows", algorithm})


@pytest.mark.parametrize("name", families.NAMES)
def test_a_tensor_whose_storage_was_freed_is_refused(name):
    for index in range(3 if name in ("conv_transpose", "padded_conv") else 2):
        arguments = calls_of(layer((1, 2, 5), 3, 3, 2, 1, mode=REFLECT))[name]
        arguments[index].untyped_storage().resize_(0)
        with forced("general") as ran, pytest.raises(RuntimeError, match="storage of 0 bytes"):
            getattr(ops, name)(*arguments)
        assert not ran


def test_running_out_of_memory_raises_torchs_own_error():
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*1125899906842626"):
        ops.pad(x, [0, 2**50], [CONSTANT])
    assert ops.pad(x, [0, 1], [CONSTANT]).tolist() == [1, 1, 0]
