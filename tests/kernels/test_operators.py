"""The raw operators: kernel, reference and fake all agree with the oracle and with each other."""

from dataclasses import replace
from types import SimpleNamespace

import cases
import families
import oracle
import pytest
import torch

from torch_pad_ext._reference import conv as conv_reference
from torch_pad_ext._reference import pad as pad_reference

ops = torch.ops.torch_pad_ext
reference = SimpleNamespace(**vars(pad_reference) | vars(conv_reference))
both = pytest.mark.parametrize("operators", [ops, reference], ids=["kernel", "reference"])


def on_meta(value):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def layouts(result):
    tensors = result if isinstance(result, tuple) else (result,)
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


@both
@pytest.mark.parametrize("dtype", [*cases.FLOATS, torch.complex64], ids=str)
def test_pad_and_its_adjoint_match_the_oracle(operators, dtype, device):
    for case in cases.pad_cases(150):
        x, grad = case.input(dtype, device), case.grad(dtype, device)
        padded = operators.pad(x, case.widths, case.modes, 1.5)
        assert (oracle.as_float64(padded) == oracle.pad(x, case.widths, case.modes, 1.5)).all(), (
            case
        )
        folded = operators.pad_adjoint(grad, case.widths, case.modes)
        assert padded.dtype == folded.dtype == dtype
        oracle.assert_close(folded, oracle.pad_adjoint(grad, case.widths, case.modes))


COMPLEX = {each for each in vars(torch).values() if type(each) is torch.dtype and each.is_complex}


@pytest.mark.parametrize("dtype", sorted(COMPLEX, key=str), ids=str)
def test_pads_take_every_complex_dtype_that_this_torch_has(dtype, device):
    parts = torch.tensor([[1, 2], [3, 4]], dtype=dtype.to_real(), device=device)
    x = parts.flatten().view(dtype)
    padded = ops.pad(x, [1, 0], [cases.CONSTANT], 5.0, -6.0)
    assert padded.view(parts.dtype).tolist() == [5, -6, 1, 2, 3, 4]
    assert ops.pad_adjoint(x, [1, 0], [cases.REPLICATE]).view(parts.dtype).tolist() == [4, 6]


def check_both_families(case, dtype, device, operators):
    for name, arguments in families.calls(case, dtype, device).items():
        actual, expected = (getattr(each, name)(*arguments) for each in (operators, oracle))
        if not name.endswith("weight"):
            actual, expected = [actual], [expected]
        for tensor, array in zip(actual, expected, strict=True):
            assert tensor.dtype == dtype
            oracle.assert_close(tensor, array)


@both
@pytest.mark.parametrize("dtype", cases.FLOATS, ids=str)
def test_convolutions_match_the_oracle(operators, dtype, device):
    for case in cases.conv_cases(120 if operators is ops else 36, seed=cases.FLOATS.index(dtype)):
        check_both_families(case, dtype, device, operators)


@pytest.mark.parametrize("names", [families.NAMES[:3], families.PADDED], ids=lambda names: names[0])
def test_the_three_operators_of_a_family_are_derivatives_of_one_sum(names, device):
    for case in cases.conv_cases(60, seed=5):
        given = families.calls(replace(case, bias=False), torch.float64, device)
        y, dx, (dw, _) = (getattr(ops, name)(*given[name]) for name in names)
        (x, w, *_), (dy, *_) = given[names[0]], given[names[1]]
        torch.testing.assert_close([(dx * x).sum(), (dw * w).sum()], [(y * dy).sum()] * 2)


def calls(device):
    for case in cases.pad_cases(200, seed=1):
        yield "pad", (case.input(device=device), case.widths, case.modes)
        yield "pad_adjoint", (case.grad(device=device), case.widths, case.modes)
    for case in cases.conv_cases(60, seed=6):
        yield from families.calls(case, device=device).items()


def test_fake_and_reference_strides_equal_the_kernels(device):
    for name, arguments in calls(device):
        real = getattr(ops, name)(*arguments)
        assert layouts(getattr(ops, name)(*map(on_meta, arguments))) == layouts(real), name
        if layouts(real)[0][0].numel() > 0:
            assert layouts(getattr(reference, name)(*arguments)) == layouts(real), name


@both
@pytest.mark.parametrize(
    "empty",
    [{"batch": 0}, {"size": (0,)}, {"output_size": (0,)}, {"in_channels": 0}, {"out_channels": 0}],
    ids=str,
)
def test_empty_operands(operators, empty, device):
    case = cases.ConvCase(2, 2, 2, 3, (3,), (3,), (4,), (2,), (1,), (1,), (0,))
    check_both_families(replace(case, **empty), torch.float32, device, operators)


