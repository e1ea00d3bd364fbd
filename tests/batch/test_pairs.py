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
    audio, rate = soundfile.read(tmp_path / "cut6.wav")
    soundfile.write(tmp_path / "cut6.wav", audio * NAN, rate, "FLOAT")
    expected = [(f"cut{n}", f"clean{n}") for n in (0, 2, 4, 5, 7)] * 2
    first = make_guard(run_dir=tmp_path / "run")
    assert pairs(first) == expected and (first.summary().seen, first.summary().lost) == (16, 6)
    assert quarantined(tmp_path / "run") == {"cut1", "cut3", "cut6"}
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
