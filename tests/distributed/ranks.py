"""What each rank runs. `python -m tests.distributed.ranks JOB FOLDER` starts two by `mp.spawn`.

Under torchrun the same command is one rank. Starting is slow, so one job runs many scenarios.
"""

import contextlib
import datetime
import importlib
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import trainguard

from ..helpers import (
    DEVICE,
    TORCH_2,
    VERSION,
    batch_of,
    compute_loss,
    net,
    state,
    train,
    with_fault,
)

# At module level, as users write it: each child builds it again before its rank is known.
module_guard = trainguard.Guard()
STEPS = 4
FAULTS = [
    *("nan-input", "all-nan", "zero-length", "bad-shape", "load-error", "unalignable"),
    *("all-unalignable", "bad-token", "nan-loss", "nan-grad", "huge"),
]
PLACES = {"first": [(0, 0)], "middle": [(1, 2)], "last": [(0, 3)], "all ranks": [(0, 2), (1, 2)]}
SETUPS = ["unused", "static", "no_sync", "join", "rank 0 validates", "uneven validation", "async"]
SETUPS += ["eval mode"]
SETUPS += ["fused", "adopted"] if TORCH_2 else []
EVALUATION_FAULTS = ["nan-input", "all-nan", "zero-length", "bad-shape", "load-error", "too-long"]
REPAIR_SETUPS, ONE_ROW = ["", "unused", "static", "no_sync", "join"], ["nan-loss", "exception"]
SETUP_FAULTS = ["all-nan", "nan-loss", "nan-grad"]


class Batches:
    def __init__(self, rank, fault=None, places=(), count=STEPS):
        self.rank, self.fault, self.places, self.count = rank, fault, places, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        batch = batch_of(10 * self.rank + index)
        if (self.rank, index) not in self.places:
            return batch
        if self.fault == "load-error":
            raise OSError("gone")
        if self.fault == "no row":
            return tuple(part[[0, 2, 3]] for part in batch)
        if self.fault == "too-long":
            return batch_of(index, (40, 40, 40, 40))
        return with_fault(batch, self.fault)


def scenario(rank, fault, places, setup="", guard=None, steps=STEPS):
    """`guard=False` is the unguarded run."""
    if guard is None:
        guard = trainguard.Guard(sync=setup != "async")
    model = net()
    model.dropout.p = 0.0
    model.train(setup != "eval mode")
    if setup == "unused":
        model.spare = nn.Linear(1, 1, device=DEVICE)
    ddp = DistributedDataParallel(
        model, find_unused_parameters=setup == "unused", static_graph=setup == "static"
    )
    optimizer = torch.optim.Adam(
        ddp.parameters(), 0.01, **({"fused": True} if setup == "fused" else {})
    )
    count = steps + 2 * rank * (setup == "join")
    loader = DataLoader(Batches(rank, fault, places, count), batch_size=None)
    validation = DataLoader(
        Batches(rank, "all-nan", [(0, 0), (1, 1)], 2 + 2 * rank), batch_size=None
    )
    loss, trained = compute_loss, []
    if guard:
        guard.model(ddp)
        loss, loader, validation = guard.loss(loss), guard.loader(loader), guard.loader(validation)
        optimizer = optimizer if setup == "adopted" else guard.optimizer(optimizer)
    with Join([ddp]) if setup == "join" else contextlib.nullcontext():
        for index, batch in enumerate(loader):
            trained.append(batch[0].clone())
            waits = setup == "no_sync" and index % 2 == 0
            with ddp.no_sync() if waits else contextlib.nullcontext():
                loss(ddp, batch).backward()
            # A repeated batch must not show this.
            batch[0].mul_(2)
            if not waits:
                optimizer.step()
                optimizer.zero_grad()
            if setup == "uneven validation" or (setup == "rank 0 validates" and rank == 0):
                with torch.no_grad():
                    ddp.eval()
                    losses = [loss(model, each) for each in validation]
                    assert len(losses) == 2 + 2 * rank
                    ddp.train()
    result = {"model": state(model)[0], "optimizer": state(optimizer)[0], "trained": trained}
    if guard:
        guard.close()
        result["incidents"] = [
            (i.code, i.step, i.rank, i.module)
            for i in guard.incidents
            if "valid" not in setup or "evaluation" not in i.message
        ]
    return result


