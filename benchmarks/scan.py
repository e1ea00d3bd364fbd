"""`trainguard scan` against `lhotse validate`, on one generated manifest.

python -m benchmarks.scan [--cuts 1000000]
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_manifest(path, cuts):
    """Cuts shaped like LibriSpeech's, with a recording, stored features and one supervision."""
    with gzip.open(path, "wt", compresslevel=1) as file:
        for number in range(cuts):
            name, frames = f"{number // 1000}-128104-{number:07}", 300 + number % 1200
            span = {"start": 0, "duration": frames / 100}
            text = "A MAN SAID TO THE UNIVERSE SIR I EXIST " * (frames // 300)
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


def run(program, *arguments):
    """Seconds, and peak resident megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name(program), *arguments], stdout=subprocess.PIPE
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status or b"failed" in output:
        raise SystemExit(f"{program} did not find the manifest clean: {output.decode()[:500]}")
    return time.perf_counter() - start, usage.ru_maxrss / (
        2**20 if sys.platform == "darwin" else 1024
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cuts", type=int, default=1_000_000)
    options = parser.parse_args()
    commands = [
        ("lhotse", "validate"),
        ("trainguard", "scan"),
        ("trainguard", "scan", "--tokens", "chars", "--subsampling", "conformer"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        one, many = Path(folder, "one.jsonl.gz"), Path(folder, "many.jsonl.gz")
        write_manifest(one, 1)
        write_manifest(many, options.cuts)
        print(f"| {options.cuts:,} cuts | Time | Peak memory | With one cut |\n|---|---|---|---|")
        for command in commands:
            (_, start_up), (seconds, peak) = run(*command, one), run(*command, many)
            print(
                f"| `{' '.join(command)}` | {seconds:.0f} s | {peak:.0f} MB | {start_up:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
