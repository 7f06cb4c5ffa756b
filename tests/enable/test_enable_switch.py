"""`enable()` and `disable()` nest, are safe beside threads and forks, and follow a variable."""

import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from calls import called
from enabled import forced, ran
from torch.nn import functional as F

import torch_pad_ext as tpe
from torch_pad_ext._launch import launch
from torch_pad_ext._ops import settings
from torch_pad_ext._rewrite.enable import follow_environment

X, W = torch.ones(1, 2, 5, 5), torch.ones(2, 2, 3, 3)


def layer(x=X):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), W)


def is_on():
    ran()
    with forced():
        layer()
    kernels = ran()
    assert kernels in ({"copy", "direct"}, set())
    assert bool(kernels) == tpe.is_enabled()
    return bool(kernels)


def in_a_thread(call):
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.fixture(autouse=True)
def _ends_disabled():
    yield
    tpe.disable()


def test_calls_and_blocks_nest():
    assert not is_on()
    with tpe.enable():
        with tpe.disable():
            assert not is_on()
            tpe.enable()
            assert is_on()
            tpe.disable()
        assert is_on()
        with tpe.enable():
            assert is_on()
        assert is_on()
    assert not is_on()
    tpe.enable()
    tpe.enable()
    with pytest.raises(KeyError), tpe.disable():
        raise KeyError
    assert is_on()
    tpe.disable()
    assert not is_on()


def test_calls_do_not_pile_up():
    for _ in range(20):
        tpe.enable()
        tpe.disable()
    assert len(settings.ENABLED.requests) < 5


def test_blocks_of_two_threads_may_overlap():
    first, second = tpe.enable(), []
    first.__enter__()
    in_a_thread(lambda: second.append(tpe.enable()) or second[0].__enter__())
    first.__exit__()
    assert is_on()
    second[0].__exit__()
    assert not is_on()


def test_a_call_outlasts_a_block_that_another_thread_meets_half_made():
    tpe.enable()
    block = tpe.enable()
    in_a_thread(lambda: tpe.enable()(int)())
    with block:
        pass
    assert is_on()


def test_a_switch_can_be_made_early_entered_twice_and_decorate():
    off, on = tpe.disable(), tpe.enable()
    with off:
        assert not is_on()
        with on:
            with on:
                pass
            assert is_on()
    tpe.disable()
    decorated = tpe.enable()(is_on)
    assert not is_on() and decorated() and not is_on()


def test_a_switch_is_no_operator_of_a_recorded_graph():
    def switch():
        with tpe.enable(), tpe.allow_winograd(False), tpe.tune():
            pass

    tpe.enable(), tpe.disable()
    assert called(switch)[1] == []


def test_a_backward_pass_follows_the_setting_of_its_own_time():
    x = X.clone().requires_grad_()
    with forced():
        with tpe.enable():
            y = layer(x).sum()
        ran()
        (stock,) = torch.autograd.grad(y, x, retain_graph=True)
        assert not ran()
        with tpe.enable():
            (ours,) = torch.autograd.grad(y, x)
    assert ran() == {"copy", "direct"} and torch.equal(ours, stock)


def test_switching_beside_busy_threads():
    done, wrong = threading.Event(), []

    def work():
        x = X.clone().requires_grad_()
        try:
            while not done.is_set():
                y = layer(x)
                assert (y == 18).all() and torch.autograd.grad(y.sum(), x)[0].sum() == 900
                with tpe.enable():
                    layer()
        except Exception as error:
            wrong.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    ran()
    with forced(), warnings.catch_warnings():
        warnings.simplefilter("error")
        for thread in threads:
            thread.start()
        try:
            for turn in range(300):
                with (tpe.enable, tpe.disable)[turn % 2]():
                    assert (layer() == 18).all()
        finally:
            done.set()
            for thread in threads:
                thread.join()
    assert ran() and not wrong
    assert not is_on()


def test_allow_winograd_blocks_of_two_threads_may_overlap():
    layer, x = tpe.Conv2d(64, 64, 3), torch.randn(1, 64, 48, 48)
    first, second = tpe.allow_winograd(False), []
    first.__enter__()
    in_a_thread(lambda: second.append(tpe.allow_winograd(False)) or second[0].__enter__())
    first.__exit__()
    assert tpe.explain(layer, x).algorithm != "winograd"
    second[0].__exit__()
    assert tpe.explain(layer, x).algorithm == "winograd"


