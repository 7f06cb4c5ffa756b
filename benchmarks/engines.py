"""A layer or a whole model as ONNX Runtime and OpenVINO run it, at a fixed shape."""

from pathlib import Path

import onnxruntime
import openvino
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from .backbones import BACKBONES
from .timing import Call
from .workloads import ConvLayer

_EXPORTS = Path(__file__).parents[1] / "build" / "onnx"
# The older, tracing exporter takes a branch on a tensor's value, and is far quicker on a backbone.
_TRACED = {"encodec", *BACKBONES}
_ONNX_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def onnx_layer(layer: ConvLayer) -> bytes:
    """One convolution node, after a Pad node if the layer has a padding mode."""
    constants = dict(layer.ours().state_dict())
    before, after = zip(*layer.pairs, strict=True)
    attributes = {"strides": layer.stride, "dilations": layer.dilation}
    if layer.transposed:
        attributes["output_padding"] = layer.output_padding
    attributes = {name: layer.per_axis(sizes) for name, sizes in attributes.items()}
    nodes = []
    if layer.padding_mode == "zeros":
        attributes["pads"] = [*before, *after]
    else:
        constants["widths"] = torch.tensor([0, 0, *before, 0, 0, *after])
        mode = _ONNX_MODES[layer.padding_mode]
        nodes.append(helper.make_node("Pad", ["x", "widths"], ["padded"], mode=mode))
    operator = "ConvTranspose" if layer.transposed else "Conv"
    operands = ["padded" if nodes else "x", "weight", "bias"]
    nodes.append(helper.make_node(operator, operands, ["y"], group=layer.groups, **attributes))
    graph = helper.make_graph(
        nodes,
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, layer.input)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * len(layer.input))],
        [numpy_helper.from_array(value.numpy(), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return bytes(model.SerializeToString())


def onnx_model(name: str, model: nn.Module, input: Tensor) -> str:
    """The path of its export, which is kept for later runs on the same weights and input shape."""
    total = sum(tensor.abs().sum(dtype=torch.float64) for tensor in model.state_dict().values())
    path = _EXPORTS / f"{name}-{'x'.join(map(str, input.shape))}-{total:.5e}.onnx"
    if not path.exists():
        _EXPORTS.mkdir(parents=True, exist_ok=True)
        options = {"input_names": ["x"], "external_data": False, "dynamo": name not in _TRACED}
        options["opset_version"] = 20  # It has GELU and the layer norm as single nodes.
        with torch.no_grad():
            torch.onnx.export(model, (input,), str(path), verbose=False, **options)
    return str(path)


def onnx_runtime(model: bytes | str, input: Tensor) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {"x": input.numpy()}
    return lambda: session.run(None, feed)[0]


def open_vino(model: bytes | str, input: Tensor) -> Call:
    core, feed = openvino.Core(), [input.numpy()]
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


# Each takes an ONNX model, or its path, whose input is named "x". They run with torch's number of
# threads, in float32, and without copies in or out.
ENGINES = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
