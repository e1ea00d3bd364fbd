"""`trainguard scan` on Kaldi's data folders and on lhotse's Shar."""

import tarfile

import numpy as np
import pytest
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter
from lhotse.kaldi import load_kaldi_data_dir

from ..speech import make_cut, make_cuts
from .commands import command
from .manifests import CHECKS, TEXTS, expected, findings, incidents, make_clips, refusal, write


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def kaldi(root, files, name="train"):
    for file, lines in files.items():
        write(root / name / file, lines)
    return root / name


def contents(folder):
    return {path.name: path.read_text().splitlines() for path in folder.iterdir()}


@pytest.mark.parametrize("given", ["train", "train/wav.scp", "train/text"])
def test_a_kaldi_folder_in_any_order(root, given):
    make_clips(root)
    files = {
        "wav.scp": [f"u{n} clip{n}.wav" for n in range(5)],
        "text": [f"u{n}\t {text}" for n, text in enumerate(TEXTS)][::-1],
        "utt2spk": [f"u{n} {speaker}" for n, speaker in enumerate("aabbc")],
        "spk2utt": ["a u0 u1", "b u2 u3", "c  u4"],
        "spk2gender": ["a f", "b m", "c f"],
        "frame_shift": ["0.01"],
    }
    data = kaldi(root, files)
    assert findings(given, *CHECKS, "--write-clean", "clean") == expected("u{}")
    assert contents(data) == files
    assert contents(root / "clean") == {
        "wav.scp": ["u0 clip0.wav", "u4 clip4.wav"],
        "text": ["u4\t four", "u0\t zéro"],
        "utt2spk": ["u0 a", "u4 c"],
        "spk2utt": ["a u0", "c  u4"],
        "spk2gender": ["a f", "c f"],
        "frame_shift": ["0.01"],
    }
    for out in ("train", "train/clean", "clean", ".", "clip0.wav"):
        assert "--write-clean" in refusal(given, "--write-clean", out)


def test_segments(root):
    for name in "ab":
        make_cut(root, name, 2.0)
    segments = {
        "first": "a 0 1",
        "rest": "a 1 -1",
        "over": "a 1 2.05",
        "tiny": "a 1 1.05",
        "past": "b 1 2.6",
        "lost": "c 0 1",
        "torn": "a 0",
        "mute": "a 0 1",
    }
    files = {
        "segments": [f"{key} {value}" for key, value in segments.items()],
        "wav.scp": ["a a.wav", "b b.wav"],
        "reco2dur": ["a 2.0", "b 2.0"],
        "text": [f"{key} word" for key in [*segments, "extra"] if key != "mute"],
        "utt2spk": [f"{key} s" for key in segments],
    }
    found = incidents(kaldi(root, files), "--read-data", "--write-clean", "clean")
    assert [(each["code"], *each["ids"]) for each in found] == [
        ("too-short", "tiny"),
        ("load-error", "past"),
        ("load-error", "lost"),
        ("bad-manifest", "torn"),
        ("empty-text", "mute"),
        ("load-error", "extra"),
    ]
    assert found[-1]["message"].startswith(f"{root}/train/text line 8: extra has no line")
    recordings, supervisions, _ = load_kaldi_data_dir("clean", 8000)
    assert [each.id for each in recordings] == ["a"]
    assert [each.id for each in supervisions] == ["first", "rest", "over"]
    assert findings("clean", "--read-data") == []


def test_a_first_recording_that_is_lost_does_not_end_the_scan(root):
    segments = [*(f"a{n} a {n} {n + 1}" for n in range(300)), "b0 b 0 1"]
    data = kaldi(root, {"segments": segments, "wav.scp": ["b b.wav"]})
    assert len(findings(data, "--write-clean", "clean")) == 300
    assert contents(root / "clean") == {"segments": ["b0 b 0 1"], "wav.scp": ["b b.wav"]}


def test_a_repeated_id_keeps_its_good_line(root):
    files = {
        "wav.scp": ["a a.wav", "a other.wav", "b", "b b.wav", "c c.wav"],
        "text": ["a one", "b two", "c three", "c drei"],
        "utt2spk": ["a s", "a s", "b s"],
    }
    found = findings(kaldi(root, files), "--write-clean", "clean")
    assert [name for _, name in found] == ["a", "b", "c", "c"]
    assert contents(root / "clean") == {
        "wav.scp": ["a a.wav", "b b.wav", "c c.wav"],
        "text": ["a one", "b two", "c three"],
        "utt2spk": ["a s", "b s"],
    }


