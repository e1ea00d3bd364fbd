"""`trainguard scan` on the manifests that have one line for each utterance."""

import gzip
import http.server
import os
import threading
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import soundfile

from ..helpers import SHARED, needs_shared, run_python
from ..speech import make_cut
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


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-16")]
)
@pytest.mark.parametrize("kind", FORMATS)
def test_the_clean_copy_is_the_good_lines_to_the_byte(root, kind, ending, encoding):
    path, header, lines, found = corpus(root, kind)
    before = write(path, [*header, *lines], ending, encoding).read_bytes()
    out = path.with_stem("clean")
    assert findings(path, *CHECKS, "--write-clean", out) == found
    # The toolkits read only plain UTF-8.
    wanted = write(root / "wanted", [*header, lines[0], lines[4]], ending)
    assert out.read_bytes() == wanted.read_bytes() and path.read_bytes() == before
    assert findings(out, *CHECKS) == []
    assert "one of the inputs" in refusal(path, "--write-clean", path)


@pytest.mark.parametrize("kind", ["nemo", "speechbrain"])
def test_workers_gzip_and_a_pipe(root, kind):
    path, header, lines, found = corpus(root, kind)
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert findings(path, *CHECKS, "--jobs", 2, "--write-clean", "clean.gz") == found
    copy = gzip.decompress((root / "clean.gz").read_bytes()).decode()
    assert copy.splitlines() == [*header, lines[0], lines[4]]
    source, sink = os.pipe()
    os.write(sink, path.read_bytes())
    os.close(sink)
    assert findings(f"/dev/fd/{source}", *CHECKS[:-1]) == found[1:]
    os.close(source)


@pytest.mark.parametrize(("kind", "is_found"), [("nemo", True), ("hugging face", False)])
def test_a_path_from_the_current_folder(root, kind, is_found):
    path, _, _, found = corpus(root, kind)
    audio = root / FORMATS[kind][1]
    audio.rename(root / audio.name)
    assert (findings(path, *CHECKS) == found) == is_found


@pytest.mark.parametrize("kind", ["wenet", "funasr", "speechbrain"])
def test_these_never_look_beside_the_manifest(root, kind):
    path, *_ = corpus(root, kind)
    (root / "wavs").rename(path.parent / "wavs")
    said = refusal(path, "--read-data", "--write-clean", "clean")
    assert f"relative paths start at {root}." in said and "Every utterance" in said


def test_nemos_parts_of_a_file_and_its_other_keys(root):
    soundfile.write("long.wav", np.r_[np.sin(np.arange(8000)), np.zeros(8000)], 8000)
    (root / "said.txt").write_text("b" * 40)
    line = partial(as_json, audio_filepath="long.wav", duration=0.5)
    lines = [
        *(line(text="a", offset=offset) for offset in (0, 0.5, 1.0, 2.5, 0.5)),
        line(text_filepath="said.txt", offset=0.1),
        line(normalized_text="a", offset=0.2),
        line(text="a", offset=0.3, duration=2.3),
        as_json(audio_filepath="long.wav", text="a"),
        line(text="a", duration="0.5"),
        as_json(audio_filename=["long.wav", "gone.wav"], duration=0.5, offset=0.4, text="a"),
        as_json(audio_filepath="_in_tar.wav", duration=1, text="a", shard_id=0),
    ]
    found = incidents(write(root / "m.json", lines), *CHECKS)
    assert [(e["details"]["line"], e["code"], e["details"]["leaves_out"]) for e in found] == [
        (3, "constant-input", False),
        (4, "load-error", True),
        (5, "duplicate-id", False),
        (6, "unalignable", True),
        (8, "load-error", True),
        (9, "bad-manifest", True),
        (10, "bad-manifest", True),
        (11, "load-error", True),
    ]
    assert "long.wav from 2.5 s" in found[1]["message"]


@needs_shared
def test_the_lengths_of_the_files_give_the_56_unalignable_digits(root):
    from trainguard.tools.demo.corpus import WORDS

    clips = (SHARED / "fsdd" / "recordings").iterdir()
    lines = [as_json(key=each.stem, wav=str(each), txt=WORDS[int(each.name[0])]) for each in clips]
    checks = "--tokens", "chars", "--subsampling", "conformer", "--read-data"
    wanted = (SHARED / "fsdd" / "unalignable.txt").read_text().split()
    found = findings(write(root / "data.list", lines), *checks)
    assert sorted(found) == sorted(("unalignable", name) for name in wanted)


def test_mp3_and_two_channels(root):
    (root / "clips").mkdir()
    noise = np.random.default_rng(0).normal(0, 0.1, (48000, 2))
    for name, samples in (("a.mp3", noise[:, 0]), ("b.flac", noise), ("c.wav", noise[:0])):
        soundfile.write(root / "clips" / name, samples, 48000)
    lines = ["client_id\tpath\tsentence", "s\ta.mp3\ta", "s\tb.flac\tb", "s\tc.wav\tc"]
    assert [name for _, name in findings(write(root / "a.tsv", lines), *CHECKS)] == ["c.wav"]


