"""Sound batches that only look like a known layout, or like faulty ones."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ..helpers import NAN, batch_of, batches, same, with_fault
from ..loops import named


def speaker_and_language(draw):
    ids = torch.tensor([[draw.randrange(3) for _ in range(4)] for _ in "ab"])
    return torch.randn(4, 20, 8), torch.tensor([20, 18, 16, 14]), *ids


def channels_first(draw):
    frames = draw.choice([20, 24, 32, 40, 60])
    return (
        torch.randn(2, 16, frames),
        torch.full((2,), frames // 2),
        torch.ones(2, 2).long(),
        torch.full((2,), 2),
    )


def unvoiced_pitch(draw):
    return {"mel": torch.randn(2, 20, 80), "f0": torch.tensor([[NAN, 1.0] * 10] * 2)}


def formants(draw):
    return {"mel": torch.randn(2, 20, 32), "formants": torch.tensor([[[NAN, 1.0] * 4] * 20] * 2)}


def mask_that_is_true_for_padding(draw):
    mask = torch.arange(20) >= torch.tensor([20, draw.randrange(9, 20), 8])[:, None]
    features = torch.randn(3, 20, 8).masked_fill(mask[..., None], 0)
    return {"input_features": features, "attention_mask": mask, "labels": torch.ones(3, 2).long()}


def speaker_for_lengths(draw):
    inputs, _, targets, counts = batch_of()
    return inputs, torch.tensor([draw.randrange(8) for _ in counts]), targets, counts


def language_for_counts(draw):
    inputs, lengths, targets, _ = batch_of()
    targets[1:, 3:] = 0
    return inputs, lengths, targets, torch.tensor([draw.randrange(5), 0, 9, draw.choice([1, 2, 5])])


def counts_with_an_end_token(draw):
    inputs, lengths, targets, _ = batch_of()
    targets[1:, 3:] = 0
    return inputs, lengths, targets, torch.tensor([6, 4, 4, 4])


def microphones(draw):
    _, _, targets, counts = batch_of()
    return torch.randn(4, 900, draw.randrange(2, 5)), torch.full((4,), 900), targets, counts


@pytest.mark.parametrize(
    "make",
    [
        speaker_and_language,
        channels_first,
        unvoiced_pitch,
        formants,
        mask_that_is_true_for_padding,
        speaker_for_lengths,
        language_for_counts,
        counts_with_an_end_token,
        microphones,
    ],
)
def test_all_of_them_pass(make_guard, make):
    draw = random.Random(0)
    data, guard = [make(draw) for _ in range(60)], make_guard("strict")
    assert list(map(id, guard.loader(data))) == list(map(id, data)) and guard.incidents == []


def test_a_guarded_list_can_be_shuffled_and_copied(guard):
    data, plain = guard.loader(batches()), batches()
    for each in (data, plain):
        random.Random(0).shuffle(each)
    assert same(list(data), plain) and same(copy.deepcopy(data), plain)


def test_a_field_that_is_as_long_as_the_batch_by_chance_is_left_alone(guard):
    languages = {"languages": ["de", "en", "fr"], "weights": torch.tensor([0.2, 0.5, 0.3])}
    data = [named("a", (24, 20)), named("b", nan=1)]
    repaired = list(guard.loader([each | languages for each in data]))[-1]
    assert len(repaired["inputs"]) == 2 and same({k: repaired[k] for k in languages}, languages)


def test_a_new_guard_takes_over_a_loader_that_an_earlier_one_has_wrapped(make_guard):
    earlier, guard = make_guard("strict"), make_guard()
    list(guard.loader(earlier.loader([batch_of(), with_fault(batch_of(), "nan-input")])))
    assert (guard.summary().seen, guard.summary().lost, earlier.summary().seen) == (8, 1, 0)


def test_speakers_ratings_and_a_flag_are_no_lengths_and_tokens(guard):
    draws = torch.Generator().manual_seed(0)
    data = [
        (
            torch.randn(8, 200, 6),
            torch.randint(1, 11, (8,), generator=draws),
            torch.randint(1, 6, (8, 3), generator=draws),
            torch.arange(8) % 2,
        )
        for _ in range(6)
    ]
    assert same(list(guard.loader(data)), data) and not guard.incidents


def test_a_complex_spectrum_is_screened_for_nan(guard):
    spectra = torch.randn(3, 20, 9, dtype=torch.complex64)
    spectra[1, 4] = NAN
    (rest,) = guard.loader([{"keys": ["a", "b", "c"], "spectra": spectra.conj()}])
    assert rest["keys"] == ["a", "c"] and guard.incidents[0].ids == ("b",)


def test_a_list_of_arrays_is_screened_for_nan(guard):
    clips = [np.linspace(0, 1, 40 + number)[::-1] for number in range(4)]
    clips[2][5] = NAN
    items = [{"id": f"u{number}", "audio": clip} for number, clip in enumerate(clips)]
    loader = DataLoader(items, 4, collate_fn=lambda batch: [[each["audio"] for each in batch]])
    ((rest,),) = guard.loader(loader)
    assert list(map(len, rest)) == [40, 41, 43] and guard.incidents[0].ids == ("u2",)