@both
def test_an_infinite_value_reaches_only_its_own_terms(operators, device):
    for case in cases.conv_cases(18, seed=7):
        for name, arguments in families.calls(case, device=device).items():
            for poisoned in range(2):
                operands = [tensor.abs() + 1 for tensor in arguments[:2]]
                operands[poisoned][(-1,) * operands[poisoned].dim()] = torch.inf
                actual = getattr(operators, name)(*operands, *arguments[2:])
                expected = getattr(oracle, name)(*operands, *arguments[2:])
                if name.endswith("weight"):
                    actual, expected = actual[0], expected[0]
                oracle.assert_close(actual, expected)


def bad_calls(device):
    x, w, y = (torch.ones(shape, device=device) for shape in ((1, 2, 4), (2, 3, 3), (1, 3, 6)))
    for name in ("pad", "pad_adjoint"):
        for widths, modes in [
            ([1], [0]),
            ([1, 1] * 4, [0] * 4),
            ([1, 1], [0, 0]),
            ([1, 1], [5]),
            ([2**59, 0], [1]),
        ]:
            yield name, (x, widths, modes)
    yield "pad", (x, [2**40] * 4, [0, 0])
    yield "pad", (x, [-5, 3], [0])
    yield "pad", (x, [-3, -2], [1])
    yield "pad", (x, [-4, 2], [4])
    yield "pad", (x[..., :0], [1, 0], [3])
    yield "pad", (x.half(), [1, 1], [0], -1e9)
    yield "pad", (x, [1, 1], [0], 1.0, 2.0)
    yield "pad", (x.byte(), [1, 1], [0], 255.5)
    yield "pad", (x.long(), [1, 1], [0], 2.0**63, 0.0, -(2**63))
    yield "pad", (x.int(), [1, 1], [0], float("nan"))
    yield "pad", (x.to(torch.float8_e4m3fn), [1, 1], [0], float("inf"))
    yield "pad_adjoint", (x, [3, 2], [1])
    yield "pad_adjoint", (x.long(), [1, 1], [1])

    good = {"stride": [1], "offset": [0], "dilation": [1], "groups": 1, "modes": [0]}
    heads = {"conv_transpose": (x, w, None), "conv": (y, w), "conv_weight": (x, y, True)}
    heads |= dict(zip(families.PADDED, [(y, w, None), (x, w), (y, x, True)], strict=True))
    for name, head in heads.items():
        for change in [
            {"stride": [0]},
            {"stride": [1, 1]},
            {"stride": [2**58]},
            {"offset": [-(2**59)]},
            {"dilation": [0]},
            {"dilation": [2**58]},
            {"groups": 0},
            {"groups": 3},
            {"groups": 2**58},
            {"modes": [-1]},
            {"modes": []},
        ]:
            yield name, (*head, [3], *(good | change).values())
        first, second, *rest = head
        for operands in [
            (first[0], second),
            (first[0], second[0]),
            (first, second.double()),
            (first.long(), second.long()),
            (first, second[:0] if name.endswith("weight") else second[..., :0]),
            (first[:0] if name.endswith("weight") else first[:, :0], second),
        ]:
            yield name, (*operands, *rest, [3], *good.values())
        yield name, (*head, [-1], *good.values())
    yield "conv_transpose", (x, w, y[0, :2, 0], [6], *good.values())
    yield "conv_transpose", (x, w, y[0, :, 0].half(), [6], *good.values())
    yield "conv_transpose", (x[..., :0], w, None, [6], *(good | {"modes": [1]}).values())
    yield "padded_conv", (y, w, y[0, :, 0], [4], *good.values())
    yield "padded_conv", (y[..., :0], w, None, [4], *(good | {"modes": [1]}).values())
    yield "padded_conv_input", (x, w, [0], *(good | {"modes": [4]}).values())


def test_kernel_fake_and_reference_raise_the_same_errors(device):
    for name, arguments in bad_calls(device):
        messages = set()
        for function, given in [
            (getattr(ops, name), arguments),
            (getattr(ops, name), map(on_meta, arguments)),
            (getattr(reference, name), arguments),
        ]:
            with pytest.raises(RuntimeError) as error:
                function(*given)
            messages.add(str(error.value))
        assert len(messages) == 1, (name, messages)
