"""An icefall-style training script. The lines marked `# trainguard` are the whole integration.

trainguard demo --out demo
python examples/train.py demo/cuts.jsonl.gz --run-dir runs/first
"""

import argparse
import logging

import torch
from lhotse import CutSet
from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler
from model import Model
from torch import nn
from torch.utils.data import DataLoader

import trainguard  # trainguard

guard = trainguard.Guard()  # trainguard


@guard.loss  # trainguard
def compute_loss(params, model, batch, is_training):
    supervisions = batch["supervisions"]
    tokens = [[params.token_ids[letter] for letter in text] for text in supervisions["text"]]
    with torch.set_grad_enabled(is_training):
        log_probs, lengths = model(batch["inputs"], supervisions["num_frames"])
        loss = nn.functional.ctc_loss(
            log_probs.transpose(0, 1),
            torch.tensor([token for row in tokens for token in row]),
            lengths,
            torch.tensor([len(row) for row in tokens]),
            reduction="sum",
        )
    return loss, {"frames": lengths.sum().item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", help="lhotse cuts with stored features")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--run-dir", help="where trainguard keeps its journal and dumps")
    parser.add_argument("--quarantine", metavar="RUN_DIR", help="leave out that run's bad cuts")
    params = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    guard.configure(run_dir=params.run_dir)  # trainguard

    cuts = CutSet.from_file(params.manifest).to_eager()
    letters = sorted({c for cut in cuts for each in cut.supervisions for c in each.text or ""})
    params.token_ids = {letter: index + 1 for index, letter in enumerate(letters)}

    torch.manual_seed(0)
    model = Model(next(iter(cuts)).num_features, len(letters) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    sampler = SimpleCutSampler(cuts, max_duration=12, shuffle=True)
    train_dl = DataLoader(K2SpeechRecognitionDataset(), sampler=sampler, batch_size=None)

    model = guard.model(model)  # trainguard
    optimizer = guard.optimizer(optimizer)  # trainguard
    bad = trainguard.quarantined(params.quarantine) if params.quarantine else ()  # trainguard
    train_dl = guard.loader(train_dl, exclude=bad)  # trainguard

    for epoch in range(params.epochs):
        train_dl.sampler.set_epoch(epoch)
        total = frames = 0
        for batch in train_dl:
            loss, info = compute_loss(params=params, model=model, batch=batch, is_training=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, frames = total + loss.item(), frames + info["frames"]
        logging.info("epoch %d: loss %.3f a frame", epoch + 1, total / max(frames, 1))
    print(guard.summary())  # trainguard


if __name__ == "__main__":
    main()