def test_a_pipe_runs_only_on_request_and_once_for_its_segments(root):
    make_cut(root, "a", 2.0)
    files = {
        "wav.scp": ["a echo >> ran; cat a.wav |", "b cat gone.wav |", "c no-such-program |"],
        "segments": ["a1 a 0 1", "a2 a 1 2", "b1 b 0 1", "c1 c 0 1"],
    }
    said = command("scan", kaldi(root, files), "--read-data", "--write-clean", "clean")
    assert said.exit_code == 0 and "The data of 4 utterances was not read" in said.output
    assert not (root / "ran").exists() and contents(root / "clean") == files
    assert findings("train", "--read-data", "--allow-commands") == [("load-error", "b1")]
    assert (root / "ran").read_text() == "\n"


def test_kaldis_lengths_and_stored_features(root):
    (root / "feats.ark").touch()
    (root / "audio.ark").touch()
    files = {
        "wav.scp": ["a moved.wav", "b moved.wav", "c audio.ark:17", "d moved.wav"],
        "text": [f"{key} abcdefghijkl" for key in "abcd"],
        "feats.scp": ["a feats.ark:2", "b feats.ark:99", "d gone.ark:2"],
        "utt2num_frames": ["a 100", "b 10", "d 100"],
        "utt2dur": ["a 1", "b 1", "c 0.05", "d 1"],
    }
    found = findings(kaldi(root, files), "--tokens", "chars", "--read-data")
    assert found == [("unalignable", "b"), ("too-short", "c"), ("load-error", "d")]


def test_a_segment_with_stored_features_outlives_its_audio(root):
    (root / "feats.ark").touch()
    make_cut(root, "a", 0.5)
    files = {"wav.scp": ["a a.wav"], "segments": ["u a 0 2"], "feats.scp": ["u feats.ark:2"]}
    found = findings(kaldi(root, files), "--read-data", "--write-clean", "clean")
    assert found == [("load-error", "u")] and contents(root / "clean") == files


@pytest.fixture
def shar(root):
    """Two shards of three cuts, of which cut1 is silent and cut4 has no text."""
    cuts = make_cuts(root, 6)
    cuts[1] = cuts[1].perturb_volume(0.0, affix_id=False)
    cuts[4].supervisions[0].text = None
    extractor = Fbank(FbankConfig(sampling_rate=8000, num_mel_bins=6))
    storage = NumpyFilesWriter(root / "feats")
    cuts = [cut.compute_and_store_features(extractor, storage) for cut in cuts]
    for cut in cuts:
        cut.remark = f"of {cut.id}"
    (root / "shar").mkdir()
    fields = {"recording": "wav", "features": "numpy", "remark": "jsonl"}
    CutSet.from_cuts(cuts).to_shar(root / "shar", fields=fields, shard_size=3)
    for path in root.glob("*.wav"):
        path.unlink()
    return root / "shar"


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_clean_copy_of_a_shar_folder_loads(root, shar, jobs):
    found = findings(shar, "--read-data", "--jobs", jobs, "--write-clean", "clean")
    assert found == [("constant-input", "cut1"), ("empty-text", "cut4")]
    before = [cut for cut in CutSet.from_shar(in_dir=shar) if cut.id != "cut4"]
    after = list(CutSet.from_shar(in_dir="clean"))
    assert [cut.remark for cut in after] == [f"of {cut.id}" for cut in before]
    for old, new in zip(before, after):
        assert np.array_equal(old.load_audio(), new.load_audio())
        assert np.array_equal(old.load_features(), new.load_features())


def test_a_shar_folder_that_lacks_a_tar_file_is_refused(shar):
    (shar / "recording.000001.tar").unlink()
    assert "cuts.000001.jsonl.gz has no recording file" in refusal(shar)


def test_one_shard_with_and_without_its_data(root, shar):
    shard = shar / "cuts.000000.jsonl.gz"
    assert findings(shard, "--read-data") == [("constant-input", "cut1")]
    assert "name a new or an empty folder" in refusal(shard, "--write-clean", "clean.jsonl.gz")
    said = command("scan", shard.rename(root / shard.name), "--read-data")
    assert said.exit_code == 0 and "3 cuts was not read: its Shar tar file" in said.output


@pytest.mark.parametrize("flags", [["--read-data"], []])
def test_a_damaged_tar_file_writes_nothing(root, shar, flags):
    tar = shar / "recording.000001.tar"
    with tarfile.open(tar) as file:
        end = file.getmembers()[4].offset
    for size in (end, end + 700):
        whole = tar.read_bytes()
        tar.write_bytes(whole[:size])
        assert "truncated or damaged" in refusal(shar, *flags, "--write-clean", "clean")
        tar.write_bytes(whole)
    assert not list(root.glob("*clean*"))


def test_a_tar_file_of_other_cuts_blames_none(shar):
    (shar / "recording.000000.tar").write_bytes((shar / "recording.000001.tar").read_bytes())
    assert "out of step" in refusal(shar, "--read-data")
