"""Where the guard's time goes in a clean step, beside the same checks with no bookkeeping.

python -m benchmarks.phases [--size tiny] [--seconds 60]

A profiler would slow each Python call, and a loop over the guard alone would keep its code in the
processor's caches. So the clock is read at the edges of the user's own work, within real steps.
"""

import argparse
import itertools
import random
import time
from array import array

import numpy as np
import torch
from torch import nn

import trainguard
from trainguard.randomness import RandomState
from trainguard.watch.step.gradients import Gradients

from .overhead import FIRST_STEPS, SIZES, processor
from .workload import GUARDS, Workload

# Each phase lies between two readings of the clock.
PHASES = {
    "Loading the batch": ("start", "loaded"),
    "Before the model": ("loaded", "model begins"),
    "The CTC loss": ("model ends", "loss ends"),
    "After the loss function": ("loss ends", "returned"),
    "Start of backward": ("returned", "backward reaches the model"),
    "End of backward": ("backward leaves the model", "backward ends"),
    "Before the optimizer": ("backward ends", "optimizer begins"),
}
POINTS = {
    name: at for at, name in enumerate({"end", *itertools.chain.from_iterable(PHASES.values())})
}


class Loop:
    """The unguarded step, which notes when it passes each point."""

    def __init__(self, workload):
        self.model, self.optimizer = workload.model, workload.optimizer()
        self.batches = itertools.repeat(workload.batch)
        # The guard would save a dict that the loss function changes, and that would be timed.
        self.ctc, self.clock = nn.functional.ctc_loss, array("d", [0] * len(POINTS))
        self.optimizer.register_step_pre_hook(lambda *_: self.note("optimizer begins"))

    def note(self, point):
        self.clock[POINTS[point]] = time.perf_counter()

    def compute_loss(self, model, batch):
        features, lengths, targets, tokens = batch
        self.note("model begins")
        log_probs = model(features, lengths)
        log_probs.register_hook(lambda _: self.note("backward reaches the model"))
        self.note("model ends")
        loss = self.ctc(log_probs, targets, lengths.tolist(), tokens.tolist())
        self.note("loss ends")
        return loss

    def update(self):
        self.optimizer.step()

    def step(self):
        last = self.model.embed.weight.register_hook(
            lambda _: self.note("backward leaves the model")
        )
        self.note("start")
        batch = next(self.batches)
        self.note("loaded")
        loss = self.compute_loss(self.model, batch)
        self.note("returned")
        loss.backward()
        self.note("backward ends")
        self.update()
        self.optimizer.zero_grad()
        self.note("end")
        last.remove()
        return dict(zip(POINTS, self.clock))

    def switch(self, on):
        pass


class GuardedLoop(Loop):
    def __init__(self, workload, arguments):
        super().__init__(workload)
        self.guard = guard = trainguard.Guard(**arguments)
        self.compute_loss = guard.loss(self.compute_loss)
        guard.model(self.model)
        guard.optimizer(self.optimizer)
        self.batches = iter(guard.loader(self.batches))

    def switch(self, on):
        self.guard.configure(mode="repair" if on else "off")


class BareLoop(Loop):
    """Only the torch and NumPy calls of the guard's checks. It could name and repair nothing."""

    def __init__(self, workload):
        super().__init__(workload)
        self.batches, self.ctc = map(self.checked, self.batches), self.ctc_by_row
        buffers = [each.view(-1) for each in self.model.buffers()]
        self.statistics = [each for each in buffers if each.is_floating_point()]
        self.counts = [each for each in buffers if not each.is_floating_point()]
        self.gradients = Gradients()

    def checked(self, batch):
        self.numbers = [each.tolist() for each in (*torch.aminmax(batch[0]), *batch[1:])]
        return batch

    def ctc_by_row(self, log_probs, targets, frames, tokens):
        self.numbers = [each.item() for each in torch.aminmax(targets)]
        losses = nn.functional.ctc_loss(log_probs[...], targets, frames, tokens, reduction="none")
        bad = losses.isposinf()
        self.rows = losses.detach()
        return (losses.masked_fill(bad, 0) / torch.tensor(tokens).clamp(min=1)).mean()

    def compute_loss(self, model, batch):
        self.saved = RandomState.capture([])
        self.before = torch.cat(self.statistics), torch.cat(self.counts)
        loss = super().compute_loss(model, batch)
        largest = torch.cat(self.statistics).norm(float("inf"))
        self.numbers = [each.tolist() for each in (loss, largest, self.rows)]
        return loss

    def update(self):
        self.numbers = self.gradients.squares(self.optimizer, each=False)[0].tolist()
        super().update()


def measure(loops, seconds):
    """For each loop, the clock readings of each of its timed steps."""
    for loop in loops.values():
        loop.switch(on=False)
    steps, order, shuffler = {name: [] for name in loops}, list(loops), random.Random(0)

    def run(name, untimed):
        loops[name].switch(on=True)
        readings = [loops[name].step() for _ in range(untimed + 3)][untimed:]
        loops[name].switch(on=False)
        return readings

    for name in order:
        run(name, FIRST_STEPS if isinstance(loops[name], GuardedLoop) else 1)
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        shuffler.shuffle(order)
        for name in order:
            steps[name] += run(name, untimed=1)
    return steps


def show(steps):
    plain, *others = steps

    def times(name, first, last):
        return np.array([1e6 * (each[last] - each[first]) for each in steps[name]])

    def median_added(name, *points):
        # The machine's speed drifts, so each step is compared with one of the same round.
        return np.median(times(name, *points) - times(plain, *points))

    whole = np.median(times(plain, "start", "end"))
    print(f"{whole / 1000:.1f} ms a step, {len(steps[plain])} steps each. Added microseconds:\n")
    print(f"| Phase | {' | '.join(others)} |\n|---{'|---' * len(others)}|")
    totals = np.zeros(len(others))
    for phase, points in PHASES.items():
        added = [median_added(name, *points) for name in others]
        totals += added
        print(f"| {phase} | {' | '.join(f'{each:,.0f}' for each in added)} |")
    print(f"| Sum | {' | '.join(f'{each:,.0f}' for each in totals)} |")
    print(f"| Sum, as a share of the step | {' | '.join(f'{x / whole:.1%}' for x in totals)} |")
    # The optimizer finds the gradients in the cache after a check, so the parts need not add up.
    shares = (median_added(name, "start", "end") / whole for name in others)
    print(f"| The whole step, timed as one | {' | '.join(f'{each:.1%}' for each in shares)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=["tiny", "tiny x10", "short"], default="tiny")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{processor()}, one thread, torch {torch.__version__}")
    workload = Workload(SIZES[options.size], "cpu")
    loops = {"unguarded": Loop(workload), "bare checks": BareLoop(workload)}
    loops |= {name: GuardedLoop(workload, arguments) for name, arguments in GUARDS.items()}
    show(measure(loops, options.seconds))


if __name__ == "__main__":
    main()
