"""Two local gloo processes give what one process gives. Run as a script, this file is one."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from models import image, stock_and_ours

import torch_pad_ext as tpe

pytestmark = pytest.mark.skipif(not dist.is_gloo_available(), reason="needs the gloo backend")
WORLD = 2
# An older DTensor takes only convolutions whose stride is the kernel. It also has no rule for
# `index_add`, so no gradient passes back through a non-constant pad.
OLD_DTENSOR = torch.__version__ < "2.13"


def setting():
    torch.manual_seed(0)
    return *stock_and_ours(dtype=torch.float64), image(4, dtype=torch.float64)


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def sharded_setting():
    stock, ours, x = setting()
    if OLD_DTENSOR:
        stock, ours = stock_and_ours(torch.nn.ConvTranspose2d(2, 4, 3, 3), dtype=torch.float64)
    return stock, ours, x


def sharded_step(model, x):
    """The output, the input's gradient where there is one, and the first weight's gradient."""
    y = model(padded(x.requires_grad_(not OLD_DTENSOR)))
    y.sum().backward()
    return [y.detach(), *([] if OLD_DTENSOR else [x.grad]), next(model.parameters()).grad]


def padded(x):
    return tpe.pad(x, (9, 2, -1, 5), ["symmetric", "reflect"])


def work(rank, folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    mesh, results = dist.init_device_mesh("cpu", (WORLD,)), {}

    _, model, x = setting()
    results["ddp"] = trained(torch.nn.parallel.DistributedDataParallel(model), x.chunk(WORLD)[rank])

    _, model, x = setting()
    fully_shard(model[1], mesh=mesh)
    shards = trained(fully_shard(model, mesh=mesh), x.chunk(WORLD)[rank])
    results["fsdp"] = [shard.full_tensor() for shard in shards]

    _, model, x = sharded_setting()
    step = sharded_step(distribute_module(model, mesh), distribute_tensor(x, mesh, [Shard(0)]))
    results["sharded"] = all(tensor.placements == (Shard(0),) for tensor in step[:-1])
    results["dtensor"] = [tensor.full_tensor() for tensor in step]

    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    workers = [subprocess.Popen([sys.executable, __file__, str(r), folder]) for r in range(WORLD)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * WORLD
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(WORLD)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_training_matches_one_process(wrapper, results):
    stock, _, x = setting()
    torch.testing.assert_close([result[wrapper] for result in results], [trained(stock, x)] * WORLD)


def test_a_batch_sharded_dtensor_stays_sharded(results):
    stock, _, x = sharded_setting()
    expected = sharded_step(stock, x)
    for result in results:
        assert result["sharded"]
        torch.testing.assert_close(result["dtensor"], expected)


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
