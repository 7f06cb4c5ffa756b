"""Each CUDA algorithm against the oracle: on a GPU, or on the host through cuda_stand_in.py."""

import contextlib
import dataclasses
import itertools

import cases
import cuda_stand_in
import families
import oracle
import pytest
import torch
from cases import CIRCULAR, CONSTANT, REFLECT, REPLICATE, SYMMETRIC, ConvCase, PadCase

import torch_pad_ext  # noqa: F401

pytestmark = pytest.mark.skipif(
    not (cuda_stand_in.LIBRARY or torch.cuda.is_available()),
    reason="needs a GPU; test_cuda_host.py runs these on the host",
)

DEVICE = "cpu" if cuda_stand_in.LIBRARY else "cuda"
# In the order of `Algorithm` in csrc/cuda/kernels.h.
ALGORITHMS = ("rows", "rows64", "few_positions", "direct", "thin", "square", "general")
PADS, CONVOLUTIONS = (*ALGORITHMS[:2], "general"), ALGORITHMS[2:]
ops = torch.ops.torch_pad_ext


@contextlib.contextmanager
def forced(algorithm=None):
    """Yields a set that ends up holding the algorithms that ran."""
    ran = set()
    torch.ops._torch_pad_ext.force_cuda(ALGORITHMS.index(algorithm) if algorithm else -1)
    try:
        yield ran
    finally:
        bits = torch.ops._torch_pad_ext.force_cuda(-1)
        ran.update(name for bit, name in enumerate(ALGORITHMS) if bits >> bit & 1)


def times_run(algorithm, check, all_cases):
    """Checks every case with the algorithm forced, and counts those that it could take."""
    count = 0
    for case in all_cases:
        with forced(algorithm) as ran:
            check(case)
        count += algorithm in ran
    return count


def assert_matches(actual, expected, context=""):
    """Holds an operator's result, which is a tensor or a pair of them, to the oracle's."""
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    try:
        for tensor, array in pairs:
            oracle.assert_close(tensor, array)
    except AssertionError as error:
        raise AssertionError(f"{context}{error}") from None


def shifted(tensor, elements):
    """The same values and strides, that many elements off the allocator's alignment."""
    room = tensor.new_empty(elements + tensor.numel())
    return room.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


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


def layer(shape, out_channels, kernel, stride, padding=0, groups=1, mode=CONSTANT, dilation=1):
    """The case of a layer with the same geometry on each axis. `out_channels` are one group's."""
    batch, channels, *size = shape
    outputs = tuple((n - 1) * stride + (kernel - 1) * dilation + 1 - 2 * padding for n in size)
    axes = [(value,) * len(size) for value in (kernel, stride, padding, dilation, mode)]
    return ConvCase(
        batch, groups, channels // groups, out_channels, tuple(size), axes[0], outputs, *axes[1:]
    )


def in_both_layouts(layers):
    last = ("channels_last",) * 3
    return layers + [dataclasses.replace(c, layouts=last) for c in layers if len(c.size) > 1]


# Just past one tile or more in m, n and k, with sums long enough to be split over blocks.
TILED = in_both_layouts(
    [
        layer((1, 67, 259), 3, 5, 2, 1, mode=REFLECT),
        layer((2, 34, 9, 7), 17, 3, 2, 1, groups=2),
        layer((1, 3, 3, 4, 5), 9, 4, 2, 1, mode=CIRCULAR),
        layer((1, 5, 21), 2, 3, 1, 2, dilation=3),
    ]
)
LONG_CONVOLUTIONS = {
    "few_positions": in_both_layouts(
        [
            layer((1, 133, 2), 11, 12, 6),
            layer((3, 19, 5), 36, 3, 2, 1),
            layer((2, 140, 2, 3), 3, 4, 2, 1),
            layer((1, 9, 1, 2, 2), 4, 2, 3),
        ]
    ),
    "direct": in_both_layouts(
        [
            layer((1, 3, 4301), 1, 12, 2, 5, groups=3, mode=REPLICATE),
            layer((2, 35, 9, 11), 1, 4, 2, 1, groups=35),
            layer((1, 6, 3, 4, 9), 2, 3, 2, 1, groups=2, mode=SYMMETRIC),
            layer((1, 2, 67, 70), 1, 2, 1, groups=2, dilation=2),
        ]
    ),
    "thin": TILED,
    "square": TILED,
    "general": in_both_layouts(
        [
            layer((1, 1, 4201), 1, 3, 2, 1, mode=REFLECT),
            layer((1, 2, 9, 5), 3, 5, 4, 2, dilation=6),
            layer((1, 2, 2, 3, 2, 3), 2, 3, 2, 1, mode=CIRCULAR),
        ]
    ),
}


def drawn_cases(algorithm, count, seed):
    if algorithm != "few_positions":
        return cases.conv_cases(count, seed)
    # It takes only one group, in constant mode, with weights in whole packs.
    return [
        dataclasses.replace(
            case, groups=1, modes=(CONSTANT,) * len(case.size), out_channels=4 + case.seed % 3 * 4
        )
        for case in cases.conv_cases(count, seed, algorithm)
    ]


