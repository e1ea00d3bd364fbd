"""`version1/` holds what trainguard 0.1.0 (c392eae) wrote. Never write these files again.

That run met a missing file and a short cut, then an unalignable row, a NaN loss and a batch of NaN.
It was killed during its next batch.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from trainguard import GuardError, Limits, quarantined, replay
from trainguard.incidents import dumps, journal

from ..helpers import batch_of, same, seen, with_fault
from ..tools.commands import command

STORED = Path(__file__).with_name("version1")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def test_the_journal_keeps_every_field(run):
    lines = map(json.loads, (run / "incidents-rank0.jsonl").read_text().splitlines())
    incidents = list(journal.read(run, pytest.fail))
    assert len(incidents) == 5
    for incident, line in zip(incidents, lines):
        del line["version"], line["time"]
        assert {**vars(incident), "ids": list(incident.ids)} == line
    assert quarantined(run) == {"gone", "tiny"}


@pytest.mark.parametrize(("step", "fault"), [(3, "unalignable"), (4, "nan-loss"), (5, "all-nan")])
def test_a_dump_gives_its_batch_back(run, step, fault):
    (path,) = run.glob(f"dumps/*-step{step}-*.pt")
    assert same(replay(path, lambda batch: batch), with_fault(batch_of(), fault))
    assert f"batch {step} row 1" in command("inspect", path).output


def test_a_dump_gives_its_cuts_and_its_random_state_back(run):
    path = run / "dumps" / "rank0-001-step1-too-short.pt"
    cuts = replay(path, lambda batch: batch["supervisions"]["cut"])
    assert [(cut.id, cut.duration) for cut in cuts] == [
        ("cut1", 0.45),
        ("cut0", 0.4),
        ("tiny", 0.05),
    ]
    assert replay(path, lambda _: torch.rand(())) == replay(path, lambda _: torch.rand(()))


def test_the_report_has_everything(run):
    output = command("report", run, "--html", run / "page.html").output
    assert "5 incidents on 1 rank. 11 utterances lost" in " ".join(output.split())
    assert "tiny/0" in (run / "page.html").read_text()


def test_a_new_run_reports_the_crash_and_adds_to_the_folder(make_guard, run):
    guard = make_guard(run_dir=run)
    list(guard.loader([with_fault(batch_of(), "zero-length")]))
    assert seen(guard)[0] == ("crash", "logged", "cut1", "cut0") and guard.incidents[0].step == 6
    assert guard.incidents[1].details["dump"] == "dumps/rank0-005-step1-bad-length.pt"
    assert len(list(journal.read(run, pytest.fail))) == 7


def test_the_state_dict_carries_its_counters_and_its_budget_on(make_guard):
    stored = torch.load(STORED / "state_dict.pt", weights_only=True)
    guard = make_guard(limits=Limits(max_lost_batches=3))
    guard.load_state_dict(stored)
    assert guard.state_dict() == stored
    with pytest.raises(GuardError, match="step 6: 3 batches in a row"):
        list(guard.loader([with_fault(batch_of(), "all-nan")]))


def test_a_pickled_guard_keeps_its_mode_limits_and_layout():
    with pickle.loads((STORED / "guard.pickle").read_bytes()) as guard:
        assert list(guard.loader([batch_of()[:2]])) == []
    assert seen(guard) == [("too-long", "skipped", "batch 1 row 0")]


def test_a_dump_from_a_gpu_opens_anywhere(run):
    """Version 1 gave each tensor's device with its index, and one random state for CUDA."""
    (path,) = run.glob("dumps/*-step3-*.pt")
    stored = torch.load(path, weights_only=True)
    parts = json.loads(stored["json"].replace('"cpu"]', '"cuda:3"]'))
    parts["random_state"][1][3] = ["tensor", len(stored["tensors"]), "cpu"]
    stored["tensors"].append(torch.arange(16, dtype=torch.uint8))
    torch.save({**stored, "json": json.dumps(parts)}, path)
    assert same(dumps.load(path).random_state.devices, {"cuda": stored["tensors"][-1]})
    assert same(dumps.load(path, live=True).batch, with_fault(batch_of(), "unalignable"))
