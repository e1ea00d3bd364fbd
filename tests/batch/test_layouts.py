import dataclasses
import random
from collections import UserDict, namedtuple
from types import MappingProxyType

import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import (
    AudioSamples,
    AudioTaggingDataset,
    CutMix,
    ExtraPadding,
    PerturbSpeed,
    SpecAugment,
)
from torch import nn

from trainguard import GuardError, Layout, Limits

from ..helpers import NAN, batch_of, random_states, same, seed, seen, state, train, with_fault
from ..loops import lhotse_batch
from ..speech import dataset_of, loader_of, make_cut, make_cuts

BAD = with_fault(batch_of(), "nan-input")
KEPT = [0, 2, 3]


@pytest.mark.parametrize("kind", [tuple, list, lambda b: namedtuple("Batch", "a b c d")(*b)])
def test_a_tuple_keeps_its_type(guard, kind):
    (fixed,) = guard.loader([kind(BAD)])
    assert type(fixed).__name__ == type(kind(BAD)).__name__
    assert same(list(fixed), [part[KEPT] for part in BAD])


def test_flat_targets(guard):
    inputs, lengths, _, counts = BAD
    (fixed,) = guard.loader([(inputs, lengths, torch.arange(1, 15), counts)])
    assert fixed[2].tolist() == [1, 2, 3, 4, 5, 9, 10, 11, 12, 13, 14]


def with_places(places, bad=None):
    lengths = torch.tensor([12, 30, 9, 17, 21])
    batch = {"x": torch.randn(5, 30, 6), "n": lengths, "places": places(lengths)}
    if bad is not None:
        batch["x"][bad, 2] = NAN
    return batch


@pytest.mark.parametrize("bad", range(5))
@pytest.mark.parametrize(
    "places",
    [
        lambda n: torch.arange(len(n)),
        lambda n: n.argsort(descending=True),
        lambda n: n.argsort().argsort(),
    ],
)
def test_a_sort_order_is_that_of_the_rows_that_are_left(make_guard, places, bad):
    guard = make_guard(layout=Layout(inputs="x", lengths="n"))
    _, fixed = guard.loader([with_places(places), with_places(places, bad)])
    assert len(fixed["n"]) == 4 and same(fixed["places"], places(fixed["n"]))


def test_places_of_rows_that_nothing_explains_cost_the_batch(make_guard):
    guard = make_guard(layout=Layout(inputs="x", lengths="n"))
    data = [with_places(lambda n: torch.arange(5).roll(2), bad) for bad in (None, 1)]
    assert len(list(guard.loader(data))) == 1
    assert seen(guard) == [("non-finite-input", "skipped", "batch 2 row 1")]


def test_unknown_keys_are_kept_and_filtered(guard):
    batch = lhotse_batch([20, 6, 15])
    batch["supervisions"]["word"] = [["a"], ["b"], ["c", "d"]]
    batch.update(speaker=torch.tensor([7, 8, 9]), epoch=3, name="abc", table=torch.eye(2))
    (fixed,) = guard.loader([batch])
    assert fixed["supervisions"]["word"] == [["a"], ["c", "d"]]
    assert fixed["supervisions"]["sequence_idx"].tolist() == [0, 1]
    assert fixed["supervisions"]["num_frames"].dtype == torch.int32
    assert (fixed["speaker"].tolist(), fixed["epoch"], fixed["name"]) == ([7, 9], 3, "abc")
    assert fixed["table"] is batch["table"]


def test_extra_width_is_not_trimmed(guard):
    assert next(iter(guard.loader([lhotse_batch([20, 6], width=40)])))["inputs"].shape[1] == 40


@pytest.mark.parametrize("return_cuts", [True, False])
def test_lhotse_audio(guard, tmp_path, return_cuts):
    cuts = [*make_cuts(tmp_path, 2), make_cut(tmp_path, "two", 1.0, extra=[(0.5, 0.25)])]
    dataset = dataset_of(input_strategy=AudioSamples(), return_cuts=return_cuts)
    (batch,) = guard.loader(loader_of(cuts, dataset=dataset))
    assert batch["supervisions"]["num_samples"].tolist() == [8000, 3600, 3200, 2000]
    assert same(batch["inputs"][3, :2000], batch["inputs"][0, 4000:6000])
    assert ("cut" in batch["supervisions"]) == dataset.return_cuts == return_cuts
    assert seen(guard) == [("supervision-mismatch", "repaired", "two")]


