"""A NaN that a collate function spreads, or a random draw brings, is no fault of its row."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from trainguard import quarantined

from ..helpers import FEATURES, NAN, quarantine, seen, train
from .test_items import collate, items, loader, normalised

SPREADS = {
    "normalises": lambda inputs: (inputs - inputs.mean()) / inputs.std(),
    "mixes": lambda inputs: inputs + 0.2 * inputs.roll(1, 0),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("value", [NAN, float("inf")])
@pytest.mark.parametrize("kind", SPREADS)
def test_rows_to_which_the_collate_function_spreads_a_nan_are_not_blamed(
    guard, make_guard, tmp_path, kind, value, workers
):
    def spreading(batch):
        inputs, *rest = collate(batch)
        return SPREADS[kind](inputs), *rest

    data = items(lengths=range(14, 26))
    data[5]["audio"][2, 1] = value
    guard.configure(run_dir=tmp_path)
    train(loader(data, spreading, num_workers=workers), guard)
    assert [each.ids for each in guard.incidents] == [("item 5",)]
    assert quarantine(guard) == {"item 5"}
    assert guard.summary().lost == 1
    guard.close()
    second = make_guard()
    train(second.loader(loader(data, spreading), exclude=quarantined(tmp_path)), second)
    assert second.incidents == [] and second.summary().excluded == 1


def test_an_item_is_excluded_for_a_nan_that_is_not_in_its_largest_array(make_guard, tmp_path):
    def spreading(batch):
        inputs, *rest = collate(batch)
        return SPREADS["normalises"](inputs), *rest

    data = items(lengths=range(14, 26), samples=lambda _: torch.randn(999))
    for value, lost, excluded in [(NAN, 1, 0), (NAN, 0, 1), (1.0, 0, 0)]:
        data[5]["audio"][2, 1] = value
        guard, exclude = make_guard(run_dir=tmp_path), quarantined(tmp_path)
        train(guard.loader(loader(data, spreading), exclude=exclude), guard)
        assert (guard.summary().lost, guard.summary().excluded) == (lost, excluded)
        guard.close()


@pytest.mark.parametrize("is_subset", [False, True])
def test_a_dataset_that_fails_at_some_draws_loses_and_blames_nothing(guard, is_subset):
    class Noisy(list):
        def __getitem__(self, index):
            if random.random() < 0.15:
                raise FileNotFoundError("noise.wav")
            return super().__getitem__(index)

    data = Noisy(items(200))
    train(loader(Subset(data, range(200)) if is_subset else data), guard)
    assert {each[1:] for each in seen(guard)} == {("repaired",)} and not quarantine(guard)


def test_a_silent_item_that_is_mixed_into_another_row_is_blamed_for_it(guard):
    def at_equal_power(batch):
        inputs, *rest = collate(batch)
        scaled = inputs / inputs.std((1, 2), keepdim=True)
        return inputs + scaled.roll(1, 0), *rest

    data = items(lengths=range(14, 26))
    data[5]["audio"].zero_()
    train(loader(data, at_equal_power), guard)
    assert seen(guard) == [("non-finite-input", "dropped", "item 5")]
    assert quarantine(guard) == {"item 5"}


@pytest.mark.parametrize("crops_in", ["collate", "dataset"])
def test_no_good_row_is_blamed_when_another_crop_misses_the_nan(guard, crops_in):
    data = items(4, lengths=(40,))
    data[1]["audio"][2, 1] = NAN

    def cropping(batch):
        start = 0 if batch[1:] else 10
        return normalised(*collate(batch, change=lambda audio: audio[start : start + 24]))

    class Drawing(list):
        asked = itertools.count()

        def __getitem__(self, index):
            item, start = super().__getitem__(index), 0 if next(self.asked) < 4 else 10
            return {**item, "audio": item["audio"][start:]}

    train(loader(data if crops_in == "collate" else Drawing(data), cropping), guard)
    blamed = {"item 1"} if crops_in == "collate" else set()
    assert [set(each.ids) for each in guard.incidents] == [blamed] and quarantine(guard) == blamed


def test_no_item_is_said_to_have_spread_a_nan_that_several_have_drawn(guard):
    class Drawing(list):
        asked = itertools.count()

        def __getitem__(self, index):
            # Two rows of the batch draw it, and then one item when its array is looked at.
            item, is_bad = super().__getitem__(index), next(self.asked) in (0, 2, 9)
            return {**item, "audio": item["audio"] * (NAN if is_bad else 1)}

    train(loader(Drawing(items(4, lengths=range(14, 18))), shuffle=False), guard)
    (incident,) = guard.incidents
    assert "which is the cause is not known" in incident.message and not quarantine(guard)


def test_rows_that_an_infinite_peak_has_zeroed_are_collated_again(guard):
    def by_peak(batch):
        inputs, *rest = collate(batch)
        return inputs / inputs.abs().max(), *rest

    data = items(lengths=range(14, 26))
    data[5]["audio"][2, 1] = float("inf")
    train(loader(data, by_peak), guard)
    assert seen(guard) == [("non-finite-input", "dropped", "item 5")]
    assert guard.summary().lost == 1 and quarantine(guard) == {"item 5"}


def longest_first(batch):
    return normalised(*collate(sorted(batch, key=lambda item: -len(item["audio"]))))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_is_collated_again_is_that_of_the_other_items(guard, workers):
    data = items(4, lengths=(14, 20, 16, 18))
    data[1]["audio"][2, 1] = NAN
    (batch,) = guard.loader(loader(data, longest_first, num_workers=workers, shuffle=False))
    expected = longest_first([data[0], *data[2:]])
    assert len(batch) == len(expected) and all(map(torch.equal, batch, expected))


def test_a_second_fault_in_a_batch_that_is_collated_again_is_named(guard):
    data = items(4, lengths=(14, 20, 16, 18))
    data[1]["audio"][2, 1], data[2]["audio"] = NAN, data[2]["audio"][:0]
    train(loader(data, longest_first, shuffle=False), guard)
    assert seen(guard) == [
        ("non-finite-input", "dropped", "item 1"),
        ("bad-length", "dropped", "item 2"),
    ]
    assert (guard.summary().seen, guard.summary().lost) == (4, 2)


def test_skip_mode_collates_nothing_again(guard):
    data = items(4)
    data[1]["audio"][2, 1] = NAN
    guard.configure(mode="skip")
    assert len(list(guard.loader(loader(data + items(4), longest_first, shuffle=False)))) == 1
    assert seen(guard) == [("non-finite-input", "skipped", "item 1")]


def test_a_draw_that_fails_to_load_is_no_proof_that_a_nan_is_the_items_own(guard):
    class Drawing(list):
        asked = itertools.count()

        def __getitem__(self, index):
            # The batch draws one bad impulse response, and every other reload a missing one.
            item, number = super().__getitem__(index), next(self.asked)
            if number >= 4 and number % 2 == 0:
                raise FileNotFoundError("room.wav")
            return {**item, "audio": item["audio"] * (NAN if number == 1 else 1)}

    train(loader(Drawing(items(4, lengths=range(14, 18))), shuffle=False), guard)
    assert guard.summary().lost == 1 and not quarantine(guard)


@pytest.mark.parametrize("is_drawn", [False, True])
def test_an_inf_in_an_unknown_layout_is_quarantined_only_if_it_is_the_items_own(guard, is_drawn):
    class Mixtures(list):
        asked = itertools.count()

        def __getitem__(self, index):
            clean = super().__getitem__(index)["audio"]
            is_bad = next(self.asked) == 1 if is_drawn else index == 1
            return {"mixture": clean + (float("inf") if is_bad else 0.1), "source": clean}

    model = guard.model(torch.nn.Linear(FEATURES, FEATURES))
    loss = guard.loss(lambda batch: (model(batch["mixture"]) - batch["source"]).square().mean())
    for batch in guard.loader(DataLoader(Mixtures(items(4, lengths=(20,))), 4)):
        loss(batch).backward()
    assert seen(guard) == [("non-finite-input", "dropped", "item 1")]
    assert quarantine(guard) == (set() if is_drawn else {"item 1"})
    assert ("a random draw" in guard.incidents[0].message) == is_drawn


@pytest.mark.parametrize("workers", [0, 1])
def test_an_item_that_ends_in_nan_is_not_taken_for_a_padded_one(make_guard, tmp_path, workers):
    def unknown(batch):
        return dict(zip(["sound", "sound_lens"], collate(batch)))

    data = items(8, lengths=range(14, 22))
    data[1]["audio"][-3:] = NAN
    for counts in [(1, 0), (0, 1)]:
        guard = make_guard(run_dir=tmp_path)
        plain = loader(data, unknown, shuffle=False, num_workers=workers)
        given = list(guard.loader(plain, exclude=quarantined(tmp_path)))
        assert [len(each["sound"]) for each in given] == [3, 4]
        assert (guard.summary().lost, guard.summary().excluded) == counts
        guard.close()
        assert set(quarantined(tmp_path)) == {"item 1"}
