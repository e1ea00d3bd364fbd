"""Sound batches that only look like a known layout, or like faulty ones."""

import copy
import random

import pytest
import torch

from ..helpers import NAN, batches, same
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


@pytest.mark.parametrize("make", [speaker_and_language, channels_first, unvoiced_pitch])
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
