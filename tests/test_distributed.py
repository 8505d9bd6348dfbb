"""Two gloo ranks on loopback, against the single-process result."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import attnfuse
from tests.compare import assert_same, assert_same_gradients
from tests.probes import fused, ops_run

RANKS, WIDTH, HEAD_SIZE = 2, 384, 16


def attend(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        return x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))


def data_parallel(model, mesh):
    return nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=1
    )  # Dynamo splits at each bucket


def fully_sharded(model, mesh):
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    for block in model:
        plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
        parallelize_module(block, mesh, plan)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def trains_like_one_process(parallelise, mesh):
    single, x = nn.Sequential(Block(), Block()), torch.randn(2 * RANKS, 40, WIDTH)
    model = torch.compile(parallelise(copy.deepcopy(single), mesh), backend="attnfuse")
    mine = x if parallelise is tensor_parallel else x.chunk(RANKS)[dist.get_rank()]
    single(x).square().mean().backward()
    model(mine).square().mean().backward()
    assert_same_gradients(*([whole(p.grad) for p in m.parameters()] for m in (model, single)))
    with ops_run() as names:
        found = model(mine)
    assert_same(found, single(mine))
    assert (fused(names), names["aten::_softmax"]) == (2, 0)


def subclasses_are_right_and_explained(mesh):
    def plain(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    local = [torch.randn(1, 4, 20, HEAD_SIZE) for _ in range(3)]
    sharded = [distribute_tensor(x, mesh, [Shard(1)]) for x in local]
    assert_same(whole(torch.compile(plain, backend="attnfuse")(*sharded)), plain(*local))
    (site,) = attnfuse.explain(plain)(*sharded).left_alone
    assert "subclass" in site.reason


def run_rank(rank, rendezvous, job, args):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    try:
        job(*args, init_device_mesh("cpu", (RANKS,)))
    finally:
        dist.destroy_process_group()


def all_of_them(mesh):
    for parallelise in (data_parallel, fully_sharded, tensor_parallel):
        torch.compiler.reset()
        trains_like_one_process(parallelise, mesh)
    subclasses_are_right_and_explained(mesh)


@pytest.mark.skipif(not dist.is_available(), reason="this PyTorch has no torch.distributed")
def test_every_site_stays_fused_under_ddp_fsdp_and_tensor_parallelism(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "rendezvous", all_of_them, ()), nprocs=RANKS)
