"""`guard_brain` with a real `Brain`, `PaddedBatch` and `InputNormalization`."""

import functools
import json

import pytest
import torch

from trainguard import GuardError, quarantined

from ..helpers import NAN, finite, quarantine, same, seed, seen, state

sb = pytest.importorskip("speechbrain")
from speechbrain.dataio.batch import PaddedBatch, PaddedData  # noqa: E402
from speechbrain.processing.features import InputNormalization  # noqa: E402
from speechbrain.utils.train_logger import FileTrainLogger  # noqa: E402

from trainguard.integrations.speechbrain import guard_brain  # noqa: E402

# A first sample of this size makes the features NaN, which no check of the batch can see.
MARK = 7.0


class Asr(sb.Brain):
    def compute_forward(self, batch, stage):
        audio, lengths = batch.to(self.device).sig
        assert lengths.max() == 1 and len(batch) == len(batch.id) == len(audio)
        features = audio.unfold(1, 8, 8).masked_fill((audio[:, :1] == MARK)[..., None], NAN)
        return self.modules.model(self.modules.normalize(features, lengths)).log_softmax(
            -1
        ), lengths

    def compute_objectives(self, predictions, batch, stage):
        (scores, lengths), (tokens, counts) = predictions, batch.tokens
        loss = sb.nnet.losses.ctc_loss(scores, tokens, lengths, counts, 0)
        self.losses += [loss.item()] if stage == sb.Stage.TRAIN else []
        return loss

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.means.append(stage_loss)
        if stage == sb.Stage.TRAIN:
            self.hparams.train_logger.log_stats({"epoch": epoch}, train_stats={"loss": stage_loss})


class OwnStep(Asr):
    def fit_batch(self, batch):
        loss = self.compute_objectives(
            self.compute_forward(batch, sb.Stage.TRAIN), batch, sb.Stage.TRAIN
        )
        self.check_loss_isfinite(loss)
        loss.backward()
        self.optimizers_step()
        return loss.detach()


class OwnArguments(Asr):
    """As the recipes for separation and MetricGAN, it gives its methods other arguments."""

    def compute_forward(self, batch, targets, stage, noise=None):
        return super().compute_forward(batch, stage)

    def compute_objectives(self, predictions, batch, name, *, stage):
        return super().compute_objectives(predictions, batch, stage)

    def evaluate_batch(self, batch, stage):
        predictions = self.compute_forward(batch, batch.tokens, stage, noise=0)
        return self.compute_objectives(predictions, batch, "ctc", stage=stage)

    def fit_batch(self, batch):
        loss = OwnArguments.evaluate_batch(self, batch, sb.Stage.TRAIN)
        loss.backward()
        self.optimizers_step()
        return loss.detach()


def dataset(**faults):
    def load(number):
        fault = faults.get(f"u{number}")
        if fault == "missing":
            raise FileNotFoundError(f"u{number}.wav")
        audio = torch.randn(400 - 16 * number, generator=torch.Generator().manual_seed(number))
        audio[0] = {"nan": NAN, "features": MARK}.get(fault, audio[0])
        return audio, torch.tensor([1, 2] * 40 if fault == "long" else [1, 2, 3][: 2 + number % 2])

    rows = {f"u{number}": {"number": number} for number in range(8)}
    item = {"func": load, "takes": ["number"], "provides": ["sig", "tokens"]}
    return sb.dataio.dataset.DynamicItemDataset(rows, [item], ["id", "sig", "tokens"])


def brain_of(folder, kind=Asr, checkpoints=False, **options):
    seed(0)
    layers = torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 4)
    modules = {"normalize": InputNormalization(), "model": torch.nn.Sequential(*layers)}
    settings = {"train_logger": FileTrainLogger(folder / "log.txt")}
    saver = (
        sb.utils.checkpoints.Checkpointer(folder / "save", dict(modules)) if checkpoints else None
    )
    optimizer = functools.partial(torch.optim.Adam, lr=0.01)
    brain = kind(
        modules, optimizer, settings, {"device": "cpu", "noprogressbar": True, **options}, saver
    )
    brain.losses, brain.means = [], []
    return brain


def fit(brain, data, valid=None, size=2, epochs=2, **options):
    options = {"batch_size": size, **options}
    brain.fit(
        range(1, epochs + 1),
        data,
        valid,
        train_loader_kwargs=options,
        valid_loader_kwargs={"batch_size": 3},
    )
    return brain