def test_no_python_runs_beneath_stocks_operators():
    """Ctrl-C there would come out as another error."""
    x = torch.randn(2, 9, 9, 8).movedim(-1, 1)
    w, geometry, frames = torch.randn(8, 1, 3, 3), ([1], [1], [1], False, [0], 8), []
    backward = torch.ops.aten.convolution_backward.default
    ran()
    with tpe.enable(), forced():
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
        try:
            torch.convolution(x, w, None, *geometry)
            backward(x, x, w, None, *geometry, [True, True, False])
            torch.convolution(x.long(), w.long(), None, *geometry)
        finally:
            sys.setprofile(None)
    assert ran() and [code.co_name for code in frames] == ["__call__"]


UNHARMED = """
import os, sys, threading, torch

def table():
    return [*map(torch._C._dispatch_dump, ["aten::convolution", "aten::reflection_pad2d"])]

def use():
    x = torch.nn.functional.pad(torch.ones(1, 1, 3, 3), (1, 1, 1, 1), "reflect")
    assert (torch.nn.functional.conv2d(x, torch.ones(1, 1, 3, 3)) == 9).all()

assert "torch_pad_ext" not in sys.modules
before = table()
import torch_pad_ext as tpe
assert table() == before and not tpe.is_enabled()

with tpe.enable():
    registered = table()
assert all(now != then for now, then in zip(registered, before)) and table() == registered
assert "torch._dynamo" not in sys.modules

# The Python dispatcher keeps the kernels that it has met.
from torch._dispatch.python import enable_python_dispatcher
for switch in tpe.enable, tpe.disable, tpe.enable:
    with switch(), enable_python_dispatcher():
        use()
    with enable_python_dispatcher():
        use()

def switch_until(done):
    while not done.is_set():
        with tpe.enable(), tpe.allow_winograd(False):
            use()

if hasattr(os, "fork"):
    import signal, warnings
    warnings.filterwarnings("ignore", ".*multi-threaded")
    torch.set_num_threads(1)
    done = threading.Event()
    thread = threading.Thread(target=switch_until, args=[done])
    thread.start()
    try:
        for _ in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                tpe.enable(), tpe.allow_winograd(True), use()
                os._exit(not tpe.is_enabled())
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
"""


def test_the_process_is_unharmed_and_nothing_is_printed():
    result = python("-W", "error", "-c", UNHARMED, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("value", "first"), [("1", "torch_pad_ext"), ("tune", "torch")])
def test_the_variable_enables_whichever_is_imported_first(value, first):
    program = f"""import {first}, torch
torch.nn.functional.pad(torch.ones(1, 1, 3), (1, 1), "reflect")
print(torch.ops._torch_pad_ext.pads_run(), end=" ")
from torch_pad_ext._ops import torch_private, settings
print(torch_private.COMPLETE, settings.TUNES.value)"""
    result = python("-W", "error", "-c", program, env=os.environ | {"TORCH_PAD_EXT": value})
    assert (result.stdout, result.stderr) == (f"1 True {value == 'tune'}\n", "")


def test_a_wrong_variable_is_refused(monkeypatch):
    monkeypatch.setenv("TORCH_PAD_EXT", "yes")
    with pytest.raises(ValueError, match="TORCH_PAD_EXT must be 0, 1 or tune, got 'yes'"):
        follow_environment()


PROGRAM = """
import multiprocessing, os, sys
assert "torch" not in sys.modules
os.environ["OMP_NUM_THREADS"] = "1"
import torch
torch.nn.functional.pad(torch.ones(1, 1, 3), (1, 1), "reflect")
assert torch.ops._torch_pad_ext.pads_run() == torch.get_num_threads() == 1
if __name__ == "__main__":
    if __spec__ is None:  # The worker runs the lines above.
        worker = multiprocessing.get_context("spawn").Process()
        worker.start(), worker.join()
        assert worker.exitcode == 0
    print(__file__, sys.argv, sys.path[0], sys.flags.dont_write_bytecode)
    sys.exit(7)
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_the_runner_starts_a_program_as_python_does(as_module, tmp_path):
    script = tmp_path / "folder" / "program.py"
    script.parent.mkdir()
    script.write_text(PROGRAM)
    runner = ["-B", "-m", "torch_pad_ext"] if as_module else ["-Bmtorch_pad_ext"]
    program = ["-m", "folder.program"] if as_module else ["folder/program.py"]
    result = python(*runner, *program, "-h", "a b", cwd=tmp_path)
    name, first = (str(script), tmp_path) if as_module else (program[0], script.parent)
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout == f"{script} {[name, '-h', 'a b']} {first} 1\n"


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["no.py"], "can't open file 'no.py'"),
        (["-m"], "needs a module"),
        (["-x"], "option '-x'"),
        ([__file__], "AUTOLOAD must be 1"),
    ],
)
def test_the_runner_refuses(arguments, message, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    with pytest.raises(SystemExit, match="2"):
        launch(arguments, [])
    assert message in capsys.readouterr().err
