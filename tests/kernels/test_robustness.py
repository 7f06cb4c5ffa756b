"""The raw operators under abuse, at large sizes, in threads and in forked workers."""

import itertools
import math
import mmap
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cases
import families
import numpy as np
import oracle
import pytest
import torch
from forcing import forced

import torch_pad_ext as tpe

OPS = torch.ops.torch_pad_ext
EXTREMES = [0, -1, -7, 2**31, -(2**31), 2**40, 2**58, -(2**58), 2**59, 2**62, 2**63 - 1, -(2**63)]
# The sanitizers reserve terabytes of address space, and count an unaligned float as a fault.
SANITIZED = "libasan" in Path("/proc/self/maps").read_text() if sys.platform == "linux" else False


def spoil(value, rng):
    """An argument of the same type with something extreme or inconsistent about it."""
    if isinstance(value, torch.Tensor):
        axis = rng.randrange(value.dim())
        shifted = bytearray(value.nbytes + 1)
        unaligned = torch.frombuffer(shifted, dtype=value.dtype, offset=1).view(value.shape)
        return rng.choice(
            [
                value.select(axis, 0),
                value.unsqueeze(axis),
                value.narrow(axis, 0, 0),
                torch.cat([value, value], axis),
                value.to(rng.choice([torch.float64, torch.bfloat16, torch.int32, torch.bool])),
                value.contiguous().as_strided(value.shape, [int(n > 1) for n in value.shape]),
                unaligned.copy_(value) if value.numel() and not SANITIZED else value,
            ]
        )
    if isinstance(value, tuple):
        if rng.random() < 0.2:
            return rng.choice([value[:-1], (*value, 1), ()])
        axis = rng.randrange(len(value))
        return (*value[:axis], rng.choice(EXTREMES), *value[axis + 1 :])
    return rng.choice(EXTREMES) if type(value) is int else value


def source(size, mode, t):
    """The element that position t of the continued axis reads, in Python's unbounded integers."""
    if 0 <= t < size:
        return t
    if mode in (cases.CONSTANT, cases.REPLICATE):
        return None if mode == cases.CONSTANT else min(max(t, 0), size - 1)
    cycle = list(range(size))
    cycle += {cases.REFLECT: cycle[-2:0:-1], cases.SYMMETRIC: cycle[::-1], cases.CIRCULAR: []}[mode]
    return cycle[t % len(cycle)]


