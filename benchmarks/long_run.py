"""Whether the guard's time and memory grow with the length of a run.

python -m benchmarks.long_run [--steps 2000]
"""

import argparse
import gc
import resource
import statistics
import time

import torch

from .workload import Size, Variant, Workload

NAMES = "unguarded", "trainguard, run_dir"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000, help="it goes on to ten times as many")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # One layer makes the steps short, and the guard's share of them large.
    plain, guarded = (Variant(name, Workload(Size(16, 2, 64, layers=1), "cpu")) for name in NAMES)
    ratios = []
    with guarded.switched_on():
        for step in range(1, 10 * options.steps + 1):
            start = time.perf_counter()
            guarded.step()
            middle = time.perf_counter()
            if step % 10 == 0:
                plain.step()
                ratios.append((middle - start) / (time.perf_counter() - middle))
            if step in (options.steps, 10 * options.steps):
                ratio, ratios = statistics.median(ratios[-options.steps // 20 :]), []
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                print(
                    f"{step} steps: {ratio:.3f}x, {peak:.1f} MiB, {len(gc.get_objects())} objects"
                )


if __name__ == "__main__":
    main()
