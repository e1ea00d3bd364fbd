"""DDP with PowerSGD, and with two losses in one backward pass. `ranks.py` starts this job."""

from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.nn.parallel import DistributedDataParallel

import trainguard

from ..helpers import batch_of, compute_loss, state, train, with_fault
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
    return results
