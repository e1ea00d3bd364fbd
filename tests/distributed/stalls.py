"""One rank stalls until a stall is on record. `ranks.py` starts these jobs."""

import contextlib
import datetime
import os
import signal
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import trainguard

from ..helpers import batch_of, compute_loss, net

SECONDS = 1.5
STALLS = ["loading", "loss", "backward", "fewer batches", "frozen", "two groups"]
NO_STALLS = [
    "validation on one rank",
    "decoding on one rank",
    "saving on all",
    "saving on one rank",
]


def wait_for_stall(*folders):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and not all(any(f.glob("incidents-*")) for f in folders):
        time.sleep(0.02)


class SlowToSave:
    def __reduce__(self):
        time.sleep(1.5 * SECONDS)
        return int, ()


def decode(depth):
    return decode(depth - 1) if depth else time.sleep(0.02)


def scenario(rank, folder, what, hang=None):
    hang = hang or (lambda: wait_for_stall(folder))

    class Data(list):
        def __getitem__(self, index):
            if (rank, index, what) == (1, 2, "loading"):
                hang()
            return batch_of(2 * index + rank)

    ddp = DistributedDataParallel(net())
    optimizer, pids = torch.optim.SGD(ddp.parameters(), 0.01), [None, None]
    dist.all_gather_object(pids, os.getpid())

    patience = datetime.timedelta(seconds=3 * SECONDS)
    groups = [dist.new_group(timeout=patience) for _ in range(2 * (what == "two groups"))]

    def wake_the_other(incident):
        os.kill(pids[1], signal.SIGCONT)

    limits = trainguard.Limits(stall_seconds=SECONDS)
    guard = trainguard.Guard(run_dir=folder, limits=limits, on_incident=wake_the_other)
    guard.model(ddp)

    @guard.loss
    def loss_of(batch, now):
        if now and what == "loss":
            hang()
        loss = compute_loss(ddp, batch)
        if now and what == "backward":
            loss.register_hook(lambda _: hang())
        return loss

    for index, batch in enumerate(guard.loader(DataLoader(Data(range(4)), batch_size=None))):
        now = (rank, index) == (1, 2)
        if index == 1:
            # A rank is known to the others once they have seen its heartbeat change.
            time.sleep(SECONDS / 2)
        if now and what == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        if now and what == "fewer batches":
            hang()
        loss_of(batch, now).backward()
        optimizer.step()
        end = time.monotonic() + 1.5 * SECONDS
        while now and what == "validation on one rank" and time.monotonic() < end:
            with torch.no_grad():
                guard.loss(compute_loss)(ddp.module, batch)
        for depth in range(110 * (now and what == "decoding on one rank")):
            decode(depth % 30)
        if now and what == "saving on one rank":
            torch.save(SlowToSave(), folder / "checkpoint.pt")
        if index == 2 and what == "saving on all":
            time.sleep(1.5 * SECONDS)
        if index == 2 and what == "two groups":
            if rank == 0:
                next(iter(guard.loader([batch], training=True)))
            # Each rank waits in another group, until that gives up.
            with contextlib.suppress(RuntimeError):
                dist.barrier(groups[rank])
    guard.close()
    dist.barrier()
    return guard.incidents


def many(rank, folder):
    return {what: scenario(rank, folder / what, what) for what in STALLS + NO_STALLS}


def two_nodes(rank, folder):
    """Each node has a folder of its own, and the job is killed in its stall."""

    def hang():
        wait_for_stall(folder / "node0", folder / "node1")
        (folder / "stalled").touch()
        time.sleep(60)

    scenario(rank, folder / f"node{rank}", "loading", hang)