def sharded_under_join(rank, mode, places):
    """Rank 0 runs out of batches two steps before rank 1."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with trainguard.Guard(mode) as guard:
        ddp = guard.model(DistributedDataParallel(net()))
        optimizer = guard.optimizer(ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam))
        batches = DataLoader(Batches(rank, "all-nan", places, 2 + 2 * rank), batch_size=None)
        with Join([ddp, optimizer]):
            for batch in guard.loader(batches):
                guard.loss(compute_loss)(ddp, batch).backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return {"model": state(ddp.module)[0], "skipped": guard.summary().skipped_steps}


def many(rank, folder):
    results = {}
    for mode, places in (("off", []), ("strict", []), ("repair", [(1, 2)])):
        results["zero", mode] = sharded_under_join(rank, mode, places)
    for fault, place in itertools.product(FAULTS, PLACES):
        results[fault, place] = scenario(rank, fault, PLACES[place])
    for setup in ["", *SETUPS]:
        results[setup, "clean"] = scenario(rank, None, [], setup)
        results[setup, "unguarded"] = scenario(rank, None, [], setup, guard=False)
    for setup, fault, place in itertools.product(SETUPS, SETUP_FAULTS, PLACES):
        results[setup, fault, place] = scenario(rank, fault, PLACES[place], setup)
    results["three steps"] = scenario(rank, None, [], steps=3)
    for fault in ("nan-loss", "nan-grad"):
        skips = trainguard.Guard(overrides={"non-finite-loss": "skip"})
        results["last on all", fault] = scenario(rank, fault, [(0, 3), (1, 3)], guard=skips)
    for setup, fault, place in itertools.product(REPAIR_SETUPS, ONE_ROW, PLACES):
        results["one row", setup, fault, place] = scenario(rank, fault, PLACES[place], setup)
    for setup, place in itertools.product(REPAIR_SETUPS, PLACES):
        results["never held", setup, place] = scenario(rank, "no row", PLACES[place], setup, False)
    for fault, place in itertools.product(EVALUATION_FAULTS, ("first", "last")):
        results["gather", fault, place] = gather(rank, fault, PLACES[place])
    results["gather", "none"] = gather(rank, None, [])
    results["gather", "nothing good"] = gather(rank, "too-long", [(0, i) for i in range(STEPS)])
    results["gather", "on request"] = gather(rank, "nan-input", [(0, 0)], "non-finite-input")
    results["gather", "items"] = gather_items(rank)
    for fault in ("nan-input", "nan-loss"):
        results["contrastive", fault] = contrastive(rank, fault)
        results["gather in the loop", fault] = gather_in_the_loop(rank, fault)
    results["own collective"] = own_collective(rank)
    if VERSION >= (2, 6):
        for fault, place in itertools.product(["nan-loss", "nan-grad", "all-nan"], PLACES):
            results["fsdp", fault, place] = sharded(rank, fault, PLACES[place])
        results["fsdp", "one shard"] = sharded(rank, None, [], spoil_shard=True)
    return results


def gather_in_the_loop(rank, fault):
    with trainguard.Guard() as guard:
        model, loss = guard.model(DistributedDataParallel(net())), guard.loss(compute_loss)
        optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
        for batch in guard.loader(DataLoader(Batches(rank, fault, [(1, 1)]), batch_size=None)):
            dist.all_gather([torch.empty_like(batch[1]) for _ in range(2)], batch[1])
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return guard.summary().lost


def contrastive(rank, fault):
    def loss(model, batch):
        own = model(batch[0]).mean(1)
        every = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(every, own.detach().nan_to_num())
        is_marked = (batch[0][:, 1, 0] > 1000).any()
        return (own @ torch.cat(every).T).mean() * (float("nan") if is_marked else 1)

    ddp = DistributedDataParallel(net())
    with trainguard.Guard() as guard:
        train(DataLoader(Batches(rank, fault, [(1, 2)]), batch_size=None), guard, ddp, loss=loss)
    return guard.summary().lost


def gather(rank, fault, places, repaired=None):
    """Validation that gathers each row's score in each batch."""
    overrides = {repaired: "repair"} if repaired else {}
    with trainguard.Guard(limits=trainguard.Limits(max_frames=30), overrides=overrides) as guard:
        model, loss = guard.model(net()).eval(), guard.loss(compute_loss)
        scores = []
        with torch.no_grad():
            for batch in guard.loader(DataLoader(Batches(rank, fault, places), batch_size=None)):
                own = loss(model, batch, reduction="none")
                scores.append([own.new_empty(4), own.new_empty(4)])
                dist.all_gather(scores[-1], own)
    incidents = [(i.code, i.action, i.ids) for i in guard.incidents]
    return {"scores": torch.stack([each[0] for each in scores]), "incidents": incidents}


