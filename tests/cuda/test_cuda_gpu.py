"""What only a GPU can show: streams, graphs, devices, and tensors of more than 2^31 elements."""

import cases
import families
import oracle
import pytest
import torch
from cases import CONSTANT, REFLECT, REPLICATE
from test_cuda_algorithms import CONVOLUTIONS, LONG_CONVOLUTIONS, PADS, assert_matches, forced

import torch_pad_ext as tpe
from torch_pad_ext._ops.settings import OURS, force

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = "cuda"
ops = torch.ops.torch_pad_ext


def every_call(device=DEVICE):
    """(algorithm, operator name, arguments) for each algorithm of each operator."""
    x = cases.random_tensor((2, 5, 18, 34), 0, device=device)
    calls = [
        (algorithm, name, (x.clone(), [1, 1, 2, 0], [REFLECT, REPLICATE]))
        for algorithm in PADS
        for name in ("pad", "pad_adjoint")
    ]
    for algorithm in CONVOLUTIONS:
        case = LONG_CONVOLUTIONS[algorithm][0]
        for name, (first, *rest) in families.calls(case, device=device).items():
            calls.append((algorithm, name, (first.clone(), *rest)))
    return calls


def run(calls):
    results = []
    for algorithm, name, arguments in calls:
        with forced(algorithm):
            results.append(getattr(ops, name)(*arguments))
    return results


def check(calls, results):
    for (_, name, arguments), actual in zip(calls, results, strict=True):
        assert_matches(actual, getattr(oracle, name)(*arguments), name)


def change_inputs(calls):
    for _, _, arguments in calls:
        arguments[0].mul_(-2)


def test_work_is_queued_on_the_current_stream():
    calls, side = every_call(), torch.cuda.Stream()
    # Loading a kernel and growing the allocator's pool can both wait for the GPU, so warm up.
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        change_inputs(calls)
        run(calls)
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)  # A kernel on another stream would read the old inputs.
        change_inputs(calls)
        results = run(calls)
    assert not side.query(), "a call waited for the GPU"
    side.synchronize()
    check(calls, results)


def test_every_algorithm_can_be_captured_in_a_graph():
    calls, graph = every_call(), torch.cuda.CUDAGraph()
    run(calls)
    with torch.cuda.graph(graph):
        results = run(calls)
    for _ in range(2):
        change_inputs(calls)
        graph.replay()
        check(calls, results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device():
    calls = every_call("cuda:1")
    check(calls, run(calls))
    assert torch.cuda.current_device() == 0


def test_results_repeat_bit_for_bit():
    calls = every_call()
    first = run(calls)
    for _ in range(10):
        torch.testing.assert_close(run(calls), first, rtol=0, atol=0)


def test_training_with_deterministic_algorithms():
    layers = tpe.ReflectionPad2d(2), tpe.ConvTranspose2d(8, 8, 4, stride=2, groups=8)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    x = torch.randn(4, 8, 33, 35, device=DEVICE, requires_grad=True)

    def gradients():
        return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])

    with force(OURS):
        expected = gradients()
    torch.use_deterministic_algorithms(True)
    try:
        with force(OURS):
            torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
        torch.testing.assert_close(gradients(), gradients(), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("groups", "size", "expected"), [(1, 256, set()), (32, 20, set()), (32, 256, {"direct"})]
)
def test_only_large_depthwise_layers_leave_cudnn(groups, size, expected):
    x = torch.randn(1, 32, size, size, device=DEVICE)
    w = torch.randn(32, 32 // groups, 3, 3, device=DEVICE)
    wide_x, wide_w = x.cpu().double(), w.cpu().double()
    with forced() as ran:
        up = tpe.conv_transpose2d(x, w, stride=2, groups=groups)
    assert ran == expected
    wide = torch.conv_transpose2d(wide_x, wide_w, stride=2, groups=groups)
    torch.testing.assert_close(up.cpu().double(), wide, rtol=1e-4, atol=1e-3)
    with forced() as ran:
        same = tpe.conv2d(x, w, padding=1, groups=groups, padding_mode="reflect")
    assert ran == expected
    wide = torch.conv2d(torch.nn.functional.pad(wide_x, [1] * 4, "reflect"), wide_w, groups=groups)
    torch.testing.assert_close(same.cpu().double(), wide, rtol=1e-4, atol=1e-3)


# A tensor with this many rows of 64 has more than 2^31 elements.
ROWS = 2**25 + 3


@pytest.fixture
def repeated():
    """Repeats a tensor of 7 rows to ROWS rows, so that a small oracle checks a huge result."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    yield lambda rows: rows.repeat(ROWS // 7 + 1, *[1] * (rows.dim() - 1))[:ROWS]
    torch.cuda.empty_cache()


def small_integers(*shape):
    return torch.randint(-3, 4, shape).to(DEVICE, torch.bfloat16)


def like(array):
    return torch.from_numpy(array).to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("name", ["pad", "pad_adjoint"])
@pytest.mark.parametrize("algorithm", ["rows64", "general"])
def test_pads_of_more_than_2_to_the_31_elements(repeated, algorithm, name):
    rows, arguments = small_integers(7, 67), ([2, 1], [REFLECT])
    with forced(algorithm) as ran:
        actual = getattr(ops, name)(repeated(rows), *arguments)
    assert ran == {algorithm} and actual.numel() > ROWS * 63
    assert torch.equal(actual, repeated(like(getattr(oracle, name)(rows, *arguments))))


@pytest.mark.parametrize(
    ("names", "sizes", "mode"),
    [(families.NAMES[:3], (32, 64), CONSTANT), (families.PADDED, (64, 32), REFLECT)],
    ids=["transposed", "padded"],
)
def test_convolutions_of_more_than_2_to_the_31_elements(repeated, names, sizes, mode):
    x, y = (small_integers(7, 1, size) for size in sizes)
    w, geometry = small_integers(1, 1, 4), ([2], [1], [1], 1, [mode])
    calls = [(names[0], x, (w, None, sizes[1:]))]
    if mode == CONSTANT:  # Any other holds the gradient twice in float32, which 24 GiB cannot.
        calls.append((names[1], y, (w, sizes[:1])))
    for name, rows, rest in calls:
        actual = getattr(ops, name)(repeated(rows), *rest, *geometry)
        assert torch.equal(actual, repeated(like(getattr(oracle, name)(rows, *rest, *geometry))))
        del actual

    # Only the last rows, which lie past element 2^31, count. So the sums stay exact.
    grad = y.new_zeros(ROWS, 1, sizes[1])
    grad[-2:] = y[:2]
    inputs = repeated(x)
    expected = getattr(oracle, names[2])(inputs[-2:], y[:2], True, [4], *geometry)
    assert_matches(getattr(ops, names[2])(inputs, grad, True, [4], *geometry), expected)
