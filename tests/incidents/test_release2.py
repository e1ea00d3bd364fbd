"""`release2/` holds what trainguard 0.2.0 (55f9f49) wrote. Never write these files again.

That run trained on a dataset without ids. Item 5 held a NaN, and item 7 was unalignable.
"""

import shutil
from pathlib import Path

import pytest

from trainguard import quarantined, replay
from trainguard.incidents import journal, scores

from ..tools.commands import command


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
