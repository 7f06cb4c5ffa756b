"""Every CPU algorithm and instruction set, forced, on sizes that are no multiple of a tile."""

import contextlib
import dataclasses
import math

import cases
import oracle
import pytest
import torch
from cases import ConvCase

import torch_pad_ext as tpe
from torch_pad_ext._ops.packed import ALGORITHMS, INSTRUCTION_SETS

OPS, PRIVATE = torch.ops.torch_pad_ext, torch.ops._torch_pad_ext
AVAILABLE = INSTRUCTION_SETS[: PRIVATE.force(-1, -1) + 1]
LAST = ("channels_last",) * 3


@contextlib.contextmanager
def forced(algorithm=None, instruction_set=None, threads=None):
    before = torch.get_num_threads()
    PRIVATE.force(
        INSTRUCTION_SETS.index(instruction_set) if instruction_set else -1,
        ALGORITHMS.index(algorithm) if algorithm else -1,
    )
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        PRIVATE.force(-1, -1)
        torch.set_num_threads(before)


def algorithm_of(case):
    x, w, _, _ = case.tensors()
    return ALGORITHMS[PRIVATE.explain(x, w, None, True, case.output_size, *case.geometry)[0]]


def layer(batch, groups, inputs, outputs, size, kernel, stride, offset, **options):
    rank = len(size)
    output = tuple((length - 1) * stride + kernel - 2 * offset for length in size)
    lists = (kernel,) * rank, output, (stride,) * rank, (offset,) * rank, (1,) * rank
    return ConvCase(batch, groups, inputs, outputs, size, *lists, (0,) * rank, **options)


# Each needs several tiles, the last of them short, and most need several blocks of channels.
LARGE = [
    layer(1, 1, 300, 70, (611,), 4, 2, 1),
    layer(2, 1, 70, 150, (23, 29), 4, 2, 1, layouts=LAST),
    layer(1, 2, 37, 21, (67, 53), 3, 2, 1),
    layer(1, 1, 33, 17, (9, 13, 21), 2, 2, 0),
    layer(1, 1, 40, 17, (7, 11, 13), 3, 2, 1),
    layer(3, 1, 150, 1, (77,), 64, 16, 0),
    layer(1, 1, 130, 70, (3,), 16, 8, 0),
    layer(2, 70, 1, 1, (61, 67), 4, 2, 1, layouts=LAST),
    layer(2, 7, 1, 1, (9001,), 12, 2, 5),
    layer(1, 3, 2, 3, (101, 83), 5, 3, 1),
]


def whole_number_calls(case, dtype):
    """Sums of these are exact in any order, and through Winograd's halves."""

    def whole(value):
        return value.clamp_(-2, 2).round_() if isinstance(value, torch.Tensor) else value

    return {name: tuple(map(whole, call)) for name, call in case.calls(dtype).items()}


def results(calls):
    y, x = OPS.conv_transpose(*calls["conv_transpose"]), OPS.conv(*calls["conv"])
    return y, x, *OPS.conv_weight(*calls["conv_weight"])


def stock_results(case, calls):
    x, w, bias = (tensor.double().requires_grad_() for tensor in calls["conv_transpose"][:3])
    geometry = case.stride, case.offset, case.dilation, True, [0] * len(case.size), case.groups
    y = torch.convolution(x, w, bias, *geometry)
    return y.detach(), *torch.autograd.grad(y, (x, w, bias), calls["conv"][0].double())


@pytest.mark.parametrize("instruction_set", AVAILABLE)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_random_cases_match_float64(algorithm, instruction_set):
    family = "depthwise" if algorithm.startswith("depthwise") else None
    seed = 100 + 3 * ALGORITHMS.index(algorithm) + INSTRUCTION_SETS.index(instruction_set)
    with forced(algorithm, instruction_set):
        drawn = cases.conv_cases(200, seed, family)
        if algorithm == "depthwise_pixels":
            drawn = [dataclasses.replace(case, layouts=LAST) for case in drawn]
        fitting = [case for case in drawn if algorithm_of(case) == algorithm]
        assert len(fitting) >= 24
        for index, case in enumerate(fitting[:32]):
            cases.check_conv_case(case, cases.FLOATS[index % 4])


@pytest.mark.parametrize("case", LARGE)
def test_large_cases_are_exact(case):
    expected = stock_results(case, whole_number_calls(case, torch.float32))
    calls = {dtype: whole_number_calls(case, dtype) for dtype in (torch.float32, torch.float64)}
    for index, algorithm in enumerate(ALGORITHMS[1:]):
        for step, instruction_set in enumerate(AVAILABLE):
            dtype = list(calls)[(index + step) % 2]
            with forced(algorithm, instruction_set):
                if algorithm_of(case) == algorithm:
                    for actual, wanted in zip(results(calls[dtype]), expected, strict=True):
                        assert torch.equal(actual.double(), wanted), (algorithm, instruction_set)


def test_large_cases_reach_every_algorithm():
    for algorithm in ALGORITHMS:
        with forced(algorithm):
            assert algorithm in map(algorithm_of, LARGE)


@pytest.mark.parametrize("algorithm", [None, *ALGORITHMS[1:]])
def test_threads_do_not_change_a_bit(algorithm):
    for case in LARGE:
        with forced(algorithm, threads=1):
            if algorithm not in (None, algorithm_of(case)):
                continue
            calls = case.calls()
            expected = results(calls)
        for threads in (2, 7):
            with forced(algorithm, threads=threads):
                assert all(map(torch.equal, results(calls), expected)), (case, threads)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("kernel", [3, 4])
