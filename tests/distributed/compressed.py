"""Ranks that share their gradients in other ways than plain DDP. `ranks.py` starts this job."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.nn.parallel import DistributedDataParallel

import trainguard

from ..helpers import VERSION, batch_of, compute_loss, seen, state, train, with_fault
from ..loops import steady_net


def batches_of(rank, fault):
    data = [batch_of(10 * rank + number) for number in range(8)]
    data[4] = with_fault(data[4], fault) if rank == 1 else data[4]
    return data


def both(rank, folder):
    results, ddp = {}, DistributedDataParallel(steady_net(norm=False))
    options = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    ddp.register_comm_hook(options, power.powerSGD_hook)
    with trainguard.Guard() as guard:
        train(batches_of(rank, "nan-grad"), guard, ddp)
        results["compressed"] = guard.summary().lost, state(ddp)
    ddp = DistributedDataParallel(steady_net(norm=False))
    with trainguard.Guard(overrides={"non-finite-loss": "skip"}) as guard:
        loss = guard.loss(compute_loss)
        train(
            batches_of(rank, "nan-loss"),
            model=guard.model(ddp),
            loss=lambda model, batch: loss(model, batch) + loss(model, batch_of(rank)),
        )
        results["added"] = guard.summary().lost, state(ddp)
    results["local"] = local_sgd(rank)
    results["root"] = sharded_at_the_root(rank) if VERSION >= (2, 6) else None
    return results


def local_sgd(rank):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = steady_net(norm=False)
    inner = torch.optim.SGD(model.parameters(), 0.01)
    optimizer = PostLocalSGDOptimizer(inner, PeriodicModelAverager(period=1))
    with trainguard.Guard() as guard:
        train(batches_of(rank, "nan-grad"), guard, model, optimizer)
        dist.barrier()
        return guard.summary().lost, state(model)


def sharded_at_the_root(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(steady_net(norm=False), mesh=init_device_mesh("cpu", (2,)))
    with trainguard.Guard() as guard:
        train(batches_of(rank, "nan-loss"), guard, model)
        return [each[:2] for each in seen(guard)]
