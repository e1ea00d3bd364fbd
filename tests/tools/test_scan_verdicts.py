"""The verdict of `trainguard scan` is that of training, and it says what it assumed."""

import json

import numpy as np
import pytest
import sentencepiece
import torch
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter

from trainguard.tools.scan.tokens import tokenizer

from ..speech import make_cut, make_cuts
from .commands import command
from .manifests import as_json, findings, refusal, save, write


def listed(folder, texts, seconds=0.5):
    durations = seconds if isinstance(seconds, list) else [seconds] * len(texts)
    lines = [
        as_json(audio_filepath=f"u{n}", duration=duration, text=text)
        for n, (text, duration) in enumerate(zip(texts, durations))
    ]
    return write(folder / "manifest.json", lines)


def test_stored_features_decide(tmp_path):
    extractor = Fbank(FbankConfig(sampling_rate=8000, num_mel_bins=6))
    storage = NumpyFilesWriter(tmp_path / "feats")
    cuts = [cut.compute_and_store_features(extractor, storage) for cut in make_cuts(tmp_path, 5)]
    (tmp_path / "cut1.wav").unlink()
    make_cut(tmp_path, "cut2", 0.1)
    source = cuts[3].recording.sources[0]
    source.type, source.source = "command", f"touch {tmp_path / 'ran'}"
    for cut in cuts[3:]:
        np.save(tmp_path / "feats" / cut.features.storage_key, cut.load_features() * np.nan)
    (tmp_path / "cut4.wav").unlink()
    path, out = save(tmp_path, cuts), tmp_path / "out.jsonl"
    assert findings(path, "--read-data", "--write-clean", out) == [
        ("load-error", "cut2"),
        ("non-finite-input", "cut3"),
        ("non-finite-input", "cut4"),
    ]
    assert list(CutSet.from_file(out).ids) == ["cut0", "cut1", "cut2"]
    assert "audio of 1 cut cannot be loaded: cut1." in command("scan", path, "--read-data").output
    assert not (tmp_path / "ran").exists()


def test_a_name_that_lhotse_would_give_to_a_shell_is_not_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cut, name = make_cut(tmp_path, "a"), "a;touch ran;.sph"
    (tmp_path / "a.wav").rename(name)
    cut.recording.sources[0].source = name
    for path in (save(tmp_path, [cut]), write(tmp_path / "a.csv", ["path,text", f"{name},a"])):
        assert "--allow-commands" in command("scan", path, "--read-data").output
    assert not (tmp_path / "ran").exists()


def test_the_pruned_loss_takes_four_tokens_a_frame(tmp_path):
    path = listed(tmp_path, ["a" * 10, "a" * 40, "a" * 41], 0.1)
    rnnt = "--tokens", "chars", "--loss", "rnnt"
    assert findings(path, *rnnt) == [("unalignable", "u2")]
    assert findings(path, *rnnt, "--prune-range", 6) == []
    assert findings(path, *rnnt, "--prune-range", 0) == []
    assert (
        "more tokens than output frames in 1 utterance: u1." in command("scan", path, *rnnt).output
    )
    assert "goes with --loss rnnt" in refusal(path, "--prune-range", 5)


@pytest.mark.k2
@pytest.mark.parametrize("count", [40, 41])
def test_k2_agrees(tmp_path, count):
    k2 = pytest.importorskip("k2")
    torch.manual_seed(0)
    am, lm = torch.randn(2, 50, 4), torch.randn(2, count + 1, 4)
    symbols = torch.ones(2, count, dtype=torch.long)
    boundary = torch.tensor([[0, 0, count, 10], [0, 0, 5, 50]])
    _, grads = k2.rnnt_loss_simple(lm, am, symbols, 0, boundary, return_grad=True)
    ranges = k2.get_rnnt_prune_ranges(*grads, boundary, 5)
    logits = sum(k2.do_rnnt_pruning(am, lm, ranges))
    loss = k2.rnnt_loss_pruned(logits, symbols, ranges, 0, boundary)
    # k2 1.24 widens the range of the whole batch where 1.23 gives no path.
    fits = bool(loss.isfinite()) and ranges.shape[2] == 5
    path = listed(tmp_path, ["a" * count], 0.1)
    assert (findings(path, "--tokens", "chars", "--loss", "rnnt") == []) == fits


def test_a_byte_level_model_is_blamed_and_no_utterance(tmp_path):
    texts = ["你好", "世界", "早上好", "谢谢", "再见", "晚安"]
    as_bytes = ["".join(chr(256 + byte) for byte in text.encode()) for text in texts]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(as_bytes * 9),
        model_prefix=tmp_path / "bbpe",
        vocab_size=30,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    tokens, out = ("--tokens", tmp_path / "bbpe.model"), tmp_path / "out.json"
    path = listed(tmp_path, [as_bytes[0], *texts * 2])
    said = refusal(path, *tokens, "--json", "--write-clean", out)
    assert "fails 12 of 13 transcripts" in said and "byte-level" in said
    assert '"ids"' not in said and not out.exists()
    # A first part that is bad says nothing of the tokenizer.
    assert len(findings(listed(tmp_path, texts + as_bytes), *tokens)) == 6