@pytest.mark.parametrize("kind", [dict, UserDict, MappingProxyType])
@pytest.mark.parametrize("masked", [True, False])
def test_hugging_face_has_its_labels_trimmed_and_never_its_inputs(guard, kind, masked):
    values, labels = torch.randn(3, 50), torch.tensor([[1, 2, 3], [1, -100, -100], [2, 3, -100]])
    values[0, 5] = NAN
    mask = {"attention_mask": (torch.arange(50) < torch.tensor([[50], [30], [20]])).int()}
    batch = kind({"input_values": values, "labels": labels, **(mask if masked else {})})
    (fixed,) = guard.loader([batch])
    assert type(fixed) is kind and len(batch["labels"]) == 3
    rest = {key: value[1:] for key, value in batch.items()}
    assert same(dict(fixed), {**rest, "labels": labels[1:, :2]})


def test_left_padding_is_padding(guard):
    values = torch.randn(2, 50)
    values[1, :20] = NAN
    mask = torch.arange(50) >= torch.tensor([[0], [20]])
    list(
        guard.loader(
            [{"input_values": values, "attention_mask": mask, "labels": torch.ones(2, 2).long()}]
        )
    )
    assert seen(guard) == [("non-finite-input", "repaired", "batch 1 row 1")]


@dataclasses.dataclass(frozen=True)
class Custom:
    audio: dict
    frames: list
    text: list
    names: tuple


CUSTOM = Layout(
    inputs=("audio", "mel"), lengths="frames", targets="text", ids="names", time_axis=-1
)


def test_a_declared_layout(make_guard):
    guard = make_guard(layout=CUSTOM)
    inputs = with_fault(batch_of(), "nan-input", 0)[0].transpose(1, 2)
    (fixed,) = guard.loader(
        [Custom({"mel": inputs}, [24, 20, 16, 12], list("wxyz"), tuple("abcd"))]
    )
    assert same(fixed.audio["mel"], inputs[1:, :, :20])
    assert (fixed.frames, fixed.text, fixed.names) == ([20, 16, 12], list("xyz"), tuple("bcd"))
    assert seen(guard) == [("non-finite-input", "dropped", "a")]


def test_a_time_major_layout(make_guard):
    guard = make_guard(layout=Layout(inputs="x", lengths="n", time_axis=0))
    (fixed,) = guard.loader([{"x": BAD[0].transpose(0, 1), "n": BAD[1]}])
    assert same(fixed, {"x": BAD[0][KEPT].transpose(0, 1), "n": BAD[1][KEPT]})


def test_a_layout_that_does_not_fit_says_so(make_guard):
    with pytest.raises(GuardError, match=r"points at audio/mel.*It has \['feats'\]"):
        list(make_guard(layout=CUSTOM).loader([{"feats": torch.ones(2, 3)}]))


def test_an_unknown_batch_is_checked_only_for_nan(guard, caplog):
    masked = {"x": torch.tensor([0.0, -float("inf")])}
    assert list(guard.loader([masked, {"x": torch.tensor([1.0, NAN])}, None])) == [masked, None]
    assert seen(guard) == [("non-finite-input", "skipped")]
    assert caplog.text.count("does not know the layout") == 1


def tensors_in(batch):
    if isinstance(batch, torch.Tensor):
        return [batch] if batch.is_floating_point() else []
    values = batch.values() if isinstance(batch, dict) else batch
    return [t for v in values if isinstance(v, (dict, torch.Tensor)) for t in tensors_in(v)]


def whisper():
    return [
        {"input_features": torch.randn(2, 80, 3000), "labels": torch.ones(2, n).long()}
        for n in (3, 5)
    ]


def varying_audio():
    return [
        (torch.randn(2, n), torch.tensor([n, 9]), *batch_of(lengths=(9, 9))[2:]) for n in (90, 70)
    ]


