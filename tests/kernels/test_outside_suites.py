"""PyTorch's OpInfo and ModuleInfo samples and ONNX's node cases, from the installed packages."""

import importlib
import warnings

import numpy as np
import pytest
import torch

import torch_pad_ext as tpe

PAD_VARIANTS = ["constant", "reflect", "replicate", "replicate_negative", "circular"]
OPERATORS = [("pad", variant) for variant in PAD_VARIANTS]
OPERATORS += [(f"{name}{rank}d", "") for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]


def torch_suite(name):
    pytest.importorskip("expecttest")
    # Importing a suite freezes the flags of torch.backends for the whole process.
    with torch.backends.__allow_nonbracketed_mutation():
        return importlib.import_module(f"torch.testing._internal.{name}")


def assert_same(ours, stock, tensors):
    torch.testing.assert_close(ours, stock)
    tensors = [t for t in tensors if isinstance(t, torch.Tensor) and t.requires_grad]
    if tensors:
        grad = torch.randn_like(stock)
        torch.testing.assert_close(*(torch.autograd.grad(y, tensors, grad) for y in (ours, stock)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.int64], ids=str)
@pytest.mark.parametrize(("name", "variant"), OPERATORS)
def test_opinfo_samples(name, variant, dtype, device):
    (info,) = (
        info
        for info in torch_suite("common_methods_invocations").op_db
        if (info.name, info.variant_test_name) == (f"nn.functional.{name}", variant)
    )
    if not info.supports_dtype(dtype, device):
        pytest.skip("stock does not take this dtype")
    samples = list(info.sample_inputs(device, dtype, requires_grad=dtype != torch.int64))
    assert samples
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        arguments = sample.input, *sample.args
        ours = getattr(tpe, name)(*arguments, **sample.kwargs)
        assert_same(ours, info.op(*arguments, **sample.kwargs), arguments)


@pytest.mark.parametrize("name", [name for name in tpe.__all__ if name in torch.nn.modules.__all__])
def test_moduleinfo_samples(name, device):
    stock_class = getattr(torch.nn, name)
    (info,) = (i for i in torch_suite("common_modules").module_db if i.module_cls is stock_class)
    samples = info.module_inputs_func(info, device, torch.float64, True, True)
    assert samples
    for sample in samples:
        built, called, outputs = sample.constructor_input, sample.forward_input, []
        for kind in (getattr(tpe, name), stock_class):
            torch.manual_seed(0)
            layer = kind(*built.args, **built.kwargs).to(device, torch.float64)
            outputs.append(layer(*called.args, **called.kwargs))
        assert_same(*outputs, called.args)


def onnx_cases(operator):
    """Each case's attributes, inputs and expected output."""
    onnx = pytest.importorskip("onnx")
    node_cases = importlib.import_module("onnx.backend.test.case.node")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(f"{node_cases.__name__}.{operator.lower()}")
    # `collect_testcases` would build the cases of every operator, which takes a minute.
    for case in node_cases._NodeTestCases:
        node = case.model.graph.node[0]
        if node.op_type == operator and len(case.model.graph.node) == 1:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            inputs, (expected,) = case.data_sets[0]
            given = iter(inputs)
            yield case.name, attributes, [next(given) if n else None for n in node.input], expected


def test_onnx_pad_cases(device):
    found = list(onnx_cases("Pad"))
    assert len(found) >= 6
    for name, attributes, (x, pads, *rest), expected in found:
        value, axes = rest[0] if rest else None, rest[1] if rest[1:] else range(x.ndim)
        widths = dict(zip(axes, pads.reshape(2, -1).T, strict=True))
        mode = attributes.get("mode", b"constant").decode()
        x = torch.tensor(x, device=device)
        if name == "test_constant_pad_negative_pads":  # It crops 4 of 3, which stock refuses too.
            for function in (torch.nn.functional.pad, tpe.pad):
                with pytest.raises(RuntimeError):
                    function(x, pads.tolist())
        else:
            assert tpe.pad_axes(x, widths, mode, value).tolist() == expected.tolist(), name


def test_onnx_conv_transpose_cases(device):
    found = list(onnx_cases("ConvTranspose"))
    assert len(found) >= 9
    for name, attributes, inputs, expected in found:
        x, w = (torch.tensor(value, device=device) for value in inputs)
        rank, groups = x.dim() - 2, attributes.get("group", 1)
        pads = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank)).T
        layer = tpe.ConvTransposeNd(
            len(w),
            w.shape[1] * groups,
            w.shape[2:],
            attributes.get("strides", 1),
            "same" if attributes.get("auto_pad") == b"SAME_UPPER" else pads,
            attributes.get("output_padding", 0),
            groups,
            bias=False,
            dilation=attributes.get("dilations", 1),
        )
        layer.weight = torch.nn.Parameter(w)
        assert layer(x, attributes.get("output_shape")).tolist() == expected.tolist(), name


def test_onnx_conv_cases(device):
    found = list(onnx_cases("Conv"))
    assert len(found) >= 6
    for name, attributes, inputs, expected in found:
        x, w, *bias = (torch.tensor(value, device=device) for value in inputs)
        rank, automatic = x.dim() - 2, attributes.get("auto_pad", b"NOTSET")
        pads = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank)).T
        # SAME_LOWER puts the odd element before, so it is "same" in a mirror. That holds for the
        # windows too, as long as they leave no input unread.
        mirror = list(range(2, rank + 2)) if automatic == b"SAME_LOWER" else []
        y = tpe.conv(
            x.flip(mirror),
            w.flip(mirror),
            *bias,
            stride=attributes.get("strides", 1),
            padding="same" if automatic.startswith(b"SAME") else pads,
            dilation=attributes.get("dilations", 1),
            groups=attributes.get("group", 1),
        )
        assert y.flip(mirror).tolist() == expected.tolist(), name
