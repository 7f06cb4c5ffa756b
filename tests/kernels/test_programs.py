"""The steps of a program, called directly, on every instruction set."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from forcing import AVAILABLE, PRIVATE, bands, forced
from torch.testing import assert_close

from torch_pad_ext._ops.programs import Op, Step, encode, run_program
from torch_pad_ext._spec.geometry import Geometry
from torch_pad_ext._spec.neighbours import ACTIVATIONS, Activation, Epilogue, Kind, Norm

pytestmark = pytest.mark.parametrize("instruction_set", AVAILABLE)

ARGUMENTS = {"clamp": {"min": -1.5}, "clamp_min": {"min": 2}, "clamp_max": {"max": 2}}
CALLS = [(name, ARGUMENTS.get(name, {})) for name in ACTIVATIONS if name != "clip"]
CALLS += [("gelu", {"approximate": "tanh"}), ("elu", {"alpha": 0.3})]


def run(*steps, is_last=True):
    for step in steps:
        step.is_channels_last = is_last
    steps[-1].is_output = True
    return run_program(*encode(steps))[0]


def window(kernel, stride, padding, groups=1):
    rank = len(kernel)
    geometry = Geometry(
        [stride] * rank, [padding] * rank, [padding] * rank, [1] * rank, groups, [0] * rank
    )
    return {"kernel": kernel, "geometry": geometry}


def test_activations_agree_with_stock_and_keep_its_nans_and_infinities(instruction_set):
    sizes = torch.logspace(-38, 37, 2001)
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0])
    x = torch.cat([torch.linspace(-30, 30, 40001), sizes, -sizes, special]).view(1, 1, -1)
    with forced(instruction_set=instruction_set):
        for name, keywords in CALLS:
            # Stock's formula in float64, since oneDNN's GELU turns +inf into NaN.
            expected = (getattr(F, name, None) or getattr(torch, name))(x.double(), **keywords)
            for given in x, x.double():
                actual = run(
                    Step(Op.MAP, given, Epilogue(activation=ACTIVATIONS[name](**keywords)))
                )
                error = 1e-6 if given is x else 1e-14
                assert_close(
                    actual.double(), expected, rtol=error, atol=error, equal_nan=True, msg=name
                )


@pytest.mark.parametrize("is_last", [False, True])
def test_a_snake(instruction_set, is_last):
    x = torch.randn(2, 19, 301) * torch.logspace(-2, 6, 301)
    x[0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    alpha, inv_beta = torch.rand(2, 19, 1) + 0.5
    snake = Activation(Kind.SNAKE, 1, 0, alpha, inv_beta)
    with forced(instruction_set=instruction_set):
        actual = run(Step(Op.MAP, x, Epilogue(activation=snake)), is_last=is_last)
    expected = x.double() + inv_beta * (alpha * x).double().sin() ** 2
    assert_close(actual.double(), expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("shape", [(2, 6, 1), (1, 1, 40000), (2, 114, 37, 9), (3, 18, 5, 4, 3)])
def test_norms_means_and_pools(instruction_set, shape):
    x, (weight, bias), rank = torch.randn(shape) + 100, torch.randn(2, shape[1]), len(shape) - 2
    wide, rows = x.double(), (weight.double(), bias.double())
    norm, groups = Epilogue(Norm(weight, bias, eps=0.01)), math.gcd(shape[1], 3)
    with forced(instruction_set=instruction_set), bands(2):
        for is_last in False, True:
            actual = run(Step(Op.GROUP_NORM, x, norm, **window([], 1, 0, groups)), is_last=is_last)
            expected = F.group_norm(wide, groups, *rows, 0.01)
            assert_close(actual.double(), expected, rtol=0, atol=1e-3)
            mean = run(Step(Op.MEAN, x), is_last=is_last)
            assert_close(mean, wide.mean(tuple(range(2, rank + 2)), keepdim=True).float())
        expected = F.layer_norm(wide.movedim(1, -1), shape[1:2], *rows, 0.01).movedim(-1, 1)
        assert_close(run(Step(Op.LAYER_NORM, x, norm)).double(), expected, rtol=0, atol=1e-3)
        x.view(-1)[::7], x.view(-1)[5] = -math.inf, math.nan
        copy = Step(Op.MAP, x)
        actual = run(copy, Step(Op.MAX_POOL, copy, **window([3] * rank, 2, 1)))
        assert_close(actual, getattr(F, f"max_pool{rank}d")(x, 3, 2, 1), equal_nan=True)


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("op", [Op.MAP, Op.GROUP_NORM, Op.LAYER_NORM, Op.MAX_POOL])
def test_a_steps_input_may_be_its_residual(instruction_set, op, rows):
    x, scale = torch.randn(2, 19, 5, 4), torch.randn(19)
    shape = window([3, 3], 1, 1) if op is Op.MAX_POOL else window([], 1, 0)
    made = {
        Op.MAP: x,
        Op.GROUP_NORM: F.group_norm(x, 1),
        Op.LAYER_NORM: F.layer_norm(x.movedim(1, -1), [19]).movedim(-1, 1),
        Op.MAX_POOL: F.max_pool2d(x, 3, 1, 1),
    }[op]
    copy = Step(Op.MAP, x)
    step = Step(op, copy, Epilogue(Norm(scale, eps=1e-5), copy), **shape)
    with forced(instruction_set=instruction_set), bands(rows):
        assert_close(run(copy, step, Step(Op.MAP, step)), x + made * scale.view(-1, 1, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 33, 131), (1, 1, 5, 3), (3, 70, 1, 1), (2, 3, 7, 9, 11)])
def test_a_change_of_layout_keeps_every_value(instruction_set, shape, dtype):
    x = torch.randn(shape).to(dtype)
    x.view(-1)[:3] = torch.tensor([math.nan, -math.inf, 1e-39])
    last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    with forced(instruction_set=instruction_set):
        for given in x, last, torch.stack([x, x], -1)[..., 0]:
            for op, is_last in itertools.product([Op.RELAYOUT, Op.MAP], [False, True]):
                found = run(Step(op, given), is_last=is_last)
                assert_close(found, x, rtol=0, atol=0, equal_nan=True)
                assert (found.movedim(1, -1) if is_last else found).is_contiguous()


def inverted_residual(x, stride):
    weights = [torch.randint(-2, 3, shape).float() for shape in [(96, 16), (96, 1, 5, 5), (16, 96)]]
    relu = Epilogue(activation=ACTIVATIONS["relu"]())
    expand = Step(Op.CONV, x, relu, weight=weights[0], **window([1, 1], 1, 0))
    spread = Step(Op.CONV, expand, relu, weight=weights[1], **window([5, 5], stride, 2, 96))
    residual = Epilogue(residual=x if stride == 1 else None)
    project = Step(Op.CONV, spread, residual, weight=weights[2], **window([1, 1], 1, 0))
    wide = F.conv2d(x.double(), weights[0].double()[..., None, None]).relu()
    wide = F.conv2d(wide, weights[1].double(), None, stride, 2, 1, 96).relu()
    expected = F.conv2d(wide, weights[2].double()[..., None, None]) + (x if stride == 1 else 0)
    return [expand, spread, project], expected.float()


@pytest.mark.parametrize("stride", [1, 2])
def test_a_chain_is_exact_in_bands_of_any_height(instruction_set, stride):
    steps, expected = inverted_residual(torch.randint(-2, 3, (2, 16, 23, 11)).float(), stride)
    for rows in 1, 5, 30:
        with forced(instruction_set=instruction_set, threads=3), bands(rows):
            assert torch.equal(run(*steps), expected)
            assert PRIVATE.stages_of(*encode(steps)) == [3]


def test_any_code_runs_or_is_refused(instruction_set):
    steps, _ = inverted_residual(torch.ones(2, 16, 7, 6), 1)
    run(*steps)
    (tensors, code, numbers), rng, refused = encode(steps), random.Random(instruction_set), 0
    for _ in range(1000):
        changed = list(code)
        changed[rng.randrange(len(code))] ^= rng.randrange(1, 16) << 8 * rng.randrange(8)
        try:
            run_program(tensors, changed, numbers)
        except RuntimeError:
            refused += 1
    assert 100 < refused < 1000
    tensors[1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="does not fit its storage"):
        run_program(tensors, code, numbers)
