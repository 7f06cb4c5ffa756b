"""What stock lacks compiles to one graph for all sizes, and exports to stock operators."""

import pytest
import torch
from models import assert_same_training_step

import torch_pad_ext as tpe

GLOBE = ("reflect", "circular")
LAYERS = {
    "pad_axes": lambda: tpe.PadNd({2: (1, 2), 3: (3, 0)}, GLOBE),
    "descriptor": lambda: tpe.PadNd(tpe.PadDescriptor([(1, 0), (0, 1), (2, 2), (0, 0)], 0.5)),
    "multiple": lambda: tpe.PadToMultiple((4, 8), (2, 3), ("symmetric", "constant"), 2.0, "both"),
    "conv": lambda: tpe.Conv2d(2, 3, 3, padding=1, padding_mode=("symmetric", "circular")),
    "conv same": lambda: tpe.Conv2d(2, 3, (5, 2), (2, 3), "same", padding_mode=GLOBE),
    "conv causal": lambda: tpe.Conv2d(2, 2, 4, 2, "causal", groups=2),
    "same": lambda: tpe.ConvTranspose2d(2, 3, (5, 2), (2, 3), "same", padding_mode=GLOBE),
    "causal": lambda: tpe.ConvTranspose2d(2, 2, 4, 2, "causal", groups=2, padding_mode="edge"),
    "pairs": lambda: tpe.ConvTranspose2d(2, 3, 4, 2, [(3, 0), (0, 2)]),
    "rank 4": lambda: tpe.ConvTransposeNd(2, 2, (3, 2, 2, 1), 2, "same", padding_mode="wrap"),
}
# Among them are sizes that are multiples already, and sizes that lack one element.
SIZES = [(3, 2, 5, 7), (4, 2, 8, 16), (5, 2, 7, 9), (2, 2, 6, 6)]


def inputs(name, device):
    inner = (2, 2) if name == "rank 4" else ()
    return [torch.randn(*size, *inner, device=device, dtype=torch.float64) for size in SIZES]


@pytest.mark.parametrize("name", LAYERS)
def test_one_graph_trains_at_all_sizes(name, device):
    torch.compiler.reset()
    layer = LAYERS[name]().to(device).double()
    compiled = torch.compile(layer.forward, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, x in enumerate(inputs(name, device)):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_training_step(layer, layer, x, compiled)


@pytest.mark.parametrize("name", LAYERS)
def test_an_exported_program_takes_all_sizes_and_needs_no_operator_of_ours(name, device):
    layer, samples = LAYERS[name]().to(device).double(), inputs(name, device)
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(layer, (samples[0],), dynamic_shapes=[free])
    assert not any("torch_pad_ext" in str(node.target) for node in program.graph.nodes)
    for x in samples:
        torch.testing.assert_close(program.module()(x), layer(x))
