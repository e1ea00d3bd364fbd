"""`trainguard report` with suspects."""

import json
import os
import shutil

import pytest
from lhotse import CutSet

from trainguard.incidents import first_batches
from trainguard.tools.report import listening

from ..monitors.test_score_files import store
from ..speech import make_cut
from .commands import command

TEXT = "<script>alert(1)</script> مرحبا"


@pytest.fixture
def run(tmp_path):
    """Speaker 0 has the 8 worst of 23 suspects. One of those has lost its audio."""
    cuts = [make_cut(tmp_path, f"cut{n}", 0.25, TEXT if n == 0 else f"word {n}") for n in range(23)]
    for number, cut in enumerate(cuts):
        cut.supervisions[0].speaker = f"s{number * (number >= 8)}"
    others = [cuts[-1].with_id(f"other{n}") for n in range(400)]
    CutSet.from_cuts(cuts + others).to_file(tmp_path / "cuts.jsonl.gz")
    (tmp_path / "cut2.wav").unlink()
    scores = {f"cut{n}" + "_sp0.9" * (n == 1): 3 - n / 100 for n in range(23)}
    store(tmp_path / "run", [{**scores, **{cut.id: 0.0 for cut in others}}] * 4)
    return tmp_path / "run", "--cuts", tmp_path / "cuts.jsonl.gz"


def test_the_text_lists_them(run):
    output = command("report", *run).output
    assert (
        "23 transcripts may be wrong" in output and "word 1\n" in output and "cut20" not in output
    )
    assert "8 of them are among the 8 cuts of speaker s0" in output
    assert "add --cuts" in command("report", run[0]).output


def test_json_has_all_of_it(run, tmp_path):
    report = json.loads(command("report", *run, "--json", "--html", tmp_path / "page.html").output)
    assert len(report["suspects"]) == 23 and report["suspects"][0] == {
        "id": "cut0",
        "score": 3,
        "visits": 4,
    }
    assert report["gatherings"] == [{"kind": "speaker", "name": "s0", "suspects": 8, "cuts": 8}]
    assert report["loss"] == [[step, 1.0] for step in range(1, 5)] and report["version"] == 1


def test_a_file_that_holds_no_cuts(run, tmp_path):
    (tmp_path / "text").write_text("a b\n")
    result = command("report", run[0], "--cuts", tmp_path / "text")
    assert result.exit_code == 2 and "holds no cut" in result.output


def test_the_audio_has_a_cap(run, tmp_path, monkeypatch):
    monkeypatch.setattr(listening, "MOST_AUDIO_BYTES", 10_000)
    command("report", *run, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<audio") == 2 and "no room left" in page


def test_ranks_that_share_no_folder_and_train_on_the_same_batches(tmp_path):
    for rank in range(2):
        first_batches.write(tmp_path / f"node{rank}", rank, 2, "same", ["a1"])
    assert "duplicate-batch" not in command("report", tmp_path / "node0").output
    assert "duplicate-batch" in command("report", tmp_path / "node0", tmp_path / "node1").output


def test_the_page_plays_them_in_a_browser(run, tmp_path):
    playwright, path = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    command("report", *run, "--html", tmp_path / "page.html")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path)
        page = browser.new_page(viewport={"width": 420, "height": 800})
        page.goto((tmp_path / "page.html").as_uri())
        first = page.locator(".suspect").first
        assert page.locator("script").count() == 0 and page.locator(".suspect").count() == 20
        assert first.locator(".transcript").inner_text() == TEXT
        assert "cannot be read" in page.locator(".suspect").nth(2).inner_text()
        play = "a => { a.muted = true; return a.play().then(() => a.duration) }"
        assert first.locator("audio").evaluate(play) == 0.25 and page.locator("audio").count() == 19
        assert page.locator("#loss").evaluate("image => image.naturalWidth") > 300
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        browser.close()