def text_to_speech():
    return [
        (
            torch.ones(2, 5).long(),
            torch.tensor([5, 0]),
            torch.randn(2, 80, n),
            torch.tensor([n, 99]),
        )
        for n in (40, 30)
    ]


def time_last():
    return [(x.transpose(1, 2), *rest) for x, *rest in (batch_of(), batch_of(lengths=(30, 9)))]


def time_major():
    return [(x.transpose(0, 1), *rest) for x, *rest in (batch_of(), batch_of(lengths=(30, 9)))]


def transformed(folder, name):
    cuts = make_cuts(folder, 8)
    if name == "padded to 30 s":
        return loader_of([cut.pad(30) for cut in cuts[:2]])
    if name == "AudioTaggingDataset":
        cuts[0] = make_cut(folder, "two", 0.5, extra=[(0.1, 0.05)])
        for supervision in (each for cut in cuts for each in cut.supervisions):
            supervision.audio_event = "1;2"
        return loader_of(
            cuts, dataset=AudioTaggingDataset(input_strategy=dataset_of().input_strategy)
        )
    if name == "SpecAugment":
        return loader_of(
            cuts, dataset=dataset_of(input_transforms=[SpecAugment(2, features_mask_size=2)])
        )
    noise = CutSet.from_cuts([make_cut(folder, "noise", 2.0).drop_supervisions()])
    transform = {
        "ExtraPadding": ExtraPadding(extra_seconds=0.2),
        "CutMix": CutMix(noise, p=1.0),
        "PerturbSpeed": PerturbSpeed([0.9, 1.1], p=1.0, randgen=random.Random(0)),
    }[name]
    return loader_of(cuts, dataset=dataset_of(cut_transforms=[transform]))


@pytest.mark.parametrize(
    "setup",
    [
        *("ExtraPadding", "padded to 30 s", "CutMix", "PerturbSpeed", "SpecAugment"),
        *("AudioTaggingDataset", whisper, varying_audio, text_to_speech, time_last, time_major),
    ],
)
def test_not_faults(make_guard, tmp_path, setup):
    def run(guard):
        seed(0)
        data = setup() if callable(setup) else transformed(tmp_path, setup)

        def loss(model, batch):
            return model(tensors_in(batch)[0].reshape(-1, 1)).square().mean()

        return state(*train(data, guard, nn.Linear(1, 1), loss=loss)), random_states()

    expected = run(None)
    for mode in ("repair", "strict"):
        guard = make_guard(mode)
        assert same(run(guard), expected)
        assert {row[:2] for row in seen(guard)} <= {("span-mismatch", "logged")}


def four(shape, lengths, counts=None):
    counts = counts or [4] * shape[0]
    targets = torch.ones(len(counts), 4).long()
    return torch.randn(shape), torch.tensor(lengths), targets, torch.tensor(counts)


def audio_llm(chunks):
    text = dict.fromkeys(("input_ids", "attention_mask", "labels"), torch.ones(2, 40).long())
    return {"input_features": torch.randn(chunks, 16, 40), **text}


def channels_first(width, lengths):
    batch = lhotse_batch(lengths, width=20, features=width)
    assert batch["inputs"].shape[1:] == (20, width)
    return batch


UNCERTAIN = {
    "Whisper's width": [four((3, 80, 300), [90, 50, 7])],
    "a short batch first": [four((2, 80, 300), [60, 50]), four((2, 80, 300), [290, 50])],
    "as long as the features": [four((2, 80, 300), [80, 50]), four((2, 80, 200), [190, 50])],
    "lengths in samples": [four((2, 50, 8), [8000, 7000])],
    "a fourth member that is no length": [four((3, 24, 6), [24, 20, 9], [1017, 3, 56])],
    "more chunks than texts": [four((2, 24, 6), [24, 9]), four((3, 24, 6), [24, 9, 9], [4, 4])],
    "an audio language model": [audio_llm(2), audio_llm(3)],
    "lhotse, channels first": [channels_first(50, [50, 12]), channels_first(60, [60, 45])],
}


