import csv
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from trainguard import GuardError

from ..batch.test_items import Files, items, loader
from ..helpers import (
    NAN,
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    quarantine,
    same,
    seen,
    state,
    with_fault,
)

lightning = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder  # noqa: E402
from lightning.pytorch.tuner import Tuner  # noqa: E402
from torchmetrics import AUROC, Accuracy, ClasswiseWrapper, MeanSquaredError, SumMetric  # noqa: E402

from trainguard.integrations.collected import Collected  # noqa: E402
from trainguard.integrations.lightning import GuardCallback  # noqa: E402


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.validated = net(), 0

    def training_step(self, batch, batch_idx):
        return {"loss": compute_loss(self.net, batch)}

    def validation_step(self, batch, batch_idx):
        self.validated += 1
        self.log("valid", compute_loss(self.net, batch), batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        steps = self.trainer.estimated_stepping_batches
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)]


def fit(data, *callbacks, resume=None, kind=Task, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    options = {"max_epochs": 1, "accelerator": "cpu", **quiet, **options}
    trainer, task = lightning.Trainer(callbacks=list(callbacks), **options), kind()
    loaders = (each and DataLoader(each, batch_size=None) for each in (data, batches(1)))
    trainer.fit(task, *loaders, ckpt_path=resume)
    return task, trainer


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}, {"precision": "bf16-mixed"}],
)
def test_a_clean_fit_is_bit_identical(tmp_path, options):
    callback = GuardCallback(mode="strict", run_dir=tmp_path)
    task, _ = fit(batches(4), callback, **options)
    assert same(state(task), state(fit(batches(4), **options)[0]))
    assert callback.guard.summary().steps == 4 and finite(pickle.loads(pickle.dumps(task)))
    assert callback.guard.incidents == []


def test_a_rerun_takes_no_batch_of_a_second_loader(guard):
    class SemiSupervised(Task):
        def on_train_epoch_start(self):
            self.unlabelled = iter(DataLoader(batches(3), batch_size=None))

        def training_step(self, batch, batch_idx):
            return self.net(next(self.unlabelled)[0]).mean() + compute_loss(self.net, batch)

    data = [batch_of(), with_fault(batch_of(), "nan-loss"), batch_of()]
    task, trainer = fit(data, GuardCallback(guard), kind=SemiSupervised)
    assert (trainer.global_step, task.validated) == (3, 2) and finite(task)


def test_a_rerun_moves_no_learning_rate(guard):
    class Manual(Task):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.rates = False, []

        def on_train_batch_end(self, *_):
            self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])

        def training_step(self, batch, batch_idx):
            self.lr_schedulers().step()
            self.manual_backward(compute_loss(self.net, batch))
            self.optimizers().step()

    data = [*batches(2), with_fault(batch_of(), "exception"), *batches(2)]
    runs = fit(data, GuardCallback(guard), kind=Manual), fit(batches(5), kind=Manual)
    rates = [task.rates for task, _ in runs]
    assert rates[0] == rates[1] and guard.summary().lost == 1


def test_faults_are_named_and_validation_still_runs(guard):
    faults = ["all-nan", "nan-input", "unalignable", "nan-loss", "nan-grad", "all-nan"]
    data = [with_fault(batch_of(), fault) for fault in faults]
    assert not finite(fit(data)[0])
    task, trainer = fit(data, GuardCallback(guard))
    assert finite(task) and task.validated == 2
    assert [int(each["step"]) for each in trainer.optimizers[0].state.values()] == [3] * 6
    assert [incident.step for incident in guard.incidents] == [1, 2, 3, 4, 5, 6]
    assert seen(guard)[2] == ("unalignable", "dropped", "batch 3 row 1")


def test_strict_mode_from_the_environment(monkeypatch):
    monkeypatch.setenv("TRAINGUARD_STRICT", "1")
    with pytest.raises(GuardError, match="epoch 0, step 1: batch 2 row 1 has 2 output frames"):
        fit([batch_of(), with_fault(batch_of(), "unalignable")], GuardCallback())


def test_the_counters_are_in_the_checkpoint(tmp_path):
    data, second = [with_fault(batch_of(), "nan-input")] * 2, GuardCallback()
    fit(data, GuardCallback())[1].save_checkpoint(tmp_path / "last.ckpt")
    fit(data, second, resume=tmp_path / "last.ckpt", max_epochs=2)
    assert (second.guard.summary().steps, second.guard.summary().lost) == (4, 4)


