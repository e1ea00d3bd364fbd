import gzip
import json

import pytest
import sentencepiece
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter, Recording, SupervisionSegment

from trainguard.incidents import journal
from trainguard.tools.scan.manifest import LINE_LIMIT

from ..helpers import SHARED, needs_shared
from ..speech import loader_of, make_cut, make_cuts
from .commands import command


def save(folder, cuts, name="cuts.jsonl"):
    CutSet.from_cuts(cuts).to_file(folder / name)
    return folder / name


def findings(*arguments):
    result = command("scan", *arguments, "--json")
    entries = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == bool(entries), result.output
    return [(entry["code"], *entry["ids"]) for entry in entries]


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
    (tmp_path / "incidents-rank0.jsonl").write_text(command("scan", path, "--json").stdout)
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
    (entry,) = map(json.loads, command("scan", path, "--json").stdout.splitlines())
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
        ("c.jsonl", lambda data: b"", "holds no cuts"),
        ("c.jsonl", lambda data: b"a,b\n" * 500, "holds no cuts"),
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
        ("libri-cuts-no-recording.json", ["supervision-mismatch"]),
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
    assert "load-error" in [code for code, *_ in findings(path, "--read-data")]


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
