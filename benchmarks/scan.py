"""`trainguard scan` on the same generated corpus in each format, and `lhotse validate` on its cuts.

python -m benchmarks.scan [--lines 1000000] [--only NAME ...]
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

SHARD_SIZE = 1000
TOKENS = "--tokens", "chars", "--subsampling", "conformer"


def utterances(numbers):
    """The number, name, frames and transcript of utterances like LibriSpeech's."""
    for number in numbers:
        frames = 300 + number % 1200
        text = "A MAN SAID TO THE UNIVERSE SIR I EXIST " * (frames // 300)
        yield number, f"{number // 1000}-128104-{number:07}", frames, text.strip()


def write_cuts(path, numbers):
    """Each has a recording, stored features and one supervision."""
    with gzip.open(path, "wt", compresslevel=1) as file:
        for number, name, frames, text in utterances(numbers):
            span = {"start": 0, "duration": frames / 100}
            source = {"type": "file", "channels": [0], "source": f"audio/{name}.flac"}
            cut = {
                "id": f"{name}-{number}",
                **span,
                "channel": 0,
                "supervisions": [
                    {"id": name, "recording_id": name, **span, "channel": 0, "text": text}
                ],
                "features": {
                    **span,
                    "type": "kaldi-fbank",
                    "num_frames": frames,
                    "num_features": 80,
                    "frame_shift": 0.01,
                    "sampling_rate": 16000,
                    "storage_type": "lilcom_chunky",
                    "storage_path": "feats.lca",
                    "storage_key": f"{number * 40000},43000",
                    "channels": 0,
                },
                "recording": {
                    "id": name,
                    "sources": [source],
                    "sampling_rate": 16000,
                    "num_samples": frames * 160,
                    "duration": frames / 100,
                },
                "type": "MonoCut",
            }
            file.write(json.dumps(cut) + "\n")


def cuts(folder, count):
    write_cuts(folder / "train.jsonl.gz", range(count))
    return folder / "train.jsonl.gz"


def shar(folder, count):
    """The scan opens a tar file only to read the data, so these are empty."""
    for shard, start in enumerate(range(0, count, SHARD_SIZE)):
        write_cuts(folder / f"cuts.{shard:06}.jsonl.gz", range(count)[start : start + SHARD_SIZE])
        (folder / f"recording.{shard:06}.tar").touch()
    return folder


def lines(file, header, line, folder, count):
    with open(folder / file, "w") as out:
        out.write(header)
        for _, name, frames, text in utterances(range(count)):
            audio = f"/corpora/LibriSpeech/train-clean-360/{name}.flac"
            print(line.format(name=name, audio=audio, seconds=frames / 100, text=text), file=out)
    return folder / file


def kaldi(folder, count):
    lines("segments", "", "{name} r{name} 0 {seconds}", folder, count)
    lines("wav.scp", "", "r{name} {audio}", folder, count)
    lines("text", "", "{name} {text}", folder, count)
    lines("utt2spk", "", "{name} speaker", folder, count)
    return folder


LISTS = {
    "NeMo": ("", '{{"audio_filepath": "{audio}", "duration": {seconds}, "text": "{text}"}}'),
    "WeNet": ("", '{{"key": "{name}", "wav": "{audio}", "txt": "{text}"}}'),
    "FunASR": ("", '{{"key": "{name}", "source": "{audio}", "source_len": 1, "target": "{text}"}}'),
    "Common Voice": ("client_id\tpath\tsentence\n", "f" * 128 + "\t{name}.mp3\t{text}"),
    "SpeechBrain": ("ID,duration,wav,spk_id,wrd\n", "{name},{seconds},{audio},speaker,{text}"),
    "SpeechBrain, all in quotes": (
        "ID;duration;wav;wrd\n",
        '"{name}";"{seconds}";"{audio}";"{text}"',
    ),
    "Hugging Face": ("file_name,transcription\n", "data/{name}.flac,{text}"),
    "LJSpeech": ("", "{name}|{text}|{text}"),
}
FORMATS = {
    "lhotse cuts": cuts,
    "lhotse Shar": shar,
    "Kaldi": kaldi,
    **{name: partial(lines, "train", *shape) for name, shape in LISTS.items()},
}


def run(program, *arguments):
    """Seconds of CPU time, and peak resident megabytes."""
    process = subprocess.Popen(
        [Path(sys.executable).with_name(program), *arguments], stdout=subprocess.PIPE
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status or b"failed" in output:
        raise SystemExit(f"{program} did not find the manifest clean: {output.decode()[:500]}")
    megabyte = 2**20 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / megabyte


def main():
    scan = "trainguard", "scan", *TOKENS
    rows = {name: (write, scan) for name, write in FORMATS.items()}
    rows["lhotse validate"] = cuts, ("lhotse", "validate")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows), metavar="NAME")
    options = parser.parse_args()
    print(
        f"| {options.lines:,} lines | CPU time | Peak memory | With one line |\n|---|---|---|---|"
    )
    for name in options.only:
        (write, command), results = rows[name], []
        for count in (1, options.lines):
            with tempfile.TemporaryDirectory() as folder:
                results.append(run(*command, write(Path(folder), count)))
        (_, start_up), (seconds, peak) = results
        print(f"| {name} | {seconds:.0f} s | {peak:.0f} MB | {start_up:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
