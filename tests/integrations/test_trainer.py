"""`guard_trainer` with datasets and collators that know nothing of it."""

import json
import logging
import math

import pytest
import torch

from trainguard import GuardError, quarantined
from trainguard.incidents import scores

from ..helpers import finite, quarantine, same, seen, state

transformers = pytest.importorskip("transformers")
from trainguard.integrations.huggingface import guard_trainer  # noqa: E402

from .trainers import END, Clips, Collator, break_clip, trainer_of, write_clips  # noqa: E402

KINDS = "wav2vec2", "whisper"
GROUPED = {"train_sampling_strategy": "group_by_length"}


@pytest.fixture
def clips(tmp_path):
    return write_clips(tmp_path / "clips")


def losses(trainer, key="loss"):
    return [
        each.get(key)
        for each in trainer.state.log_history
        if "learning_rate" in each or key in each
    ]


def with_fp16(trainer):
    """Accelerate gives a CPU no GradScaler, so it gets the one that `fp16=True` makes on a GPU."""
    trainer.accelerator.scaler, trainer.accelerator.native_amp = (
        torch.amp.GradScaler("cpu", 64.0),
        False,
    )
    return trainer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 3, "dataloader_num_workers": 1, **GROUPED}]
)
def test_a_clean_run_is_bit_identical_and_silent(
    guard, tmp_path, clips, kind, options, caplog, capsys
):
    options = {**options, "eval_strategy": "steps", "eval_steps": 2, "num_train_epochs": 2}
    plain = trainer_of(kind, Clips(kind, clips), tmp_path, **options)
    plain.train()
    guarded = trainer_of(kind, Clips(kind, clips), tmp_path, **options)
    guard_trainer(guarded, guard, mode="strict", run_dir=tmp_path / "run")
    guarded.train()
    assert same(state(guarded.model), state(plain.model)) and guard.incidents == []
    for key in ("loss", "eval_loss"):
        assert losses(guarded, key) == losses(plain, key)
    assert [r for r in caplog.records if r.name == "trainguard" and r.levelno > logging.INFO] == []
    assert "trainguard: 8 steps" in capsys.readouterr().err + caplog.text


def test_labels_of_a_head_that_is_wider_than_the_config_says_are_sound(guard, tmp_path, clips):
    def loss(model, inputs, **_):
        scores = model(inputs["input_values"]).logits.mean(1)
        return torch.nn.functional.cross_entropy(scores, inputs["labels"][:, 0])

    trainer = trainer_of("wav2vec2", Clips("wav2vec2", clips, {5: [90, 3]}), tmp_path)
    trainer.model.lm_head = torch.nn.Linear(trainer.model.lm_head.in_features, 91)
    trainer.compute_loss = loss
    guard_trainer(trainer, guard)
    trainer.train()
    assert guard.incidents == [] and guard.summary().seen == 8


@pytest.mark.parametrize("change", ["forward", "positions", "hook", "inputs"])
def test_labels_that_a_changed_whisper_takes_are_sound(guard, tmp_path, clips, change):
    trainer = trainer_of("whisper", Clips("whisper", clips, break_clip(clips, "long")), tmp_path)
    model = trainer.model

    class Cropping(type(model)):
        def forward(self, input_features, labels=None):
            return super().forward(input_features, labels=labels[:, :4].contiguous())

    def cropped(inputs):
        return {**inputs, "labels": inputs["labels"][:, :4].contiguous()}

    if change == "hook":
        model.register_forward_pre_hook(lambda _, a, k: (a, cropped(k)), with_kwargs=True)
    elif change == "inputs":
        trainer._prepare_inputs = cropped
    elif change == "forward":
        model.__class__, trainer.model_accepts_loss_kwargs = Cropping, False
    else:
        table = model.model.decoder.embed_positions
        model.model.decoder.embed_positions = type(table)(512, table.embedding_dim)
        model.max_target_positions = 512
    guard_trainer(trainer, guard)
    trainer.train()
    assert guard.incidents == [] and guard.summary().seen == 8