def test_testing_an_earlier_checkpoint_leaves_the_counters_as_they_are(guard, tmp_path):
    fit(batches(2), GuardCallback())[1].save_checkpoint(tmp_path / "best.ckpt")
    task, trainer = fit(batches(2), GuardCallback(guard), max_epochs=3)
    trainer.validate(task, DataLoader(batches(1), None), tmp_path / "best.ckpt")
    assert guard.summary().steps == 6


@pytest.mark.parametrize("bad", [0, 1, 3])
def test_a_rerun_is_taken_back_from_lists_that_hold_a_graph(guard, bad):
    class Scoring(Task):
        def __init__(self):
            super().__init__()
            self.auroc, self.kept = AUROC("binary"), []

        def training_step(self, batch, batch_idx):
            scores = self.net(batch[0]).mean((1, 2)).nan_to_num().sigmoid()
            self.auroc(scores, torch.arange(len(scores)) % 2)
            self.kept.append(scores)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            lists = self.auroc.preds, self.auroc.target, self.kept
            self.rows = [sum(map(len, each)) for each in lists]

    data = batches(4)
    data[bad] = with_fault(data[bad], "nan-loss")
    assert fit(data, GuardCallback(guard), kind=Scoring)[0].rows == [15] * 3


def test_a_loader_with_no_length_is_prefetched_and_keeps_its_steps():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from (with_fault(batch_of(), fault) for fault in ("unalignable", "all-nan"))
            yield with_fault(batch_of(), "unalignable", 3)

    callback = GuardCallback()
    task, trainer = fit(Stream(), callback, max_steps=9)
    assert finite(task) and trainer.global_step == 3
    named = [row[2] for row in seen(callback.guard) if row[0] == "unalignable"]
    assert named == ["batch 1 row 1", "batch 3 row 3"]


def test_a_stream_that_loses_a_batch_is_validated_where_its_limit_says(guard):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from (batch_of(), with_fault(batch_of(), "all-nan"), batch_of(1))

    task, _ = fit(Stream(), GuardCallback(guard), limit_train_batches=3, num_sanity_val_steps=0)
    assert task.validated == 1 and guard.summary().lost == 4


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_validate_and_test_survive_a_missing_file(guard, stage):
    class Tested(Task):
        test_step = Task.validation_step

    data = Files(items())
    data.missing = {2}
    trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=[GuardCallback(guard)])
    (scores,) = getattr(trainer, stage)(Tested(), loader(data), verbose=False)
    assert scores["valid"] > 0 and quarantine(guard) == {"item 2 of the evaluation set"}
    assert guard.summary().steps == 0


class Tuned(Task):
    lr = 0.01

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def test_the_tuner_sees_its_loss_diverge(guard, tmp_path):
    def losses(*callbacks):
        options = {"accelerator": "cpu", "logger": False, "default_root_dir": tmp_path}
        tuner = Tuner(lightning.Trainer(callbacks=list(callbacks), **options))
        data = DataLoader(batches(8), batch_size=None)
        return tuner.lr_find(Tuned(), data, max_lr=1e37, num_training=8, early_stop_threshold=None)

    plain = torch.tensor(losses().results["loss"])
    assert not plain.isfinite().all()
    assert same(torch.tensor(losses(GuardCallback(guard)).results["loss"]), plain)


class EachEpoch(LearningRateFinder):
    def on_fit_start(self, *args):
        pass

    def on_train_epoch_start(self, trainer, module):
        self.lr_find(trainer, module)


@pytest.mark.parametrize("kind", [LearningRateFinder, EachEpoch])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_finder_among_the_callbacks_sees_its_loss_diverge(guard, tmp_path, kind, is_first):
    def found(data, *callbacks):
        finder = kind(1e-3, 1e37, 8, early_stop_threshold=None, update_attr=False)
        callbacks = (finder, *callbacks) if is_first else (*callbacks, finder)
        task, _ = fit(data, *callbacks, kind=Tuned, default_root_dir=tmp_path)
        return torch.tensor(finder.optimal_lr.results["loss"]), state(task)

    losses, weights = found(batches(10))
    assert not losses.isfinite().all()
    assert same(found(batches(10), GuardCallback(guard)), (losses, weights))
    assert not guard.incidents and guard.summary().seen == 4 * (guard.summary().steps + 2)


