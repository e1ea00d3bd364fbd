"""Runs under torchrun: each trainer that is installed, on two ranks, which save their results."""

import importlib.util
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from lhotse import CutSet
from lhotse.dataset import DynamicCutSampler
from torch import nn
from torch.utils.data import DataLoader

from trainguard import Guard, quarantined

from ..batch.test_items import Files, items, loader
from ..helpers import MARKS, NAN, compute_loss, net, quarantine
from ..speech import dataset_of, make_cuts, resumable


def outcome(guard, model, **more):
    guard.close()
    weights = [each.detach().clone() for each in model.parameters()]
    return {
        "weights": weights,
        "quarantine": quarantine(guard),
        "incidents": guard.incidents,
        **more,
    }


def once(make):
    """Rank 0 writes the files that both read."""
    shared = [make() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(shared)
    return shared[0]


def resuming(folder):
    """With one cut in each batch, an excluded cut takes its whole batch with it."""
    cuts, trained, counts = once(lambda: CutSet.from_cuts(make_cuts(folder, 12))), [], []
    once(lambda: (folder / "cut7.wav").unlink())
    model, state = nn.parallel.DistributedDataParallel(nn.Linear(6, 1)), None
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def loss(batch):
        output = model(batch["inputs"])
        texts = batch["supervisions"]["text"]
        return output.mean(), texts

    manifest = resumable(cuts, folder / f"cuts-{dist.get_rank()}.jsonl")
    for most in (5, None):
        guard = Guard("repair" if most else "strict", run_dir=folder / "run")
        sampler = DynamicCutSampler(manifest(), max_cuts=1)
        if state is not None:
            sampler.load_state_dict(state)
        bad = quarantined(folder / "run", missing_ok=True)
        batches = guard.loader(
            DataLoader(dataset_of(), sampler=sampler, batch_size=None), exclude=bad
        )
        guarded = guard.loss(loss)
        guard.model(model), guard.optimizer(optimizer)
        for count, batch in enumerate(batches, 1):
            value, texts = guarded(batch)
            value.backward()
            optimizer.step(), optimizer.zero_grad()
            if value != 0 and (count <= 2 or not most):
                trained += texts
            state = sampler.state_dict() if count == 2 else state
            if count == most:
                break
        counts.append(count)
        result = outcome(guard, model, trained=trained, counts=counts)
        dist.barrier()
    return result


def faulty_items():
    data = Files(items(16))
    data[5]["audio"][2], data[7]["tokens"], data.missing = NAN, [1, 2] * 9, {8, 9, 10, 11}
    return data


def plain_accelerate(before):
    from accelerate import Accelerator

    guard, accelerator, model = Guard(), Accelerator(cpu=True), net()
    optimizer, batches = (
        torch.optim.Adam(model.parameters(), 0.01),
        loader(faulty_items(), shuffle=False),
    )
    batches = guard.loader(batches) if before else batches
    model, optimizer, batches = accelerator.prepare(guard.model(model), optimizer, batches)
    for batch in batches if before else guard.loader(batches):
        accelerator.backward(guard.loss(compute_loss)(model, batch))
        optimizer.step(), optimizer.zero_grad()
    return outcome(guard, model, seen=guard.summary().seen)


def hugging_face(folder, kind, faulty, mode):
    from trainguard.integrations.huggingface import guard_trainer

    from ..integrations.trainers import Clips, break_clip, trainer_of, write_clips

    clips = once(lambda: write_clips(folder / f"{kind}-{faulty}-{mode}"))
    faults = {2: "missing", 3: "label", 5: "long"} if faulty else {}
    labels = once(lambda: [break_clip(clips, fault, n) for n, fault in faults.items()])
    data = Clips(kind, clips, [pair for each in labels for pair in each.items()])
    options = {"eval_strategy": "steps", "eval_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = trainer_of(kind, data, folder, ddp_backend="gloo", **options)
    guard = guard_trainer(trainer, mode=mode)
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    trainer.compute_metrics = lambda given: {"rows": len(given.label_ids)}
    predicted = trainer.predict(data)
    lost = [row for row, own in enumerate(predicted.label_ids) if (own == -100).all()]
    more = {"lost": lost, "scored": predicted.metrics["test_rows"], "losses": losses}
    more["loss"] = predicted.metrics["test_loss"]
    return outcome(guard, trainer.model, rows=len(predicted.predictions), **more)


# One row, the first batch of rank 0, and the last of rank 1.
LOST_IN_STREAM = (5,), (0, 1), (6, 7)
EVALUATIONS = {
    "plain": {},
    "split": {"accelerator_config": {"split_batches": True}},
    "partial": {"per_device_eval_batch_size": 6, "accelerator_config": {"dispatch_batches": True}},
    "objects": {"eval_use_gather_object": True, "eval_do_concat_batches": False},
}


def evaluation(folder, name):
    """Clip 6 holds NaN. The first label of each clip tells which it is."""
    import transformers

    from trainguard.integrations.huggingface import guard_trainer

    from ..integrations.trainers import Clips, break_clip, smoothing, write_clips

    def first_labels(given):
        rows = [row for batch in given.label_ids for row in batch] if is_plain else given.label_ids
        return {"firsts": [int(row[0]) for row in rows]}

    clips, is_plain = once(lambda: write_clips(folder / name)), name == "objects"
    once(lambda: break_clip(clips, "nan", 6))
    # The dispatcher joins the ranks' batches, and so needs labels of one width.
    labels = {n: [n, 3, 4][: 1 + n % 3 * (name != "partial")] for n in range(8)}
    data = Clips("whisper", clips, labels)
    options = {"per_device_eval_batch_size": 4, "ddp_backend": "gloo", **EVALUATIONS[name]}
    trainer = smoothing(data, folder, **options)
    trainer.compute_metrics = first_labels
    good = trainer.data_collator([data[n] for n in range(8) if n != 6])
    mean = trainer.label_smoother(trainer.model.eval()(**good), good["labels"]).item()
    guard = guard_trainer(trainer)
    # That of `Seq2SeqTrainer` would put a gather of its own in place.
    scores = (transformers.Trainer if is_plain else type(trainer)).evaluate(trainer)
    return outcome(guard, trainer.model, scores=scores, mean=mean)


def dispatched(folder, bad):
    """Rank 0 reads the stream, and sends each rank its two rows."""
    from trainguard.integrations.huggingface import guard_trainer

    from ..integrations.trainers import Classes, classifying

    data = Classes(bad)
    trainer = classifying(data, folder, ddp_backend="gloo", per_device_eval_batch_size=2)
    guard = guard_trainer(trainer)
    trainer.train()
    scored = trainer.evaluate(data)["eval_classes"]
    return outcome(guard, trainer.model, scored=scored)


def split_stream(folder, fault):
    """Each rank gets one row of a batch that was padded as a whole. The first is rank 0's."""
    from trainguard.integrations.huggingface import guard_trainer

    from ..integrations.trainers import Clips, break_clip, trainer_of, write_clips

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(Clips("whisper", clips, break_clip(clips, fault, 0)))

    clips = once(lambda: write_clips(folder / "split stream"))
    options = {"accelerator_config": {"split_batches": True}, "per_device_eval_batch_size": 2}
    trainer = trainer_of("whisper", Stream(), folder, ddp_backend="gloo", max_steps=2, **options)
    trainer.compute_metrics = lambda given: {"rows": len(given.label_ids)}
    guard = guard_trainer(trainer)
    trainer.train()
    rows = trainer.evaluate()["eval_rows"]
    return outcome(guard, trainer.model, rows=rows)


def with_lightning(faulty, mode):
    import lightning

    from trainguard.integrations.lightning import GuardCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.rows, self.shown = net(), 0, []

        def training_step(self, batch, batch_idx):
            loss = compute_loss(self.net, batch)
            self.log("loss", loss, sync_dist=True, on_epoch=True, batch_size=4)
            return loss

        def on_train_batch_end(self, *_):
            self.shown.append(float(self.trainer.callback_metrics["loss_step"]))

        def validation_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), sync_dist=True, on_step=True)
            self.log("scored", float(len(batch[1])), sync_dist=True, reduce_fx="sum")
            self.rows += self.all_gather(batch[1]).numel()
            self.log("valid", compute_loss(self.net, batch), sync_dist=True, batch_size=4)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    data = faulty_items() if faulty else items(16)
    if faulty:
        data[0]["audio"][1, 0] = MARKS["nan-loss"]
    callback, task = GuardCallback(mode=mode), Task()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=[callback], **quiet
    )
    trainer.fit(task, loader(data), loader(data, shuffle=False))
    logged = trainer.callback_metrics
    more = {"rows": task.rows, "loss": logged["loss_epoch"], "scored": logged["scored"]}
    return outcome(callback.guard, task, shown=task.shown, **more)