def test_nor_are_utterances_blamed_for_the_wrong_subsampling(tmp_path):
    said = refusal(listed(tmp_path, ["abcdef"] * 6), "--tokens", "chars", "--subsampling", 40)
    assert "fails 6 of 6" in said and "--subsampling" in said


def test_it_says_what_it_assumed_and_nothing_that_it_was_told(tmp_path):
    path = save(tmp_path, make_cuts(tmp_path, 2))
    said = command("scan", path).output
    assert "Without --tokens" in said and "Without --read-data" in said
    said = command("scan", path, "--tokens", "chars").output
    assert "Assumed no subsampling (--subsampling); a frame every 10 ms" in said and "CTC" in said
    told = "--subsampling", 1, "--frame-shift", 10, "--loss", "ctc", "--read-data"
    said = command("scan", path, "--tokens", "chars", *told).output
    assert said == "2 cuts scanned: 0 findings, 0 to leave out.\n"
    no_lengths = write(tmp_path / "metadata.csv", ["file_name,text", "a.wav,a"])
    assert "The length of 1 utterance is not known" in command("scan", no_lengths).output


@pytest.mark.parametrize(
    ("seconds", "outliers"),
    [([5, 1200], ["u1"]), ([1, 1, 1, 35], []), ([14, 14, 14, 130], []), ([900, 1200, 5], [])],
)
def test_an_utterance_far_longer_than_the_rest_is_pointed_out_and_kept(tmp_path, seconds, outliers):
    path, out = listed(tmp_path, ["a"] * len(seconds), seconds), tmp_path / "out.json"
    assert findings(path, "--write-clean", out) == [("long-outlier", name) for name in outliers]
    assert out.read_text() == path.read_text()
    assert findings(path, "--max-frames", 200_000) == []


def test_a_long_cut_is_an_outlier_unless_it_is_noise(tmp_path):
    speech = [*make_cuts(tmp_path, 3), make_cut(tmp_path, "long", 50)]
    noise = save(tmp_path, [speech[3].drop_supervisions().with_id("noise")], "noise.jsonl")
    assert findings(noise, save(tmp_path, speech)) == [("long-outlier", "long")]


@pytest.mark.parametrize("language", [None, "eng"])
def test_a_vocab_json_counts_as_wav2vec2_does(tmp_path, language):
    vocabulary = {symbol: n for n, symbol in enumerate(["<pad>", "<unk>", "|", *"abcé"])}
    path = tmp_path / "vocab.json"
    path.write_text(json.dumps({language: vocabulary} if language else vocabulary), "utf-8-sig")
    assert tokenizer(str(path))("aé <unk> X") == (["a", "é", "|", "<unk>", "|", None], 1)
    found = findings(listed(tmp_path, ["ab c", "AB C", "ab " * 20]), "--tokens", path)
    assert found == [("unknown-tokens", "u1"), ("unalignable", "u2")]


@pytest.mark.parametrize("kind", ["BPE", "BPE with no unknown", "Unigram", "WordPiece", "bytes"])
def test_a_tokenizer_json_counts_as_its_library_does(tmp_path, kind):
    tokenizers = pytest.importorskip("tokenizers")
    name = kind.split()[0].replace("bytes", "BPE")
    unknown = {"unk_token": "[UNK]"} if kind in ("BPE", "WordPiece") else {}
    model = tokenizers.Tokenizer(getattr(tokenizers.models, name)(**unknown))
    options = {"unk_token": "[UNK]"} if kind == "Unigram" else {}
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if kind == "bytes":
        model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        options = {"initial_alphabet": model.pre_tokenizer.alphabet()}
    trainer = getattr(tokenizers.trainers, name.replace("BPE", "Bpe") + "Trainer")
    model.train_from_iterator(
        ["one two", "two three"] * 9,
        trainer(special_tokens=["[UNK]"], show_progress=False, **options),
    )
    wanted = model.encode("one two three").ids
    model.enable_padding(length=50)
    model.enable_truncation(2)
    model.save(str(tmp_path / "tokenizer.json"))
    encode = tokenizer(str(tmp_path / "tokenizer.json"))
    assert encode("one two three") == (wanted, 0)
    assert bool(encode("你好")[1]) == (kind != "bytes")
    if kind == "bytes":
        (tmp_path / "vocab.json").write_text(json.dumps(model.get_vocab()))
        tokens, missed = tokenizer(str(tmp_path / "vocab.json"))("one two你")
        assert (tokens[:2], len(tokens), missed) == (["one", "Ġtwo"], 5, 0)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"a": 1', "is not JSON"),
        ('{"unk_token": "<unk>"}', "neither a vocab.json"),
        ('{"eng": {"a": 1}, "deu": {"a": 1}}', "for each of eng, deu"),
        ('{"model": {"type": "none"}, "version": "1.0"}', "--tokens"),
    ],
)
def test_other_json_is_no_tokenizer(tmp_path, content, words):
    (tmp_path / "t.json").write_text(content)
    assert words in refusal(listed(tmp_path, ["a"]), "--tokens", tmp_path / "t.json")