def test_an_infinity_reaches_only_what_the_direct_sum_gives_it(algorithm, spoiled, kernel):
    depthwise = algorithm.startswith("depthwise")
    case = layer(2, *((5, 1, 1) if depthwise else (1, 5, 18)), (7, 8), kernel, 2, 1)
    if algorithm == "depthwise_pixels":
        case = dataclasses.replace(case, layouts=LAST)
    x, w, bias, y = (tensor.abs() + 1 for tensor in case.tensors())
    (x, w, y)[spoiled][0, 0, 0, 0] = math.inf
    calls = {
        "conv_transpose": (x, w, bias, case.output_size, *case.geometry),
        "conv": (y, w, case.size, *case.geometry),
        "conv_weight": (x, y, True, case.kernel, *case.geometry),
    }
    with forced(algorithm):
        assert algorithm_of(case) == algorithm
        actual = results(calls)
    wanted = oracle.conv_transpose(*calls["conv_transpose"]), oracle.conv(*calls["conv"])
    for tensor, array in zip(
        actual, (*wanted, *oracle.conv_weight(*calls["conv_weight"])), strict=True
    ):
        torch.testing.assert_close(tensor, torch.from_numpy(array).float())
    assert any(tensor.isinf().any() for tensor in actual)


@pytest.mark.parametrize("size", [(500,), (20, 20), (6, 7, 8)])
@pytest.mark.parametrize("kernel", [3, 4])
def test_winograd_errs_at_most_three_times_as_much_as_the_plain_sum(size, kernel):
    case = layer(1, 1, 128, 32, size, kernel, 2, 1)
    calls = case.calls()
    exact, errors = stock_results(case, calls), {}
    for algorithm in ("winograd", "phase_gemm"):
        with forced(algorithm):
            assert algorithm_of(case) == algorithm
            errors[algorithm] = [
                (a - b).abs().max() for a, b in zip(results(calls), exact, strict=True)
            ]
    assert all(a <= 3 * b for a, b in zip(errors["winograd"], errors["phase_gemm"], strict=True))


@pytest.mark.parametrize("instruction_set", AVAILABLE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_rounds_as_in_torch(dtype, instruction_set):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, -1)
    w = torch.tensor([[[1.0], [1.5], [0.3], [3.0]]], dtype=dtype)
    for algorithm in ("direct", "phase_rows"):
        with forced(algorithm, instruction_set):
            actual = tpe.conv_transpose(x, w)
        expected = (x.float() * w.float()).to(dtype)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("instruction_set", AVAILABLE)
def test_pads_on_every_instruction_set(instruction_set):
    several_tiles = [cases.PadCase((3, 70_001), (5, 3), (mode,)) for mode in range(5)] + [
        cases.PadCase((5, 131, 67), (1, 1, 2, 3), (mode, mode)) for mode in range(5)
    ]
    with forced(instruction_set=instruction_set):
        for index, case in enumerate(cases.pad_cases(150, seed=7) + several_tiles):
            dtype = cases.FLOATS[index % 4]
            x, grad, lists = case.input(dtype), case.grad(dtype), (case.widths, case.modes)
            assert (OPS.pad(x, *lists, 3.0).double().numpy() == oracle.pad(x, *lists, 3.0)).all()
            oracle.assert_close(OPS.pad_adjoint(grad, *lists), oracle.pad_adjoint(grad, *lists))


@pytest.mark.parametrize("instruction_set", AVAILABLE)
def test_the_gradient_of_many_small_planes(instruction_set):
    shapes = {(3, 87, 8, 8): (1, 1, 1, 1), (259, 7): (13, -2), (270, 3, 4, 2): (1, 0, -1, 3, 2, 2)}
    for index, (shape, widths) in enumerate(shapes.items()):
        for mode in range(1, 5):
            case = cases.PadCase(shape, widths, (mode,) * (len(widths) // 2))
            grad, lists = case.grad(cases.FLOATS[(index + mode) % 4]), (case.widths, case.modes)
            with forced(instruction_set=instruction_set):
                oracle.assert_close(OPS.pad_adjoint(grad, *lists), oracle.pad_adjoint(grad, *lists))


@pytest.mark.parametrize("case", LARGE)
def test_scratch_does_not_grow_with_the_input(case):
    """It is a few tiles for each thread, and a packed copy of the weights."""
    _, w, _, _ = case.tensors()
    for factor in (1, 10, 100):
        size = tuple(factor * length for length in case.size)
        output = tuple(factor * length for length in case.output_size)
        x = torch.zeros(()).expand(case.batch, w.shape[0], *size)
        with forced(threads=2):
            scratch = PRIVATE.explain(x, w, None, True, output, *case.geometry)[2]
        assert scratch <= 2 * 3 * 2**20 + 6 * w.nbytes


@pytest.mark.parametrize("size, dilation", [((16384,), 4096), ((128, 128), 48)])
def test_a_long_dilation_still_gets_a_vector_algorithm(size, dilation):
    plain = layer(1, 1, 128, 128, size, 3, 1, 1)
    lists = (dilation,) * len(size)
    case = dataclasses.replace(plain, offset=lists, dilation=lists)
    assert algorithm_of(case) != "direct"
    case = dataclasses.replace(case, in_channels=9, out_channels=11)
    calls = whole_number_calls(case, torch.float32)
    with forced("phase_rows"):
        actual = results(calls)
    for tensor, wanted in zip(actual, stock_results(case, calls), strict=True):
        assert torch.equal(tensor.double(), wanted)


def test_a_wrong_packed_weight_is_refused():
    case = dataclasses.replace(LARGE[0], bias=False)
    x, w, _, _ = case.tensors()
    short = PRIVATE.pack(w, True, *case.geometry)[:-64]
    with pytest.raises(RuntimeError, match=f"packed must hold .* got {short.numel()}"):
        PRIVATE.fused_conv(
            x, w, None, short, None, None, True, 1, 1, case.output_size, *case.geometry
        )
