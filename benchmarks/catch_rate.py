"""Plants one fault in a short run, and sees what each remedy makes of it.

python -m benchmarks.catch_rate [--json FILE]
"""

import argparse
import json
import logging
import multiprocessing
import resource
from pathlib import Path

import torch

import trainguard

from .faults import (
    FAULTS,
    LIMITS,
    OVERRIDES,
    ROWS,
    Model,
    blamed,
    compute_hidden_loss,
    compute_loss,
    hidden,
    loader,
)

REMEDIES = ["no guard", "zero_infinity=True", "skip a non-finite loss", "trainguard"]
STEPS = 10
CULPRIT = 4 * ROWS + 3
# The culprit comes back in every fifth batch, and the recipe gives up as icefall does.
SCALED = "non-finite-grad, under GradScaler"
HIDDEN = {f"{f}, unknown layout": f for f in ("non-finite-input", "non-finite-loss", "exception")}
CASES = {**FAULTS, **dict.fromkeys(HIDDEN, True), SCALED: True}


def run(fault, remedy, connection):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.manual_seed(0)
    steps, planted = STEPS, {CULPRIT: HIDDEN.get(fault, fault)}
    if fault == SCALED:
        steps = 10 * STEPS
        planted = dict.fromkeys(range(CULPRIT, steps * ROWS, 5 * ROWS), "non-finite-grad")
    model, batches, loss_of = Model(), loader(planted, steps), compute_loss
    if fault in HIDDEN:
        batches, loss_of = map(hidden, batches), compute_hidden_loss
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, enabled=fault == SCALED)
    optimizer, trained, guard = torch.optim.Adam(model.parameters(), 1e-3), set(), None
    if remedy == "trainguard":
        guard = trainguard.Guard(limits=LIMITS, overrides=OVERRIDES)
        model, optimizer = guard.model(model), guard.optimizer(optimizer)
        batches, loss_of = guard.loader(batches), guard.loss(loss_of)
    try:
        for batch in batches:
            loss, numbers = loss_of(model, batch, remedy == "zero_infinity=True")
            if remedy == "skip a non-finite loss" and not loss.isfinite():
                continue
            before = model.output.weight.clone()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if scaler.get_scale() < 1e-5:
                raise RuntimeError("grad_scale is too small")
            after = model.output.weight
            trained.update(numbers if after.isfinite().all() and (after != before).any() else ())
    except Exception:
        return
    good = set(range(steps * ROWS)) - (planted.keys() if CASES[fault] else set())
    named = set().union(*map(blamed, guard.incidents)) if guard else set()
    connection.send(
        {
            "survived": True,
            "finite": all(bool(value.isfinite().all()) for value in model.state_dict().values()),
            "named": CULPRIT in named and named <= planted.keys(),
            "lost": len(good - trained),
        }
    )


def outcome(fault, remedy):
    """In a process of its own, since some of these end in a segfault."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=run, args=(fault, remedy, theirs))
    process.start()
    process.join()
    return ours.recv() if ours.poll() else {"survived": False, "finite": False, "named": False}


def cell(result):
    if not result["survived"]:
        return "died"
    if not result["finite"]:
        return "NaN"
    return f"lost {result['lost']}" + ", named" * result["named"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("trainguard").setLevel(logging.CRITICAL)
    # The first optimizer imports much of torch, and every child would do that again.
    torch.optim.Adam(Model().parameters())
    results = {remedy: {fault: outcome(fault, remedy) for fault in CASES} for remedy in REMEDIES}
    print("| Fault |", " | ".join(REMEDIES), "|\n|---|" + "---|" * len(REMEDIES))
    for fault in CASES:
        print(f"| {fault} |", " | ".join(cell(results[r][fault]) for r in REMEDIES), "|")
    for title, key in [
        ("Survived", "survived"),
        ("With finite weights", "finite"),
        ("Culprit named", "named"),
    ]:
        totals = (sum(case[key] for case in results[remedy].values()) for remedy in REMEDIES)
        print(f"| **{title}, of {len(CASES)}** |", " | ".join(map(str, totals)), "|")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
