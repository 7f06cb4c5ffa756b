"""Every CPU algorithm and instruction set, forced, on sizes that are no multiple of a tile."""

import dataclasses
import math
from collections import Counter

import cases
import families
import oracle
import pytest
import torch
from cases import LAST, layer, suited
from forcing import (
    AVAILABLE,
    OPS,
    PIECES,
    PRIVATE,
    forced,
    fused_layer,
    operators_of,
    packed,
    run_by,
    traced,
)

import torch_pad_ext as tpe
from torch_pad_ext._ops.select import ALGORITHMS, INSTRUCTION_SETS, Choice
from torch_pad_ext._spec.neighbours import Activation, Epilogue, Norm

# F(3, 2) on one axis and on two.
SMALLEST = 0, 1


def algorithm_of(case):
    x, w, _, _ = case.tensors()
    return Choice.read(PRIVATE.explain(x, w, True, case.output_size, *case.geometry)).name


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
    layer(2, 2, 150, 53, (17, 19), 1, 1, 0),
    layer(1, 1, 1250, 1190, (3, 5), 1, 1, 0, layouts=LAST),
    layer(1, 1, 90, 300, (15, 16), 3, 1, 1, layouts=LAST),
    layer(2, 300, 1, 1, (9, 45), 9, 1, 4, layouts=LAST),
    layer(1, 139, 2, 2, (3, 37, 5), 3, 2, 1, layouts=LAST),
]


def whole_number_calls(case, dtype):
    """Sums of these are exact in any order."""

    def whole(value):
        return value.clamp_(-2, 2).round_() if isinstance(value, torch.Tensor) else value

    return {name: tuple(map(whole, call)) for name, call in families.calls(case, dtype).items()}


def results(calls):
    y, x = OPS.conv_transpose(*calls["conv_transpose"]), OPS.conv(*calls["conv"])
    return y, x, *OPS.conv_weight(*calls["conv_weight"])


def stock_results(case, calls):
    x, w, bias = (tensor.double().requires_grad_() for tensor in calls["conv_transpose"][:3])
    geometry = case.stride, case.offset, case.dilation, True, [0] * len(case.size), case.groups
    y = torch.convolution(x, w, bias, *geometry)
    return y.detach(), *torch.autograd.grad(y, (x, w, bias), calls["conv"][0].double())


def stock_results_by_name(case, calls):
    y, dx, dw, db = stock_results(case, calls)
    output, _, bias = calls["padded_conv"][:3]
    x = calls["padded_conv_input"][0].double()
    spread = [1] * (output.dim() - 2)
    return {
        "conv_transpose": (y,),
        "conv": (dx,),
        "conv_weight": (dw, db),
        "padded_conv": (dx + bias.view(-1, *spread),),
        "padded_conv_input": (y - calls["conv_transpose"][2].view(-1, *spread),),
        "padded_conv_weight": (dw, x.sum([0, *range(2, x.dim())])),
    }


def oracle_results(name, arguments):
    arrays = getattr(oracle, name)(*arguments)
    return arrays if isinstance(arrays, tuple) else (arrays,)


@pytest.mark.parametrize("instruction_set", AVAILABLE)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_random_cases_match_float64(algorithm, instruction_set):
    family = cases.family_for(algorithm)
    seed = 100 + 3 * ALGORITHMS.index(algorithm) + INSTRUCTION_SETS.index(instruction_set)
    checked = Counter()
    with forced(algorithm, instruction_set):
        for index, case in enumerate(cases.conv_cases(200, seed, family)):
            calls = families.calls(suited(algorithm, case), cases.FLOATS[index % 4])
            calls = {name: call for name, call in calls.items() if checked[name] < 32}
            for name, tensors in run_by(algorithm, calls).items():
                checked[name] += 1
                for tensor, array in zip(tensors, oracle_results(name, calls[name]), strict=True):
                    assert tensor.dtype == cases.FLOATS[index % 4]
                    oracle.assert_close(tensor, array)
    assert set(checked) == operators_of(algorithm) and min(checked.values()) >= 24


def applies(algorithm, case):
    if algorithm is None or "conv_transpose" in operators_of(algorithm):
        return algorithm in (None, algorithm_of(case))
    _, w, _, y = case.tensors()
    return Choice.read(PRIVATE.explain(y, w, False, case.size, *case.geometry)).name == algorithm


