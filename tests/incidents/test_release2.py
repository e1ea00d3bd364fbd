"""These two folders hold what trainguard 0.2.0 (55f9f49) wrote. Never write the files again.

`release2/` trained on a dataset without ids. Item 5 held a NaN, and item 7 was unalignable.
`release2_ranks/` had two ranks on the same batches, of which utt5 was unalignable, and was killed.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from trainguard import quarantined, replay
from trainguard.incidents import first_batches, journal, scores

from ..helpers import batch_of, batches, seen, train
from ..tools.commands import command

RANKS = Path(__file__).with_name("release2_ranks")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).with_name("release2"), tmp_path / "run")


def test_an_item_has_the_one_name_that_it_has_today(run):
    assert '"batch 2 row 1"' in (run / "incidents-rank0.jsonl").read_text()
    incidents = list(journal.read(run, pytest.fail))
    assert [(each.code, each.ids) for each in incidents] == [
        ("non-finite-input", ("item 5",)),
        ("unalignable", ("item 7",)),
    ]
    assert all("items" not in each.details for each in incidents)
    assert quarantined(run) == {"item 5", "item 7"}
    assert "item 7" in command("report", run).output


def test_the_dumps_and_the_scores_open(run):
    shapes = [replay(path, lambda batch: len(batch[0])) for path in sorted(run.glob("dumps/*.pt"))]
    assert shapes == [4, 3]
    keys = {key for chunk, _ in scores.read(run / "scores-rank0.bin", 0) for key in chunk.keys}
    assert keys == {scores.key_of(f"item {n}") for n in range(12) if n not in (5, 7)}


def test_the_report_reads_every_file_of_a_job_that_was_killed(tmp_path):
    run = shutil.copytree(RANKS / "run", tmp_path / "run")
    report = json.loads(command("report", run, "--json").stdout)
    assert (report["lost"], report["quarantined"], report["warnings"]) == (2, ["utt5"], [])
    assert [(each["rank"], each["step"]) for each in report["ranks"]] == [(0, 5), (1, 5)]
    assert first_batches.shared_by_ranks([run]).details == {
        "ranks": [0, 1],
        "batch": ["utt0", "utt1"],
    }
    # Both ranks had come equally far.
    assert "furthest behind" not in command("report", run).output


def test_a_new_run_reports_the_crash_and_keeps_the_scores(make_guard, tmp_path):
    run = shutil.copytree(RANKS / "run", tmp_path / "run")

    def keys():
        return {key for chunk, _ in scores.read(run / "scores-rank0.bin", 0) for key in chunk.keys}

    before = keys()
    with make_guard(run_dir=run) as guard:
        train(batches(3), guard)
    assert seen(guard) == [("crash", "logged", "utt8", "utt9")] * 2
    assert scores.key_of("utt0") in before <= keys()


def test_the_state_dict_and_a_pickled_guard_open(guard):
    stored = torch.load(RANKS / "state_dict.pt")
    guard.load_state_dict(stored)
    assert guard.state_dict() == stored and (guard.summary().steps, guard.summary().lost) == (5, 1)
    with pickle.loads((RANKS / "guard.pickle").read_bytes()) as copy:
        assert list(copy.loader([batch_of()[:2]])) == []
    assert seen(copy) == [("too-long", "skipped", "batch 1 row 0")]
