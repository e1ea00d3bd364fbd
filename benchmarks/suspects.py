"""The time and memory that `trainguard.suspects` takes for ten million visits.

python -m benchmarks.suspects
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

# The import of this name loads torch, which is start-up and must come before the measurement.
from trainguard import suspects
from trainguard.incidents.scores import ScoreFile

UTTERANCES, EPOCHS, RANKS, BATCH = 1_000_000, 10, 4, 100


def write(folder):
    """One utterance in twenty is wrong, and 5% of the others' visits score high by chance."""
    draws, files = np.random.default_rng(0), [ScoreFile(folder, rank) for rank in range(RANKS)]
    for _ in range(EPOCHS):
        for step, batch in enumerate(draws.permutation(UTTERANCES).reshape(-1, BATCH)):
            scores = draws.normal(0, 0.42, BATCH) + 2 * (batch % 20 == 0)
            names = [f"1272-128104-{number:07}-1234_sp1.1" for number in batch.tolist()]
            files[step % RANKS].append(step, 1.0, names, scores.tolist(), False, 2**30)


def main():
    with tempfile.TemporaryDirectory() as folder:
        # Another process writes, so that the peak of this one is that of reading.
        writer = multiprocessing.Process(target=write, args=(Path(folder),))
        writer.start(), writer.join()
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        found = suspects(folder)
        seconds = time.perf_counter() - start
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    print(f"{size / 1e6:.0f} MB of scores, {len(found)} suspects:", end=" ")
    print(f"{seconds:.1f} s and {grown / 1e6:.0f} MB beyond start-up.")


if __name__ == "__main__":
    main()