def test_large_cases_by_winograd():
    """It declines whole numbers. One term that is lost would be a thousand times the bound."""
    reached = set()
    for case in LARGE[:7]:
        calls = families.calls(case, torch.float64)
        expected = stock_results_by_name(case, calls)
        for step, instruction_set in enumerate(AVAILABLE):
            with forced(
                "winograd", instruction_set, form=SMALLEST[len(case.size) > 1 and step > 0]
            ):
                actual = run_by("winograd", calls) if applies("winograd", case) else {}
            reached |= set(actual)
            for name, tensors in actual.items():
                torch.testing.assert_close(tensors, expected[name], rtol=0, atol=1e-10)
    assert reached == operators_of("winograd")


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS[1:] if name != "winograd"])
def test_large_cases_are_exact(algorithm):
    reached = set()
    for index, case in enumerate(LARGE):
        expected = None
        for step, instruction_set in enumerate(AVAILABLE):
            dtype = (torch.float32, torch.float64)[(index + step) % 2]
            with forced(algorithm, instruction_set, form=step % 2):
                if not applies(algorithm, case):
                    continue
                calls = whole_number_calls(case, dtype)
                actual = run_by(algorithm, calls)
            expected = expected or stock_results_by_name(case, calls)
            reached |= set(actual)
            for name, tensors in actual.items():
                for tensor, wanted in zip(tensors, expected[name], strict=True):
                    assert torch.equal(tensor.double(), wanted), (name, case, instruction_set)
    assert reached == operators_of(algorithm)


