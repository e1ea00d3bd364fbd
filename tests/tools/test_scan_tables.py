"""`trainguard scan` on columns, quotes and numbers, as people and spreadsheets write them."""

import csv
import io
import random
from functools import partial

import pytest

from trainguard.tools.scan.entries import number

from .commands import command
from .manifests import (
    CHECKS,
    FORMATS,
    as_json,
    corpus,
    findings,
    incidents,
    make_clips,
    refusal,
    write,
)

TABLES = {"common voice": "\t", "speechbrain": ",", "hugging face": ",", "ljspeech": "|"}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ";,\t")
@pytest.mark.parametrize("kind", TABLES)
def test_a_table_as_a_spreadsheet_saves_it(root, kind, delimiter, quoting):
    path, header, lines, found = corpus(root, kind)
    rows = [[*line.replace("0.5", "0,5").split(TABLES[kind]), ""] for line in lines]
    if kind == "speechbrain":
        rows = [[row[0], "0,5", *row[3:]] for row in rows]
    names = [[*line.upper().replace("_", " ").split(TABLES[kind]), ""] for line in header]
    empty = [""] * len(rows[0])
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [["Audio", *empty[1:]], empty, *names, *rows[:2], empty, *rows[2:], empty]
    )
    path.write_bytes(text.getvalue().encode("utf-8-sig"))
    assert findings(path, *CHECKS, "--write-clean", path.with_stem("clean")) == found
    assert "2 utterances scanned: 0 findings" in command("scan", path.with_stem("clean")).output


@pytest.mark.parametrize(
    ("text", "whole", "value"),
    [
        *[(text, False, 1.234) for text in ("1.234", "1,234", " 1,234 ", "1,234E+00")],
        *[(text, False, 1234.5) for text in ("1.234,5", "1,234.5", "1 234,5", "1'234.5")],
        *[(text, True, 16000) for text in ("16,000", "16.000", "16000.0", "16000,000")],
        ("1,234,567", False, 1234567),
        ("０．５", False, 0.5),
        ("16\u00a0000", True, 16000),
    ],
)
def test_numbers(text, whole, value):
    assert number(text, "duration", whole) == value


@pytest.mark.parametrize("kind", FORMATS)
def test_another_encoding_blames_no_line(root, kind):
    path, header, lines, _ = corpus(root, kind)
    write(path, [*header, *lines], encoding="cp1252")
    assert f"line {len(header) + 1} is not UTF-8" in refusal(path, "--write-clean", "clean")
    assert not (root / "clean").exists()


def test_columns_that_are_ambiguous_or_unknown_are_listed(root):
    make_clips(root)
    path = write(root / "a.csv", ["path,file,text,sentence", "clip0.wav,x,a,", "y,clip2.wav,,b"])
    said = refusal(path)
    assert "'path', 'file', 'text', 'sentence'" in said and "--columns audio=" in said
    assert "--columns text=" in refusal(path, "--columns", "audio=path")
    assert findings(path, "--columns", "audio=FILE,text=4") == [("empty-text", "x")]
    assert "no such column" in refusal(path, "--columns", "audio=wav")
    assert "audio=NAME" in refusal(path, "--columns", "sound")
    for lines in (
        ["Korpus", "Datei;Satz;Nr", "clip0.wav;a;7", "clip1.wav;b;8"],
        [as_json(Datei="clip0.wav", Satz="a", Nr=7), as_json(Datei="clip1.wav", Satz="b", Nr=8)],
    ):
        assert "'Datei', 'Satz', 'Nr'" in refusal(write(path, lines))
        chosen = "--columns", "audio=Datei,text=Satz,id=Nr"
        assert findings(path, *chosen, "--read-data") == [("load-error", "8")]
    write(path, ["clip1.wav,a", "clip0.wav,b"])
    found = findings(path, "--columns", "audio=1,text=2", "--read-data")
    assert found == [("load-error", "clip1.wav")]


def test_a_list_with_no_transcripts_is_checked_as_audio(root):
    make_clips(root)
    path = write(root / "metadata.csv", ["file_name,label", "clip0.wav,dog", "clip1.wav,cat"])
    assert "--columns text=" in refusal(path)
    assert findings(root, "--columns", "text=", "--read-data") == [("load-error", "clip1.wav")]


def test_silence_on_purpose_is_kept_on_request(root):
    path, _, lines, found = corpus(root, "nemo")
    assert findings(path, *CHECKS, "--keep-empty", "--write-clean", "clean") == found[::2]
    assert (root / "clean").read_text().splitlines() == lines[::2]


@pytest.mark.parametrize(
    ("header", "line"), [("client_id\tpath\tsentence", "s\t{}.wav\t{}"), (None, "{}|{}")]
)
def test_common_voice_and_ljspeech_have_no_quoting(root, header, line):
    texts = ['"Stay, he said', "and went", 'away."', '"Yes"']
    lines = [line.format(f"c{index}", text) for index, text in enumerate(texts)]
    path = write(root / "train.tsv", [header, *lines] if header else lines)
    assert "4 utterances scanned: 0 findings" in command("scan", path).output
    counts = [each["message"] for each in incidents(path, "--tokens", "chars", "--max-tokens", 4)]
    assert len(counts) == 4 and "has 5 tokens" in counts[3]


def test_other_lists_with_bars(root):
    make_clips(root / "wavs")
    read = partial(findings, "list.txt", "--read-data")
    write(root / "list.txt", ["wavs/clip0.wav|7|zero", "wavs/clip2.wav|7|", "clip3.wav|7|three"])
    assert read() == [("empty-text", "wavs/clip2.wav")]
    write(root / "list.txt", ["clip0|zero|7", "clip2||7", "clip3|three|7"])
    assert "--columns text=" in refusal("list.txt")
    assert read("--columns", "text=2") == [("empty-text", "clip2")]
    write(
        root / "list.txt", ["id|text|normalized_text", "clip0|0|zero", "clip1|1|one", "clip2|two"]
    )
    assert read() == [("load-error", "clip1")]


def test_a_stray_quote_or_comma_costs_one_line(root):
    good = ['a.wav,"two, and\n\n""more"" lines"', "c.wav,fine", 'e.wav,"Yes" he said', "f.wav,x"]
    lines = ["file_name,text", good[0], 'b.wav,"open', good[1], "d.wav,one, two", *good[2:]]
    path = write(root / "metadata.csv", [*lines, "file_name,text", 'g.wav,"cut of'])
    found = incidents(path, "--write-clean", "clean.csv")
    assert [each["details"]["line"] for each in found] == [5, 7, 10, 11]
    assert (root / "clean.csv").read_text() == "\n".join([lines[0], *good, ""])


def test_no_row_that_csv_wrote_is_lost_or_changed(root):
    def saved(rows):
        text = io.StringIO()
        csv.writer(text).writerows([("file_name", "text"), *rows])
        return text.getvalue().encode()

    pick = random.Random(0).choices
    rows = [(f"{n}.wav", "".join(pick('a ,;\t|"\n\r\u2028é', k=n % 7))) for n in range(3000)]
    (root / "a.csv").write_bytes(saved(rows))
    findings("a.csv", "--write-clean", "b.csv")
    assert (root / "b.csv").read_bytes() == saved(row for row in rows if row[1].strip())
