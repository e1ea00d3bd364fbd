"""`trainguard report` with suspects."""

import json
import os
import re
import shutil

import pytest
import torch
from lhotse import CutSet

from trainguard.incidents import first_batches, readings
from trainguard.tools.report import listening

from ..monitors.test_score_files import store
from ..speech import loader_of, make_cut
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


def test_a_suspect_that_the_manifest_lacks_casts_no_doubt_on_the_journal(run, tmp_path):
    CutSet.from_file(run[2]).subset(first=1).to_file(tmp_path / "one.jsonl")
    arguments = "report", run[0], "--cuts", tmp_path / "one.jsonl"
    assert "22 suspects not found" in (output := command(*arguments).output)
    assert "No incidents." in output
    (run[0] / "incidents-rank0.jsonl").write_text("damaged\n")
    assert "No readable incidents." in command(*arguments).output


def test_a_file_that_holds_no_cuts(run, tmp_path):
    (tmp_path / "text").write_text("a b\n")
    result = command("report", run[0], "--cuts", tmp_path / "text")
    assert result.exit_code == 2 and "holds no cut" in result.output


def test_a_shar_folder_gives_the_page_that_its_manifest_gives(run, tmp_path):
    make_cut(tmp_path, "cut2", 0.25)
    cuts, folder = CutSet.from_file(run[2]).subset(first=23), tmp_path / "shar"
    folder.mkdir()
    assert "no Shar" in command("report", run[0], "--cuts", folder).output
    cuts.to_shar(folder, {"recording": "wav"}, shard_size=10)
    players = []
    for source in (run[2], folder):
        command("report", run[0], "--cuts", source, "--html", tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text()
        players.append([len(each) for each in re.findall('<audio controls src="(.*?)"', page)])
        assert "word 19" in page
    assert players[0] == players[1] and len(players[1]) == 20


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


def test_with_no_suspect_the_highest_scores_are_listed(tmp_path):
    store(tmp_path, [{"a": 0.1, "b": 0.3}] * 3)
    output = command("report", tmp_path).output
    assert "No transcript stands out" in output and "The highest scores" in output
    report = json.loads(command("report", tmp_path, "--json").output)
    assert report["suspects"] == [] and [each["id"] for each in report["highest"][:2]] == ["b", "a"]


def test_an_unalignable_cut_gets_a_player(tmp_path, make_guard):
    cuts = [
        make_cut(tmp_path, "short", 0.1, "far too many letters"),
        make_cut(tmp_path, "fine", 1, "a"),
    ]
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    with make_guard(run_dir=tmp_path / "run") as guard:

        @guard.loss
        def loss(batch):
            about = batch["supervisions"]
            counts = torch.tensor([len(text) for text in about["text"]])
            scores = torch.zeros(100, 2, 3, requires_grad=True).log_softmax(-1)
            return torch.ctc_loss(scores, torch.ones(2, 20).long(), about["num_frames"], counts)

        loss(next(iter(guard.loader(loader_of(cuts, 2))))).backward()
    command(
        "report", tmp_path / "run", "--cuts", tmp_path / "cuts.jsonl", "--html", tmp_path / "page"
    )
    (section,) = (tmp_path / "page").read_text().split('<div class="unalignable">')[1:]
    assert '<audio controls src="data:audio/wav' in section and "far too many letters" in section


def test_the_gain_is_plotted_over_restarts(tmp_path):
    store(tmp_path, [{}])
    for step, gain in ((19, 0.0), (38, 1.0), (57, 2.0), (19, 5.0)):
        readings.append(readings.path_of(tmp_path, 0), readings.Reading(step, "f", 1.0, gain, 0.5))
    result = command("report", tmp_path, "--json", "--html", tmp_path / "page")
    assert json.loads(result.output)["learning"][-2:] == [[57, 2.0, 0.5], [76, 5.0, 0.5]]
    page = (tmp_path / "page").read_text()
    assert (
        '<img id="learning"' in page and "audio gain was 2.00 nats for each token, and 50%" in page
    )