def test_a_run_is_guarded_and_counted_after_the_search_for_a_batch_size(guard, tmp_path):
    class Sized(Tuned):
        batch_size = 1

        def train_dataloader(self):
            return DataLoader([*batches(4), with_fault(batch_of(), "nan-input")], batch_size=None)

        def val_dataloader(self):
            return DataLoader(batches(1), batch_size=None)

    finder = BatchSizeFinder(init_val=1, max_trials=2, steps_per_trial=2)
    options = {"logger": False, "default_root_dir": tmp_path, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(callbacks=[GuardCallback(guard), finder], max_epochs=1, **options)
    trainer.fit(task := Sized())
    assert [each.code for each in guard.incidents] == ["non-finite-input"] and finite(task)
    assert (guard.summary().steps, guard.summary().seen) == (5, 24)


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.net.dropout.p = False, 0.0

    def training_step(self, batch, batch_idx):
        optimizer, loss = self.optimizers(), compute_loss(self.net, batch)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        return loss


@pytest.mark.parametrize("fault", ["all-nan", "nan-loss", "nan-grad"])
def test_manual_optimization_trains_on_no_stand_in_and_no_rerun(guard, fault):
    data = [batch_of(0), with_fault(batch_of(), fault), batch_of(1)]
    actual = fit(data, GuardCallback(guard), kind=Manual)[0]
    assert same(state(actual), state(fit(batches(2), kind=Manual)[0]))
    assert guard.summary().lost == 4


def test_combined_loaders_name_the_right_batch(guard):
    class Combined(Task):
        def training_step(self, batch, batch_idx):
            return compute_loss(self.net, batch["a"]) + compute_loss(self.net, batch["b"])

        def train_dataloader(self):
            data = {"a": batch_of(0, (30, 28, 20, 9)), "b": with_fault(batch_of(), "unalignable")}
            return {name: DataLoader([batch], batch_size=None) for name, batch in data.items()}

    assert finite(fit(None, GuardCallback(guard), kind=Combined)[0])
    assert seen(guard) == [("unalignable", "dropped", "batch 2 row 1")]


class Logging(Task):
    def training_step(self, batch, batch_idx):
        loss = compute_loss(self.net, batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=4)
        self.read_back = self.trainer.callback_metrics.get("loss")
        self.losses = [*getattr(self, "losses", []), loss.item()]
        loss *= 2
        return loss


def history(folder, key):
    rows = csv.DictReader(next(folder.rglob("metrics.csv")).read_text().splitlines())
    return {int(row["step"]): float(row[key]) for row in rows if row[key]}


def logged_fit(folder, data, *callbacks):
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    return fit(data, *callbacks, kind=Logging, logger=logger, log_every_n_steps=1)[0]


def test_a_clean_fit_logs_what_it_logs_unguarded(guard, tmp_path, capsys, caplog):
    logged_fit(tmp_path / "plain", batches(3))
    task = logged_fit(tmp_path / "guarded", batches(3), GuardCallback(guard))
    for key in ("loss_step", "loss_epoch", "valid"):
        assert history(tmp_path / "guarded", key) == history(tmp_path / "plain", key)
    assert task.read_back == task.losses[-1]
    assert history(tmp_path / "guarded", "trainguard/steps") == {0: 1, 1: 2, 2: 3}
    assert (
        "log" not in vars(task) and "trainguard: 3 steps" in capsys.readouterr().err + caplog.text
    )


@pytest.mark.skips
@pytest.mark.parametrize("fault", ["all-nan", "nan-loss", "all-unalignable"])
def test_a_skipped_batch_is_not_in_the_logged_loss(guard, tmp_path, fault):
    data = [batch_of(0), with_fault(batch_of(), fault), batch_of(1)]
    task = logged_fit(tmp_path, data, GuardCallback(guard))
    good = {0: task.losses[0], 2: task.losses[-1]}
    # For a step that logs nothing, Lightning writes its last value again.
    assert history(tmp_path, "loss_step") == pytest.approx({**good, 1: good[0]})
    assert history(tmp_path, "loss_epoch") == {2: pytest.approx(sum(good.values()) / 2)}
    assert history(tmp_path, "trainguard/lost")[2] == 4
    assert guard.incidents[0].details["position"] == {"epoch": 0, "step": 1}


@pytest.mark.parametrize("fault", ["all-nan", "nan-loss"])
def test_a_skipped_first_step_has_its_names_and_is_in_no_sum(guard, fault):
    class Summing(Task):
        def training_step(self, batch, batch_idx):
            loss = compute_loss(self.net, batch)
            self.log("loss", loss), self.log("n", 4.0, on_epoch=True, reduce_fx="sum")
            return loss

        def on_train_batch_end(self, *_):
            self.shown = [*getattr(self, "shown", ()), set(self.trainer.callback_metrics)]

    guard.configure(mode="skip")
    data = [with_fault(batch_of(), fault), *batches(2)]
    task, trainer = fit(data, GuardCallback(guard), kind=Summing)
    assert task.shown == [{"loss", "n", "n_step"}] * 3 and trainer.callback_metrics["n_epoch"] == 8


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_skipped_step_is_in_no_torchmetric(guard, is_manual):
    class Measuring(Manual if is_manual else Task):
        def __init__(self):
            super().__init__()
            self.called, self.updated = MeanSquaredError(), MeanSquaredError()
            self.right = Accuracy("binary")

        def training_step(self, batch, batch_idx):
            value = torch.tensor([NAN if batch_idx == 5 else float(batch_idx)])
            self.called(value, value * 0), self.updated.update(value, value * 0)
            self.right.update(value >= 0, torch.ones(1))
            return super().training_step(batch, batch_idx)

    guard.configure(mode="skip")
    data = [*batches(5), with_fault(batch_of(), "nan-loss"), batch_of()]
    task, _ = fit(data, GuardCallback(guard), kind=Measuring)
    assert task.called.compute() == task.updated.compute() == (1 + 4 + 9 + 16 + 36) / 6
    assert task.right.compute() == 1


@pytest.mark.parametrize("place", [0, 2])
def test_a_stand_in_is_in_no_metric_and_no_list_and_moves_a_counter(guard, place):
    class Counting(Task):
        def __init__(self):
            super().__init__()
            self.calls, self.sums, self.lists = 0, {"train": SumMetric()}, {"train": []}
            self.unused = ClasswiseWrapper(Accuracy("multiclass", num_classes=3, average=None))

        def training_step(self, batch, batch_idx):
            self.calls += 1
            self.lists["train"].append(batch_idx)
            self.sums["train"].update(4.0)
            return super().training_step(batch, batch_idx)

    data = batches(4)
    data[place] = with_fault(data[place], "all-nan")
    task, _ = fit(data, GuardCallback(guard), kind=Counting)
    assert task.calls == 4 and task.sums["train"].compute() == 12
    assert task.lists["train"] == [each for each in range(4) if each != place]


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    ("fault", "mode"), [("nan-loss", "repair"), ("nan-loss", "skip"), ("all-nan", "repair")]
)
def test_a_hook_finds_what_its_own_step_has_left(guard, fault, mode, place):
    class Leaving(Task):
        def __init__(self):
            super().__init__()
            self.output, self.pending, self.info, self.compared = None, [], {}, 0

        def training_step(self, batch, batch_idx):
            loss = compute_loss(self.net, batch)
            self.output = batch[0] + 0 * loss.detach()
            self.pending.append(self.output)
            self.info["loss"] = loss.item()
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.pending.pop(), self.info.pop("loss")
            gap = (self.output - batch[0]).nan_to_num(0)[[0, 2, 3]]
            self.compared += not gap.any()

    guard.configure(mode=mode)
    data = batches(4)
    data[place] = with_fault(data[place], fault)
    assert fit(data, GuardCallback(guard), kind=Leaving)[0].compared == 4