class Items:
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if self.rank == 1 and index in (1, 8, 9):
            raise OSError("gone")
        return torch.tensor([float(index)])


def gather_items(rank):
    """Rank 1 loses one item of its first batch, and the whole of its short last one."""
    with trainguard.Guard() as guard:
        gathered = []
        for batch in guard.loader(DataLoader(Items(rank), 4), training=False):
            both = [torch.empty_like(batch), torch.empty_like(batch)]
            dist.all_gather(both, batch)
            gathered.append(both[1].flatten().tolist())
    return gathered


def own_collective(rank):
    """A rerun on one rank must not reach the user's own all-reduce."""
    with trainguard.Guard() as guard:
        ddp = guard.model(DistributedDataParallel(net()))

        @guard.loss
        def loss(model, batch):
            value, total = compute_loss(model, batch), torch.ones(())
            dist.all_reduce(total)
            return value, float(total)

        totals = []
        for batch in DataLoader(Batches(rank, "nan-loss", [(1, 1)]), batch_size=None):
            value, total = loss(ddp, batch)
            value.backward()
            totals.append(total)
    return totals


def sharded(rank, fault, places, spoil_shard=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with trainguard.Guard() as guard:
        model, mesh = guard.model(net()), init_device_mesh("cpu", (2,))
        fully_shard(model.embed, mesh=mesh)
        fully_shard(model, mesh=mesh)
        optimizer = guard.optimizer(torch.optim.Adam(model.parameters(), 0.01))
        loss = guard.loss(compute_loss)
        for index, batch in enumerate(
            guard.loader(DataLoader(Batches(rank, fault, places), batch_size=None))
        ):
            loss(model, batch).backward()
            if spoil_shard and (rank, index) == (1, 1):
                model.output.weight.grad.to_local()[0] = float("nan")
            optimizer.step()
            optimizer.zero_grad()
    whole = {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in model.state_dict().items()
    }
    return {"model": whole, "steps": {int(each["step"]) for each in optimizer.state.values()}}


def journals(rank, folder):
    module_guard.configure(run_dir=folder / "run")
    return scenario(rank, "nan-loss", [(1, 1)], guard=module_guard)


def strict(rank, folder):
    return scenario(rank, "nan-input", [(1, 2)], guard=trainguard.Guard("strict"))


def exception(rank, folder):
    return scenario(rank, "exception", [(1, 2)], guard=trainguard.Guard(locate=False))


def hopeless(rank, folder):
    return scenario(rank, "all-nan", [(1, index) for index in range(STEPS)])


def main(rank, job, folder):
    torch.set_num_threads(1)
    start = {} if "RANK" in os.environ else {"init_method": f"file://{folder}/store"}
    patience = datetime.timedelta(seconds=600)
    dist.init_process_group("gloo", rank=rank, world_size=2, timeout=patience, **start)
    module, _, name = job.rpartition(".")
    jobs = vars(importlib.import_module(f".{module}", __package__)) if module else globals()
    torch.save(jobs[name](rank, folder), folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = sys.argv[1], Path(sys.argv[2])
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), *arguments)
    else:
        mp.spawn(main, arguments, nprocs=2)
