"""One rank fails and the other does not. `ranks.py` starts these jobs."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import trainguard

from ..hazards import Shortage, incurable, incurable_net, short_net
from ..helpers import VERSION, batch_of, compute_loss, seed, state, with_fault
from ..monitors import corpus

SETUPS = ["plain", "unused", "static", "no_sync", "join", "bucket view", "closure", "twice"]
# Each place is where the error strikes, in relation to the pass through DDP.
OUT_OF_MEMORY = ["before", "forward", "after", "backward"]
EXCEPTIONS = ["before", "forward", "after"]
OVERRIDES = {"out-of-memory": "repair", "exception": "repair"}


def steps_of(setup):
    """Those at which rank 1 fails. Under Join, rank 0 has run out of data by the last."""
    return (0, 1, 2, 4) if setup == "join" else (0, 1, 2)


class Picky(nn.Module):
    def forward(self, x):
        if self.refuses:
            raise KeyError("no such word")
        return x


def train(rank, setup, guard=None, at=None, where=None, kind=None, most=0):
    """`kind` is "memory", "exception", or "without" for the batch that a repair should leave."""
    model, shortage = short_net(middle=Picky(), norm=setup != "twice")
    if setup in ("unused", "static"):
        model.spare = nn.Linear(1, 1)
    ddp = DistributedDataParallel(
        model,
        bucket_cap_mb=0.0003,
        find_unused_parameters=setup == "unused",
        static_graph=setup == "static",
        gradient_as_bucket_view=setup == "bucket view",
    )
    optimizer, outside = torch.optim.Adam(ddp.parameters(), 0.01), Shortage()
    seed(rank)

    def function(batch, given=None):
        bad = bool((batch[0][:, 1, 0] == 77).any())
        model.middle.refuses = bad and where == "forward"
        outside.check("before", batch[0])
        if bad and where == "before":
            raise KeyError("no such word")
        loss = sum(compute_loss(ddp, batch) for _ in range(1 + (setup == "twice")))
        outside.check("after", batch[0])
        if bad and where == "after":
            raise KeyError("no such word")
        return loss

    data = [batch_of(10 * rank + n) for n in range(4 + 2 * rank * (setup == "join"))]
    if rank == 1 and kind == "exception":
        data[at][0][2, 1, 0] = 77
    if rank == 1 and kind == "without":
        data[at] = tuple(part[[0, 1, 3]] for part in data[at])
    if guard:
        guard.model(model), guard.optimizer(optimizer)
        function, data = guard.loss(function), guard.loader(data)
    with Join([ddp]) if setup == "join" else contextlib.nullcontext():
        for index, batch in enumerate(data):
            if (rank, index, kind) == (1, at, "memory"):
                (shortage if where in ("forward", "backward") else outside).arm(
                    where, 9 if most else 1, most
                )
            waits = setup == "no_sync" and index % 2 == 0
            with ddp.no_sync() if waits else contextlib.nullcontext():
                (function(batch, None if setup == "closure" else ddp) * 4).backward()
            shortage.arm(None)
            if not waits:
                optimizer.step()
                optimizer.zero_grad(set_to_none=setup != "bucket view")
    result = {"model": state(model)[0]}
    if guard:
        guard.close()
        result["incidents"] = [(i.code, i.action, *i.ids) for i in guard.incidents]
    return result


def scaled(rank, setup, fused=False):
    """Rank 1 has an incurable row in every fifth batch."""
    model = incurable_net()
    ddp = DistributedDataParallel(
        model, find_unused_parameters=setup == "unused", static_graph=setup == "static"
    )
    optimizer = torch.optim.Adam(ddp.parameters(), 0.01, fused=fused)
    scaler, every = torch.amp.GradScaler("cpu", init_scale=256.0), 1 + (setup == "no_sync")
    count = 20 * every + 5 * rank * (setup == "join")
    data = [
        incurable(n) if rank and n % (5 * every) == 4 * every else batch_of(n + rank)
        for n in range(count)
    ]
    with trainguard.Guard() as guard, Join([ddp]) if setup == "join" else contextlib.nullcontext():
        guard.model(model)
        loss = guard.loss(lambda batch: compute_loss(ddp, batch))
        for index, batch in enumerate(guard.loader(data), 1):
            with ddp.no_sync() if index % every else contextlib.nullcontext():
                with torch.autocast("cpu", torch.float16):
                    value = loss(batch)
                scaler.scale(value).backward()
            if index % every == 0:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    incidents = [(i.code, i.step, i.module, *i.ids) for i in guard.incidents]
    return {"model": state(model)[0], "scale": scaler.get_scale(), "incidents": incidents}


def overflow_on_one_rank(rank):
    ddp = DistributedDataParallel(incurable_net())
    optimizer, scaler = (
        torch.optim.Adam(ddp.parameters()),
        torch.amp.GradScaler("cpu", init_scale=256.0),
    )
    with trainguard.Guard() as guard:
        loss, scales = guard.loss(compute_loss), []
        guard.model(ddp)
        for index in range(8):
            with torch.autocast("cpu", torch.float16):
                value = loss(ddp, batch_of(index))
            scaler.scale(value * (1e6 if (rank, index) == (0, 6) else 1)).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            scales.append(scaler.get_scale())
    return scales, guard.incidents


def unused_layer(rank):
    model = incurable_net()
    model.spare = nn.Linear(1, 1)
    with trainguard.Guard(overrides=OVERRIDES) as guard:
        ddp, loss = guard.model(DistributedDataParallel(model)), guard.loss(compute_loss)
        try:
            for batch in guard.loader([batch_of(0), batch_of(1)]):
                loss(ddp, batch).backward()
        except RuntimeError:
            return guard.incidents


def suspects(rank, folder, share, epochs=10):
    """Each epoch deals the utterances out anew, so a rank needs the other's scores."""
    overrides = {"suspect-transcript": "repair"}
    with trainguard.Guard(run_dir=folder, layout=corpus.LAYOUT, overrides=overrides) as guard:
        ddp = DistributedDataParallel(corpus.recogniser())
        corpus.train(guard, corpus.corpus(), epochs, model=ddp, share=share)
    dist.barrier()
    found = {(each.id, each.visits) for each in trainguard.suspects(folder)}
    return {"model": state(ddp)[0], "incidents": guard.incidents, "suspects": found}