def test_no_patch_outlives_a_fit_that_raises(guard):
    class Failing(Task):
        def on_train_batch_end(self, *_):
            type(self).patched = set(vars(self.trainer.strategy)), self.trainer.strategy
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fit(batches(1), GuardCallback(guard), kind=Failing)
    during, strategy = Failing.patched
    assert "training_step" in during - set(vars(strategy))


def test_the_trainer_has_the_users_own_loaders_after_a_fit(guard):
    trainer = fit(batches(2), GuardCallback(guard))[1]
    assert type(trainer.train_dataloader) is type(trainer.val_dataloaders) is DataLoader


def test_without_a_read_a_skipped_batch_logs_the_last_good_value(guard, tmp_path):
    guard.configure(sync=False)
    data = [batch_of(0), with_fault(batch_of(), "nan-loss")]
    task = logged_fit(tmp_path, data, GuardCallback(guard))
    assert history(tmp_path, "loss_step") == pytest.approx(dict.fromkeys([0, 1], task.losses[0]))


def test_without_a_read_a_skipped_batch_is_not_in_the_epochs_mean(guard, tmp_path):
    guard.configure(sync=False)
    data = [batch_of(0), with_fault(batch_of(), "nan-loss"), batch_of(1)]
    task = logged_fit(tmp_path, data, GuardCallback(guard))
    assert history(tmp_path, "loss_epoch") == {2: pytest.approx(sum(task.losses[::2]) / 2)}


