"""The operators in NumPy, with their raw arguments. Nothing here uses the package.

The sums are taken in float64. Every function takes arrays or tensors, and returns arrays.
"""

import itertools

import numpy as np
import torch

MODES = ("constant", "reflect", "symmetric", "replicate", "circular")
NUMPY_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")


def as_float64(value):
    if isinstance(value, torch.Tensor):
        wide = torch.complex128 if value.is_complex() else torch.float64
        return value.detach().to("cpu", wide).numpy()
    return np.asarray(value, dtype=np.result_type(value, np.float64))


def sources(size, before, after, mode):
    """The input index that each output of one axis reads, or -1 for the constant."""
    indices = np.arange(size)
    crop = max(-before, 0), max(-after, 0)
    if size + before + after == 0:
        return indices[:0]
    if MODES[mode] == "circular":
        indices, crop = indices[crop[0] : size - crop[1]], (0, 0)
    options = {"constant_values": -1} if MODES[mode] == "constant" else {}
    indices = np.pad(indices, (max(before, 0), max(after, 0)), NUMPY_MODES[mode], **options)
    return indices[crop[0] : len(indices) - crop[1]]


def _pairs(rank, widths, modes):
    return [(rank - 1 - p, widths[2 * p], widths[2 * p + 1], mode) for p, mode in enumerate(modes)]


def pad(input, widths, modes, value=0):
    """An array keeps its dtype, and a tensor becomes float64."""
    x = input if isinstance(input, np.ndarray) else as_float64(input)
    for axis, before, after, mode in _pairs(x.ndim, widths, modes):
        constant = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), value, x.dtype)
        read = sources(x.shape[axis], before, after, mode)
        x = np.concatenate([x, constant], axis).take(read, axis)
    return x


def pad_adjoint(grad, widths, modes):
    g = as_float64(grad)
    for axis, before, after, mode in _pairs(g.ndim, widths, modes):
        size, rows = g.shape[axis] - before - after, np.moveaxis(g, axis, 0)
        total = np.zeros((size + 1, *rows.shape[1:]), g.dtype)
        np.add.at(total, sources(size, before, after, mode), rows)
        g = np.moveaxis(total[:size], 0, axis)
    return g


