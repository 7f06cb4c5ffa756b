"""`pad` equals NumPy's and stock's, bit for bit."""

import itertools

import cases
import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F

import torch_pad_ext as tpe

every_mode = pytest.mark.parametrize("mode", oracle.MODES)
DTYPES = [
    *cases.FLOATS,
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128),
]


def numpy_pad(x, widths, mode):
    pairs = [(0, 0)] * (x.dim() - len(widths) // 2) + list(
        zip(widths[::2], widths[1::2], strict=True)
    )[::-1]
    return np.pad(x.cpu().numpy(), pairs, oracle.NUMPY_MODES[oracle.MODES.index(mode)])


def element_bytes(tensor):
    """An array with one opaque item for each element."""
    flat = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return flat.numpy().view(f"V{tensor.element_size()}").reshape(tensor.shape)


@every_mode
def test_every_small_pad_of_one_axis_equals_numpy(mode, device):
    for size, before, after in itertools.product(range(1, 7), range(15), range(15)):
        x = torch.arange(1.0, size + 1, device=device)
        assert (
            tpe.pad(x, (before, after), mode).tolist()
            == numpy_pad(x, (before, after), mode).tolist()
        )


@every_mode
def test_every_small_pad_of_two_axes_equals_numpy(mode, device):
    for height, width in itertools.product(range(1, 4), repeat=2):
        x = torch.arange(1, 2 * height * width + 1, device=device).reshape(2, height, width)
        for widths in itertools.product((0, 1, 2, 5), repeat=4):
            assert tpe.pad(x, widths, mode).tolist() == numpy_pad(x, widths, mode).tolist()


@every_mode
def test_every_small_crop_is_right_or_refused(mode, device):
    code = oracle.MODES.index(mode)
    for size, before, after in itertools.product(range(5), range(-6, 7), range(-6, 7)):
        x = torch.arange(1.0, size + 1, device=device)
        if cases.is_valid_pad(size, before, after, code):
            expected = oracle.pad(x, (before, after), [code])
            assert tpe.pad(x, (before, after), mode).tolist() == expected.tolist()
        else:
            with pytest.raises(RuntimeError, match=rf"widths \({before}, {after}\)"):
                tpe.pad(x, (before, after), mode)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_values_and_gradients_equal_stocks(mode, rank, device):
    # Stock's circular crops are unsound where they meet a pad.
    choices = (0, 1, 3) if mode == "circular" else (-1, 0, 1, 3)
    grid = list(itertools.product(choices, repeat=2 * rank))
    x = torch.randn(2, 2, *(4, 5, 6)[:rank], device=device, requires_grad=True)
    for widths in grid[:: max(len(grid) // 250, 1) | 1]:
        ours, stock = tpe.pad(x, widths, mode), F.pad(x, widths, mode)
        assert torch.equal(ours, stock), widths
        grad = torch.randint_like(stock, -8, 8)
        assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in (ours, stock))), widths


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_pads_move_the_right_bytes(dtype, device):
    fill = element_bytes(torch.tensor([3]).to(dtype))[0]
    for case in cases.pad_cases(60, seed=DTYPES.index(dtype)):
        x = case.input(dtype, device)
        modes = [oracle.MODES[mode] for mode in case.modes]
        padded = tpe.pad(x, case.widths, modes, 3 if "constant" in modes else None)
        expected = oracle.pad(element_bytes(x), case.widths, case.modes, fill)
        assert padded.dtype == dtype and padded.shape == expected.shape
        assert element_bytes(padded).tobytes() == expected.tobytes(), case


@every_mode
def test_nan_payloads_and_signed_zeros_survive(mode, device):
    bits = torch.tensor([0x7F800001, -(2**31), 0x7FC12345, 1], dtype=torch.int32, device=device)
    padded = tpe.pad(bits.view(torch.float32), (3, 9), mode)
    assert padded.view(torch.int32).tolist() == numpy_pad(bits, (3, 9), mode).tolist()


def test_a_negative_zero_fill_keeps_its_sign(device):
    assert tpe.pad(torch.ones(1, device=device), (1, 0), value=-0.0)[0].signbit()


def test_lazy_conjugates_and_negations_are_resolved(device):
    z = torch.tensor([1 + 2j, 3 + 4j], device=device).conj()
    assert tpe.pad(z, (1, 0), value=1j).tolist() == [1j, 1 - 2j, 3 - 4j]
    assert tpe.pad(z.imag, (1, 0), value=1).tolist() == [1, -2, -4]


@every_mode
@pytest.mark.parametrize("widths", [(), (0, 0), (-1, 0)])
def test_the_result_is_always_fresh(mode, widths, device):
    x = torch.ones(2, 3, device=device)
    tpe.pad(x, widths, mode).zero_()
    assert x.all()


@every_mode
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("rank", "layout"), [(2, torch.channels_last), (3, torch.channels_last_3d)]
)
def test_channels_last_stays_so(mode, batch, rank, layout, device):
    x = torch.randn(batch, 3, *[4] * rank, device=device)
    padded = tpe.pad(x.to(memory_format=layout), (1, 2) * rank, mode)
    assert padded.is_contiguous(memory_format=layout)
    assert torch.equal(padded, tpe.pad(x, (1, 2) * rank, mode))


def test_numpys_names_for_the_modes(device):
    x = torch.tensor([1, 2, 3], device=device)
    assert tpe.pad(x, (2, 0), "edge").tolist() == [1, 1, 1, 2, 3]
    assert tpe.pad(x, (2, 0), "wrap").tolist() == [2, 3, 1, 2, 3]


@every_mode
def test_backward_saves_no_tensor(mode, device):
    saved = []
    x = torch.ones(3, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tpe.pad(x, (2, 2), mode).sum().backward()
    assert not saved
    assert x.grad.sum() == (3 if mode == "constant" else 7)


@pytest.mark.parametrize("value", [np.float32(2), np.int8(2), torch.tensor(2.0), 2, 2.0, 2 + 0j])
def test_spellings_of_the_fill(value, device):
    assert tpe.pad(torch.ones(1, device=device), (1, 0), value=value).tolist() == [2, 1]


def test_a_fill_that_is_never_written_need_not_fit(device):
    x = torch.ones(3, dtype=torch.float16, device=device)
    assert torch.equal(tpe.pad(x, (0, -1), value=1e9), F.pad(x, (0, -1), value=1e9))
