"""What each kind of check costs on a clean step. On a GPU it needs only torch and torchaudio.

python -m benchmarks.overhead [--device cuda] [--seconds 60] [--fused] [--json FILE]
"""

import argparse
import contextlib
import gc
import importlib
import json
import multiprocessing
import platform
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

import trainguard

from .counting import MemoryMeter, OpCounter, ReadCounter
from .workload import GUARDS, VARIANTS, Size, Variant, Workload

SIZES = {"standard": Size(width=144, rows=8, frames=200), "tiny": Size(width=16, rows=2, frames=64)}
SIZES |= {f"{name} x10": replace(size, rows=10 * size.rows) for name, size in SIZES.items()}
# The guard's work on the standard model, in a step short enough for it to show above the noise.
SIZES["short"] = Size(width=144, rows=2, frames=32)
SIZES["tiny, scaled"] = replace(SIZES["tiny"], scaled=True)
SIZES["tiny, lhotse"] = replace(SIZES["tiny"], rows=64, lhotse=True)
FOR_A_GPU = {
    "small": Size(width=256, rows=32, frames=250, mixed=True),
    "large": Size(width=512, rows=96, frames=400, layers=17, mixed=True),
    "graphed": Size(width=256, rows=32, frames=250, mixed=True, graphed=True),
}
FIRST_STEPS, SHORT_SECONDS = 200, 0.4


def timed(work, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def step_times(variants, device, seconds, fewest_rounds, settles=False):
    """Each round runs every variant once, in a new order."""
    # A GPU runs ahead of the host, and only a few steps in a row show what a wait costs.
    steps = range(5 if device.type == "cuda" else 1)
    times, order = {variant.name: [] for variant in variants}, list(variants)
    shuffler, end = random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < end or len(times["unguarded"]) < fewest_rounds:
        shuffler.shuffle(order)
        for variant in order:
            with variant.switched_on():
                if settles:
                    variant.step()
                took = timed(lambda v=variant: [v.step() for _ in steps], device)
            times[variant.name].append(took / len(steps))
    return times


def counted(variant, meter):
    with variant.switched_on(), meter:
        variant.step()
    return meter


def blocking_reads(size, device, fused, names):
    """Without a GPU they are counted on the simulated device, which needs a process of its own."""
    if device.type != "cuda":
        importlib.import_module("tests.simulated")
        device = "sim"
    size = replace(size, rows=2, frames=32, graphed=False)
    workload, reads = Workload(size, device, fused, "sum"), {}
    for variant in (Variant(name, workload) for name in names):
        for _ in range(2):
            reads[variant.name] = counted(variant, ReadCounter(device)).reads
    return reads


def peak_bytes(variant, device):
    if device.type != "cuda":
        return counted(variant, MemoryMeter()).peak
    # Garbage from an earlier variant would count towards this one's peak.
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with variant.switched_on():
        variant.step()
    return torch.cuda.max_memory_allocated()


def ops_and_peak(variant, device):
    with OpCounter() as counter:
        peak = peak_bytes(variant, device)
    return counter.total, peak


def measure(workload, seconds, fewest_rounds, names, first_steps):
    device = workload.device
    variants = [Variant(name, workload) for name in names]
    step_times(variants, device, 0, 1)
    # A guard does more in its first steps, and after another variant has run its model. Where
    # steps are short, that would show, so those steps are taken before any is timed.
    is_short = step_times(variants, device, 0, 1)["unguarded"][0] < SHORT_SECONDS
    for variant in (each for each in variants if each.guard is not None and is_short):
        with variant.switched_on():
            for _ in range(first_steps):
                variant.step()
    times = step_times(variants, device, seconds, fewest_rounds, settles=is_short)
    rows = {}
    for variant in variants:
        ratios = [own / plain for own, plain in zip(times[variant.name], times["unguarded"])]
        draws = random.Random(0)
        medians = [statistics.median(draws.choices(ratios, k=len(ratios))) for _ in range(1000)]
        low, *_, high = statistics.quantiles(medians, n=40)
        # A guard does more work after another variant has run its model, so it gets a step first.
        counted(variant, contextlib.nullcontext())
        # One step in 19 also measures the audio gain, so the plainer of two steps is counted.
        ops, peak = min(ops_and_peak(variant, device) for _ in range(2))
        rows[variant.name] = {
            "ms": 1000 * statistics.median(times[variant.name]),
            "rounds": len(ratios),
            "ratio": statistics.median(ratios),
            "interval": [low, high],
            "ops": ops,
            "peak": peak,
        }
        if variant.guard is not None and variant.guard.incidents:
            raise SystemExit(f"The run was not clean: {variant.guard.incidents[0]}")
    return rows


def show(name, size, rows):
    plain = rows["unguarded"]
    print(f"\n{name}: {size}, {plain['ms']:.1f} ms a step, {plain['rounds']} rounds\n")
    print("| Check | Step time | 95% interval | Added ops | Added reads | Added peak memory |")
    print("|---|---|---|---|---|---|")
    for variant, row in list(rows.items())[1:]:
        low, high = row["interval"]
        print(
            f"| {variant} | {row['ratio']:.3f}x | {low:.3f} to {high:.3f} "
            f"| {row['ops'] - plain['ops']} | {row['reads'] - plain['reads']} "
            f"| {(row['peak'] - plain['peak']) / 1024:.0f} KiB |",
            flush=True,
        )


def batch_check():
    """The whole of the loader's work on one large batch, against one pass over it."""
    inputs, host = torch.randn(64, 1500, 80), torch.device("cpu")
    batch = inputs, torch.arange(1500, 1436, -1), torch.ones(64, 50).long(), torch.full((64,), 50)
    batches = iter(trainguard.Guard().loader([batch] * 300))
    pairs = [
        (timed(lambda: next(batches), host), timed(lambda: torch.aminmax(inputs), host))
        for _ in range(300)
    ]
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    one_pass = 1000 * statistics.median(theirs for _, theirs in pairs)
    print(f"\nChecking a (64, 1500, 80) batch: {ratio:.2f}x one aminmax of {one_pass:.2f} ms")


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", nargs="+", choices=[*SIZES, *FOR_A_GPU], default=list(SIZES))
    parser.add_argument("--seconds", type=float, default=300, help="for each size")
    parser.add_argument("--rounds", type=int, default=4, help="the fewest for each size")
    parser.add_argument("--first-steps", type=int, default=FIRST_STEPS, help="not timed")
    parser.add_argument("--guards-only", action="store_true", help="more rounds, of fewer checks")
    parser.add_argument("--fused", action="store_true", help="train with Adam(fused=True)")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    device = torch.device(options.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    print(f"{hardware}, {options.threads} thread(s), torch {torch.__version__}")
    batch_check()
    results, names = {}, VARIANTS[: 2 + len(GUARDS)] if options.guards_only else VARIANTS
    for name in options.sizes:
        size = (SIZES | FOR_A_GPU)[name]
        setup, length = (size, device, options.fused), (options.seconds, options.rounds)
        results[name] = measure(Workload(*setup), *length, names, options.first_steps)
        if device.type == "cuda":
            reads = blocking_reads(*setup, names)
        else:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                reads = pool.submit(blocking_reads, *setup, names).result()
        for variant, count in reads.items():
            results[name][variant]["reads"] = count
        show(name, size, results[name])
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"hardware": hardware, "sizes": results}))


if __name__ == "__main__":
    main()
