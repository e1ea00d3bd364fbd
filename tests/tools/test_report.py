import os
import shutil

import pytest
import torch

from trainguard import Guard, Layout

from ..helpers import NAN, batch_of
from .commands import command

NAME = '[red]<img src=x onerror="document.title=1">{{7*7}}\x1b[2J'
TEXT = "</p><script>document.title=2</script> $\\frac{$ مرحبا بالعالم\x07"


def shown(text):
    return text.replace("\x1b", r"\x1b").replace("\x07", r"\x07")


@pytest.fixture
def run_dir(tmp_path, monkeypatch):
    for rank, shape in enumerate([(3, 40, 12), (3, 900)]):
        monkeypatch.setenv("RANK", str(rank))
        inputs = torch.randn(shape)
        inputs[1, 5] = NAN
        batch = (
            inputs,
            ["fine", TEXT, "good"],
            ["bystander", NAME if rank == 0 else "audio", "other"],
        )
        with Guard(run_dir=tmp_path / "run", layout=Layout(inputs=0, targets=1, ids=2)) as guard:
            list(guard.loader([batch] * (3 - rank)))
    with open(tmp_path / "run" / "incidents-rank1.jsonl", "a") as file:
        file.write('{"version": 1, "code": "too-')
    return tmp_path / "run"


def test_the_terminal_report_merges_the_ranks(run_dir):
    output = command("report", run_dir).output
    assert (
        "5 incidents on 2 ranks. 5 utterances lost, counting each epoch. 2 cuts at fault." in output
    )
    assert "incidents-rank1.jsonl line 3 is cut off" in output
    assert output.index(shown(NAME)) < output.index("audio   ")
    assert "\x1b" not in output and "bystander" not in output


def test_inspect_marks_the_bad_rows(run_dir):
    lines = command("inspect", min(run_dir.glob("dumps/*"))).output.splitlines()
    (bad,) = [line for line in lines if line.startswith("BAD")]
    assert shown(NAME) in bad and shown(TEXT) in bad and "non-finite-input" in bad
    assert any("bystander" in line and "fine" in line for line in lines)


def test_wrong_paths(run_dir, tmp_path):
    for arguments, words in [
        (("report", tmp_path / "typo"), "is not a folder"),
        (("report", run_dir, "--html", run_dir), "Cannot write"),
        (("inspect", run_dir / "incidents-rank0.jsonl"), "as a trainguard dump"),
    ]:
        result = command(*arguments)
        assert result.exit_code == 2 and words in result.output


def test_a_clean_run_and_a_lost_dump(make_guard, run_dir, tmp_path):
    list(make_guard(run_dir=tmp_path).loader([batch_of()]))
    assert "No incidents." in command("report", tmp_path, "--html", tmp_path / "a.html").output
    min(run_dir.glob("dumps/*")).write_bytes(b"junk")
    assert command("report", run_dir, "--html", tmp_path / "b.html").exit_code == 0
    assert "missing or unreadable" in (tmp_path / "b.html").read_text()


def test_the_page_in_a_real_browser(run_dir, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    browser_path = shutil.which("chromium") or shutil.which("google-chrome")
    if browser_path is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    assert command("report", run_dir, "--html", tmp_path / "report.html").exit_code == 0
    shutil.rmtree(run_dir)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=browser_path)
        page, requests = browser.new_page(viewport={"width": 420, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.title() == "trainguard report: run" and page.locator("script").count() == 0
        assert page.locator(".id").all_inner_texts() == [shown(NAME), "audio"]
        assert page.locator(".transcript").all_inner_texts() == [shown(TEXT)] * 2
        assert "compute its features again" in page.locator(".row").first.inner_text()
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 300)")
            == [True] * 3
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        browser.close()
