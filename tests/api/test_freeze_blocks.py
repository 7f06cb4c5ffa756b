"""`freeze` reaches the modules that pad and convolve by calling functions."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from forcing import PRIVATE, forced, traced
from rewritten import PROGRAM, Rewritten
from torch import nn
from torch.testing import assert_close

import torch_pad_ext as tpe

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


class Smooth(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.taps, self.options = nn.Buffer(torch.randn(1, 1, 6)), options

    def forward(self, x):
        taps, groups = self.taps.expand(x.shape[-2], -1, -1), x.shape[-2]
        doubled = F.conv_transpose1d(x, taps, None, 2, groups=groups)
        return F.conv1d(input=doubled, weight=taps, groups=groups, **self.options)


class Padding(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode, self.after = mode, nn.Identity()

    def forward(self, x, widths):
        return self.after(F.pad(x, widths, self.mode))


class Causal(nn.Module):
    """It works out its pad from tensors, as the codecs in transformers do."""

    def __init__(self, stride=1):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, stride)
        self.stride = nn.Buffer(torch.tensor(stride), persistent=False)
        self.before = torch.tensor(3 - stride)

    def forward(self, x):
        steps = torch.ceil(x.shape[-1] / self.stride).to(torch.int64)
        return self.conv(F.pad(x, (self.before, steps * self.stride - x.shape[-1])))


class Counting(Causal):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.tensor(0))

    def forward(self, x):
        earlier = 1 + self.calls
        self.calls.view(1).add_(1)
        return super().forward(x) * earlier + self.calls * 10


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, tpe.freeze])
def test_a_functional_convolution_is_ours(duplicate):
    model, x = Smooth(stride=[2], padding=2), torch.randn(2, 5, 40)
    frozen = duplicate(tpe.freeze(model))
    assert isinstance(frozen, Smooth) and type(frozen).__name__ == "Smooth"
    with forced("depthwise_rows"):
        found, ran = traced(frozen, x)
        assert ran == {"depthwise_rows"} and traced(model, x)[1] == set() and not tpe.is_enabled()
    assert_close(found, copy.deepcopy(model).double()(x.double()).float())
    assert type(tpe.revert(frozen)) is Smooth and vars(frozen).keys() == vars(model).keys()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "constant"])
def test_a_functional_pad_is_ours_and_has_stocks_values_strides_and_errors(mode, layout):
    frozen = tpe.freeze(Padding(mode))
    x = torch.randn(2, 6, 41, 40).contiguous(memory_format=layout)
    PRIVATE.pads_run()
    found = frozen(x, (1, torch.tensor(2), 3, 0))
    assert PRIVATE.pads_run() == (mode in ("reflect", "replicate"))
    assert_close(found, F.pad(x, (1, 2, 3, 0), mode), rtol=0, atol=0, check_stride=True)
    assert torch.equal(frozen(x, (-1, 2, 0, 0)), F.pad(x, (-1, 2, 0, 0), mode))
    for widths in [(1, 1), (41, 0, 0, 0)] if mode == "reflect" else [(1, 1, 1)]:
        with pytest.raises(RuntimeError):
            frozen(x, widths)


@pytest.mark.parametrize("options", [{}, {"padding": "valid"}, {"stride": torch.tensor(2)}])
def test_what_is_not_ours_stays_stocks(options):
    model, x = Smooth(**options), torch.randn(2, 5, 40)
    frozen = tpe.freeze(model)
    for run in (
        lambda m: m(x),
        lambda m: m(x[0]),
        lambda m: torch.func.grad(lambda t: m(t).square().sum())(x),
        lambda m: torch.vmap(m)(x),
        torch.autocast("cpu")(lambda m: m(x)),
        lambda m: torch.jit.trace(m, x)(x),
        lambda m: torch.export.export(m, (x,)).module()(x) if not options else m(x),
    ):
        assert_close(run(frozen), run(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"stride": 0}, {"stride": (1, 1)}, {"dilation": 99}, {"a": 1}])
def test_a_call_that_stock_refuses_is_refused(options):
    with pytest.raises((RuntimeError, TypeError)):
        tpe.freeze(Smooth(**options))(torch.randn(2, 5, 40))
    with forced():
        assert traced(F.conv1d, torch.ones(1, 1, 3), torch.ones(1, 1, 3))[1] == set()


def test_other_threads_stay_on_stock():
    model, x, seen = Smooth(), torch.randn(2, 5, 40), []
    frozen = tpe.freeze(model)
    with forced(), ThreadPoolExecutor(1) as pool:
        frozen.register_forward_hook(lambda *_: seen.append(pool.submit(traced, model, x).result()))
        frozen(x)
    assert seen[0][1] == set()


def test_a_module_whose_exact_class_is_asked_for_keeps_it():
    class Asking(nn.Sequential):
        def forward(self, x):
            return self[0](x) if type(self[0]) is Smooth else x

    model, x = Asking(Smooth()), torch.randn(2, 5, 40)
    assert torch.equal(tpe.freeze(model)(x), model(x))


@pytest.mark.parametrize("base", [Smooth, Causal])
def test_blocks_that_are_compiled_apart_share_no_limit(base):
    torch.compiler.reset()
    x = torch.randn(1, 4, 11)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for forward in (
            lambda self, x: F.pad(x, (1, 1), "reflect"),
            lambda self, x: F.pad(x, (2, 2), "reflect"),
        ):
            block = type("Block", (base,), {"forward": forward})()
            assert torch.equal(
                torch.compile(tpe.freeze(block), backend="eager", fullgraph=True)(x), block(x)
            )


def test_a_subgraph_that_is_used_twice_takes_each_calls_widths():
    region = torch.compiler.nested_compile_region(lambda x, a, b: F.pad(x, (a, b)))

    def function(x):
        return region(x, torch.tensor(1), torch.tensor(3)) + region(
            x, torch.tensor(3), torch.tensor(1)
        )

    x = torch.randn(2, 5)
    assert torch.equal(Rewritten(function).run(x), function(x))


@torch.no_grad()
def test_pads_by_tensors_fold_and_follow_their_numbers():
    model, x = nn.Sequential(Causal(2), Causal()), torch.randn(1, 4, 11)
    frozen = tpe.freeze(model)
    compiled = Rewritten(frozen)
    assert_close(compiled.run(x), model(x))
    assert compiled.calls() == [PROGRAM]
    for each in model, frozen:
        each[1].before.add_(2)
    assert_close(compiled.run(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize("backend", ["aot_eager", "torch_pad_ext"])
def test_pads_by_tensors_at_other_lengths(backend):
    torch.compiler.reset()
    model = Causal(2)
    compiled = torch.compile(tpe.freeze(model), backend=backend)
    for length in 11, 12, 15:
        x = torch.randn(1, 4, length)
        assert_close(compiled(x), model(x))


@torch.no_grad()
def test_a_counter_is_written_and_not_compiled_for_each_value():
    model, x = Counting().double(), torch.randn(1, 4, 11).double()
    frozen = tpe.freeze(model)
    compiled = Rewritten(lambda x: frozen(frozen(x)))
    for _ in range(4):
        assert_close(compiled.run(x), model(model(x)))
    assert frozen.calls == 8 and len(compiled.graphs) <= 2
