"""`freeze` gives a traced or scripted model our convolutions, and keeps all else that it did."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import torch_pad_ext as tpe

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.")
CAPTURES = {
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "script": lambda model, x: torch.jit.script(model),
    "torch's freeze": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
}
every_capture = pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)


def network():
    model = nn.Sequential(
        nn.Conv2d(4, 32, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(32),
        nn.LeakyReLU(0.1, inplace=True),
        nn.Sequential(nn.ZeroPad2d((1, 2, 0, 1)), nn.Conv2d(32, 32, 3, bias=False), nn.GELU()),
        nn.Conv2d(32, 32, (4, 3), padding="same", groups=32),
        nn.ELU(0.5),
        nn.ConvTranspose2d(32, 2, 3, 2, 1, 1),
        nn.Dropout(),
        nn.ReLU6(),
    )
    model(torch.randn(8, 4, 6, 6) + 1)
    return model.eval().double()


def image(*size):
    return torch.randn(2, 4, *(size or (12, 11)), dtype=torch.float64)


def operators(model, *inputs):
    with torch.profiler.profile() as profile:
        model(*inputs)
    return [event.name for event in profile.events()]


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@every_capture
def test_the_copy_is_ours_and_the_original_stays_stocks(capture):
    model = network()
    captured = capture(model, image())
    frozen = tpe.freeze(captured)
    for each in frozen, reloaded(frozen), tpe.freeze(frozen):
        for x in image(), image(7, 20), image().contiguous(memory_format=torch.channels_last):
            assert_close(each(x), model(x), check_stride=True)
        assert operators(each, image()).count("_torch_pad_ext::fused_conv") == 4
    assert "torch_pad_ext" not in str(captured.inlined_graph)
    assert_close(frozen.state_dict(), captured.state_dict())
    assert not any(each.requires_grad for each in frozen.parameters())


def test_a_traced_layer_takes_in_its_neighbours_and_a_child_stays_whole():
    model = network()
    frozen = tpe.freeze(CAPTURES["trace"](model, image()))
    calls = [node.kind() for node in frozen.graph.nodes() if not node.kind().startswith("prim")]
    assert calls == ["torch_pad_ext::frozen_conv"] * 4
    child = getattr(frozen, "0")
    assert_close(child(x := image()), model[0](x))
    assert "_torch_pad_ext::fused_conv" in operators(child, x)


@pytest.mark.parametrize("capture", ["trace", "script"])
def test_a_weight_is_packed_and_follows_writes(capture):
    model, x = network(), image(24, 24)
    frozen = tpe.freeze(CAPTURES[capture](model, x))
    frozen(x)
    weight = dict(frozen.named_parameters())["3.1.weight"]
    assert torch.ops._torch_pad_ext.packed_size(weight) > 0
    for each in weight, model[3][1].weight:
        each.data[5, 7].zero_()
    assert_close(frozen(x), model(x))
    frozen.load_state_dict((other := network()).state_dict())
    assert_close(frozen(x), other(x))


@every_capture
def test_gradients_tangents_and_batching_are_the_originals(capture):
    model, x = network(), image(5, 5).requires_grad_()
    frozen = tpe.freeze(capture(model, x))
    assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (frozen, model)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        assert_close(*(forward_ad.unpack_dual(each(dual)).tangent for each in (frozen, model)))
    batches = torch.stack([image(5, 5), image(5, 5)])
    assert_close(torch.vmap(frozen)(batches), torch.vmap(model)(batches))


def test_autocast_another_dtype_and_training_mode_hold():
    model, x = network().float(), image().float()
    scripted = torch.jit.script(model)
    frozen = tpe.freeze(scripted)
    with torch.autocast("cpu"), torch.no_grad():
        assert_close(frozen(x), scripted(x), atol=0.05, rtol=0.05)
    assert_close(frozen.double()(x.double()), model.double()(x.double()))
    outputs = [(torch.manual_seed(1), each.train()(x.double()))[1] for each in (frozen, model)]
    assert_close(*outputs)


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2)

    def forward(self, x):
        x = x.clone()
        padded = F.pad(x, (1, 1), "replicate")
        x.add_(1)  # The pad must not wait for its layer.
        first = self.layer(padded)
        x.mul_(2)
        shared = self.layer(x)  # The norm must not hide its result.
        late = self.layer(x)
        x.sub_(3)  # The layer must not wait for its activation.
        cropped = self.layer(F.pad(x, (-1, 2)))
        filled = self.layer(F.pad(x, (1, 1), value=2.0))
        rest = self.layer(x[0]).tanh(), F.gelu(self.layer(x), approximate="tanh")
        return first, shared, self.norm(shared), late.relu(), cropped, filled, rest

    @torch.jit.export
    def repeated(self, x, times: int):
        for _ in range(times):
            x = self.layer(x).sigmoid() if x.size(2) > 4 else x
        return x


@pytest.mark.parametrize("capture", ["trace", "script"])
def test_a_neighbour_is_left_where_taking_it_would_show(capture):
    model, x = Tangled().eval(), torch.randn(3, 2, 9)
    frozen = tpe.freeze(CAPTURES[capture](model, x))
    assert_close(frozen(x), model(x))
    assert "aten::conv" not in str(frozen.graph) and "aten::_conv" not in str(frozen.graph)
    # A scripted call without a batch is left to stock. Tracing gives it one.
    assert operators(frozen, x).count("_torch_pad_ext::fused_conv") == 7 - (capture == "script")


def test_other_methods_and_branches_are_rewritten():
    model, x = Tangled().eval(), torch.randn(3, 2, 9)
    frozen = tpe.freeze(torch.jit.script(model))
    assert_close(frozen.repeated(x, 4), model.repeated(x, 4))
    assert operators(frozen.repeated, x, 4).count("_torch_pad_ext::fused_conv") == 3


def test_scripted_parts_of_a_python_model_are_rewritten():
    part = torch.jit.script(nn.Conv2d(4, 4, 3))
    model = nn.Sequential(part, nn.Conv2d(4, 4, 1), nn.Sequential(part)).double()
    frozen = tpe.freeze(model)
    assert frozen[0] is frozen[2][0] and model[0] is part
    assert_close(frozen(x := image()), model(x))
    assert operators(frozen, x).count("_torch_pad_ext::fused_conv") == 3
    assert_close(copy.deepcopy(frozen)(x), model(x))


class WithPython(nn.Conv1d):
    def forward(self, x):
        return self.shifted(F.conv1d(x, self.weight))

    @torch.jit.ignore
    def shifted(self, x):
        return x + 1


def test_a_model_that_torch_cannot_save_is_left_with_a_warning():
    model, x = WithPython(2, 2, 3), torch.randn(1, 2, 5)
    with pytest.warns(UserWarning, match="freeze leaves WithPython as it is"):
        assert_close(tpe.freeze(torch.jit.script(model))(x), model(x))


@pytest.mark.parametrize("shape", [(1, 3, 9), (1, 2, 2), (9,)])
def test_a_bad_input_raises(shape):
    with pytest.raises(RuntimeError):
        tpe.freeze(torch.jit.script(nn.Conv1d(2, 2, 3)))(torch.ones(shape))