def test_wenets_start_and_end(root):
    make_cut(root, "a", 2.0)
    spans = {"fits": (1, 2), "short": (1, 1.05), "back": (1, 0.5), "past": (1, 3)}
    lines = [as_json(key=k, wav="a.wav", txt="a", start=s, end=e) for k, (s, e) in spans.items()]
    found = [("too-short", "short"), ("bad-length", "back")]
    assert findings(write(root / "data.list", lines)) == found
    assert findings("data.list", "--read-data") == [*found, ("load-error", "past")]


def test_speechbrains_samples_variables_and_ids(root, monkeypatch):
    make_cut(root, "a", 2.0)
    spans = ["all,2.0,0,0", "half,2.0,8000,16000", "few,2.0,80,400", "seconds,1.0,0.5,1.5"]
    lines = [f"{span}, $corpus_root/a.wav, a" for span in [*spans, spans[0]]]
    path = write(root / "train.csv", ["ID,duration,start,stop,wav,wrd", *lines])
    assert "path holds a variable" in command("scan", path, "--read-data").output
    monkeypatch.setenv("corpus_root", str(root))
    found = findings(path, "--read-data", "--write-clean", "clean.csv")
    assert found == [("too-short", "few"), ("duplicate-id", "all")]
    if find_spec("speechbrain") is None:
        pytest.skip("needs speechbrain")
    # SpeechBrain's lazy modules raise when a later test looks through `sys.modules`.
    script = (
        "from speechbrain.dataio.dataio import load_data_csv\n"
        "print(*load_data_csv('clean.csv', {'corpus_root': ''}))"
    )
    assert run_python("-c", script, cwd=root).stdout.split() == ["all", "half", "seconds"]


def test_what_training_takes_is_only_advice(root):
    for name, rate in (("a", 8000), ("b", 8000), ("c", 16000)):
        make_cut(root, name, 0.5, rate=rate)
    lines = ["ID,duration,wav,wrd", "a,0.5,a.wav,a", "b,3,b.wav,b", "c,0.5,c.wav,c"]
    found = findings(write(root / "a.csv", lines), "--read-data", "--write-clean", "b.csv")
    assert found == [("load-error", "b"), ("mixed-sampling-rate", "c")]
    assert (root / "b.csv").read_text().splitlines() == lines


def test_columns_that_an_audio_folder_only_carries_decide_nothing(root):
    lines = ["id,file_name,duration,start,text", "1,a.wav,-1,x,a", "1,b.wav,n/a,9,b", "2,c.wav,1,,"]
    assert findings(write(root / "metadata.csv", lines)) == [("empty-text", "c.wav")]


def test_the_splits_of_an_audio_folder_may_share_names(root):
    for split in ("train", "test"):
        make_clips(root / "set" / split)
        write(root / "set" / split / "metadata.csv", ["file_name,text", "clip0.wav,a"])
    assert findings("set", "--read-data") == []
    assert "different folders" in refusal("set", "--write-clean", "clean.csv")
    assert "so move it to" in command("scan", "set/test", "--write-clean", "clean.csv").output


def test_only_like_manifests_are_joined(root):
    (root / "a.csv").write_text("file_name,text\na.wav,a")
    write(root / "b.csv", ["File Name,Text", "b.wav,b"])
    assert findings("a.csv", "b.csv", "--write-clean", "out.csv") == []
    assert (root / "out.csv").read_text() == "file_name,text\na.wav,a\nb.wav,b\n"
    for other in (["text,file_name", "c,c.wav"], [as_json(key="c", wav="c.wav", txt="c")]):
        assert "cannot join" in refusal("a.csv", write(root / "c", other), "--write-clean", "d.csv")


def test_a_url_is_fetched_only_on_request(root):
    make_clips(root)
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/clip{{}}.wav"
        lines = [as_json(key=f"u{n}", source=url.format(n), target="a") for n in range(2)]
        try:
            assert findings(write(root / "a.jsonl", lines), "--read-data") == asked == []
            assert findings("a.jsonl", "--read-data", "--allow-commands") == [("load-error", "u1")]
        finally:
            server.shutdown()
    assert asked == ["/clip0.wav", "/clip1.wav"]


def test_a_decoder_that_this_machine_lacks_is_no_fault_of_the_file(root, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name in ("a.m4a", "b.wav"):
        (root / name).write_bytes(b"not to be decoded")
    path = write(root / "metadata.csv", ["file_name,text", "a.m4a,a", "b.wav,b"])
    assert findings(path, "--read-data") == [("load-error", "b.wav")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"PK\x03\x04 and more", "Save it as CSV"),
        (b"one line\nand another\n", "no manifest that trainguard knows"),
        (b'{\n "a": {"wav": "a.wav"}\n}', "an entry for each id"),
        (b'{\n "wav": "a.wav"\n}', "one JSON object on each line"),
        (b"file_name,text\n", "holds no utterances"),
    ],
)
def test_what_is_no_manifest(root, content, words):
    (root / "train.csv").write_bytes(content)
    assert words in refusal("train.csv")
    assert "such as train.csv" in refusal(root)
