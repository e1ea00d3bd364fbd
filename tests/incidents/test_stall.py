"""Stalls in one process. A test waits for the incident that it expects, and never for a time."""

import json
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

from trainguard import GuardError, Limits

from ..helpers import batch_of, batches, compute_loss, net, train
from ..speech import dataset_of, loader_of, make_cuts
from ..tools.commands import command

SECONDS = 1.0


@pytest.fixture
def watched(make_guard, tmp_path):
    """A guard, and a function that blocks until that guard has logged a stall."""
    flag = tmp_path / "told"

    def wait_for_stall():
        deadline = time.monotonic() + 30
        while not flag.exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    # The first optimizer imports much of torch, which a slow machine would take for a stall.
    train(batches(1))
    limits = Limits(stall_seconds=SECONDS)
    guard = make_guard(
        "strict", run_dir=tmp_path, limits=limits, on_incident=lambda _: flag.touch()
    )
    return guard, wait_for_stall


@pytest.mark.parametrize("workers", [0, 2])
def test_an_item_that_never_loads(watched, workers):
    guard, wait_for_stall = watched

    class Data(list):
        def __getitem__(self, index):
            if index == 5:
                wait_for_stall()
            return torch.ones(1)

    assert len(list(guard.loader(DataLoader(Data(range(20)), 2, num_workers=workers)))) == 10
    (incident,) = guard.incidents
    assert (incident.code, incident.action, incident.ids) == ("stall", "logged", ())
    assert "waiting for its loader at step 2, awaiting item 4, item 5" in incident.message
    assert any("wait_for_stall" in frame for frame in incident.details["stack"]) == (workers == 0)


def test_cuts_are_named_also_from_a_prefetchers_thread(watched, tmp_path):
    guard, wait_for_stall = watched

    def stuck(cuts):
        if "cut5" in cuts.ids:
            wait_for_stall()
        return cuts

    loader = guard.loader(
        loader_of(make_cuts(tmp_path), dataset=dataset_of(cut_transforms=[stuck]))
    )
    thread = threading.Thread(target=list, args=[loader])
    thread.start(), thread.join()
    assert guard.incidents[-1].details["candidates"] == ["cut4", "cut5", "cut6", "cut7"]


@pytest.mark.parametrize("phase", ["loss", "backward", "step"])
def test_the_phase_and_the_batch_are_given_and_the_run_goes_on(watched, tmp_path, phase):
    (guard, wait_for_stall), model, calls = watched, net(), []

    def stick(*_):
        calls.append(1)
        if len(calls) == 2:
            wait_for_stall()

    class Slow(torch.optim.SGD):
        def step(self):
            return stick() if phase == "step" else None

    if phase == "loss":
        model.norm.register_forward_hook(stick)
    if phase == "backward":
        model.embed.weight.register_hook(stick)
    train(batches(3), guard, model, Slow(model.parameters(), 0.1))
    (incident,) = guard.incidents
    assert (incident.step, incident.details["phase"], len(calls)) == (2, phase, 3)
    assert "with batch 2 row 0" in incident.message and "in stick" in incident.message
    assert json.loads((tmp_path / "incidents-rank0.jsonl").read_text())["code"] == "stall"


def test_long_validation_and_checkpointing_raise_no_alarm(watched, tmp_path):
    guard, _ = watched
    model, _ = train(batches(1), guard)
    loss = guard.loss(
        lambda batch: (time.sleep(SECONDS / 20), compute_loss(model.eval(), batch))[1]
    )
    with torch.no_grad():
        for batch in guard.loader([batch_of()] * 30):
            loss(batch)
    time.sleep(1.5 * SECONDS)
    assert guard.incidents == [] and (tmp_path / "heartbeat-rank0.json").exists()
    guard.close()
    assert not any("stall" in thread.name for thread in threading.enumerate())
    assert "Where each rank stopped" not in command("report", tmp_path).output


def test_it_can_be_turned_off_and_needs_a_run_folder(make_guard, tmp_path):
    for guard in (make_guard(), make_guard(run_dir=tmp_path, overrides={"stall": "ignore"})):
        train(batches(1), guard)
        assert not any("stall" in thread.name for thread in threading.enumerate())
    with pytest.raises(GuardError, match="stall_seconds=0"):
        Limits(stall_seconds=0)


@pytest.mark.parametrize("content", ["", "[]", '{"version": 1}', "\0\0"])
def test_a_damaged_heartbeat_does_not_spoil_the_report(tmp_path, content):
    (tmp_path / "heartbeat-rank0.json").write_text(content)
    assert "No incidents" in command("report", tmp_path).output


def test_a_running_thread_is_looked_at_safely():
    """Its own process, since the fault that this guards against corrupts the interpreter."""
    program = """
import gc, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from trainguard.monitors.stall import _stack_of

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0)

def descend(depth):
    return list(map(descend, [depth - 1])) if depth else time.sleep(0)

def look():
    for _ in range(3000):
        Garbage()
        assert _stack_of(threading.main_thread().ident)[0].endswith("<module>")

gc.set_threshold(5), sys.setswitchinterval(1e-5)
looking, depth = ThreadPoolExecutor().submit(look), 0
while not looking.done():
    descend(depth := (depth + 1) % 300)
looking.result()
assert gc.isenabled()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_taking_the_run_folder_away_ends_the_watch_and_the_writing(make_guard, tmp_path):
    def watches():
        return {each for each in threading.enumerate() if each.name == "trainguard stall watch"}

    guard, others = make_guard(run_dir=tmp_path), watches()
    train(batches(2), guard)
    (watch,) = watches() - others
    guard.configure(run_dir=None)
    watch.join(30)
    written = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    train(batches(2), guard)
    assert not watches() - others and sorted(written) == ["scores-rank0.bin", "summary-rank0.json"]
    assert written == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
