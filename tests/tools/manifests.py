"""The same five clips in each format of manifest, and what a scan says of them."""

import json

from lhotse import CutSet

from ..speech import make_cut
from .commands import command

# Clip 1 has no file, clip 2 has no text, and clip 3 has more text than its frames can hold.
TEXTS = ["zéro", "one", "", "three " * 11 + "three", "four"]
FAULTS = [("load-error", 1), ("empty-text", 2), ("unalignable", 3)]
CHECKS = "--tokens", "chars", "--subsampling", "2", "--read-data"


def save(folder, cuts, name="cuts.jsonl"):
    CutSet.from_cuts(cuts).to_file(folder / name)
    return folder / name


def journal_lines(*arguments):
    result = command("scan", *arguments, "--json")
    # click 8.1 mixes stderr, where the remarks go, into the output.
    lines = [line for line in result.stdout.splitlines() if line.startswith("{")]
    assert result.exit_code == bool(lines), result.output
    return lines


def incidents(*arguments):
    return [json.loads(line) for line in journal_lines(*arguments)]


def findings(*arguments):
    return [(entry["code"], *entry["ids"]) for entry in incidents(*arguments)]


def refusal(*arguments):
    result = command("scan", *arguments)
    assert result.exit_code == 2, result.output
    return result.output


def expected(name):
    return [(code, name.format(clip)) for code, clip in FAULTS]


def make_clips(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for clip in (0, 2, 3, 4):
        make_cut(folder, f"clip{clip}", 0.5)


def write(path, lines, ending="\n", encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(line + ending for line in lines).encode(encoding))
    return path


def as_json(**fields):
    return json.dumps(fields, ensure_ascii=False)


# For each format: its file, the folder of its audio, its header, a line, and a clip's name.
FORMATS = {
    "nemo": (
        "corpus/train.json",
        "corpus/wavs",
        [],
        lambda n, text: as_json(audio_filepath=f"wavs/clip{n}.wav", duration=0.5, text=text),
        "wavs/clip{}.wav",
    ),
    "wenet": (
        "corpus/data.list",
        "wavs",
        [],
        lambda n, text: as_json(key=f"u{n}", wav=f"wavs/clip{n}.wav", txt=text),
        "u{}",
    ),
    "funasr": (
        "corpus/train.jsonl",
        "wavs",
        [],
        lambda n, text: as_json(key=f"u{n}", source=f"wavs/clip{n}.wav", source_len=1, target=text),
        "u{}",
    ),
    "common voice": (
        "corpus/train.tsv",
        "corpus/clips",
        ["client_id\tpath\tsentence\tup_votes\tlocale"],
        lambda n, text: f"speaker\tclip{n}.wav\t{text}\t2\ten",
        "clip{}.wav",
    ),
    "speechbrain": (
        "corpus/train.csv",
        "wavs",
        ["ID,duration,wav,spk_id,wrd"],
        lambda n, text: f"u{n},0.5,wavs/clip{n}.wav,speaker,{text}",
        "u{}",
    ),
    "hugging face": (
        "corpus/metadata.csv",
        "corpus/data",
        ["file_name,transcription"],
        lambda n, text: f"data/clip{n}.wav,{text}",
        "data/clip{}.wav",
    ),
    "hugging face json": (
        "corpus/metadata.jsonl",
        "corpus/data",
        [],
        lambda n, text: as_json(file_name=f"data/clip{n}.wav", sentence=text),
        "data/clip{}.wav",
    ),
    "ljspeech": (
        "corpus/metadata.csv",
        "corpus/wavs",
        [],
        lambda n, text: f"clip{n}|{text.title()}|{text}",
        "clip{}",
    ),
}


def corpus(root, kind):
    """The manifest's path, its header, its other lines and the findings. `root` must be current."""
    file, audio, header, line, name = FORMATS[kind]
    make_clips(root / audio)
    lines = [line(number, text) for number, text in enumerate(TEXTS)]
    return write(root / file, [*header, *lines]), header, lines, expected(name)
