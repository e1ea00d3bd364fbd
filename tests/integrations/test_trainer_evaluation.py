"""A lost row adds to no loss and no metric of a `Trainer`, and moves no other's prediction."""

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

from trainguard import GuardError
from trainguard.integrations.huggingface import guard_trainer

from .trainers import (
    END,
    Classes,
    Clips,
    break_clip,
    classifying,
    smoothing,
    trainer_of,
    write_clips,
)


def rows_of(given):
    labels = given.label_ids if isinstance(given.label_ids, list) else [given.label_ids]
    return {"rows": sum(map(len, labels)), "tokens": sum((each > END).sum() for each in labels)}


@pytest.mark.parametrize("bad", [[1], [0, 1, 2], [3, 7], [6, 7]])
@pytest.mark.parametrize("fault", ["missing", "nan", "excluded"])
@pytest.mark.parametrize("kind", ["wav2vec2", "whisper"])
def test_each_good_row_keeps_its_place(make_guard, tmp_path, caplog, kind, fault, bad):
    data = Clips(kind, write_clips(tmp_path))
    trainer, good = trainer_of(kind, data, tmp_path), [n for n in range(8) if n not in bad]
    trainer.compute_metrics = rows_of
    clean, rest = trainer.predict(data), trainer.predict(Subset(data, good))
    for n in bad:
        break_clip(tmp_path, fault, n)
    exclude = [f"item {n} of the evaluation set" for n in bad] * (fault == "excluded")
    guard_trainer(trainer, make_guard(), exclude=exclude)
    result = trainer.predict(data)
    lost = result.predictions[bad]
    assert len(result.predictions) == 8 and (np.isnan(lost) | (lost == -100)).all()
    tokens = [[row[row > END].tolist() for row in each.label_ids[good]] for each in (result, clean)]
    assert tokens[0] == tokens[1]
    assert (result.label_ids[bad] == -100).all()
    for name in ("test_rows", "test_tokens"):
        assert result.metrics[name] == rest.metrics[name]
    assert 0 < result.metrics["test_loss"] < np.inf and f"scored {len(good)} of 8" in caplog.text


@pytest.mark.parametrize("options", [{}, {"eval_do_concat_batches": False}])
def test_the_loss_is_that_of_the_good_rows(guard, tmp_path, options):
    data = Clips("wav2vec2", write_clips(tmp_path))
    trainer = trainer_of("wav2vec2", data, tmp_path, per_device_eval_batch_size=1, **options)
    trainer.compute_metrics = rows_of
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
    expected = trainer.evaluate(Subset(data, range(2, 8)))
    break_clip(tmp_path, "missing", 0), break_clip(tmp_path, "nan", 1)
    guard_trainer(trainer, guard)
    actual = trainer.evaluate(data)
    assert (actual["eval_loss"], actual["eval_rows"]) == (expected["eval_loss"], 6)
    assert (trainer.predict(data).predictions[0] == -100).all()


@pytest.mark.parametrize("fault", ["missing", "nan"])
@pytest.mark.parametrize("bad", [[], [0], [2, 3], [7], [3, 6, 7]])
def test_a_metric_for_each_batch_gets_no_empty_one(guard, tmp_path, fault, bad):
    def by_batch(given, compute_result):
        calls.append((given.label_ids.tolist(), compute_result))
        return {"calls": len(calls)} if compute_result else None

    data, calls = Clips("wav2vec2", write_clips(tmp_path)), []
    options = {"per_device_eval_batch_size": 1, "batch_eval_metrics": True}
    trainer = trainer_of("wav2vec2", data, tmp_path, **options)
    trainer.compute_metrics = by_batch
    trainer.evaluate(Subset(data, [n for n in range(8) if n not in bad]))
    expected, calls[:] = calls[:], []
    for n in bad:
        break_clip(tmp_path, fault, n)
    guard_trainer(trainer, guard)
    assert trainer.evaluate(data)["eval_calls"] == 8 - len(bad) and calls == expected