def fsdp1(rank, original, fault):
    from torch.distributed.fsdp import FullyShardedDataParallel

    with trainguard.Guard() as guard:
        model = guard.model(short_net()[0])
        sharded = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=original
        )
        # With the original parameters, only rank 0 has any part of the first layer.
        chosen = (
            list(model.embed.parameters()) if fault == "one layer" else list(sharded.parameters())
        )
        optimizer, loss = torch.optim.Adam(chosen, 0.01), guard.loss(compute_loss)
        for index in range(4):
            bad = (rank, index) == (fault != "one layer", 2)
            batch = batch_of(10 * rank + index)
            loss(sharded, with_fault(batch, fault) if bad and "-" in fault else batch).backward()
            if bad and "-" not in fault:
                next(p.grad for p in chosen if p.grad is not None and p.numel())[0] = float("nan")
            before = [each.clone() for each in chosen]
            optimizer.step(), sharded.zero_grad()
            if index == 2:
                moved = not all(map(torch.equal, before, chosen))
    finite = all(each.isfinite().all() for each in sharded.parameters())
    return moved, finite, [incident.code for incident in guard.incidents]


FSDP1 = [*itertools.product([False, True], ["shard", "nan-grad", "nan-loss"]), (True, "one layer")]


def many(rank, folder):
    results = {}
    for setup in SETUPS:
        results[setup, "unguarded"] = train(rank, setup)
        results[setup, "clean"] = train(rank, setup, trainguard.Guard(overrides=OVERRIDES))
        for at in steps_of(setup):
            results[setup, at, "without"] = train(rank, setup, None, at, kind="without")
            for kind, places in (("memory", OUT_OF_MEMORY), ("exception", EXCEPTIONS)):
                for where in places:
                    guard = trainguard.Guard(overrides=OVERRIDES)
                    results[setup, at, kind, where] = train(rank, setup, guard, at, where, kind)
        for where in ("forward", "backward"):
            guard = trainguard.Guard(overrides=OVERRIDES)
            results[setup, "drop", where] = train(rank, setup, guard, 0, where, "memory", most=10)
    results["suspects"] = suspects(rank, folder / "suspects", slice(rank, None, 2))
    results["same batches"] = suspects(rank, folder / "same", slice(None), epochs=1)
    if VERSION >= (2, 3):
        for setup in SETUPS[:5]:
            results["scaled", setup] = scaled(rank, setup)
        results["scaled", "fused"] = scaled(rank, "plain", fused=True)
        results["overflow"] = overflow_on_one_rank(rank)
    if VERSION >= (2, 4):
        results.update({("fsdp1", *case): fsdp1(rank, *case) for case in FSDP1})
    # DDP is left with a reduction unfinished, so this comes last.
    results["unused layer"] = unused_layer(rank)
    return results


def own_collective(rank, folder, where="after"):
    """The other rank has matched the function's all-reduce once, and would never match a second."""
    (model, shortage), outside = short_net(), Shortage()
    guard = trainguard.Guard(overrides=OVERRIDES)
    ddp = guard.model(DistributedDataParallel(model))

    @guard.loss
    def function(batch):
        loss = compute_loss(ddp, batch)
        dist.all_reduce(torch.ones(()))
        outside.check("after", batch[0])
        return loss

    (outside if where == "after" else shortage).arm(where, rank)
    function(batch_of()).backward()


def own_collective_and_backward(rank, folder):
    own_collective(rank, folder, "backward")


def own_collective_later(rank, folder):
    own_collective(rank, folder, "forward")