@pytest.mark.parametrize("name", UNCERTAIN)
def test_an_uncertain_layout_gets_one_warning_and_loses_nothing(make_guard, caplog, name):
    guard, data = make_guard("strict"), UNCERTAIN[name] * 2
    passed = list(guard.loader(data))
    assert len(passed) == len(data) and all(a is b for a, b in zip(passed, data))
    assert guard.incidents == [] and caplog.text.count("does not know the layout") == 1


def test_limits_are_not_applied_to_a_guessed_time_axis(make_guard):
    batch = {"input_features": torch.randn(2, 300, 16), "labels": torch.ones(2, 3).long()}
    assert list(make_guard(limits=Limits(min_frames=100)).loader([batch])) == [batch]


def with_companions(lengths=(24, 20, 16, 12), nan=0):
    inputs, frames, targets, counts = batch_of(0, lengths)
    inputs[nan, 2] = NAN
    padding = torch.arange(max(lengths)) >= frames[:, None]
    return {
        **{"x": inputs, "n": frames, "y": targets, "m": counts},
        "mask": padding,
        "square": padding[:, None] | padding[:, :, None],
        "extra": {"alignment": padding.long()},
        "shifted": torch.nn.functional.pad(targets, (1, 0)),
        "speaker": torch.ones(len(lengths), 24),
    }


COMPANIONS = Layout(inputs="x", lengths="n", targets="y", target_lengths="m")


def test_what_shares_the_time_axis_stays_as_wide_as_the_inputs(make_guard):
    _, fixed = make_guard(layout=COMPANIONS).loader(
        [with_companions((30, 9), 1), with_companions()]
    )
    assert fixed["x"].shape == (3, 20, 6) and fixed["square"].shape == (3, 20, 20)
    assert same(fixed["mask"], torch.arange(20) >= fixed["n"][:, None])
    assert same(fixed["extra"]["alignment"], fixed["mask"].long())
    assert fixed["shifted"].shape[1] == fixed["y"].shape[1] + 1
    # It was as wide as the inputs only by chance.
    assert fixed["speaker"].shape == (3, 24)


def test_inputs_are_not_trimmed_from_under_a_subsampled_mask(make_guard):
    batch = with_companions()
    batch["mask"] = batch["mask"][:, ::4]
    (fixed,) = make_guard(layout=COMPANIONS).loader([batch])
    assert fixed["x"][:, ::4].shape[:2] == fixed["mask"].shape == (3, 6)


def test_a_time_major_mask_follows_the_inputs(make_guard):
    batch, layout = with_companions(), Layout(inputs="x", lengths="n", time_axis=0)
    given = {"x": batch["x"].transpose(0, 1), "n": batch["n"], "mask": batch["mask"].T}
    (fixed,) = make_guard(layout=layout).loader([given])
    assert same(fixed["mask"], torch.arange(20)[:, None] >= fixed["n"])


def test_a_mask_is_split_with_its_row(guard):
    batch = lhotse_batch([30, 20, 25], width=50, rows=[0, 0, 1], starts=[0, 30, 0])
    batch["mask"] = torch.arange(50) >= torch.tensor([[50], [25]])
    (fixed,) = guard.loader([batch])
    assert same(fixed["mask"], torch.arange(30) >= fixed["supervisions"]["num_frames"][:, None])


@pytest.mark.parametrize(
    ("width_for", "width"),
    [(lambda n: n + 5, 24), (lambda n: -(-n // 8) * 8, 40), (lambda n: 40, 40)],
    ids=["right context", "rounded up", "fixed"],
)
@pytest.mark.parametrize("has_frame_labels", [False, True])
def test_a_margin_past_the_longest_row_is_kept(guard, width_for, width, has_frame_labels):
    def padded(*lengths):
        inputs, *rest = batch_of(0, lengths)
        inputs = nn.functional.pad(inputs, (0, 0, 0, width_for(max(lengths)) - max(lengths)))
        return inputs, *rest, *[torch.ones(3, max(lengths), 2)] * has_frame_labels

    data = [padded(28, 20, 16), padded(20, 18, 16), padded(36, 19, 16)]
    data[2][0][0, 3] = NAN
    fixed = list(guard.loader(data))[2]
    assert fixed[1].tolist() == [19, 16]
    assert fixed[0].shape[1] == (width_for(36) if has_frame_labels else width)