def test_an_evaluation_that_raises_is_not_said_to_have_scored(make_guard, tmp_path, caplog):
    trainer = trainer_of("wav2vec2", Clips("wav2vec2", write_clips(tmp_path)), tmp_path)
    trainer.compute_metrics = rows_of
    trainer.preprocess_logits_for_metrics = lambda logits, labels: 1 / 0
    break_clip(tmp_path, "missing", 0)
    with make_guard() as guard, pytest.raises(ZeroDivisionError):
        guard_trainer(trainer, guard)
        trainer.evaluate()
    assert "load-error" in caplog.text and "scored" not in caplog.text


def test_with_no_row_left_it_stops_with_that_reason(guard, tmp_path):
    trainer = trainer_of("wav2vec2", Clips("wav2vec2", tmp_path), tmp_path)
    guard_trainer(trainer, guard)
    with pytest.raises(GuardError, match="scored none of its 8 utterances"):
        trainer.evaluate()


def test_a_row_that_a_rerun_drops_leaves_the_count_of_labels(guard, tmp_path):
    def losses_of(data, guard=None):
        sizes = {f"per_device_{kind}_batch_size": 8 for kind in ("train", "eval")}
        trainer = smoothing(data, tmp_path, label_smoothing_factor=0.0, **sizes)

        def summed(output, labels, num_items_in_batch):
            scores = output.logits.transpose(1, 2)
            return cross_entropy(scores, labels, reduction="sum") / num_items_in_batch

        trainer.compute_loss_func = summed
        if guard is not None:
            guard_trainer(trainer, guard)
        return trainer.evaluate()["eval_loss"], trainer.train().training_loss

    data = Clips("whisper", write_clips(tmp_path), {7: [3, 4, 8] * 3})
    for n in range(7):
        data.labels[n] = [3, 4, 5 + n % 3]
    assert losses_of(data, guard) == pytest.approx(losses_of(Subset(data, range(7))), rel=1e-5)
    assert [each.action for each in guard.incidents] == ["dropped"] * 2


@pytest.mark.parametrize("bad", [[6], [7], [6, 7]])
def test_a_fault_in_a_streams_last_batch_costs_no_other_row(guard, tmp_path, bad):
    trainer = classifying(data := Classes(bad), tmp_path)
    guard_trainer(trainer, guard)
    result = trainer.predict(data)
    assert result.label_ids.tolist() == [-100 if n in bad else n for n in range(8)]
    assert result.metrics["test_classes"] == [n for n in range(8) if n not in bad]


def test_the_labels_of_a_stand_in_are_not_counted(guard, tmp_path):
    def first_log(data, guard=None):
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
        trainer = smoothing(data, tmp_path, train_sampling_strategy="sequential", **options)
        if guard is not None:
            guard_trainer(trainer, guard)
        trainer.train()
        return trainer.state.log_history[0]

    labels = {0: [3], 1: [4], 2: [3, 4, 5, 6, 7, 3, 4]}
    data = Clips("whisper", write_clips(tmp_path), labels, count=4)
    break_clip(tmp_path, "missing", 3)
    guarded, plain = first_log(data, guard), first_log(Subset(data, range(3)))
    assert guarded["loss"] == pytest.approx(plain["loss"])
    assert guarded["grad_norm"] == pytest.approx(plain["grad_norm"] * 3 / 4)


def test_a_row_is_dropped_from_labels_that_are_as_wide_as_the_batch_is_long(guard, tmp_path):
    square = torch.arange(16).view(4, 4)
    batch = {"input_values": torch.randn(4, 50), "labels": square, "decoder_input_ids": square + 1}
    bad = {**batch, "input_values": batch["input_values"].index_fill(0, torch.tensor(2), torch.nan)}
    *_, rest = guard.loader([batch, batch, bad])
    assert rest["decoder_input_ids"].equal(square[[0, 1, 3]] + 1)


def test_a_transcript_too_long_for_whisper_is_dropped_with_label_smoothing(guard, tmp_path):
    data = Clips("whisper", write_clips(tmp_path), break_clip(tmp_path, "long"))
    guard_trainer(trainer := smoothing(data, tmp_path, predict_with_generate=True), guard)
    assert trainer.evaluate()["eval_loss"] > 0
    assert [each.code for each in guard.incidents] == ["too-long"]
