"""A recipe in icefall's conventions that knows nothing of the guard. It resumes by itself.

trainguard demo --out demo
trainguard run --exclude-quarantined examples/recipe.py demo/cuts.jsonl.gz --exp-dir exp
"""

import argparse
import logging
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from lhotse import CutSet
from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler
from lhotse.dataset.sampling.utils import find_pessimistic_batches
from model import Model
from torch import nn
from torch.utils.data import DataLoader


def compute_loss(params, model, batch, is_training):
    supervisions = batch["supervisions"]
    tokens = [[params.token_ids[letter] for letter in text] for text in supervisions["text"]]
    with torch.set_grad_enabled(is_training):
        log_probs, lengths = model(batch["inputs"], supervisions["num_frames"])
        targets = torch.tensor([token for row in tokens for token in row])
        counts = torch.tensor([len(row) for row in tokens])
        return nn.functional.ctc_loss(log_probs.transpose(0, 1), targets, lengths, counts)


def scan_pessimistic_batches_for_oom(params, model, train_dl, optimizer):
    for cuts in find_pessimistic_batches(train_dl.sampler)[0].values():
        compute_loss(params, model, train_dl.dataset[cuts], is_training=True).backward()
        optimizer.zero_grad()


def train_one_epoch(params, model, optimizer, train_dl, rank):
    for batch_idx, batch in enumerate(train_dl):
        loss = compute_loss(params=params, model=model, batch=batch, is_training=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (batch_idx + 1) % params.save_every_n == 0:
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            # A kill must not leave half a checkpoint.
            torch.save({**states, "epoch": params.cur_epoch}, params.exp_dir / "partial.pt")
            (params.exp_dir / "partial.pt").replace(params.exp_dir / "checkpoint.pt")
            logging.info("Epoch %d, batch %d, loss %.3f", params.cur_epoch, batch_idx, loss.item())


def run(rank, params):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if params.world_size > 1:
        address = f"tcp://127.0.0.1:{params.master_port}"
        dist.init_process_group("gloo", address, rank=rank, world_size=params.world_size)
    cuts = CutSet.from_file(params.manifest).to_eager()
    letters = sorted({c for cut in cuts for each in cut.supervisions for c in each.text or ""})
    params.token_ids = {letter: index + 1 for index, letter in enumerate(letters)}

    torch.manual_seed(0)
    model = Model(next(iter(cuts)).num_features, len(letters) + 1)
    model = nn.parallel.DistributedDataParallel(model) if params.world_size > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    sampler = SimpleCutSampler(cuts, max_duration=12, shuffle=True)
    train_dl = DataLoader(K2SpeechRecognitionDataset(), sampler=sampler, batch_size=None)

    start_epoch, checkpoint = 1, params.exp_dir / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=False)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        # The epoch starts again, since lhotse 2 cannot save the place of this sampler.
        start_epoch = saved["epoch"]
        logging.info("Resuming in epoch %d", start_epoch)
    else:
        scan_pessimistic_batches_for_oom(params, model, train_dl, optimizer)
    for epoch in range(start_epoch, params.num_epochs + 1):
        params.cur_epoch = epoch
        train_dl.sampler.set_epoch(epoch - 1)
        train_one_epoch(params, model, optimizer, train_dl, rank)
    torch.save(model.state_dict(), params.exp_dir / f"final-{rank}.pt")
    if params.world_size > 1:
        dist.barrier()
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", help="lhotse cuts with stored features")
    parser.add_argument("--exp-dir", type=Path, default="exp")
    parser.add_argument("--num-epochs", type=int, default=3)
    parser.add_argument("--save-every-n", type=int, default=4, help="batches")
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--master-port", type=int, default=12354)
    params = parser.parse_args()
    params.exp_dir.mkdir(parents=True, exist_ok=True)
    if params.world_size > 1:
        mp.spawn(run, args=(params,), nprocs=params.world_size)
    else:
        run(0, params)


if __name__ == "__main__":
    main()
