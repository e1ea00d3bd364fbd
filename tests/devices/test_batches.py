"""Batches that are on the device before the guard sees them, as under Lightning and `Trainer`."""

import pytest
import torch

from benchmarks.counting import ReadCounter
from trainguard import Layout

from ..helpers import (
    DEVICE,
    NAN,
    accelerated,
    batch_of,
    finite,
    on_sim,
    same,
    seen,
    state,
    train,
    with_fault,
)
from ..loops import guarded, moved, named, plain_loss, prefetch, rows_of, steady_net, step

LENGTHS = [4000, 3000, 2000]


def audio():
    return torch.randn(3, 4000, generator=torch.Generator().manual_seed(0))


def hugging_face():
    mask = (torch.arange(4000) < torch.tensor(LENGTHS)[:, None]).int()
    return {"input_values": audio(), "attention_mask": mask, "labels": torch.ones(3, 4).long()}


def declared():
    targets = [torch.ones(count).long() for count in (3, 2, 1)]
    return {"x": audio().T.contiguous(), "n": torch.tensor(LENGTHS), "y": targets}


LAYOUT = Layout(inputs="x", lengths="n", targets="y", time_axis=0)
# Each gives a batch, and the values of its row 1.
LAYOUTS = {
    "tuple": (lambda: batch_of(0, LENGTHS), lambda batch: batch[0][1]),
    "lhotse": (lambda: named("a", LENGTHS), lambda batch: batch["inputs"][1]),
    "Hugging Face": (hugging_face, lambda batch: batch["input_values"][1]),
    "Whisper": (
        lambda: {"input_features": torch.randn(3, 8, 3000), "labels": torch.ones(3, 4).long()},
        lambda batch: batch["input_features"][1],
    ),
    "declared": (declared, lambda batch: batch["x"][:, 1]),
}


@pytest.fixture(params=LAYOUTS)
def layout(request, make_guard):
    make, row = LAYOUTS[request.param]
    return make(), row, lambda: make_guard(layout=LAYOUT if request.param == "declared" else None)


@accelerated
def test_a_clean_batch_costs_one_read(layout):
    batch, _, make_guard = layout
    batch, guard = moved(batch, DEVICE), make_guard()
    with ReadCounter(DEVICE) as counter:
        assert next(iter(guard.loader([batch]))) is batch
    assert counter.reads == 1 and guard.incidents == [] and guard.summary().seen == 3


@on_sim
def test_a_clean_batch_is_not_copied_to_the_host(layout):
    batch, row, make_guard = layout
    batch, before = moved(batch, DEVICE), torch.ops.sim.get("bytes to host")
    list(make_guard().loader([batch]))
    assert 0 < torch.ops.sim.get("bytes to host") - before < row(batch).nbytes / 2


@accelerated
def test_an_unknown_batch_costs_one_read(guard):
    batch = {name: torch.ones(2, 2, device=DEVICE) for name in "abc"}
    with ReadCounter(DEVICE) as counter:
        assert list(guard.loader([batch])) == [batch]
    assert counter.reads == 1


@pytest.mark.parametrize("value", [NAN, -1e30, 0.0])
def test_it_gets_the_same_verdict_and_repair_as_on_the_host(layout, value):
    batch, row, make_guard = layout
    row(batch).fill_(value)
    on_host, on_device = make_guard(), make_guard()
    (expected,), (actual,) = on_host.loader([batch]), on_device.loader([moved(batch, DEVICE)])
    assert same(actual, expected) and row(actual).device.type == DEVICE
    assert len(on_host.incidents) == 1 and on_device.incidents == on_host.incidents


def spoil_in_place(batch):
    batch["inputs"][1, 3] = NAN
    return batch


def spoil_a_copy(batch):
    return spoil_in_place({**batch, "inputs": batch["inputs"] * 1})


@pytest.mark.parametrize("spoil", [spoil_in_place, spoil_a_copy])
@pytest.mark.parametrize("loader_moves", [False, True])
@pytest.mark.parametrize("depth", [0, 1])
def test_a_batch_that_is_altered_after_the_loader_loses_only_its_bad_row(
    guard, spoil, loader_moves, depth
):
    data = [moved(named(name), DEVICE if loader_moves else "cpu") for name in "abc"]
    model, optimizer = guarded(guard)
    loss = guard.loss(plain_loss)
    for index, batch in enumerate(prefetch(guard.loader(data), depth)):
        batch = batch if loader_moves else moved(batch, DEVICE)
        step(optimizer, loss(model, spoil(batch) if index == 1 else batch))
    assert seen(guard) == [("non-finite-input", "dropped", "b1")]
    assert (guard.summary().steps, guard.summary().seen, guard.summary().lost) == (3, 9, 1)
    expected = steady_net()
    rest = [named("a"), rows_of(named("b"), [0, 2]), named("c")]
    train(rest, None, expected, torch.optim.AdamW(expected.parameters(), 0.01), plain_loss)
    assert same(state(model), state(expected))


@accelerated
@pytest.mark.parametrize(("sync", "added"), [(True, 1), (False, 0)])
def test_moving_a_checked_batch_costs_one_more_read_at_most(make_guard, caplog, sync, added):
    def reads(move):
        guard = make_guard(sync=sync)
        model, optimizer = guarded(guard)
        loss = guard.loss(lambda batch: model(batch[0].to(DEVICE, non_blocking=True)).sum())
        for batch in map(move, guard.loader([batch_of(0), batch_of(1)])):
            with ReadCounter(DEVICE) as counter:
                step(optimizer, loss(batch))
        return counter.reads

    assert reads(lambda batch: moved(batch, DEVICE)) - reads(lambda batch: batch) == added
    assert not caplog.text


@accelerated
def test_a_repair_stays_pinned(guard):
    bad = with_fault(batch_of(), "nan-input")
    (fixed,) = guard.loader([tuple(part.pin_memory() for part in bad)])
    assert len(fixed[0]) == 3 and all(part.is_pinned() for part in fixed)


@accelerated
def test_a_loader_that_pins_its_batches(guard):
    data = [batch_of(), with_fault(batch_of(), "nan-input")]
    loader = torch.utils.data.DataLoader(data, batch_size=None, pin_memory=True)
    given = list(guard.loader(loader))
    assert all(part.is_pinned() for batch in given for part in batch)
    assert finite(train(given)[0]) and guard.summary().lost == 1