@pytest.mark.parametrize("algorithm", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", cases.FLOATS, ids=str)
def test_convolutions(algorithm, dtype):
    def check(case):
        cases.check_conv_case(case, dtype, DEVICE)

    long = LONG_CONVOLUTIONS[algorithm]
    assert times_run(algorithm, check, long) == len(long)
    seed = 10 * CONVOLUTIONS.index(algorithm) + cases.FLOATS.index(dtype)
    assert times_run(algorithm, check, drawn_cases(algorithm, 12, seed)) >= 3


@pytest.mark.parametrize("algorithm", CONVOLUTIONS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_absent_terms_make_no_nan(algorithm):
    def check(case):
        for name, (first, second, *rest) in case.calls(device=DEVICE).items():
            for poisoned in range(2):
                # A real zero meets the infinity too, and must still make its NaN.
                tensors = [first.abs() + 1, second.abs() + 1]
                tensors[poisoned][(0,) * tensors[0].dim()] = torch.inf
                tensors[1 - poisoned][(0,) * (tensors[0].dim() - 1) + (1,)] = -0.0
                actual = getattr(ops, name)(*tensors, *rest)
                expected = getattr(oracle, name)(*tensors, *rest)
                if name == "conv_weight":
                    actual, expected = actual[0], expected[0]
                oracle.assert_close(actual, expected)

    cropped = [layer((1, 3, 5), 4, 3, 2, 1), layer((1, 2, 3, 4), 4, 5, 2, 2)]
    assert times_run(algorithm, check, cropped) == 2


@pytest.mark.parametrize("algorithm", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_are_summed_in_float32(algorithm, dtype):
    def ones(*shape):
        return torch.ones(shape, dtype=dtype, device=DEVICE)

    geometry = [1], [0], [1], 1, [0]
    with forced(algorithm) as ran:
        y = ops.conv_transpose(ones(1, 4096, 1), ones(4096, 4, 1), None, [1], *geometry)
        x = ops.conv(ones(1, 4096, 1), ones(1, 4096, 1), [1], *geometry)
        w, bias = ops.conv_weight(ones(4096, 1, 1), ones(4096, 1, 1), True, [1], *geometry)
    assert algorithm in ran
    assert all((result == 4096).all() for result in (y, x, w, bias))


def test_a_misaligned_weight_is_not_read_in_packs():
    case = layer((1, 32, 2), 8, 4, 2)
    x, w, *rest = case.calls(device=DEVICE)["conv_transpose"]
    with forced("few_positions") as ran:
        actual = ops.conv_transpose(x, shifted(w, 1), *rest)
    assert ran == {"general"}
    oracle.assert_close(actual, oracle.conv_transpose(x, w, *rest))


@pytest.mark.parametrize("power", [20, 27, 31, 40])
@pytest.mark.parametrize("algorithm", CONVOLUTIONS[1:])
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
        with forced(algorithm):
            cases.check_conv_case(case, device=DEVICE)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (layer((1, 24, 300), 1, 12, 2, 5, groups=24, mode=REPLICATE), "direct"),
        (layer((1, 16, 12, 12), 2, 3, 1, 1, groups=8), "direct"),
        (layer((2, 24, 16, 16), 3, 4, 2, 1), "thin"),
        (layer((1, 64, 3), 32, 8, 4), "few_positions"),
        (layer((1, 32, 7, 7), 32, 4, 2, 1), "square"),
        (layer((1, 2, 2, 2, 2, 2), 2, 2, 2), "general"),
    ],
)
def test_the_chooser_picks_the_algorithm_of_each_family(case, expected):
    with forced() as ran:
        ops.conv_transpose(*case.calls(device=DEVICE)["conv_transpose"])
    assert ran == {expected}


def test_more_than_65535_batches_and_channels():
    many = 65_537
    x = torch.ones(many, 2, device=DEVICE)
    assert (ops.pad(x, [1, 1], [REFLECT]) == 1).all()
    assert (ops.pad_adjoint(x.new_ones(many, 4), [1, 1], [REFLECT]) == 2).all()
    cases.check_conv_case(layer((many, 1, 2), 1, 2, 2), device=DEVICE)
    cases.check_conv_case(layer((1, many, 2), 1, 2, 2, groups=many), device=DEVICE)


@pytest.mark.parametrize(("step", "wide"), [(2**31 - 2**21, False), (2**31 + 8, True)])
def test_a_small_view_of_a_huge_tensor(step, wide):
    case = layer((2, 2, 20), 1, 4, 2, 1, groups=2)
    x, w, *rest = case.calls(torch.bfloat16, DEVICE)["conv_transpose"]
    view = x.new_empty(step + 40).as_strided(x.shape, (step, 20, 1)).copy_(x)
    arguments = [2, 1], [REFLECT]
    with forced() as ran:
        oracle.assert_close(ops.pad(view, *arguments), oracle.pad(x, *arguments))
        oracle.assert_close(ops.pad_adjoint(view, *arguments), oracle.pad_adjoint(x, *arguments))
        oracle.assert_close(ops.conv_transpose(view, w, *rest), oracle.conv_transpose(x, w, *rest))
    assert ran == ({"rows64", "general"} if wide else {"rows", "direct"})


@pytest.mark.parametrize("name", families.NAMES)
def test_a_tensor_whose_storage_was_freed_is_refused(name):
    for index in range(3 if name in ("conv_transpose", "padded_conv") else 2):
        arguments = families.calls(layer((1, 2, 5), 3, 3, 2, 1, mode=REFLECT), device=DEVICE)[name]
        arguments[index].untyped_storage().resize_(0)
        with forced() as ran, pytest.raises(RuntimeError, match="storage of 0 bytes"):
            getattr(ops, name)(*arguments)
        assert not ran


def test_running_out_of_memory_raises_torchs_own_error():
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*1125899906842626"):
        ops.pad(x, [0, 2**50], [CONSTANT])
    assert ops.pad(x, [0, 1], [CONSTANT]).tolist() == [1, 1, 0]
