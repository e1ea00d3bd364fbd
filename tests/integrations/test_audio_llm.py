"""A batch of an audio language model has a row for each clip, and a text may have none or two."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

from ..helpers import NAN, quarantine, seed, seen

transformers = pytest.importorskip("transformers")

from trainguard.integrations.huggingface import guard_trainer  # noqa: E402

AUDIO, FRAMES = 31, 20
CLIPS = [{6: 0}, {6: 2}, {4: 0, 6: 2}, {4: 0, 7: 2}]


def examples(count, clips, bad=None):
    seed(1)
    rows = [
        {"id": f"u{n}", "clips": torch.randn(clips.get(n, 1), 8, FRAMES), "text": [2 + n, 3 + n]}
        for n in range(count)
    ]
    if bad is not None:
        rows[bad]["clips"][0, 1, 2] = NAN
    return rows


def collate(rows):
    """As the model's processor does, it gives no features if no row has a clip."""
    prompts = [[1, *[*[AUDIO] * (FRAMES // 4), 30] * len(row["clips"])] for row in rows]
    ids = pad_sequence([torch.tensor(p + row["text"]) for p, row in zip(prompts, rows)], True)
    clips = torch.cat([row["clips"] for row in rows])
    audio = {"input_features": clips, "feature_attention_mask": torch.ones_like(clips[:, 0]).long()}
    return {
        **(audio if len(clips) else {}),
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill((ids < 2) | (ids >= 30), -100),
    }


def trainer_of(folder):
    seed(0)
    encoder = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2}
    decoder = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Qwen2AudioConfig(
        audio_config={**encoder, "num_mel_bins": 8, "max_source_positions": FRAMES // 2},
        text_config={**decoder, "num_key_value_heads": 2, "vocab_size": 32, "use_cache": False},
        audio_token_index=AUDIO,
    )
    arguments = transformers.TrainingArguments(
        folder, per_device_eval_batch_size=4, remove_unused_columns=False, use_cpu=True
    )
    model = transformers.Qwen2AudioForConditionalGeneration(config)
    return transformers.Trainer(model, arguments, collate)


@pytest.mark.parametrize("clips", CLIPS)
def test_a_bad_clip_costs_its_own_example(guard, clips):
    data = examples(8, clips, bad=5)
    _, batch = guard.loader(DataLoader(data, 4, collate_fn=collate))
    expected = collate([data[4], *data[6:]])
    assert all(torch.equal(batch[key], expected[key]) for key in expected)
    assert seen(guard) == [("non-finite-input", "dropped", "u5")] and quarantine(guard) == {"u5"}


def test_a_stream_loses_the_batch_sooner_than_pair_a_clip_with_another_text(guard):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(examples(8, {4: 0, 7: 2}, bad=5))

    assert len(list(guard.loader(DataLoader(Stream(), 4, collate_fn=collate)))) == 1
    assert [each[:2] for each in seen(guard)] == [("non-finite-input", "skipped")]


@pytest.mark.parametrize("clips", CLIPS)
def test_a_lost_last_batch_ends_no_evaluation(guard, tmp_path, clips):
    trainer, data = trainer_of(tmp_path), examples(9, clips, bad=8)
    expected = trainer.evaluate(data[:8])["eval_loss"]
    guard_trainer(trainer, guard)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected)
    assert seen(guard) == [("non-finite-input", "skipped", "u8")]


@pytest.mark.parametrize("bad", [4, 5, 7])
def test_a_row_that_raises_is_found_beside_rows_of_text_alone(guard, tmp_path, bad):
    trainer, data = trainer_of(tmp_path), examples(8, {4: 0, 6: 0})
    data[bad]["text"].insert(0, 99)
    guard_trainer(trainer, guard)
    trainer.evaluate(data)
    assert [each[1:] for each in seen(guard)] == [("dropped", f"u{bad}")]