def test_smoothed_labels_of_a_wider_head_are_sound(guard, tmp_path, clips):
    data = Clips("whisper", clips, {5: [90, 3]})
    trainer = trainer_of("whisper", data, tmp_path, label_smoothing_factor=0.1)
    model, collate = trainer.model, trainer.data_collator
    model.model.decoder.embed_tokens = torch.nn.Embedding(91, model.config.d_model)
    model.proj_out = torch.nn.Linear(model.config.d_model, 91)

    def with_decoder_inputs(items):
        batch = collate(items)
        return {**batch, "decoder_input_ids": batch["labels"].roll(1, 1).clamp(min=0)}

    trainer.data_collator = with_decoder_inputs
    guard_trainer(trainer, guard)
    trainer.train()
    assert (guard.summary().seen, guard.summary().lost) == (8, 0)


FAULTS = [
    *((kind, fault, "load-error") for kind in KINDS for fault in ("missing", "truncated")),
    *((kind, "label", "bad-token") for kind in KINDS),
    *((kind, "nan", "non-finite-input") for kind in KINDS),
    ("whisper", "negative", "bad-token"),
    ("whisper", "long", "too-long"),
    ("wav2vec2", "long", "unalignable"),
    ("wav2vec2", "short", "too-short"),
]


@pytest.mark.parametrize(("size", "workers"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize(("kind", "fault", "code"), FAULTS)
def test_a_fault_loses_its_item_alone(guard, tmp_path, clips, kind, fault, code, size, workers):
    data = Clips(kind, clips, break_clip(clips, fault))
    options = {"per_device_train_batch_size": size, "dataloader_num_workers": workers}
    trainer = trainer_of(kind, data, tmp_path, **options)
    guard_trainer(trainer, guard, run_dir=tmp_path / "run")
    trainer.train()
    assert finite(trainer.model) and trainer.state.global_step == 8 // size
    assert [(each.code, each.ids) for each in guard.incidents] == [(code, ("item 5",))]
    assert quarantined(tmp_path / "run") == {"item 5"} and guard.summary().lost == 1
    logged = losses(trainer)
    assert all(0 < each < math.inf for each in logged if each is not None)
    # The step of the incident is the one that has no loss to log.
    step = guard.incidents[0].details["position"]["step"]
    assert [at for at, each in enumerate(logged, 1) if each is None] == [step] * (size == 1)


@pytest.mark.parametrize(
    ("kind", "fault"), [("wav2vec2", "label"), ("whisper", "long"), ("whisper", "missing")]
)
def test_unguarded_those_end_the_run_and_strict_mode_names_them(
    guard, tmp_path, clips, kind, fault
):
    data = Clips(kind, clips, break_clip(clips, fault))
    with pytest.raises((ValueError, RuntimeError)):
        trainer_of(kind, data, tmp_path).train()
    trainer = trainer_of(kind, data, tmp_path)
    guard_trainer(trainer, guard, mode="strict")
    with pytest.raises(GuardError, match="item 5"):
        trainer.train()


@pytest.mark.parametrize("table", [False, True])
def test_an_id_column_that_the_trainer_removes_still_names_and_excludes(
    make_guard, tmp_path, clips, table
):
    data = Clips("wav2vec2", clips, break_clip(clips, "label"), ids=True)
    data = pytest.importorskip("datasets").Dataset.from_list(list(data)) if table else data
    first, second = (trainer_of("wav2vec2", data, tmp_path) for _ in range(2))
    guard = guard_trainer(first, make_guard(), run_dir=tmp_path / "run")
    first.train(), first.evaluate()
    assert seen(guard) == [("bad-token", "dropped", "u5")] * 2
    guard = guard_trainer(second, make_guard("strict"), exclude=quarantined(tmp_path / "run"))
    second.train()
    assert guard.summary().seen == 7


@pytest.mark.parametrize(
    ("options", "words"),
    [({"cuts_start": False}, "start token"), ({"padding": END}, "a real token")],
)
def test_whispers_slips_are_logged_once(guard, tmp_path, clips, options, words):
    data, collator = Clips("whisper", clips), Collator("whisper", **options)
    trainer = trainer_of("whisper", data, tmp_path, collator=collator, num_train_epochs=2)
    guard_trainer(trainer, guard, mode="strict")
    trainer.train()
    (incident,) = guard.incidents
    assert (incident.code, incident.action) == ("bad-token", "logged")
    assert words in incident.message and "In the collator" in incident.message


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["missing", "label", "nan", "long"])
@pytest.mark.parametrize("size", [1, 3])
def test_evaluation_names_its_bad_rows_and_keeps_every_row(
    guard, tmp_path, clips, kind, fault, size
):
    options = {"per_device_eval_batch_size": size}
    expected = trainer_of(kind, Clips(kind, clips), tmp_path, **options).predict(Clips(kind, clips))
    data = Clips(kind, clips, break_clip(clips, fault))
    trainer = trainer_of(kind, data, tmp_path, **options)
    guard_trainer(trainer, guard)
    actual = trainer.predict(data)
    assert len(actual.predictions) == len(actual.label_ids) == 8
    assert quarantine(guard) == {"item 5 of the evaluation set"}
    for row in (0, 1, 2, 3, 4, 6, 7):
        assert actual.label_ids[row, :2].tolist() == expected.label_ids[row, :2].tolist()


def test_prediction_without_labels_is_silent(guard, tmp_path, clips, caplog):
    trainer = trainer_of("wav2vec2", None, tmp_path, collator=transformers.default_data_collator)
    guard_trainer(trainer, guard)
    assert (
        len(trainer.predict([{"input_values": torch.randn(900)} for _ in range(4)]).predictions)
        == 4
    )
    assert "trainguard" not in caplog.text


@pytest.mark.parametrize("restores", [False, True])
def test_resuming_keeps_the_weights_the_counters_and_the_guard(
    make_guard, tmp_path, clips, restores
):
    data = Clips("whisper", clips, {n: [9] for n in (1, 6)})
    options = {"save_strategy": "steps", "save_steps": 5, "num_train_epochs": 2}
    whole = trainer_of("whisper", data, tmp_path, **options)
    first = guard_trainer(whole, make_guard())
    whole.train()
    resumed = trainer_of(
        "whisper", data, tmp_path, restore_callback_states_from_checkpoint=restores, **options
    )
    second = guard_trainer(resumed, make_guard())
    resumed.train(tmp_path / "checkpoint-5")
    assert same(state(resumed.model), state(whole.model)) and second.incidents
    assert second.summary() == first.summary() and first.summary().lost == 4


def test_it_resumes_a_run_that_had_no_guard(guard, tmp_path, clips):
    plain, guarded = (
        trainer_of(
            "wav2vec2", Clips("wav2vec2", clips), tmp_path, save_strategy="steps", save_steps=2
        )
        for _ in range(2)
    )
    plain.train()
    guard_trainer(guarded, guard)
    guarded.train(tmp_path / "checkpoint-2")
    saved = json.loads((tmp_path / "checkpoint-4" / "trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["TrainguardCounters"]["guard"]["steps"] == 2


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_with_a_grad_scaler_a_lost_batch_takes_no_step(guard, tmp_path, clips, optim):
    options = {
        "per_device_train_batch_size": 1,
        "optim": optim,
        "train_sampling_strategy": "sequential",
    }
    data = Clips("wav2vec2", clips, break_clip(clips, "label"))
    trainer = with_fp16(trainer_of("wav2vec2", data, tmp_path, max_grad_norm=0, **options))
    guard_trainer(trainer, guard)
    trainer.train()
    assert {int(each["step"]) for each in trainer.optimizer.state.values()} == {7}
    assert trainer.accelerator.scaler.get_scale() == 64 and len(guard.incidents) == 1


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("place", [0, 5, 7])
def test_the_logged_loss_is_the_mean_of_the_good_batches(guard, tmp_path, clips, sync, place):
    options = {
        "per_device_train_batch_size": 1,
        "logging_steps": 8,
        "train_sampling_strategy": "sequential",
    }
    trainer, good = trainer_of("wav2vec2", Clips("wav2vec2", clips), tmp_path, **options), []

    def spoil(module, args, output):
        if trainer.state.global_step == place:
            output["loss"] = output["loss"] * math.nan
        else:
            good.append(output["loss"].item())

    trainer.model.register_forward_hook(spoil)
    guard_trainer(trainer, guard, sync=sync)
    trainer.train()
    assert losses(trainer) == [pytest.approx(sum(good) / 7)]


def test_the_metrics_reach_tensorboard(guard, tmp_path, clips):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    data = Clips("wav2vec2", clips, break_clip(clips, "missing"))
    trainer = trainer_of("wav2vec2", data, tmp_path, report_to=["tensorboard"])
    guard_trainer(trainer, guard)
    trainer.train()
    board = events.EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    assert [(each.step, each.value) for each in board.Scalars("train/trainguard/lost")][-1] == (
        4,
        1,
    )


def test_batches_that_were_copied_as_for_a_device_keep_their_names(guard, tmp_path, clips):
    data = Clips("wav2vec2", clips, break_clip(clips, "long"))
    trainer = trainer_of("wav2vec2", data, tmp_path, gradient_accumulation_steps=2)
    trainer._prepare_inputs = lambda inputs: {key: value.clone() for key, value in inputs.items()}
    guard_trainer(trainer, guard)
    trainer.train()
    assert quarantine(guard) == {"item 5"} and guard.summary().seen == 8


def test_an_iterable_dataset(guard, tmp_path, clips):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(Clips("whisper", clips, break_clip(clips, "long"), ids=True))

    trainer = trainer_of("whisper", Stream(), tmp_path, max_steps=4)
    guard_trainer(trainer, guard)
    trainer.train()
    assert seen(guard) == [("too-long", "dropped", "u5")]


def test_one_guard_goes_by_the_model_that_trains(guard, tmp_path, clips):
    labels = {n: [3, 4] * 7 for n in range(8)}
    whisper, ctc = (trainer_of(kind, Clips(kind, clips, labels), tmp_path) for kind in KINDS[::-1])
    guard_trainer(whisper, guard), guard_trainer(ctc, guard)
    assert "epoch" in ctc.train().metrics and guard.incidents == []


@pytest.mark.parametrize("n", [0, 7])
def test_grouping_by_length_survives_a_missing_file(guard, tmp_path, clips, n):
    data = Clips("wav2vec2", clips, break_clip(clips, "missing", n))
    trainer = trainer_of("wav2vec2", data, tmp_path, **GROUPED)
    guard_trainer(trainer, guard)
    trainer.train(), trainer.evaluate()
    assert quarantine(guard) == {f"item {n}", f"item {n} of the evaluation set"}


def test_scores_have_the_items_names(guard, tmp_path, clips):
    trainer = trainer_of("wav2vec2", Clips("wav2vec2", clips, ids=True), tmp_path)
    guard_trainer(trainer, guard, run_dir=tmp_path)
    trainer.train()
    keys = [key for chunk, _ in scores.read(tmp_path / "scores-rank0.bin") for key in chunk.keys]
    assert sorted(keys) == sorted(scores.key_of(f"u{n}") for n in range(8))


def test_a_stream_that_is_resumed_counts_and_reports_no_batch_again(make_guard, tmp_path, clips):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(Clips("whisper", clips, {0: [9], 1: [9], 3: [9]}, ids=True))

    runs = []
    for resume in None, tmp_path / "checkpoint-3":
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 3}
        trainer = trainer_of("whisper", Stream(), tmp_path, **options)
        guard = guard_trainer(trainer, make_guard())
        trainer.train(resume)
        runs.append((guard.summary(), state(trainer.model)))
    assert guard.incidents == [] and runs[0][0] == runs[1][0] and same(runs[0][1], runs[1][1])


def test_an_unalignable_row_stays_excluded_after_a_resume(make_guard, tmp_path, clips):
    data = Clips("wav2vec2", clips, break_clip(clips, "long"))
    for resume in None, tmp_path / "checkpoint-4":
        trainer = trainer_of("wav2vec2", data, tmp_path, num_train_epochs=2, save_strategy="epoch")
        bad = quarantined(tmp_path / "run", missing_ok=True)
        guard = guard_trainer(trainer, make_guard(run_dir=tmp_path / "run"), exclude=bad)
        trainer.train(resume)
        guard.close()
    assert guard.incidents == [] and guard.summary().excluded == 1
