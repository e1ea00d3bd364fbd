"""`trainguard scan` on the variants of each format that toolkits and corpora have."""

import numpy as np
import pytest
import soundfile
import torch

from trainguard.tools.scan.entries import number
from trainguard.tools.scan.tokens import subsampling

from .commands import command
from .manifests import as_json, corpus, findings, incidents, make_clips, refusal, write

CLIPS = 0, 2, 3, 4


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_clips(tmp_path / "wavs")
    return tmp_path


@pytest.mark.parametrize(("name", "layers"), [("nemo-conformer", 2), ("fastconformer", 3)])
def test_nemos_encoders_pad(name, layers):
    stack = torch.nn.Sequential(*(torch.nn.Conv1d(1, 1, 3, 2, 1) for _ in range(layers)))
    for frames in range(1, 40):
        assert subsampling(name)(frames) == stack(torch.zeros(1, frames)).shape[1]


def test_wav2vec2_is_given_no_fewer_frames_than_it_has():
    for samples in range(400, 4000, 7):
        frames = samples
        for kernel, stride in zip((10, 3, 3, 3, 3, 2, 2), (5, 2, 2, 2, 2, 2, 2)):
            frames = (frames - kernel) // stride + 1
        assert subsampling("wav2vec2")((samples + 80) // 160) == frames


def test_a_nemo_manifest_is_told_of_nemos_encoders(root):
    path, checks = corpus(root, "nemo")[0], ("--tokens", "chars", "--subsampling")
    assert "nemo-conformer" in command("scan", path, *checks, "conformer").output
    assert "nemo-conformer" not in command("scan", path, *checks, "fastconformer").output


def test_a_quotation_that_spans_utterances_joins_no_rows(root):
    texts = ['"so he said', "and more", "and more", 'the end"']
    lines = [f"wavs/clip{n}.wav\t{text}" for n, text in enumerate(texts)]
    path = write(root / "list.tsv", ["path\ttext", *lines])
    assert findings(path, "--read-data", "--write-clean", "clean.tsv") == [
        ("load-error", "wavs/clip1.wav")
    ]
    assert (root / "clean.tsv").read_text().splitlines()[1:] == [lines[0], *lines[2:]]


def test_a_row_that_holds_a_columns_number_is_no_header(root):
    path = write(root / "list.tsv", [f"{n}\twavs/clip{n}.wav\tword" for n in range(5)])
    found = findings(path, "--read-data", "--columns", "audio=2,text=3")
    assert found == [("load-error", "wavs/clip1.wav")]


def test_espnet_lists_a_file_for_each_channel(root):
    write(
        root / "data/wav.scp",
        ["a wavs/clip0.wav wavs/clip2.wav", "b wavs/clip1.wav wavs/clip3.wav"],
    )
    assert [each for each in findings("data", "--read-data") if each[0] == "load-error"] == [
        ("load-error", "b")
    ]


def test_audio_in_an_archive_is_unread_unless_the_archive_is_gone(root):
    (root / "all.zip").write_bytes(b"data")
    path = write(root / "list.tsv", ["id\taudio\ttext", "a\tall.zip:0:4\tx", "b\tgone.zip:0:4\tx"])
    assert findings(path, "--read-data") == [("load-error", "b")]
    write(root / "data/wav.scp", ["a all.zip:2", "b gone.ark:12"])
    assert findings("data", "--read-data") == [("load-error", "b")]
    assert "takes --read-data" not in command("scan", "data", "--read-data").output


def test_an_empty_file_is_broken_whatever_program_it_needs(root):
    (root / "empty.m4a").touch()
    path = write(root / "list.csv", ["path,text", "empty.m4a,x", "wavs/clip0.wav,x"])
    assert findings(path, "--read-data") == [("load-error", "empty.m4a")]


def test_one_stereo_file_among_mono_ones_is_pointed_out(root):
    mono, rate = soundfile.read("wavs/clip0.wav")
    soundfile.write(root / "wavs/clip1.wav", np.stack([mono, mono], 1), rate)
    lines = [as_json(audio_filepath=f"wavs/clip{n}.wav", duration=0.5, text="x") for n in range(5)]
    path = write(root / "train.json", lines)
    (found,) = incidents(path, "--read-data")
    assert (found["ids"], found["details"]["leaves_out"]) == (["wavs/clip1.wav"], False)


def test_speechbrain_cannot_load_a_dollar_sign(root):
    lines = ["ID,duration,wav,wrd", "a,0.5,wavs/clip0.wav,costs $5", "b,0.5,wavs/clip2.wav,x"]
    assert findings(write(root / "train.csv", lines)) == [("bad-manifest", "a")]


def test_a_speaker_is_never_taken_for_the_text(root):
    texts = ["one two", "three four", "", "five six"]
    middle = write(root / "a.csv", [f"clip{n}|theo|{text}" for n, text in zip(CLIPS, texts)])
    assert findings(middle) == [("empty-text", "clip3")]
    last = write(root / "b.txt", [f"clip{n}|{text}|p22{n}" for n, text in zip(CLIPS, texts)])
    assert "--columns text=" in refusal(last)


def test_spans_that_are_not_read_are_mentioned_and_make_no_duplicates(root):
    rows = ["wavs/clip0.wav,00:00:00.0,00:00:00.2,x", "wavs/clip0.wav,00:00:00.2,00:45:00,x"]
    path = write(root / "list.csv", ["path,start_time,end_time,text", *rows])
    assert findings(path, "--read-data") == []
    assert "start_time, end_time" in command("scan", path).output
    named = "--columns", "start=start_time,end=end_time"
    assert findings(path, "--read-data", *named) == [("load-error", "wavs/clip0.wav")]
    assert number("1:02:03,5", "end") == 3723.5


def test_an_audio_column_of_hugging_face_is_an_object(root):
    lines = [as_json(audio={"path": f"wavs/clip{n}.wav"}, text="x") for n in (0, 1)]
    found = findings(write(root / "data.jsonl", lines), "--read-data")
    assert found == [("load-error", "wavs/clip1.wav")]


def test_a_line_that_ends_after_its_speaker_has_no_text(root):
    path = write(root / "a.txt", ["clip0|0|one two", "clip2|0", "clip3|1|three four"])
    assert findings(path) == findings(path, "--columns", "text=3") == [("empty-text", "clip2")]


def test_a_stray_bar_costs_its_line(root):
    path = write(root / "a.txt", ["clip0|one", "clip2|this|or that", "clip3|three"])
    assert findings(path) == [("bad-manifest", "clip2")]


def test_a_first_row_that_names_audio_is_no_header(root):
    path = write(root / "a.tsv", [f"wavs/clip{n}.wav\tword" for n in CLIPS])
    assert "'1', '2'" in refusal(path)


def test_a_table_that_its_toolkit_cannot_read_is_said_to_be_so(root):
    lines = ["ID,duration,wav,wrd", "a,1,wavs/clip0.wav,x"]
    assert "cannot read it" not in command("scan", write(root / "a.csv", lines)).output
    for saved in ["My corpus", *lines], [line.replace(",", ";") for line in lines]:
        assert "cannot read it" in command("scan", write(root / "a.csv", saved)).output


def test_hugging_face_reads_the_german_for_zero_as_missing(root):
    path = write(root / "metadata.csv", ["file_name,text", "wavs/clip0.wav,null"])
    assert findings(path) == [("bad-manifest", "wavs/clip0.wav")]
    assert "in its place" in command("scan", path, "--write-clean", "clean.csv").output


def test_nemos_text_may_come_in_spans_and_need_not_be_normalised(root):
    texts = [[{"str": "a", "lang": "en"}, {"str": "b", "lang": "de"}], "AB"]
    lines = [as_json(audio_filepath=f"{n}.wav", duration=1, text=t) for n, t in enumerate(texts)]
    tokens = write(root / "tokens.txt", ["a 0", "b 1", "<space> 2"])
    (found,) = incidents(write(root / "a.json", lines), "--tokens", tokens)
    assert (found["code"], found["ids"]) == ("unknown-tokens", ["1.wav"])
    assert not found["details"]["leaves_out"]


def test_a_file_that_cannot_seek_is_sound(root):
    soundfile.write("gsm.wav", *soundfile.read("wavs/clip0.wav"), subtype="GSM610")
    assert findings(write(root / "a.csv", ["path,text", "gsm.wav,x"]), "--read-data") == []


@pytest.mark.skipif("MP3" not in soundfile.available_formats(), reason="libsndfile has no MP3")
def test_an_mp3_is_truncated_only_if_it_states_its_length(root):
    soundfile.write("a.mp3", np.random.default_rng(0).normal(0, 0.1, 48000), 16000)
    whole, path = (root / "a.mp3").read_bytes(), write(root / "a.csv", ["path,text", "a.mp3,x"])
    (root / "a.mp3").write_bytes(whole[: len(whole) * 4 // 5])
    assert findings(path, "--read-data") == [("load-error", "a.mp3")]
