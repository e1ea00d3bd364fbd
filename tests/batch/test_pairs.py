"""A source and its target are one utterance, whichever way lhotse holds the two."""

import pytest
import soundfile
import torch
from lhotse import CutSet
from lhotse.dataset import CutPairsSampler, DynamicCutSampler, IterableDatasetWrapper
from lhotse.dataset.collation import collate_audio
from lhotse.utils import fastcopy
from torch.utils.data import DataLoader

from trainguard import quarantined

from ..helpers import NAN, on_cpu, seen
from ..speech import make_cut, make_cuts

pytestmark = on_cpu
SAMPLERS = {
    "pairs": lambda a, b: CutPairsSampler(a, b, max_cuts=4),
    "dynamic": lambda a, b: DynamicCutSampler(a, b, max_cuts=4),
    "other ids": lambda a, b: DynamicCutSampler(
        a, b.modify_ids("to_{}".format), max_cuts=4, consistent_ids=False
    ),
}


class Paired(torch.utils.data.Dataset):
    def __getitem__(self, sets):
        assert type(sets) is tuple
        (noisy, lengths), (clean, _) = map(collate_audio, sets)
        sources, targets = ([cut.recording_id for cut in cuts] for cuts in sets)
        return {"noisy": noisy, "clean": clean, "frames": lengths, "from": sources, "to": targets}


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_pair_is_left_out_whole_and_stays_out(make_guard, tmp_path, kind, is_stream):
    def pairs(guard):
        sampler = SAMPLERS[kind](sources, targets)
        data = (
            (IterableDatasetWrapper(Paired(), sampler), None) if is_stream else (Paired(), sampler)
        )
        plain = DataLoader(data[0], None, sampler=data[1])
        batches = guard.loader(plain, exclude=quarantined(tmp_path / "run", missing_ok=True))
        return [pair for _ in range(2) for b in batches for pair in zip(b["from"], b["to"])]

    sources = CutSet.from_cuts(make_cuts(tmp_path))
    targets = CutSet.from_cuts(
        fastcopy(make_cut(tmp_path, f"clean{n}"), id=f"cut{n}") for n in range(8)
    )
    (tmp_path / "cut1.wav").unlink(), (tmp_path / "clean3.wav").unlink()
    spoilt = tmp_path / ("cut6.wav" if is_stream else "clean6.wav")
    audio, rate = soundfile.read(spoilt)
    soundfile.write(spoilt, audio * NAN, rate, "FLOAT")
    expected = [(f"cut{n}", f"clean{n}") for n in (0, 2, 4, 5, 7)] * 2
    first = make_guard(run_dir=tmp_path / "run")
    assert pairs(first) == expected and (first.summary().seen, first.summary().lost) == (16, 6)
    assert quarantined(tmp_path / "run") == {"cut1", "cut3", "cut6"}
    assert f"NaN, in '{'noisy' if is_stream else 'clean'}'" in first.incidents[-1].message
    second = make_guard(run_dir=tmp_path / "run")
    assert pairs(second) == expected and (seen(second), second.summary().excluded) == ([], 6)


def test_a_missing_target_recording_is_the_file_that_is_named(guard, tmp_path):
    class WithTarget(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            return {"noisy": collate_audio(cuts)[0], "clean": [cut.load_target() for cut in cuts]}

    cuts = make_cuts(tmp_path)
    for number, cut in enumerate(cuts):
        cut.target = make_cut(tmp_path, f"clean{number}", cut.duration).recording
    (tmp_path / "clean3.wav").unlink()
    sampler = DynamicCutSampler(CutSet.from_cuts(cuts), max_cuts=4)
    list(guard.loader(DataLoader(WithTarget(), None, sampler=sampler)))
    assert [each.details["files"] for each in guard.incidents] == [
        {str(tmp_path / "clean3.wav"): ["cut3"]}
    ]


def numbered(bad=None):
    return [{"number": n, "audio": torch.randn(9) * (NAN if n == bad else 1)} for n in range(6)]


def numbers_of(guard, loaders, training, exclude):
    """A stand-in shows the numbers of another batch."""
    guarded = (
        guard.loader(each, training=training, exclude=own) for each, own in zip(loaders, exclude)
    )
    return [(a["number"].tolist(), b["number"].tolist()) for a, b in zip(*guarded)]


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("bad", [0, 3])
def test_zipped_loaders_stay_in_step_in_evaluation(guard, bad, side):
    loaders = [DataLoader(numbered(bad if at == side else None), 1) for at in (0, 1)]
    pairs = numbers_of(guard, loaders, False, [(), ()])
    assert [a == b for a, b in pairs] == [n != bad for n in range(6)]


def test_loaders_that_evaluate_in_turn_get_no_stand_in(guard):
    loaders = [guard.loader(DataLoader(numbered(0), 1), training=False) for _ in range(2)]
    assert [len(list(each)) for each in loaders] == [5, 5]


def test_in_skip_mode_no_row_is_excluded_from_one_of_two_zipped_loaders(make_guard):
    guard, loaders = make_guard("skip"), [DataLoader(numbered(), 2) for _ in range(2)]
    pairs = numbers_of(guard, loaders, True, [{"item 2"}, ()])
    assert pairs == [([0, 1], [0, 1]), ([0, 1], [2, 3]), ([4, 5], [4, 5])]
    assert [each.action for each in guard.incidents] == ["skipped"]