def gathering_at_the_end(faulty, mode):
    import lightning

    from trainguard.integrations.lightning import GuardCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lengths, self.rows = net(), [], 0

        def validation_step(self, batch, batch_idx):
            self.lengths.append(batch[1])
            self.rows += len(batch[1])
            self.log("step", 1.0, sync_dist=True, on_step=True, batch_size=len(batch[1]))
            self.log("one", 1.0, sync_dist=True, batch_size=len(batch[1]))
            self.log("sum", float(len(batch[1])), sync_dist=True, reduce_fx="sum")

        def on_validation_epoch_end(self):
            every, counts = torch.cat(self.lengths), [len(each) for each in self.lengths]
            self.gathered = {
                "counted": self.all_gather(self.rows).sum(),
                "rows": self.all_gather(every).flatten(),
                "batches": torch.cat(self.all_gather(self.lengths), 1).flatten(),
                "counts": torch.cat(self.all_gather(counts)),
                **self.all_gather({"in a dict": every, "even": torch.eye(3), "name": "dev"}),
            }

    data = Files(items(16))
    data.missing = faulty
    callback, task, before = GuardCallback(mode=mode), Task(), Task.all_gather
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", callbacks=[callback], **quiet
    )
    (logged,) = trainer.validate(task, loader(data, shuffle=False))
    task.gathered.update(logged)
    sound = sorted(len(each["audio"]) for n, each in enumerate(items(16)) if n not in faulty)
    is_restored = Task.all_gather is before
    return outcome(callback.guard, task, sound=sound, is_restored=is_restored, **task.gathered)


def main(folder):
    dist.init_process_group("gloo")
    results = {"resuming": resuming(folder)}
    runs = (False, "off"), (False, "strict"), (True, "repair")
    if importlib.util.find_spec("transformers"):
        results.update(
            {("accelerate", before): plain_accelerate(before) for before in (False, True)}
        )
        for kind in ("wav2vec2", "whisper"):
            results.update(
                {(kind, mode): hugging_face(folder, kind, bad, mode) for bad, mode in runs}
            )
        results.update({("evaluation", name): evaluation(folder, name) for name in EVALUATIONS})
        results.update({("dispatched", bad): dispatched(folder, bad) for bad in LOST_IN_STREAM})
        results.update({("split", each): split_stream(folder, each) for each in ("long", "label")})
    if importlib.util.find_spec("lightning"):
        results.update({("lightning", mode): with_lightning(bad, mode) for bad, mode in runs})
        results.update({("gather", mode): gathering_at_the_end((), mode) for _, mode in runs[:2]})
        for lost in ((5,), (2, 8, 10, 12, 14)):
            results["gather", len(lost)] = gathering_at_the_end(lost, "repair")
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
