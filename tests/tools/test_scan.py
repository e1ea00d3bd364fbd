import functools
import gzip
import json
import operator
import tracemalloc

import numpy as np
import pytest
import sentencepiece
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter, Recording, SupervisionSegment

from trainguard.incidents import journal
from trainguard.tools.scan.manifest import LINE_LIMIT

from ..helpers import SHARED, needs_shared
from ..speech import loader_of, make_cut, make_cuts
from .commands import command
from .manifests import findings, incidents, journal_lines, save


@pytest.fixture
def cuts(tmp_path):
    cuts = make_cuts(tmp_path, 6)
    cuts[1].supervisions[0].duration = 3.0
    cuts[2].supervisions[0].text = None
    cuts[3].supervisions[0].text = ""
    cuts[4].supervisions = []
    return [
        *cuts,
        make_cut(tmp_path, "tiny", 0.05),
        make_cut(tmp_path, "two", 1.0, extra=[(0.2, 0.3)]),
        make_cut(tmp_path, "wide", rate=16000),
        make_cut(tmp_path, "mixed").pad(1.0, preserve_id=True),
        cuts[0],
    ]


EXPECTED = [
    ("load-error", "cut1"),
    ("empty-text", "cut2"),
    ("empty-text", "cut3"),
    ("supervision-mismatch", "cut4"),
    ("too-short", "tiny"),
    ("supervision-mismatch", "two"),
    ("duplicate-id", "cut0"),
    ("mixed-sampling-rate", "wide"),
]


@pytest.mark.parametrize("name", ["c.jsonl", "c.jsonl.gz", "c.json", "c.json.gz"])
def test_every_finding_is_reported_and_the_clean_manifest_trains(make_guard, tmp_path, cuts, name):
    out = tmp_path / "out" / name
    assert findings(save(tmp_path, cuts, name), "--write-clean", out) == EXPECTED
    clean = list(CutSet.from_file(out))
    assert [cut.id for cut in clean] == ["cut0", "cut3", "cut5", "mixed"] and clean[0] == cuts[0]
    guard = make_guard("strict")
    assert len(list(guard.loader(loader_of(clean)))) == 1


def test_the_table_and_the_journal_format(tmp_path, cuts):
    path = save(tmp_path, cuts)
    table = command("scan", path).output
    assert "cut tiny has 5 frames, under 9." in table
    assert "11 cuts scanned: 8 findings, 7 to leave out." in table
    (tmp_path / "incidents-rank0.jsonl").write_text("\n".join(journal_lines(path)))
    assert [i.details["line"] for i in journal.read(tmp_path, pytest.fail)] == [
        2,
        3,
        4,
        5,
        7,
        8,
        11,
        9,
    ]


@pytest.mark.parametrize("name", ["c.jsonl", "c.json"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
        lambda text: gzip.compress(text.rstrip().encode("utf-8-sig")),
    ],
)
def test_how_the_file_was_saved_changes_nothing(tmp_path, cuts, name, change):
    path = save(tmp_path, cuts, name)
    path.write_bytes(change(path.read_text()))
    assert findings(path, "--write-clean", tmp_path / "out.jsonl") == EXPECTED
    assert len(list(CutSet.from_file(tmp_path / "out.jsonl"))) == 4


@pytest.mark.parametrize(
    "broken", [b'{"id": "x", "sta', b"[1]", b'{"type": "MonoCut"}', b'"\xff"', b"[" * 10**5]
)
@pytest.mark.parametrize("at", [0, 2])
def test_a_broken_line_is_reported_with_its_number(tmp_path, cuts, broken, at):
    path = save(tmp_path, cuts)
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([*lines[:at], broken, *lines[at:]]))
    assert sorted(findings(path)) == sorted([("bad-manifest",), *EXPECTED])
    assert f"line {at + 1}: this is not a cut" in command("scan", path, "--json").stdout