@pytest.mark.parametrize("algorithm", [None, *ALGORITHMS[1:]])
def test_threads_do_not_change_a_bit(algorithm):
    for index, case in enumerate(LARGE):
        with forced(algorithm, threads=1):
            if not applies(algorithm, case):
                continue
            calls = case.calls()
            if algorithm:  # Otherwise the layer might be stock's.
                mirrored = dataclasses.replace(case, modes=(index % 5,) * len(case.size))
                calls["padded_conv"] = families.calls(mirrored)["padded_conv"]
            expected = run_by(None, calls)
        for threads in (2, 7, 64):
            with forced(algorithm, threads=threads):
                torch.testing.assert_close(run_by(None, calls), expected, rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("kernel, value", [(3, math.inf), (4, math.inf), (5, math.nan)])
def test_an_infinity_reaches_only_what_the_direct_sum_gives_it(algorithm, spoiled, kernel, value):
    depthwise = algorithm.startswith("depthwise")
    case = layer(2, *((5, 1, 1) if depthwise else (1, 5, 18)), (7, 8), kernel, 2, 1)
    case = suited(algorithm, case)
    x, w, bias, y = (tensor.abs() + 1 for tensor in case.tensors())
    if algorithm == "winograd":  # It declines weights of one sign.
        x, w, bias, y = case.tensors(torch.float64)
    (x, w, y)[spoiled][0, 0, 0, 0] = value
    calls = {
        "conv_transpose": (x, w, bias, case.output_size, *case.geometry),
        "conv": (y, w, case.size, *case.geometry),
        "conv_weight": (x, y, True, case.kernel, *case.geometry),
        "padded_conv": (y, w, bias[: len(w)], case.size, *case.geometry[:-1], (1, 0)),
        "padded_conv_weight": (y, x, True, case.kernel, *case.geometry[:-1], (0, 4)),
    }
    with forced(algorithm):
        assert applies(algorithm, case)
        actual = run_by(None, calls)
    for name, tensors in actual.items():
        for tensor, array in zip(tensors, oracle_results(name, calls[name]), strict=True):
            torch.testing.assert_close(tensor, torch.from_numpy(array).to(x), equal_nan=True)
    assert not all(tensors[0].isfinite().all() for tensors in actual.values())


@pytest.mark.parametrize("size", [(500,), (20, 20), (6, 7, 8)])
@pytest.mark.parametrize("kernel", [3, 4])
def test_the_smallest_winograd_errs_at_most_three_times_as_much_as_the_plain_sum(size, kernel):
    case = layer(1, 1, 128, 32, size, kernel, 2, 1)
    calls = case.calls()
    exact, errors = stock_results(case, calls), {}
    for algorithm in ("winograd", "phase_gemm"):
        with forced(algorithm, form=SMALLEST[len(size) > 1]):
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


@pytest.mark.parametrize("instruction_set", AVAILABLE)
@pytest.mark.parametrize("case", LARGE)
def test_scratch_does_not_grow_with_the_input(case, instruction_set):
    """It is a few tiles for each thread, and the packed weights: nine times theirs for F(5, 2)."""
    _, w, _, _ = case.tensors()
    for factor in (1, 10, 100):
        size = tuple(factor * length for length in case.size)
        output = tuple(factor * length for length in case.output_size)
        x = torch.zeros(()).expand(case.batch, w.shape[0], *size)
        with forced(instruction_set=instruction_set, threads=2):
            scratch = Choice.read(PRIVATE.explain(x, w, True, output, *case.geometry)).scratch_bytes
        assert scratch <= 2 * 3 * 2**20 + 9 * w.nbytes


@pytest.mark.parametrize(
    "size, dilation", [((16384,), 4096), ((128, 128), 48), ((256, 256), 128), ((48, 48, 48), 12)]
)
def test_a_long_dilation_still_gets_a_vector_algorithm(size, dilation):
    plain = layer(1, 1, 32, 32, size, 3, 1, 1)
    lists = (dilation,) * len(size)
    case = dataclasses.replace(plain, offset=lists, dilation=lists)
    assert algorithm_of(case) != "direct"
    case = dataclasses.replace(case, in_channels=3, out_channels=2)
    calls = whole_number_calls(case, torch.float32)
    with forced("phase_rows"):
        actual, ran = traced(results, calls)
    assert ran == {"phase_rows"}
    for tensor, wanted in zip(actual, stock_results(case, calls), strict=True):
        assert torch.equal(tensor.double(), wanted)


@pytest.mark.parametrize("algorithm", ["phase_gemm", "phase_rows", "depthwise_channels"])
def test_a_source_in_pieces(algorithm):
    family = "depthwise" if algorithm.startswith("depthwise") else "general"
    dilated = [case for case in cases.conv_cases(50, 77, family) if max(case.dilation) > 1]
    groups, channels = (70, (1, 1)) if family == "depthwise" else (1, (70, 37))
    tiled = layer(1, groups, *channels, (41, 47), 3, 1, 1)
    dilated.append(dataclasses.replace(tiled, dilation=(17, 9), offset=(17, 20)))
    checked = Counter()
    with forced(algorithm, form=PIECES):
        for index, case in enumerate(dilated):
            calls = families.calls(case, cases.FLOATS[index % 4])
            for name, tensors in run_by(algorithm, calls).items():
                checked[name] += 1
                for tensor, array in zip(tensors, oracle_results(name, calls[name]), strict=True):
                    oracle.assert_close(tensor, array)
    assert set(checked) == set(families.NAMES) and min(checked.values()) >= 15


@pytest.mark.parametrize("algorithm", ["winograd", "phase_gemm", "overlap_add", "direct"])
@pytest.mark.parametrize("offset, mode, cut", [(0, 0, 0), (64, 1, 0), (32, 0, 5), (48, 0, 0)])
def test_one_channel_in_long_strides(algorithm, offset, mode, cut):
    """It is seen as frames where the sizes divide, so a packed weight may meet either view."""
    case = layer(2, 1, 21, 1, (37,), 128, 32, offset)
    case = dataclasses.replace(case, modes=(mode,), output_size=(case.output_size[0] - cut,))
    calls, affine = families.calls(case), torch.tensor([[2.0], [-1.0]])
    x, w, bias, *rest = calls["conv_transpose"]
    with forced(algorithm), packed(w):
        actual = run_by(None, calls)
        fused = PRIVATE.fused_conv(x, w, bias, True, *rest, *affine, first=0)
    for name, tensors in actual.items():
        for tensor, array in zip(tensors, oracle_results(name, calls[name]), strict=True):
            oracle.assert_close(tensor, array)
    oracle.assert_close(fused, (2 * oracle.conv_transpose(x, w, bias, *rest) - 1).clip(0))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_fused_neighbours_equal_the_separate_steps(algorithm):
    family, reached = cases.family_for(algorithm), set()
    for index, case in enumerate(cases.conv_cases(48, 7, family)):
        case = suited(algorithm, case)
        name = ("conv_transpose", "padded_conv")[index // 6 % 2]
        x, w, bias, *geometry = families.calls(case, torch.float64)[name]
        if 0 in (x.numel(), w.numel(), *geometry[0]):
            continue
        before, after = (1, 0.25, 0)[index % 3], (0, 1, 0.5, 1)[index % 4]
        activated = torch.nn.functional.leaky_relu(x, before)
        expected = torch.from_numpy(getattr(oracle, name)(activated, w, bias, *geometry))
        affine, residual = torch.randn(2, expected.shape[1]).double(), torch.randn_like(expected)
        scale, shift = affine.view(2, -1, *[1] * (x.dim() - 2))
        expected = torch.nn.functional.leaky_relu(expected * scale + shift + residual, after)
        transposed = name == "conv_transpose"
        epilogue = Epilogue(Norm(*affine), residual, Activation(0, after))
        with forced(algorithm), packed(w):
            actual, ran = traced(fused_layer, x, w, bias, transposed, geometry, epilogue, before)
        oracle.assert_close(actual, expected.numpy())
        reached |= {name} if ran == {algorithm} else set()
    assert reached == {"conv_transpose", "padded_conv"} & operators_of(algorithm)


@pytest.mark.parametrize("instruction_set", AVAILABLE)
@pytest.mark.parametrize("channels, size", [((37, 301), (29, 31)), ((1210, 131), (19, 21))])
def test_a_source_that_far_outweighs_a_packed_weight(channels, size, instruction_set):
    """`pixel_gemm` then takes each box through all its blocks. The second weight is in slices."""
    case = layer(1, 1, *channels, size, 1, 1, 0, layouts=LAST)
    x, w, bias, *geometry = whole_number_calls(case, torch.float32)["conv_transpose"]
    with forced("pixel_gemm", instruction_set), packed(w):
        actual, ran = traced(fused_layer, x, w, bias, True, geometry, Epilogue(), 1)
    assert ran == {"pixel_gemm"}
    assert torch.equal(
        actual.double(), torch.conv_transpose2d(x.double(), w.double(), bias.double())
    )


@pytest.mark.parametrize("algorithm", ["winograd", "phase_gemm"])
@pytest.mark.parametrize("spoiled", range(2))
def test_a_fused_relu_does_not_hide_a_spread_infinity(algorithm, spoiled):
    x, w = torch.rand(1, 5, 9, 9) + 1, torch.rand(7, 5, 3, 3) + 1
    (x, w)[spoiled][0, 0, 0, 0] = -math.inf
    geometry = (9, 9), (1, 1), (1, 1), (1, 1), 1, (0, 0)
    with forced(algorithm):
        actual = PRIVATE.fused_conv(x, w, None, False, *geometry, first=0)
    expected = torch.from_numpy(oracle.padded_conv(x, w, None, *geometry)).relu().float()
    assert 0 < (expected == 0).sum() < expected.numel()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("zero_frames, frames", [(2, 1), (2, 3), (1, 2), (3, 0), (0, 3)])
@pytest.mark.parametrize("spoiled", [False, True])
def test_taps_that_meet_only_zero_frames_are_skipped_unseen(zero_frames, frames, spoiled):
    x, w = torch.randn(2, 20, zero_frames + frames, 7, 9), torch.randn(18, 20, 3, 3, 3)
    x[:, :, :zero_frames] = 0
    if spoiled:
        w[1, 2, 0, 1, 1] = math.nan
    expected = torch.conv3d(x.double(), w.double())
    assert expected.isnan().any() == spoiled
    oracle.assert_close(tpe.conv(x, w), expected.numpy())
    x[1, 19, 0, 6, 8] = 5
    oracle.assert_close(tpe.conv(x, w), torch.conv3d(x.double(), w.double()).numpy())


def test_a_crop_far_into_zero_frames():
    x, w, bias = torch.zeros(1, 1, 400000, 3, 3), torch.randn(1, 1, 9, 2, 2), torch.ones(1)
    geometry = [1, 2, 2], [1] * 3, [-399999, 0, 0], [1] * 3, 1, [0] * 3
    with forced():
        assert torch.equal(OPS.padded_conv(x, w, bias, *geometry), torch.ones(1, 1, 1, 2, 2))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kept", [(), (0,), (1,), (0, 1), (2,)])
def test_a_weight_that_is_expanded_along_any_axes(algorithm, kept):
    channels = (5, 1, 1) if algorithm.startswith("depthwise") else (1, 21, 18)
    case = suited(algorithm, layer(2, *channels, (7, 8), 4, 2, 1))
    calls = families.calls(case)
    shape = calls["conv"][1].shape
    small = [size if axis in kept else 1 for axis, size in enumerate(shape)]
    weight = torch.randn(*small, 2)[..., 0].expand(shape)
    for name in ("conv_transpose", "padded_conv"):
        arguments = calls[name][0], weight, *calls[name][2:]
        with forced(algorithm):
            oracle.assert_close(getattr(OPS, name)(*arguments), getattr(oracle, name)(*arguments))
