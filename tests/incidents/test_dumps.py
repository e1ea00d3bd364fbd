import dataclasses
import json
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from lhotse.dataset import ExtraPadding

from trainguard import GuardError, Layout, Limits, replay

from ..helpers import Calls, batch_of, compute_loss, random_states, same, seed, train, with_fault
from ..speech import dataset_of, loader_of, make_cut, make_cuts

BAD = with_fault(batch_of(), "nan-input")


def dumps_in(folder):
    return sorted((folder / "dumps").iterdir())


def test_a_batch_is_saved_before_its_repair_cuts_included(make_guard, tmp_path):
    cuts = [*make_cuts(tmp_path, 2), make_cut(tmp_path, "two", 1.0, extra=[(0.5, 0.25)])]
    cuts[0] = cuts[0].move_to_memory(audio_format="wav")
    padding = ExtraPadding(extra_seconds=0.2, preserve_id=True)
    loader = loader_of(cuts, dataset=dataset_of(return_cuts=True, cut_transforms=[padding]))
    guard = make_guard(run_dir=tmp_path / "run")
    list(guard.loader(loader))
    path = tmp_path / "run" / guard.incidents[0].details["dump"]
    assert torch.load(path, weights_only=True)["version"] == 2

    batch, (original,) = replay(path, lambda batch: batch), loader
    pairs = zip(batch["supervisions"].pop("cut"), original["supervisions"].pop("cut"))
    assert all(a.id == b.id and (a.load_audio() == b.load_audio()).all() for a, b in pairs)
    assert same(batch, original)


@pytest.mark.parametrize("fault", ["nan-loss", "nan-grad", "exception", "unalignable"])
def test_replay_draws_the_same_random_numbers(make_guard, tmp_path, fault):
    drawn, bad = Calls(), with_fault(batch_of(), fault)

    def draw(batch):
        return [random.random(), np.random.rand(), torch.rand(1), batch[0].clone()]

    def loss(model, batch):
        drawn.append(draw(batch))
        return compute_loss(model, batch)

    try:
        train([batch_of(), bad], make_guard(run_dir=tmp_path), loss=loss)
    except KeyError:
        assert fault == "exception"
    seed(5)
    before = random_states()
    assert same(replay(dumps_in(tmp_path)[0], draw), drawn[1]) and same(random_states(), before)


def test_containers_come_back_as_look_alikes(make_guard, tmp_path):
    @dataclasses.dataclass
    class Batch:
        audio: tuple
        extra: dict

    audio = namedtuple("Audio", "frames lengths")(*BAD[:2])
    extra = {1: np.arange(3, dtype=np.uint16), "b": b"\0\xff", "f": float("inf"), "o": object()}
    layout = Layout(inputs=("audio", "frames"), lengths=("audio", "lengths"))
    list(make_guard(run_dir=tmp_path, layout=layout).loader([Batch(audio, extra)]))
    batch = replay(dumps_in(tmp_path)[0], lambda batch: batch)
    assert same(batch.audio.frames, BAD[0]) and batch.extra.pop(1).tolist() == [0, 1, 2]
    assert batch.extra == {"b": b"\0\xff", "f": float("inf"), "o": "<object, not saved>"}


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        (Limits(), 5),
        (Limits(max_dumps=2), 2),
        (Limits(max_dump_bytes=60_000), 2),
        (Limits(max_dumps=0), 0),
    ],
)
def test_dumps_are_capped_across_restarts(make_guard, tmp_path, limits, count):
    for _ in range(3):
        list(make_guard(run_dir=tmp_path, limits=limits).loader([BAD] * 4))
    files = list(tmp_path.glob("dumps/*"))
    assert len(files) == count and sum(f.stat().st_size for f in files) <= limits.max_dump_bytes


@pytest.mark.trouble
def test_a_write_that_fails_leaves_no_file(make_guard, tmp_path, caplog):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        list(make_guard(run_dir=tmp_path).loader([BAD]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert dumps_in(tmp_path) == [] and "could not save a batch" in caplog.text


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_opening_a_dump_never_runs_code(tmp_path):
    torch.save(
        {"version": 1, "json": json.dumps({}), "tensors": [Trap(tmp_path / "ran")]},
        tmp_path / "x.pt",
    )
    with pytest.raises(GuardError, match="as a trainguard dump"):
        replay(tmp_path / "x.pt", print)
    assert not (tmp_path / "ran").exists()


def test_two_jobs_on_one_folder_keep_their_dumps(make_guard, tmp_path):
    jobs = [make_guard(run_dir=tmp_path) for _ in range(2)]
    list(jobs[1].loader([batch_of()]))
    for number, guard in enumerate(jobs * 3):
        list(guard.loader([with_fault(batch_of(number), "nan-input")]))
    paths = [i.details["dump"] for pair in zip(*(job.incidents for job in jobs)) for i in pair]
    for number, path in enumerate(paths):
        assert same(replay(tmp_path / path, tuple), with_fault(batch_of(number), "nan-input"))
    assert len(dumps_in(tmp_path)) == 6