def test_a_large_json_list_streams(tmp_path):
    cut = make_cut(tmp_path, "a")
    path = save(tmp_path, [cut.with_id(f"c{index % 699}") for index in range(700)], "c.json")
    (entry,) = incidents(path)
    line = entry["details"]["line"]
    assert entry["ids"] == ["c0"] and path.read_text().splitlines()[line].strip() == '"id": "c0",'


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("c.jsonl.gz", lambda data: data[:-30], "truncated"),
        ("c.json", lambda data: data[:-30], "truncated"),
        ("c.json", lambda data: data + data, "goes on after its list"),
        (
            "c.jsonl",
            lambda data: data + b"x" * (LINE_LIMIT + 1),
            "line 12 is past the limit of 16 MiB",
        ),
        ("c.jsonl", lambda data: b"", "holds no utterances"),
        ("c.jsonl", lambda data: b"a,b\n" * 500, "Its columns are 'a', 'b'"),
    ],
)
def test_a_file_that_cannot_be_scanned_writes_nothing(tmp_path, cuts, name, damage, words):
    path, out = save(tmp_path, cuts, name), tmp_path / "out.jsonl"
    path.write_bytes(damage(path.read_bytes()))
    out.write_text("earlier")
    result = command("scan", path, "--write-clean", out)
    assert result.exit_code == 2 and words in result.output and out.read_text() == "earlier"


def test_it_never_writes_over_its_input(tmp_path, cuts):
    path = save(tmp_path, cuts)
    (tmp_path / "link.jsonl").symlink_to(path)
    result = command("scan", path, "--write-clean", tmp_path / "link.jsonl")
    assert result.exit_code == 2 and "one of the inputs" in result.output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["nowhere.jsonl"], "Cannot read nowhere.jsonl"),
        (["--subsampling", "4"], "needs --tokens"),
        (["--tokens", "chars", "--subsampling", "whisper"], "conformer, zipformer"),
        (["--tokens", "nowhere.txt"], "Cannot read --tokens"),
        (["--tokens", __file__], "Expected a token and its id"),
        (["--write-clean", "out.txt"], ".jsonl or .json"),
    ],
)
def test_wrong_options(tmp_path, cuts, options, words):
    result = command("scan", save(tmp_path, cuts), *options)
    assert result.exit_code == 2 and words in result.output


@pytest.mark.parametrize(
    ("subsampling", "shift", "most"),
    [("conformer", "0.01", 12), ("zipformer", "10", 11), ("5", "0.01", 10), ("2", "0.02", 13)],
)
def test_alignability(tmp_path, subsampling, shift, most):
    letters = "abcdefghijklmnop"
    texts = {
        "fits": letters[:most],
        "long": letters[: most + 1],
        "repeat": "a" + letters[: most - 1],
    }
    path = save(tmp_path, [make_cut(tmp_path, name, 0.51, text) for name, text in texts.items()])
    options = ["--tokens", "chars", "--subsampling", subsampling, "--frame-shift", shift]
    assert findings(path, *options) == [("unalignable", "long"), ("unalignable", "repeat")]


@pytest.mark.parametrize("kind", ["model", "vocabulary", "letters"])
def test_tokenizer_files(tmp_path, kind):
    words = ["one two", "two three", "three one"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words * 9),
        model_prefix=tmp_path / "bpe",
        vocab_size=14,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(str(tmp_path / "bpe.model"))
    symbols = list("onetwhr") if kind == "letters" else [model.id_to_piece(i) for i in range(14)]
    (tmp_path / "tokens.txt").write_text(
        "".join(f"{s} {i}\r\n" for i, s in enumerate(symbols)), "utf-8-sig"
    )
    texts = {"fits": "one two", "long": "one two " * 7, "upper": "ONE TWO"}
    path = save(tmp_path, [make_cut(tmp_path, name, 0.5, text) for name, text in texts.items()])
    tokens = tmp_path / ("bpe.model" if kind == "model" else "tokens.txt")
    found = findings(path, "--tokens", tokens, "--subsampling", "4")
    assert found == [("unalignable", "long"), ("unknown-tokens", "upper")]


@pytest.mark.parametrize("jobs", [1, 2])
def test_read_data(tmp_path, jobs):
    cuts = make_cuts(tmp_path, 40)
    cuts[5] = cuts[5].perturb_volume(0.0, affix_id=False)
    for index, bins in ((20, 6), (21, 6), (22, 7), (23, 6)):
        extractor = Fbank(FbankConfig(sampling_rate=8000, num_mel_bins=bins))
        cuts[index] = cuts[index].compute_and_store_features(
            extractor, NumpyFilesWriter(tmp_path / "f")
        )
    (tmp_path / "f" / cuts[23].features.storage_key).write_bytes(b"junk")
    (tmp_path / "cut37.wav").unlink()
    path = save(tmp_path, cuts)
    assert findings(path) == [("bad-shape", "cut22")]
    assert findings(path, "--read-data", "--jobs", jobs) == [
        ("constant-input", "cut5"),
        ("load-error", "cut23"),
        ("load-error", "cut37"),
        ("bad-shape", "cut22"),
    ]