def everything(brain):
    normalize = brain.modules.normalize
    return [*state(brain.modules), normalize.count, normalize.glob_mean, normalize.glob_std]


@pytest.mark.parametrize("kind", [Asr, OwnStep, OwnArguments])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "num_workers": 1}])
def test_a_clean_run_is_bit_identical_and_silent(guard, tmp_path, kind, options, caplog):
    plain = fit(
        brain_of(tmp_path, kind, grad_accumulation_factor=2), dataset(), dataset(), **options
    )
    guarded = brain_of(tmp_path, kind, grad_accumulation_factor=2)
    guard_brain(guarded, guard, mode="strict", run_dir=tmp_path / "run")
    fit(guarded, dataset(), dataset(), **options)
    assert same(everything(guarded), everything(plain)) and guarded.means == plain.means
    assert guarded.evaluate(dataset()) == plain.evaluate(dataset())
    assert guard.incidents == [] and (guard.summary().steps, guard.summary().seen) == (8, 40)
    assert [r for r in caplog.records if r.name == "trainguard" and r.levelname != "INFO"] == []


@pytest.mark.parametrize("kind", [Asr, OwnStep])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("fault", "code"),
    [("missing", "load-error"), ("nan", "non-finite-input"), ("long", "unalignable")],
)
def test_a_fault_loses_its_utterance_alone(guard, tmp_path, kind, size, fault, code):
    brain = brain_of(tmp_path, kind)
    guard_brain(brain, guard, run_dir=tmp_path / "run")
    fit(brain, dataset(u2=fault), dataset(u2=fault), size, epochs=1)
    assert finite(brain.modules) and brain.modules.normalize.glob_std.isfinite().all()
    assert [(row[0], row[2]) for row in seen(guard)] == [(code, "u2")] * 2
    assert guard.incidents[0].details["position"] == {"epoch": 1, "step": 2 // size + 1}
    assert quarantined(tmp_path / "run") == {"u2"}
    assert "train trainguard/lost: 1" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("kind", [Asr, OwnStep])
def test_nan_features_leave_no_trace_in_the_statistics_or_the_mean_loss(guard, tmp_path, kind):
    faults = dict.fromkeys(("u0", "u2", "u3", "u7"), "features")
    plain, guarded = brain_of(tmp_path, kind), brain_of(tmp_path, kind)
    with pytest.raises(ValueError, match="patience"):
        fit(plain, dataset(**faults), size=1)
    assert plain.modules.normalize.glob_mean.isnan().all()
    guard_brain(guarded, guard)
    fit(guarded, dataset(**faults), size=1, epochs=1)
    assert [row[:2] for row in seen(guard)] == [("non-finite-loss", "skipped")] * 4
    expected = fit(
        brain_of(tmp_path, kind),
        dataset().filtered_sorted(key_test={"id": lambda i: i not in faults}),
        size=1,
        epochs=1,
    )
    assert same(everything(guarded)[1:], everything(expected)[1:]) and finite(guarded.modules)
    good = [each for each in guarded.losses if each == each]
    assert guarded.means == [pytest.approx(sum(good) / 4)]


def test_a_repair_is_the_batch_without_that_row(guard):
    good, bad = dataset(), dataset(u0="nan")
    (fixed,) = guard.loader([PaddedBatch([bad[n] for n in range(3)])])
    assert same(vars(fixed), vars(PaddedBatch([good[1], good[2]])))


def test_strict_mode_raises_before_the_step(guard, tmp_path):
    brain = brain_of(tmp_path)
    guard_brain(brain, guard, mode="strict")
    before = state(brain.modules)
    with pytest.raises(GuardError, match="epoch 1, step 1: the loss is nan"):
        fit(brain, dataset(u0="features"))
    assert same(state(brain.modules), before)


@pytest.mark.parametrize("loops", [{}, {"looped_nominal_epoch": 4}])
def test_exclude_with_a_loader_that_the_user_made(guard, tmp_path, loops):
    brain = brain_of(tmp_path)
    guard_brain(brain, guard, mode="strict", exclude={"u1"})
    fit(brain, sb.dataio.dataloader.make_dataloader(dataset(u1="missing"), batch_size=2, **loops))
    assert guard.summary().seen == 14


def test_a_checkpoint_in_mid_epoch_resumes_at_its_batch(make_guard, tmp_path):
    class Stopped(Asr):
        def on_fit_batch_start(self, batch, should_step):
            if "u6" in batch.id:
                raise KeyboardInterrupt

    options = {"checkpoints": True, "ckpt_interval_steps": 1}
    first, second = brain_of(tmp_path, Stopped, **options), brain_of(tmp_path, **options)
    guard_brain(first, make_guard())
    with pytest.raises(KeyboardInterrupt):
        fit(first, dataset(u3="missing"), size=1)
    guard = guard_brain(second, make_guard())
    fit(second, dataset(u7="missing"), size=1, epochs=1)
    assert (guard.summary().seen, guard.summary().lost) == (8, 2)
    assert guard.incidents[0].details["position"]["step"] == 8


def test_the_epochs_loss_is_that_of_its_good_batches_after_a_resume(make_guard, tmp_path):
    class Stopped(Asr):
        def on_fit_batch_start(self, batch, should_step):
            if "u5" in batch.id:
                raise KeyboardInterrupt

    options, data = {"checkpoints": True, "ckpt_interval_steps": 1}, dataset(u1="nan", u6="missing")
    first, second = brain_of(tmp_path, Stopped, **options), brain_of(tmp_path, **options)
    guard_brain(first, make_guard())
    with pytest.raises(KeyboardInterrupt):
        fit(first, data, size=1)
    guard_brain(second, make_guard())
    losses = first.losses + fit(second, data, size=1, epochs=1).losses
    assert len(losses) == 6 and second.means == [pytest.approx(sum(losses) / 6)]


def test_an_epoch_that_is_lost_whole_reports_no_validation_loss_as_its_own(guard, tmp_path):
    class Spoilt(Asr):
        def compute_objectives(self, predictions, batch, stage):
            is_lost = stage == sb.Stage.TRAIN and len(self.means) == 2
            return super().compute_objectives(predictions, batch, stage) * (NAN if is_lost else 1)

    guard_brain(brain := brain_of(tmp_path, Spoilt), guard)
    trained, scored, lost, _ = fit(brain, dataset(), dataset(), size=8).means
    assert lost == pytest.approx(trained) != scored


def test_a_row_that_only_adds_zero_to_the_loss_is_said_to_be_scored(guard, tmp_path, caplog):
    brain = brain_of(tmp_path)
    guard_brain(brain, guard)
    fit(brain, dataset(), dataset(u2="long", u4="nan"), epochs=1)
    assert "scored 7 of 8 utterances: 1 lost, 1 with a loss of zero." in caplog.text


def test_the_best_checkpoint_takes_no_counter_back_and_any_run_resumes_any(guard, tmp_path):
    options = {"checkpoints": True, "ckpt_interval_steps": 3}
    fit(brain_of(tmp_path, **options), dataset(), epochs=1)
    brain = brain_of(tmp_path, **options)
    guard_brain(brain, guard)
    steps = fit(brain, dataset()) and guard.summary().steps
    (saved,) = tmp_path.glob("save/*/trainguard.ckpt")
    assert json.loads(saved.read_text())["steps"] < steps
    brain.evaluate(dataset())
    assert guard.summary().steps == steps
    assert fit(brain_of(tmp_path, **options), dataset(), epochs=1).losses


def test_nan_features_are_named_in_their_own_row(guard, tmp_path):
    brain = brain_of(tmp_path)
    guard_brain(brain, guard)
    fit(brain, dataset(u5="features"), size=4, epochs=1)
    assert seen(guard) == [("non-finite-loss", "dropped", "u5")]
    frames = sum(50 - 2 * number for number in range(8) if number != 5)
    assert finite(brain.modules) and brain.modules.normalize.count == frames
    assert guard.summary().lost == 1


def test_a_metric_of_the_brain_counts_no_row_twice(guard, tmp_path):
    class Scoring(Asr):
        def on_stage_start(self, stage, epoch=None):
            self.errors = sb.utils.metric_stats.ErrorRateStats()

        def compute_objectives(self, predictions, batch, stage):
            self.errors.append(batch.id, [["a"]] * len(batch), [["b"]] * len(batch))
            return super().compute_objectives(predictions, batch, stage)

        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.means.append(list(self.errors.ids))

    brain = brain_of(tmp_path, Scoring)
    # The statistics of a batch would spread the NaN to all its rows.
    brain.modules.normalize = InputNormalization(norm_type="sentence")
    guard_brain(brain, guard)
    fit(brain, dataset(u3="features"), dataset(u4="features"), size=4, epochs=1)
    every = [f"u{number}" for number in range(8)]
    assert brain.means == [[each for each in every if each != "u3"], every]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stage", range(3))
def test_an_error_in_a_pipeline_that_yields_costs_no_other_item(guard, stage, workers):
    def pipeline(number):
        for at in range(3):
            if (number, at) == (5, stage):
                raise KeyError("é")
            yield torch.full((2,), 10 * number + at)

    rows = {f"u{number}": {"number": number} for number in range(12)}
    item = {"func": pipeline, "takes": ["number"], "provides": list("abc")}
    data = sb.dataio.dataset.DynamicItemDataset(rows, [item], ["id", *"abc"])
    loader = sb.dataio.dataloader.make_dataloader(data, batch_size=4, num_workers=workers)
    values = [value for batch in guard.loader(loader) for value in batch.c.data[:, 0].tolist()]
    assert values == [10 * number + 2 for number in range(12) if number != 5]
    assert seen(guard) == [("load-error", "dropped", "u5")] and "é" in guard.incidents[0].message


@pytest.mark.parametrize("fault", ["nan", "features"])
def test_a_lost_batch_and_its_stand_in_are_in_no_training_metric(guard, tmp_path, fault):
    class Scoring(Asr):
        def compute_objectives(self, predictions, batch, stage):
            self.metric.append(batch.id, predictions[1])
            return super().compute_objectives(predictions, batch, stage)

    brain = brain_of(tmp_path, Scoring)
    brain.metric = sb.utils.metric_stats.MetricStats(torch.clone)
    guard_brain(brain, guard)
    fit(brain, dataset(u5=fault), size=1, epochs=1)
    assert brain.metric.ids == [f"u{number}" for number in range(8) if number != 5]


@pytest.mark.parametrize("key", ["clean_sig", "target"])
def test_a_nan_in_the_clean_speech_is_quarantined_too(guard, key):
    seed(0)
    rows = {f"u{n}": {"sig": torch.randn(99 + n), key: torch.randn(99 + n)} for n in range(8)}
    rows["u5"][key][9] = NAN
    data = sb.dataio.dataset.DynamicItemDataset(rows, output_keys=["id", "sig", key])
    list(guard.loader(sb.dataio.dataloader.make_dataloader(data, batch_size=4)))
    assert quarantine(guard) == {"u5"} and "random" not in guard.incidents[0].message


class WithCopies(OwnStep):
    """As with `concat_original=True`, a faster copy of each row follows the batch."""

    def compute_forward(self, batch, stage):
        audio, lengths = (each.repeat(2, *[1] * (each.dim() - 1)) for each in batch.sig)
        lengths[len(batch) :] *= 0.5
        batch.tokens = PaddedData(*(torch.cat([each, each]) for each in batch.tokens))
        return self.modules.model(audio.unfold(1, 8, 8)).log_softmax(-1), lengths


def test_a_field_that_the_recipe_enlarges_on_its_batch_is_no_fault(guard, tmp_path):
    plain, guarded = fit(brain_of(tmp_path, WithCopies), dataset()), brain_of(tmp_path, WithCopies)
    guard_brain(guarded, guard)
    fit(guarded, dataset())
    assert guard.incidents == [] and same(state(guarded.modules), state(plain.modules))


@pytest.mark.parametrize(("tokens", "named"), [(80, {"u2"}), (30, set())])
def test_an_utterance_is_unalignable_only_if_all_its_copies_are(guard, tmp_path, tokens, named):
    data = [dataset()[number] for number in range(8)]
    data[2]["tokens"] = torch.tensor([1, 2] * (tokens // 2))
    brain = brain_of(tmp_path, WithCopies)
    guard_brain(brain, guard)
    fit(brain, torch.utils.data.DataLoader(data, 4, collate_fn=PaddedBatch), epochs=1)
    (incident,) = guard.incidents
    assert incident.code == "unalignable" and set(incident.ids) == quarantine(guard) == named