def _axis_terms(size, taps, outputs, stride, offset, dilation, mode):
    """For each tap that reaches an output: the tap, the inputs, and the outputs that they reach."""
    terms = []
    for k in range(taps):
        met = [
            ((o + offset - k * dilation) // stride, o)
            for o in range(outputs)
            if (o + offset - k * dilation) % stride == 0
        ]
        if not met:
            continue
        i, o = np.array(met).T
        before, after = max(-i.min(), 0), max(i.max() + 1 - size, 0)
        if MODES[mode] == "constant":
            inside = (i >= 0) & (i < size)
            terms.append((k, i[inside], o[inside]))
        else:
            terms.append((k, sources(size, before, after, mode)[i + before], o))
    return terms


def _padded_axis_terms(size, taps, outputs, stride, offset, dilation, mode):
    """For each tap of a padded convolution: the tap, the inputs, and the outputs that read them."""
    terms, o = [], np.arange(outputs)
    for k in range(taps if outputs else 0):
        i = o * stride + k * dilation - offset
        if MODES[mode] == "constant":
            inside = (i >= 0) & (i < size)
            terms.append((k, i[inside], o[inside]))
        else:
            before, after = max(-i.min(), 0), max(i.max() + 1 - size, 0)
            terms.append((k, sources(size, before, after, mode)[i + before], o))
    return terms


def _terms(x, w, y, stride, offset, dilation, modes, axis_terms=_axis_terms):
    """For each tap, the indices of the parts of grouped x, w and y that meet."""
    axes = zip(x.shape[3:], w.shape[3:], y.shape[3:], stride, offset, dilation, modes, strict=True)
    for term in itertools.product(*[axis_terms(*axis) for axis in axes]):
        taps, inputs, outputs = zip(*term, strict=True)
        yield (..., *np.ix_(*inputs)), (..., *taps), (..., *np.ix_(*outputs))


def _grouped(array, axis, groups):
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def conv_transpose(input, weight, bias, output_size, stride, offset, dilation, groups, modes):
    x, w = _grouped(as_float64(input), 1, groups), _grouped(as_float64(weight), 0, groups)
    result = np.zeros((len(x), groups * w.shape[2], *output_size), x.dtype)
    if bias is not None:
        result += as_float64(bias).reshape(-1, *[1] * len(output_size))
    y = _grouped(result, 1, groups)
    for in_x, in_w, in_y in _terms(x, w, y, stride, offset, dilation, modes):
        y[in_y] += np.einsum("ngi...,gio->ngo...", x[in_x], w[in_w])
    return result


def conv(input, weight, output_size, stride, offset, dilation, groups, modes):
    y, w = _grouped(as_float64(input), 1, groups), _grouped(as_float64(weight), 0, groups)
    result = np.zeros((len(y), groups * w.shape[1], *output_size))
    x = _grouped(result, 1, groups)
    for in_x, in_w, in_y in _terms(x, w, y, stride, offset, dilation, modes):
        np.add.at(x, in_x, np.einsum("ngo...,gio->ngi...", y[in_y], w[in_w]))
    return result


def conv_weight(input, grad, bias, kernel_size, stride, offset, dilation, groups, modes):
    x, y = _grouped(as_float64(input), 1, groups), _grouped(as_float64(grad), 1, groups)
    result = np.zeros((groups * x.shape[2], y.shape[2], *kernel_size))
    w = _grouped(result, 0, groups)
    spatial = list(range(4, 4 + len(kernel_size)))
    for in_x, in_w, in_y in _terms(x, w, y, stride, offset, dilation, modes):
        w[in_w] = np.einsum(x[in_x], [0, 1, 2, *spatial], y[in_y], [0, 1, 3, *spatial], [1, 2, 3])
    sums = y.sum((0, *range(3, y.ndim))).reshape(-1)
    return result, sums if bias else sums[:0]


# Below, zero padding adds no term, so a weight that is not finite does not meet it.


def padded_conv(input, weight, bias, output_size, stride, offset, dilation, groups, modes):
    x, w = _grouped(as_float64(input), 1, groups), _grouped(as_float64(weight), 0, groups)
    result = np.zeros((len(x), groups * w.shape[1], *output_size), x.dtype)
    if bias is not None:
        result += as_float64(bias).reshape(-1, *[1] * len(output_size))
    y = _grouped(result, 1, groups)
    for in_x, in_w, in_y in _terms(x, w, y, stride, offset, dilation, modes, _padded_axis_terms):
        y[in_y] += np.einsum("ngi...,goi->ngo...", x[in_x], w[in_w])
    return result


def padded_conv_input(grad, weight, input_size, stride, offset, dilation, groups, modes):
    y, w = _grouped(as_float64(grad), 1, groups), _grouped(as_float64(weight), 0, groups)
    result = np.zeros((len(y), groups * w.shape[2], *input_size))
    x = _grouped(result, 1, groups)
    for in_x, in_w, in_y in _terms(x, w, y, stride, offset, dilation, modes, _padded_axis_terms):
        np.add.at(x, in_x, np.einsum("ngo...,goi->ngi...", y[in_y], w[in_w]))
    return result


def padded_conv_weight(input, grad, bias, kernel_size, stride, offset, dilation, groups, modes):
    x, y = _grouped(as_float64(input), 1, groups), _grouped(as_float64(grad), 1, groups)
    result = np.zeros((groups * y.shape[2], x.shape[2], *kernel_size))
    w = _grouped(result, 0, groups)
    spatial = list(range(4, 4 + len(kernel_size)))
    for in_x, in_w, in_y in _terms(x, w, y, stride, offset, dilation, modes, _padded_axis_terms):
        w[in_w] = np.einsum(x[in_x], [0, 1, 2, *spatial], y[in_y], [0, 1, 3, *spatial], [1, 3, 2])
    sums = y.sum((0, *range(3, y.ndim))).reshape(-1)
    return result, sums if bias else sums[:0]


def assert_close(actual, expected):
    """Holds a tensor to one rounding of its dtype, plus the error of summing in float32 or 64."""
    assert tuple(actual.shape) == expected.shape
    summing = 1e-13 if actual.dtype in (torch.float64, torch.complex128) else 1e-5
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    rounding = torch.finfo(actual.dtype).eps / 2
    np.testing.assert_allclose(as_float64(actual), expected, rtol=rounding, atol=summing * scale)
