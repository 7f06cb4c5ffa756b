"""What only a GPU can show: streams, graphs, devices, and tensors of more than 2^31 elements."""

import cases
import families
import oracle
import pytest
import torch
from cases import CONSTANT, REFLECT, REPLICATE
from cuda_cases import CONVOLUTIONS, PADS, assert_matches, calls_of, forced, layer, ops, watching
from test_cuda_algorithms import LONG
from torch import nn

import torch_pad_ext as tpe
from torch_pad_ext._ops.settings import OURS, force

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = "cuda"


def every_call(device=DEVICE):
    """(algorithm, operator name, arguments) for each algorithm of each operator."""
    x = cases.random_tensor((2, 5, 18, 34), 0, device=device)
    calls = [
        (algorithm, name, (x.clone(), [1, 1, 2, 0], [REFLECT, REPLICATE]))
        for algorithm in PADS
        for name in ("pad", "pad_adjoint")
    ]
    for algorithm in CONVOLUTIONS:
        for name, (first, *rest) in calls_of(LONG[algorithm][0], device=device).items():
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


@pytest.mark.filterwarnings("error:torch_pad_ext's tune")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tuned_model_agrees_with_stock_and_can_be_captured(dtype):
    model = nn.Sequential(
        nn.Conv2d(16, 32, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(32, 32, 5, padding=2, groups=32),
        nn.ConvTranspose2d(32, 8, 4, 2, 1),
    ).to(DEVICE, dtype)
    x = torch.randn(4, 16, 61, 67, device=DEVICE, dtype=dtype, requires_grad=True)

    def step():
        y = model(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        expected = [tensor.detach() for tensor in step()]
        with tpe.enable(), tpe.tune():
            with watching() as ran:
                step()
            with torch.cuda.graph(graph, stream=side):
                actual = step()
        graph.replay()
    torch.cuda.synchronize()
    assert {"rows", "depthwise"} <= ran
    for found, wanted in zip(actual, expected, strict=True):
        assert found.stride() == wanted.stride()
        assert (found - wanted).float().norm() <= 2e-2 * wanted.float().norm()


def test_a_capture_is_never_tuned():
    arguments = calls_of(layer((2, 8, 41, 43), 1, 3, 1, 1, groups=8))["padded_conv"]
    graph = torch.cuda.CUDAGraph()
    ops.padded_conv(*arguments)
    with tpe.tune(), watching() as ran, torch.cuda.graph(graph):
        actual = ops.padded_conv(*arguments)
    graph.replay()
    assert not ran
    assert_matches(actual, oracle.padded_conv(*arguments))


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
        with forced("general"):
            actual = getattr(ops, name)(repeated(rows), *rest, *geometry)
        assert torch.equal(actual, repeated(like(getattr(oracle, name)(rows, *rest, *geometry))))
        del actual

    # Only the last rows, which lie past element 2^31, count. So the sums stay exact.
    grad = y.new_zeros(ROWS, 1, sizes[1])
    grad[-2:] = y[:2]
    inputs = repeated(x)
    expected = getattr(oracle, names[2])(inputs[-2:], y[:2], True, [4], *geometry)
    with forced("general"):
        assert_matches(getattr(ops, names[2])(inputs, grad, True, [4], *geometry), expected)