def test_ids_are_unique_across_manifests(tmp_path):
    cuts = make_cuts(tmp_path, 3)
    paths = save(tmp_path, cuts[:2], "a.jsonl"), save(tmp_path, cuts[1:], "b.json")
    assert findings(*paths, "--write-clean", tmp_path / "out.jsonl") == [("duplicate-id", "cut1")]
    assert findings(tmp_path / "out.jsonl") == []


@needs_shared
@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("ami-cuts.json", ["supervision-mismatch"]),
        ("libri-cuts-no-recording.json", []),
        ("libri-cuts.json", []),
        ("libri-multi-cuts.json", []),
        ("ljspeech-cuts.json", []),
        ("lsmix-cuts.jsonl.gz", None),
        # lhotse's own dataset rejects it: 970 frames are declared for 9.705 s.
        ("mixed-cuts.json", ["load-error", "supervision-mismatch"]),
    ],
)
def test_lhotses_own_manifests(name, codes):
    path = SHARED / "lhotse-manifests" / name
    if codes is None:
        codes = [
            "supervision-mismatch" for cut in CutSet.from_file(path) if len(cut.supervisions) > 1
        ]
    assert [code for code, *_ in findings(path)] == codes
    # lsmix is a Shar shard without its tar files, which says nothing of its data.
    unloadable = "load-error" in [code for code, *_ in findings(path, "--read-data")]
    assert unloadable == (name != "lsmix-cuts.jsonl.gz")


@needs_shared
def test_the_wrong_kind_of_manifest():
    result = command("scan", SHARED / "lhotse-manifests" / "ami-supervisions.jsonl.gz")
    assert result.exit_code == 2 and "holds supervisions, not cuts" in result.output


@needs_shared
def test_it_finds_the_56_unalignable_digits(tmp_path):
    from trainguard.tools.demo.corpus import WORDS

    cuts = [
        Recording.from_file(path).to_cut() for path in (SHARED / "fsdd" / "recordings").iterdir()
    ]
    for cut in cuts:
        cut.supervisions = [
            SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=WORDS[int(cut.id[0])])
        ]
    found = findings(save(tmp_path, cuts), "--tokens", "chars", "--subsampling", "conformer")
    expected = (SHARED / "fsdd" / "unalignable.txt").read_text().split()
    assert sorted(found) == sorted(("unalignable", name) for name in expected)


def test_a_manifest_of_noise_is_checked_as_audio_and_features(tmp_path):
    cuts = CutSet.from_cuts(make_cuts(tmp_path, 3)).drop_supervisions()
    extractor = Fbank(FbankConfig(sampling_rate=8000, num_mel_bins=6))
    cuts = list(
        cuts.compute_and_store_features(extractor, tmp_path / "f", storage_type=NumpyFilesWriter)
    )
    noise = save(tmp_path, cuts, "noise.jsonl")
    speech = save(tmp_path, [make_cut(tmp_path, "speech")])
    assert findings(speech, noise, "--read-data") == []
    stored = cuts[1].features
    np.save(f"{stored.storage_path}/{stored.storage_key}", cuts[1].load_features() * np.nan)
    assert findings(noise, "--read-data") == [("non-finite-input", "cut1")]


def test_cuts_with_no_supervision_before_the_first_that_has_one(tmp_path):
    cuts = make_cuts(tmp_path, 3)
    cuts[0].supervisions = cuts[1].supervisions = []
    found = findings(save(tmp_path, cuts), "--write-clean", tmp_path / "out.jsonl")
    assert found == [("supervision-mismatch", "cut0"), ("supervision-mismatch", "cut1")]
    assert list(CutSet.from_file(tmp_path / "out.jsonl").ids) == ["cut2"]


