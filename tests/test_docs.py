"""What the docs show must run, and what they list must be what the code has."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trainguard import Limits
from trainguard.incidents.codes import CODES

from .helpers import ROOT, run_python

README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_page_of_codes_is_in_step():
    codes, _ = (ROOT / "docs" / "incidents.md").read_text().split("| Action |")
    rows = re.findall(r"^\| `.*", codes, re.MULTILINE)
    expected = [f"| `{name}` | {' | '.join(code)} |" for name, code in CODES.items()]
    assert [row.replace("`", "") for row in rows] == [row.replace("`", "") for row in expected]


def test_every_limit_is_documented_with_its_default():
    page = (ROOT / "docs" / "reference.md").read_text()
    for field in dataclasses.fields(Limits):
        default = re.search(rf"^\| `{field.name}` \| `(.*?)` \|", page, re.MULTILINE)[1]
        assert eval(default) == field.default


def test_links_lead_somewhere():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            titles = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles]
            broken += [(page.name, file, anchor)] if anchor and anchor not in anchors else []
    assert broken == []


def test_the_readmes_python_prints_what_it_shows(tmp_path):
    (script,), (shown,) = blocks("python"), blocks("text")
    finished = run_python("-c", script, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert " ".join(shown.split()) in finished.stderr


def test_the_readmes_loop_ends_with_no_incident(tmp_path):
    (loop,) = [block for block in blocks("sh") if "trainguard scan" in block]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1"}
    results = [
        subprocess.run(
            line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        for line in loop.replace("\\\n", "").splitlines()
    ]
    assert [result.returncode for result in results] == [0, 1, 0, 0, 0], results
    assert "8 to leave out" in results[1].stdout and "8 cuts at fault" in results[3].stdout
    assert "0 lost, no incidents" in results[4].stdout and (tmp_path / "report.html").exists()

    recipe = "examples/recipe.py", "demo/cuts.jsonl.gz", "--exp-dir", "exp", "--num-epochs", "1"
    logged = run_python("-m", "trainguard", "run", *recipe, cwd=tmp_path).stderr
    for shown in re.split(r"trainguard: |\.\.\.", *blocks("log")):
        assert " ".join(shown.split()) in logged


def test_the_tutorial_runs(tmp_path):
    nbclient = pytest.importorskip("nbclient")
    import nbformat

    notebook = nbformat.read(ROOT / "notebooks" / "tutorial.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
    assert "['utt-090', 'utt-130', 'utt-170']" in outputs[-1]["text"]
    assert "no incidents" in outputs[-1]["text"]
    results = [output["data"]["text/plain"] for output in outputs if "data" in output]
    assert re.findall(r"Suspect\(id='(.*?)'", "".join(results)) == ["utt-040"]
