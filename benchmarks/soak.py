"""Two gloo ranks on loopback, with a random fault in 5% of the batches. Exits 1 if a promise fails.

python -m benchmarks.soak [--steps 2000] [--seed 0] [--scaler]
"""

import argparse
import logging
import os
import random
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel

import trainguard
from trainguard.incidents import journal

from .faults import FAULTS, LIMITS, OVERRIDES, ROWS, Model, blamed, compute_loss, loader

RANKS = 2


def plant(rank, options):
    draws, first = random.Random(f"{options.seed} {rank}"), rank * options.steps * ROWS
    # A span-mismatch is logged only once, and the first batch is what shapes are compared with.
    kinds = [fault for fault in FAULTS if fault != "span-mismatch"]
    # GradScaler's first steps may overflow on purpose, and are not looked into.
    steps = [step for step in range(4, options.steps) if draws.random() < 0.05]
    # Row 0 is the longest, and so has no padding to spoil.
    return first, {
        first + step * ROWS + draws.randrange(1, ROWS): draws.choice(kinds) for step in steps
    }


def train(rank, options, folder):
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    first, planted = plant(rank, options)
    with trainguard.Guard(run_dir=folder, limits=LIMITS, overrides=OVERRIDES) as guard:
        model = guard.model(DistributedDataParallel(Model()))
        optimizer = guard.optimizer(torch.optim.Adam(model.parameters(), 1e-3))
        loss_of, steps = guard.loss(compute_loss), 0
        scaler = torch.amp.GradScaler("cpu", growth_interval=options.steps, enabled=options.scaler)
        for batch in guard.loader(loader(planted, options.steps, first)):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, batch)[0]).backward()
            scaler.step(optimizer)
            scaler.update()
            steps += 1
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    finite = all(bool(value.isfinite().all()) for value in model.state_dict().values())
    torch.save((weights, finite, steps, scaler.get_scale()), folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def audit(options, folder):
    """Returns the faults that are not on record, and the clean utterances that were blamed."""
    incidents = list(journal.read(folder, print))
    missed, wronged, total = [], set(), 0
    for rank in range(RANKS):
        first, planted = plant(rank, options)
        own = [incident for incident in incidents if incident.rank == rank]
        on_record = {(incident.step, incident.code) for incident in own}
        total += len(planted)
        for number, fault in planted.items():
            step, code = (number - first) // ROWS + 1, fault.split(",")[0]
            # Without a rerun, which is rate-limited, a bad mask shows as the loss it causes.
            if not {(step, code), (step, code.replace("bad-mask", "non-finite-loss"))} & on_record:
                missed.append((rank, step, fault))
        for incident in own:
            wronged |= blamed(incident, first) - planted.keys()
    print(f"{total} faults planted, {total - len(missed)} on record, in {len(incidents)} incidents")
    return missed, wronged


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scaler", action="store_true", help="train under GradScaler")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mp.spawn(train, (options, folder), nprocs=RANKS)
        weights, finite, steps, scales = zip(
            *(torch.load(folder / f"rank{r}.pt") for r in range(RANKS))
        )
        missed, wronged = audit(options, folder)
    checks = {
        f"both ranks ran {options.steps} steps": set(steps) == {options.steps},
        f"equal scales that did not fall {scales}": len(set(scales)) == 1
        and scales[0] >= (2**16 if options.scaler else 1),
        "equal weights": torch.equal(*weights),
        "finite weights and statistics": all(finite),
        f"every fault on record {missed or ''}": not missed,
        f"no clean utterance blamed {wronged or ''}": not wronged,
    }
    for name, holds in checks.items():
        print("ok    " if holds else "FAILED", name)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