def dense_answer(name, first, second, *rest):
    """From one 0/1 array for each axis that marks which (input, tap, output) meet."""
    *_, size, stride, offset, dilation, groups, modes = rest
    a, b = oracle.as_float64(first), oracle.as_float64(second)
    # The roles of the two operands and the result. y is the side whose positions are strided.
    order = dict(zip(families.NAMES, ["xwy", "ywx", "xyw", "ywx", "xwy", "yxw"], strict=True))[name]
    sizes = dict(zip(order, (a.shape[2:], b.shape[2:], size), strict=True))
    x, w, y = (sizes[role] for role in "xwy")
    meets = [np.zeros(sizes) for sizes in zip(x, w, y, strict=True)]
    for axis, meet in enumerate(meets):
        if name in families.PADDED:
            for i, k in np.ndindex(meet.shape[:2]):
                o = source(
                    y[axis], modes[axis], i * stride[axis] + k * dilation[axis] - offset[axis]
                )
                if o is not None:
                    meet[i, k, o] = 1
            continue
        for k, o in np.ndindex(meet.shape[1:]):
            t, apart = divmod(o + offset[axis] - k * dilation[axis], stride[axis])
            i = source(x[axis], modes[axis], t)
            if not apart and i is not None:
                meet[i, k, o] = 1
    i, k, o = (letters[: len(x)] for letters in ("ij", "kl", "op"))
    terms = {"x": f"ngc{i}", "w": f"gcd{k}", "y": f"ngd{o}"}
    arrays = []
    for array, role in zip((a, b), order, strict=False):
        at = int(role != "w")
        split = (*array.shape[:at], groups, array.shape[at] // groups, *array.shape[at + 1 :])
        arrays.append(array.reshape(split))
    formula = [terms[order[0]], terms[order[1]], *map("".join, zip(i, k, o, strict=True))]
    result = np.einsum(f"{','.join(formula)}->{terms[order[2]]}", *arrays, *meets, optimize=True)
    at = int(order[2] != "w")
    result = result.reshape(*result.shape[:at], -1, *result.shape[at + 2 :])
    if name in ("conv_transpose", "padded_conv") and rest[0] is not None:
        result = result + oracle.as_float64(rest[0]).reshape(-1, *[1] * len(x))
    return result


def abuse(seed):
    """Returns how many spoiled calls were refused, and how many had their answer checked."""
    rng, calls, refused, checked = random.Random(seed), [], 0, 0
    for case in cases.pad_cases(150, seed):
        lists = case.widths, case.modes
        calls += [("pad", (case.input(), *lists)), ("pad_adjoint", (case.grad(), *lists))]
    for case in cases.conv_cases(300, seed):
        if len(case.size) <= 2 and math.prod(case.output_size) < 400:
            calls += families.calls(case).items()
    for name, original in calls * 3:
        if any(isinstance(value, torch.Tensor) and value.numel() == 0 for value in original):
            continue
        arguments = list(original)
        for index in rng.sample(range(len(arguments)), rng.choice([1, 1, 2])):
            arguments[index] = spoil(arguments[index], rng)
        try:
            result = getattr(OPS, name)(*arguments)
        except RuntimeError as error:
            # Our checks quote the value. The others are the dispatcher's, on a huge SymInt.
            assert any(map(str.isdigit, str(error))) or " got " in str(error), (name, error)
            assert "API call failed" not in str(error), (name, error)
            refused += 1
            continue
        result = result[0] if name.endswith("weight") else result
        if result.numel() == 0 or not result.is_floating_point():
            continue
        if name in families.NAMES:
            oracle.assert_close(result, dense_answer(name, *arguments))
        elif max(map(abs, arguments[1]), default=0) < 1000:
            oracle.assert_close(result, getattr(oracle, name)(*arguments))
        checked += 1
    return refused, checked


def test_extreme_arguments_give_the_answer_or_an_error():
    """In a process of its own, under caps on memory and time."""
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    refused, checked = map(int, done.stdout.split())
    assert refused > 1000 and checked > 200


@pytest.mark.parametrize("pair", ["cpu meta", "cpu cuda", "cuda meta", "cuda:0 cuda:1"])
def test_operands_on_two_devices_are_refused(pair):
    """Whichever operand is the odd one, and also where the result would be empty."""
    if pair.count("cuda") > torch.cuda.device_count():
        pytest.skip("needs more GPUs")
    empty = cases.ConvCase(0, 2, 2, 3, (3,), (3,), (4,), (2,), (1,), (1,), (0,))
    for most, odd in itertools.permutations(pair.split()):
        for case in [*cases.conv_cases(6, seed=1), empty]:
            for name, arguments in families.calls(case, device=most).items():
                for index, value in enumerate(arguments):
                    if isinstance(value, torch.Tensor):
                        moved = torch.empty_like(value, device=odd)
                        mixed = *arguments[:index], moved, *arguments[index + 1 :]
                        with pytest.raises(RuntimeError, match="must be on input's device, got"):
                            getattr(OPS, name)(*mixed)


@pytest.mark.parametrize("size", [2**31, 2**40, 2**58, 2**60, 2**63 - 1])
def test_a_few_elements_of_a_huge_view_take_no_time(size):
    one = torch.ones(1, 1, 1)
    huge, geometry = one.expand(1, 1, size), ([3], [1], [0], [1], 1, [0])
    for call in [
        lambda: OPS.pad(huge, [2, 1 - size], [cases.REFLECT]),
        lambda: OPS.pad_adjoint(huge, [2, size - 5], [cases.CONSTANT]),
        lambda: OPS.conv_transpose(huge, one, None, *geometry),
        lambda: OPS.conv_transpose(one, huge, None, *geometry),
        lambda: OPS.conv(huge, one, *geometry),
        lambda: OPS.conv_weight(one, huge, False, *geometry)[0],
        lambda: OPS.padded_conv(huge, one, None, *geometry),
        lambda: OPS.padded_conv_input(huge, one, *geometry),
        lambda: OPS.padded_conv_weight(huge, one, False, *geometry)[0],
    ]:
        if size < 2**59:
            assert call().tolist() == [[[1, 1, 1]]]
        else:
            with pytest.raises(RuntimeError, match="too large"):
                call()


@pytest.mark.parametrize("stride", [2**31, 2**62, 2**63 - 1])
def test_an_axis_of_one_element_may_have_any_stride(stride, device):
    def results(x):
        geometry = [1, 2], [0, 1], [1, 1], 1, [cases.REFLECT] * 2
        return [
            OPS.pad(x, [1] * 8, [cases.REFLECT, cases.SYMMETRIC, cases.CONSTANT, cases.CIRCULAR]),
            OPS.pad_adjoint(x, [1, 1, 0, 0], [cases.REFLECT] * 2),
            OPS.conv_transpose(x, x, x[:, 0, 0, 1], [2, 9], *geometry),
            OPS.conv(x, x, [2, 2], *geometry),
            *OPS.conv_weight(x, x, True, [2, 2], *geometry),
            OPS.padded_conv(x, x, x[:, 0, 0, 1], [2, 9], *geometry),
            OPS.padded_conv_input(x, x, [2, 2], *geometry),
            *OPS.padded_conv_weight(x, x, True, [2, 2], *geometry),
        ]

    dense = torch.arange(4.0, device=device).view(1, 1, 1, 4)
    strided = dense.as_strided(dense.shape, (stride, stride, stride, 1))
    torch.testing.assert_close(results(strided), results(dense), rtol=0, atol=0)


def test_rank_limits():
    x = torch.ones([1] * 14)
    for convolve in (tpe.conv, tpe.conv_transpose):
        assert convolve(x, x).item() == 1
        with pytest.raises(RuntimeError, match="from 1 to 12 spatial axes"):
            convolve(x[None], x[None])
    assert tpe.pad(torch.ones([1] * 64), (1, 1), "reflect").shape[-1] == 3
    assert tpe.pad(torch.ones([1] * 32), (1, -1) * 32, "replicate").item() == 1
    with pytest.raises(RuntimeError, match="more than 32 axes"):
        tpe.pad(torch.ones([1] * 33), (1, -1) * 33, "replicate")


def test_a_convolution_of_more_than_two_billion_outputs():
    x = torch.arange(2**21 + 3).remainder(7).to(torch.bfloat16).view(1, 1, -1)
    w = torch.arange(1024).remainder(5).to(torch.bfloat16).view(1, 256, 4)
    y = tpe.conv_transpose(x, w, stride=4)
    assert y.numel() > 2**31
    assert torch.equal(y[0, -1].view(-1, 4), x.view(-1, 1) * w[0, -1])
    # The last channel lies past element 2^31 of the gradient too.
    last = torch.zeros_like(w)
    last[0, -1, 0] = 1
    back = OPS.conv(y, last, x.shape[2:], [4], [0], [1], 1, [0])
    assert torch.equal(back, x * w[0, -1, 0])


def work(index):
    generator = torch.Generator().manual_seed(index)
    x = torch.randn(1, 24, 200 + 37 * index, generator=generator, requires_grad=True)
    w = torch.randn(24, 20, 4, generator=generator, requires_grad=True)
    y = tpe.conv_transpose(tpe.pad(x, (3, 3), "symmetric"), w, stride=2)
    y = tpe.conv(y, w, padding="same", padding_mode="reflect")
    return torch.cat([t.detach().flatten() for t in (y, *torch.autograd.grad(y, (x, w), y))])


def test_python_threads_get_the_same_bits():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(48)))
    assert all(torch.equal(result, work(index)) for index, result in enumerate(results))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_thread_count_changes_no_bit_of_a_pad_or_its_gradient(layout, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    for mode in range(5):
        case = cases.PadCase((2, 9, 131, 67), (70, 3, 2, 40), (mode, mode), layout)
        x, grad, lists, results = case.input(), case.grad(), (case.widths, case.modes), []
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append((OPS.pad(x, *lists), OPS.pad_adjoint(grad, *lists)))
        torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def work_by_hand(index):
    """Torch refuses a backward pass in a fork once a build with CUDA has made one in the parent."""
    generator = torch.Generator().manual_seed(index)
    x = torch.randn(1, 24, 200 + 37 * index, generator=generator)
    w, geometry = torch.randn(24, 20, 4, generator=generator), ([2], [0], [1], 1, [0])
    padded = tpe.pad(x, (3, 3), "symmetric")
    y = tpe.conv_transpose(padded, w, stride=2)
    dx = OPS.pad_adjoint(OPS.conv(y, w, padded.shape[2:], *geometry), [3, 3], [2])
    dw, db = OPS.conv_weight(padded, y, True, [4], *geometry)
    return torch.cat([t.flatten() for t in (y, dx, dw, db)])


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_forked_loader_workers_get_the_same_bits():
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(range(8), None, collate_fn=work_by_hand, **options)
    with forced():  # Stock's bits may depend on the threads, of which a worker has one.
        expected = [*map(work_by_hand, range(8))]  # The parent's thread pool is now running.
        assert all(torch.equal(a, b) for a, b in zip(loader, expected, strict=True))


@pytest.mark.skipif(SANITIZED or sys.platform != "linux", reason="reads Linux's resident size")
def test_memory_stays_flat_over_many_shapes():
    x, w, bias = torch.randn(1, 4, 1000), torch.randn(4, 4, 4), torch.randn(4)

    def resident_after(calls):
        for index in range(calls // 2):
            padded = tpe.pad(x[..., : 2 + index % 997], (index % 13, 1), "constant", 1)
            (tpe.conv if index % 2 else tpe.conv_transpose)(padded, w, bias, 2, "same")
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    warm = resident_after(4000)
    assert resident_after(100_000) - warm < 2**21


if __name__ == "__main__":
    if sys.platform == "linux" and not SANITIZED:
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
    print(*abuse(seed=0))