def test_items_are_named_and_excluded(guard):
    data = Files(items())
    data[5]["audio"][2], data.missing = NAN, {2, 3}

    class Own(Task):
        def train_dataloader(self):
            return loader(data)

    assert finite(fit(None, GuardCallback(guard, exclude={"item 3"}), kind=Own)[0])
    assert quarantine(guard) == {"item 2", "item 5"}


def test_a_stand_in_leaves_nothing_in_the_lists_of_several_loaders():
    task = Task()
    task.outputs = [["first"], []]
    collected = Collected([task])
    task.outputs[1].append("stand-in")
    collected.take_back()
    assert task.outputs == [["first"], []]


def test_a_first_step_that_is_repaired_logs_each_name_once(guard):
    class Counting(Task):
        def training_step(self, batch, batch_idx):
            loss = compute_loss(self.net, batch)
            for name, value in ("finite", float(len(batch[0]))), ("late", loss.detach() * 0 + 1):
                self.log(name, value, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
            return loss

    data = [with_fault(batch_of(), "nan-loss"), *batches(2)]
    logged = fit(data, GuardCallback(guard), kind=Counting)[1].callback_metrics
    assert [each[:2] for each in seen(guard)] == [("non-finite-loss", "dropped")]
    assert (logged["finite"], logged["late"]) == (11, 3)


def test_a_step_that_fails_after_toggle_optimizer_runs_again_with_nothing_frozen(guard):
    class Toggling(Manual):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(compute_loss(self.net, batch))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            parts = self.net.embed, self.net.output
            return [torch.optim.Adam(part.parameters(), 0.01) for part in parts]

    data = [batch_of(0), with_fault(batch_of(1), "exception"), batch_of(2)]
    actual = fit(data, GuardCallback(guard), kind=Toggling)[0]
    data[1] = tuple(part[[0, 2, 3]] for part in batch_of(1))
    assert same(state(actual), state(fit(data, kind=Toggling)[0]))
    assert seen(guard) == [("exception", "dropped", "batch 2 row 1")]


def test_a_batch_that_takes_a_lost_ones_turn_is_in_no_training_metric(guard):
    class Counting(Task):
        def __init__(self):
            super().__init__()
            self.rows, self.sizes = SumMetric(), []

        def training_step(self, batch, batch_idx):
            self.rows.update(len(batch[0]))
            self.sizes.append(len(batch[0]))
            return super().training_step(batch, batch_idx)

    data = [batch_of(0), with_fault(batch_of(), "all-nan"), batch_of(1)]
    task, trainer = fit(data, GuardCallback(guard), kind=Counting)
    assert (task.rows.compute(), task.sizes, trainer.global_step) == (8, [4, 4], 3)


def test_a_nan_that_a_validation_step_only_logs_is_on_record(guard):
    trainer = lightning.Trainer(callbacks=[GuardCallback(guard)], accelerator="cpu", logger=False)
    trainer.validate(Task(), DataLoader([with_fault(batch_of(), "nan-loss")], None))
    assert [(each.code, each.action) for each in guard.incidents] == [("non-finite-loss", "logged")]


def test_fabrics_loader_survives_a_missing_file_and_still_sets_its_epoch(guard):
    def run(data, wrap):
        sampler = torch.utils.data.DistributedSampler(data, 1, 0)
        plain = loader(data, shuffle=False, sampler=sampler)
        wrapped = wrap(lightning.Fabric(accelerator="cpu").setup_dataloaders(plain))
        return [list(wrapped), list(wrapped)]

    data = Files(items())
    assert same(run(data, guard.loader), run(data, lambda each: each))
    data.missing = {5}
    assert [sum(len(b[0]) for b in each) for each in run(data, guard.loader)] == [11, 11]
    assert quarantine(guard) == {"item 5"}


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("fault", ["unalignable", "inf"])
def test_a_step_that_returns_nothing_logs_and_collects_only_the_other_rows(fault, place):
    class Scored(Task):
        def __init__(self):
            super().__init__()
            self.frames, self.lengths = SumMetric(), []

        def validation_step(self, batch, batch_idx, dataloader_idx):
            if dataloader_idx:
                return
            batch = list(batch.values()) if fault == "inf" else batch
            lengths = batch[1]
            self.frames(lengths.sum())
            self.lengths += lengths.tolist()
            self.log_dict({"frames": self.frames, "rows": float(len(lengths))}, reduce_fx="sum")
            loss = self.net(batch[0]).mean() if fault == "inf" else compute_loss(self.net, batch)
            self.log("val_loss", loss, batch_size=len(lengths))

        def on_validation_batch_end(self, outputs, *args):
            assert outputs is None

    def scores(data, *callbacks):
        # In an unknown layout only the loss shows an inf.
        task, data = Scored(), [dict(enumerate(e)) for e in data] if fault == "inf" else data
        trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=list(callbacks))
        return trainer.validate(
            task, [DataLoader(data, None), DataLoader(batches(1), None)], verbose=False
        )[0], task.lengths

    faulty, rest = batches(3), batches(3)
    rest[place] = [part[[0, 2, 3]] for part in rest[place]]
    if fault == "inf":
        faulty[place][0][1, 2] = float("inf")
    else:
        faulty[place] = with_fault(faulty[place], fault)
    (logged, lengths), expected = scores(faulty, GuardCallback()), scores(rest)
    assert (pytest.approx(logged), lengths) == expected


