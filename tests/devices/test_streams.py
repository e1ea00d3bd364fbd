"""A prefetcher that copies the next batch on a side stream, and results that arrive late."""

import contextlib

import pytest
import torch

from ..helpers import (
    DEVICE,
    accelerated,
    batch_of,
    batches,
    compute_loss,
    on_sim,
    same,
    state,
    train,
    with_fault,
)
from ..loops import guarded, prefetch, steady_net, step


def on_a_side_stream(loader):
    """The simulated device has one stream, so there only the order of the calls is tested."""
    side = torch.cuda.Stream() if DEVICE == "cuda" else None

    def send(batch):
        with torch.cuda.stream(side) if side else contextlib.nullcontext():
            return tuple(part.pin_memory().to(DEVICE, non_blocking=True) for part in batch)

    for batch in prefetch(loader, 1, send):
        if side:
            torch.cuda.current_stream().wait_stream(side)
            for part in batch:
                part.record_stream(torch.cuda.current_stream())
        yield batch


@accelerated
@pytest.mark.parametrize("sync", [True, False])
def test_a_prefetcher(make_guard, sync):
    def run(guard, data):
        model, optimizer = guarded(guard)
        loss = guard.loss(compute_loss)
        for batch in on_a_side_stream(guard.loader(data)):
            step(optimizer, loss(model, batch))
        guard.close()
        return state(model, optimizer), [(i.code, i.step, i.ids) for i in guard.incidents]

    assert same(run(make_guard(sync=sync), batches(6)), run(make_guard("off"), batches(6)))
    data = [batch_of(0, (30, 9)), with_fault(batch_of(), "unalignable"), batch_of(0, (28, 9))]
    assert run(make_guard(sync=sync), data)[1] == [("unalignable", 2, ("batch 2 row 1",))]


@on_sim
def test_without_sync_a_fault_is_reported_some_steps_later_with_its_own_step(make_guard):
    heard, steps = [], []
    guard = make_guard(sync=False, on_incident=lambda incident: heard.append(len(steps)))

    def loss(model, batch):
        steps.append(1)
        # CTC would wait for the device, and then nothing is late.
        return model(batch[0].to(DEVICE, non_blocking=True)).sum() * (
            1e38 if len(steps) == 2 else 1
        )

    train(batches(8), guard, steady_net(), loss=loss)
    assert len(heard) == 1 and 2 < heard[0] < 8 and guard.incidents[0].step == 2
