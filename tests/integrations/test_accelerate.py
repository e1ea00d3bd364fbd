"""A plain Accelerate loop, with the loader wrapped before or after `prepare`."""

import pytest
import torch
from torch.utils.data import DataLoader

from ..batch.test_items import Files, items, loader
from ..helpers import NAN, batch_of, compute_loss, finite, net, quarantine, same, state, with_fault

accelerate = pytest.importorskip("accelerate")


def run(data, guard=None, before=False, scaler=False, accumulate=2, skip=0, **options):
    """Returns the model, and how many rows each batch had."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    accelerator.scaler = torch.amp.GradScaler("cpu", 64.0) if scaler else None
    model, batches, loss, sizes = net(), loader(data), compute_loss, []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def wrap():
        return guard.model(model), guard.optimizer(optimizer), guard.loader(batches, **options)

    if guard is not None and before:
        model, optimizer, batches = wrap()
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    if guard is not None and not before:
        model, optimizer, batches = wrap()
    assert isinstance(batches, DataLoader)
    loss = guard.loss(loss) if guard else loss
    for epoch in range(2):
        for batch in accelerate.skip_first_batches(batches, skip) if skip > epoch else batches:
            with accelerator.accumulate(model):
                accelerator.backward(loss(model, batch))
                optimizer.step(), optimizer.zero_grad()
            sizes.append(len(batch[0]))
    return accelerator.unwrap_model(model), sizes


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("options", [{}, {"scaler": True}, {"skip": 1}])
def test_a_clean_run_is_bit_identical(make_guard, before, options):
    guard = make_guard("strict")
    actual, expected = run(items(), guard, before, **options), run(items(), **options)
    assert same(state(actual[0]), state(expected[0])) and guard.incidents == []
    assert guard.summary().seen == sum(expected[1])


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("options", [{}, {"scaler": True}, {"skip": 1}])
def test_faults_and_exclusions(guard, before, options):
    data = Files(items(24))
    data[5]["audio"][2], data[7]["tokens"], data.missing = NAN, [1, 2] * 9, {2, 3}
    model, _ = run(data, guard, before, exclude={"item 3"}, **options)
    assert finite(model) and quarantine(guard) == {"item 2", "item 5", "item 7"}


def test_a_loader_may_be_wrapped_within_the_call_of_prepare(guard):
    batches = accelerate.Accelerator(cpu=True).prepare(guard.loader(loader(items())))
    assert type(batches).__name__ == "DataLoaderShard"
    assert sum(len(batch[0]) for batch in batches) == guard.summary().seen > 0


def test_a_moved_batch_is_not_taken_for_the_one_that_was_read_ahead(guard):
    data = [{"x": batch_of(n)[0]} for n in range(4)]
    data[1]["x"][2, 0, 0] = -100
    batches = guard.loader(accelerate.Accelerator(cpu=True).prepare(DataLoader(data, None)))
    # Like a move to a device, this device makes a copy.
    batches.device = torch.device("cpu", 0)
    model, loss = (
        guard.model(net()),
        guard.loss(lambda model, batch: model((batch["x"] + 50).log()).mean()),
    )
    for batch in batches:
        loss(model, batch).backward()
    assert [(each.step, each.action) for each in guard.incidents] == [(2, "dropped")]


def test_a_pass_is_summed_up_only_when_its_last_batch_has_been_scored(guard, caplog):
    data = [batch_of(0), with_fault(batch_of(1), "unalignable")]
    prepared = accelerate.Accelerator(cpu=True).prepare(DataLoader(data, None))
    model, loss = guard.model(net()).eval(), guard.loss(compute_loss)
    with torch.no_grad():
        for batch in guard.loader(prepared):
            loss(model, batch)
    assert caplog.text.count("this evaluation scored") == 1 and "7 of 8" in caplog.text


def test_gather_for_metrics_keeps_every_other_row_if_the_last_batch_is_lost(guard):
    accelerator, data = accelerate.Accelerator(cpu=True), Files(items(9))
    batches = guard.loader(accelerator.prepare(loader(data, shuffle=False)), training=False)
    for data.missing, rows in ({8}, [4, 4]), ((), [4, 4, 1]):
        assert [len(accelerator.gather_for_metrics(batch[0])) for batch in batches] == rows


def test_a_checkpoint_does_not_count_the_batch_that_was_read_ahead(guard):
    batches = guard.loader(accelerate.Accelerator(cpu=True).prepare(loader(items())))
    assert [guard.state_dict()["seen"] for _ in batches] == [4, 8, 12]


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_loop_may_set_the_mode_after_it_has_fetched(guard, is_pretrained, skip):
    accelerator, data, held_out = accelerate.Accelerator(cpu=True), items(), items(8)
    data[5]["audio"][2], held_out[1]["audio"][2] = NAN, NAN
    prepared = accelerator.prepare(loader(data), loader(held_out, shuffle=False))
    training, evaluation = map(guard.loader, prepared)
    model, loss = guard.model(net()).train(not is_pretrained), guard.loss(compute_loss)
    for batches in accelerate.skip_first_batches(training, skip), training:
        for batch in batches:
            loss(model.train(), batch).backward()
        for batch in evaluation:
            with torch.no_grad():
                loss(model.eval(), batch)
    assert quarantine(guard) == {"item 5", "item 1 of the evaluation set"}
    assert guard.summary().steps == 6 - skip