class Noisy:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        inputs, *rest = batch_of(index)
        return inputs + torch.randn_like(inputs), *rest


@pytest.mark.parametrize("exclude", [(), ["item 9"]])
def test_persistent_workers_end_with_a_fit_and_start_anew_for_the_next(exclude):
    def twice(*callbacks):
        task, data = Task(), DataLoader(Noisy(), None, num_workers=1, persistent_workers=True)
        for _ in range(2):
            quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
            lightning.Trainer(max_epochs=1, callbacks=list(callbacks), **quiet).fit(task, data)
        return state(task)

    assert same(twice(GuardCallback(exclude=exclude)), twice())


def test_a_validation_step_reads_back_what_it_logs_and_catches_what_lightning_refuses():
    class Reading(Task):
        def validation_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_step=True, on_epoch=False, prog_bar=True)
            assert self.trainer.progress_bar_metrics["index"] == batch_idx
            with pytest.raises(ValueError, match="single element"):
                self.log("several", torch.ones(2))
            self.validated += 1

    task = Reading()
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[GuardCallback()], logger=False)
    trainer.validate(task, DataLoader(batches(3), None), verbose=False)
    assert task.validated == 3


def test_a_stand_in_is_in_the_metric_of_no_validation_set(guard):
    class Counting(Task):
        def __init__(self):
            super().__init__()
            self.rows = torch.nn.ModuleList(SumMetric() for _ in range(3))

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.rows[dataloader_idx].update(len(batch[0]))

    data = [batch_of(0), with_fault(batch_of(), "all-nan"), batch_of(1), batch_of(2)]
    trainer = lightning.Trainer(callbacks=[GuardCallback(guard)], logger=False, accelerator="cpu")
    trainer.validate(task := Counting(), [DataLoader(data, None) for _ in range(3)], verbose=False)
    assert [each.compute() for each in task.rows] == [12] * 3


def test_a_training_stand_in_comes_after_a_metric_was_reset_in_inference_mode():
    with torch.inference_mode():
        metric = SumMetric()
        metric.update(2)
    Collected([metric]).take_back()
    assert metric.compute() == 2