def test_a_transducer_needs_no_frame_for_each_token(tmp_path):
    path = save(tmp_path, [make_cut(tmp_path, "a", text="abc" * 20)])
    assert findings(path, "--tokens", "chars") == [("unalignable", "a")]
    assert findings(path, "--tokens", "chars", "--loss", "rnnt") == []
    no_frame = "--tokens", "chars", "--loss", "rnnt", "--subsampling", "100"
    assert findings(path, *no_frame) == [("unalignable", "a")]


@pytest.mark.parametrize(
    ("seconds", "rate", "words", "kept"),
    [
        (0.4, 16000, "is at 16000 Hz, and the manifest says 8000 Hz", 4),
        (0.3, 8000, "lasts 0.300 s, and the manifest says 0.400 s", 4),
        (0.6, 8000, "lasts 0.600 s", 5),
    ],
)
def test_a_header_that_disagrees_with_the_manifest(tmp_path, seconds, rate, words, kept):
    a, b = (make_cut(tmp_path, name, 0.4) for name in "ab")
    there_and_back = b.resample(16000).resample(8000).with_id("c")
    path = save(tmp_path, [a, b, b.perturb_speed(0.9), there_and_back, b.pad(1.0)])
    assert findings(path, "--read-data") == []
    make_cut(tmp_path, "a", seconds, rate=rate)
    out = tmp_path / "out.jsonl"
    assert findings(path, "--read-data", "--write-clean", out) == [("load-error", "a")]
    assert words in command("scan", path, "--read-data").stdout
    assert len(list(CutSet.from_file(out))) == kept


def test_a_finding_names_its_supervision(tmp_path):
    cut = make_cut(tmp_path, "a", 1.0, extra=[(0.5, 0.02)])
    short, pairing = incidents(save(tmp_path, [cut]))
    assert short["details"]["supervision"] == "sup1-a" and "sup1-a" in short["message"]
    assert "They are sup0-a, sup1-a." in pairing["message"]


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["duration"], "0.5", 'duration is "0.5", and must be a number'),
        (["start"], None, "start is null"),
        (["supervisions", 0, "text"], 7, "supervisions[0].text (supervision sup0-cut0) is 7"),
        (["supervisions", 0, "start"], "0", "supervisions[0].start (supervision sup0-cut0)"),
        (["supervisions"], {"a": 1}, "supervisions is {"),
        (["recording", "sampling_rate"], "8000", "recording.sampling_rate is"),
    ],
)
def test_a_wrong_type_names_its_field(tmp_path, path, value, words):
    records = [cut.to_dict() for cut in make_cuts(tmp_path, 2)]
    functools.reduce(operator.getitem, path[:-1], records[0])[path[-1]] = value
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert findings(tmp_path / "c.jsonl") == [("bad-manifest", "cut0")]
    assert words in command("scan", tmp_path / "c.jsonl").stdout


def test_it_writes_no_empty_manifest(tmp_path):
    cuts = make_cuts(tmp_path, 2)
    for each in (cut.supervisions[0] for cut in cuts):
        each.text, each.custom = None, {"text": each.text}
    result = command("scan", save(tmp_path, cuts), "--write-clean", tmp_path / "out.jsonl")
    assert result.exit_code == 2 and '"custom"' in result.output and "empty-text" in result.output
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("field", ["custom", "id"])
def test_memory_does_not_grow_with_the_number_of_long_lines(tmp_path, field):
    record, long = make_cut(tmp_path, "a").to_dict(), "x" * 2**21
    with open(tmp_path / "c.jsonl", "w") as file:
        print(json.dumps(record), file=file)
        for index in range(40):
            change = {"custom": {"note": long}} if field == "custom" else {"id": f"{index}{long}"}
            print(json.dumps({**record, "id": str(index), **change}), file=file)
    command("scan", save(tmp_path, [make_cut(tmp_path, "b")]))
    tracemalloc.start()
    try:
        assert command("scan", tmp_path / "c.jsonl").exit_code == (field == "id")
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_token_list_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "tokens.txt").write_text("a 1\né 2\n", encoding)
    path = save(tmp_path, [make_cut(tmp_path, "a", text="aéa"), make_cut(tmp_path, "b", text="z")])
    assert findings(path, "--tokens", tmp_path / "tokens.txt") == [("unknown-tokens", "b")]
