"""Exported models hold only stock operators, and take other sizes than their example's."""

import subprocess
import sys

import pytest
import torch
from models import Extras, image, stock_and_ours
from torch import nn
from torch.export import Dim, export

import torch_pad_ext as tpe

SIZES = [(2, 5, 6), (3, 2, 3), (4, 16, 9), (2, 8, 24)]
DYNAMIC = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
both_models = pytest.mark.parametrize(
    "build", [lambda: stock_and_ours()[1], Extras], ids=["converted", "extras"]
)


def assert_same_at_all_sizes(exported, model, device="cpu"):
    for size in SIZES:
        x = image(*size, device=device)
        torch.testing.assert_close(exported(x), model(x))


@both_models
@pytest.mark.parametrize("strict", [False, True])
def test_export(build, strict, device):
    model = build().to(device)
    program = export(
        model, (image(*SIZES[0], device=device),), dynamic_shapes=DYNAMIC, strict=strict
    )
    assert "torch_pad_ext" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
    assert_same_at_all_sizes(program.module(), model, device)


@pytest.mark.parametrize(
    ("name", "arguments"), [("ConvTranspose1d", (4, 3, 2, 1, 2)), ("Conv1d", (3, 1, 2, 2, 2))]
)
def test_a_layer_that_stock_can_express_exports_as_stocks_does(name, arguments):
    stock, ours = (getattr(package, name)(2, 4, *arguments) for package in (nn, tpe))
    shapes = ({2: Dim("length", min=2, max=1000)},)
    theirs, mine = (export(m, (torch.ones(1, 2, 5),), dynamic_shapes=shapes) for m in (stock, ours))
    assert str(mine.graph) == str(theirs.graph)


def test_a_dynamic_output_size_and_a_streaming_step():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = tpe.ConvTranspose1d(2, 2, 3, 2, 1)
            self.stream = tpe.ConvTranspose1d(2, 2, 5, 2, "causal")

        def forward(self, x, state):
            return self.stream.step(self.up(x[..., ::2], x.shape), state)

    model, state = Model(), torch.randn(1, 2, 2)
    shapes = ({2: Dim.DYNAMIC}, None)
    exported = export(model, (torch.ones(1, 2, 9), state), dynamic_shapes=shapes).module()
    for length in (7, 12):
        x = torch.randn(1, 2, length)
        torch.testing.assert_close(exported(x, state), model(x, state))


@both_models
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_onnx_runtime(build, dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, path = build().eval(), tmp_path / "model.onnx"
    axes = {"dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}}
    options = {"dynamic_shapes": DYNAMIC} if dynamo else axes
    torch.onnx.export(model, (image(*SIZES[0]),), path, input_names=["x"], dynamo=dynamo, **options)
    session = runtime.InferenceSession(path)

    def exported(x):
        outputs = [torch.from_numpy(output) for output in session.run(None, {"x": x.numpy()})]
        return outputs if build is Extras else outputs[0]

    assert_same_at_all_sizes(exported, model)


WITHOUT_THE_LIBRARY = """
import sys, torch, torch._inductor.codecache
compiled = torch._inductor.aoti_load_package(sys.argv[1])
for x, expected in torch.load(sys.argv[2]):
    torch.testing.assert_close(compiled(x), expected)
assert "torch_pad_ext" not in sys.modules
"""


def test_aot_inductor_runs_without_the_library(tmp_path):
    layers = tpe.SymmetricPad2d((2, 11, 1, 0)), tpe.ConvTranspose2d(2, 2, 4, 2, "causal")
    model = nn.Sequential(*layers).requires_grad_(False)
    program = export(model, (image(*SIZES[0]),), dynamic_shapes=DYNAMIC)
    package, samples = str(tmp_path / "model.pt2"), tmp_path / "samples.pt"
    torch._inductor.aoti_compile_and_package(program, package_path=package)
    torch.save([(x, model(x)) for x in (image(*size) for size in SIZES)], samples)
    subprocess.run([sys.executable, "-c", WITHOUT_THE_LIBRARY, package, samples], check=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 32, 3, padding=1, padding_mode="reflect")
        self.body = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(True)
        )
        self.up = tpe.ConvTranspose2d(32, 2, 4, 2, 1)

    def forward(self, x):
        x = self.first(x)
        return self.up(x + self.body(x))


def calls_of(function, x):
    with torch.profiler.profile() as profile:
        function(x)
    return {event.name for event in profile.events()}


def test_a_package_holds_our_operators_when_asked(tmp_path):
    model = Block().eval()
    program = export(model, (image(*SIZES[0]),), dynamic_shapes=DYNAMIC)
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), inductor_configs=tpe.aoti_configs()
    )
    package, x = torch._inductor.aoti_load_package(path), image(2, 24, 24)
    assert "torch_pad_ext" not in str(program.graph)
    assert_same_at_all_sizes(package, model)
    assert "_torch_pad_ext::run_program" in calls_of(package, x)


def test_the_cpp_wrapper_calls_our_operators():
    model, x = Block().eval(), image(2, 24, 24)
    frozen = tpe.freeze(model)
    torch.compiler.reset()
    options = {"cpp_wrapper": True}
    compiled = torch.compile(lambda x: frozen(x).cos(), backend="torch_pad_ext", options=options)
    torch.testing.assert_close(compiled(x), model(x).cos())
    assert "_torch_pad_ext::run_program" in calls_of(compiled, x)
