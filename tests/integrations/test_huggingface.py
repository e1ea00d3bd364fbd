import pytest
import torch

from trainguard import GuardError, quarantined

from ..helpers import NAN, finite, same, seed, seen, state

transformers = pytest.importorskip("transformers")
from trainguard.integrations.huggingface import guard_trainer  # noqa: E402


def utterances(**faults):
    generator = torch.Generator().manual_seed(0)
    data = [
        {
            "input_values": torch.randn(400 - 10 * i, generator=generator),
            "labels": [1, 2, 3 + i % 4],
            "id": f"u{i}",
        }
        for i in range(8)
    ]
    for name, change in faults.items():
        data[int(name[1:])].update(change)
    return data


def collate(items):
    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(r) for r in rows], True, value)

    values = [item["input_values"] for item in items]
    return transformers.BatchFeature(
        {
            "input_values": padded(values, 0.0),
            "attention_mask": padded([torch.ones(len(v), dtype=torch.long) for v in values], 0),
            "labels": padded([item["labels"] for item in items], -100),
            "id": [item["id"] for item in items],
        }
    )


def trainer_for(data, folder, **options):
    seed(0)
    config = transformers.Wav2Vec2Config(
        vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(4, 4), conv_stride=(4, 4), conv_kernel=(4, 4), num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, mask_time_length=2,
    )  # fmt: skip
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, num_train_epochs=1, use_cpu=True, report_to=[],
        save_strategy="no", disable_tqdm=True, remove_unused_columns=False, **options,
    )  # fmt: skip
    model = transformers.Wav2Vec2ForCTC(config)
    return transformers.Trainer(model, arguments, collate, data, data)


@pytest.mark.parametrize(
    "options", [{}, {"optim": "adamw_torch", "gradient_accumulation_steps": 2}]
)
def test_a_clean_run_is_bit_identical(tmp_path, options):
    plain = trainer_for(utterances(), tmp_path, **options)
    plain.train()
    guarded = trainer_for(utterances(), tmp_path, **options)
    guard = guard_trainer(guarded, mode="strict", run_dir=tmp_path / "run")
    guarded.train()
    assert same(state(guarded.model), state(plain.model)) and guard.summary().steps == 4
    assert guard.incidents == []


FAULTS = {"u2": {"labels": [1, 2] * 20}, "u5": {"input_values": torch.full((300,), NAN)}}


def test_faults_are_dropped_and_named(tmp_path):
    plain, guarded = (trainer_for(utterances(**FAULTS), tmp_path) for _ in range(2))
    guard = guard_trainer(guarded, run_dir=tmp_path / "run")
    plain.train(), guarded.train()
    assert finite(guarded.model) and not finite(plain.model)
    assert sorted(seen(guard)) == [
        ("non-finite-input", "dropped", "u5"),
        ("unalignable", "dropped", "u2"),
    ]
    assert quarantined(tmp_path / "run") == {"u2", "u5"}
    predicted = guarded.predict(utterances(**FAULTS))
    assert len(predicted.predictions) == len(predicted.label_ids) == 8


def test_strict_mode(tmp_path, make_guard):
    trainer = trainer_for(utterances(u2=FAULTS["u2"]), tmp_path)
    guard_trainer(trainer, make_guard("strict"))
    with pytest.raises(GuardError, match="u2 has 23 output frames"):
        trainer.train()


def test_a_training_step_that_calls_the_model_itself_is_guarded(tmp_path):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, items=None):
            loss = model.train()(**inputs).loss
            self.accelerator.backward(loss)
            return loss.detach()

    trainer = trainer_for(utterances(u2=FAULTS["u2"]), tmp_path)
    trainer.__class__ = Own
    guard = guard_trainer(trainer)
    trainer.train()
    assert finite(trainer.model) and seen(guard) == [("unalignable", "dropped", "u2")]
    assert (guard.summary().steps, guard.summary().seen, guard.summary().lost) == (4, 8, 1)


def test_what_a_stopped_trainer_had_read_ahead_is_not_taken_from_the_next(tmp_path, guard):
    fresh, stopped = guard.state_dict(), trainer_for(utterances(), tmp_path, max_steps=1)
    guard_trainer(stopped, guard)
    stopped.train()
    guard.load_state_dict(fresh)
    trainer = trainer_for(utterances(), tmp_path)
    guard_trainer(trainer, guard)
    trainer.train()
    assert (guard.summary().steps, guard.summary().seen) == (4, 8)
