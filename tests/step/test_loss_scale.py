"""Under GradScaler: overflow is its business, and a NaN that no scale can cure is the guard's."""

import pytest
import torch

from trainguard import GuardError

from ..hazards import incurable, incurable_net
from ..helpers import (
    DEVICE,
    VERSION,
    Calls,
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    same,
    seen,
    state,
)

pytestmark = pytest.mark.skipif(VERSION < (2, 3), reason="GradScaler needs a GPU before torch 2.3")
FUSED = pytest.mark.parametrize("fused", [False, True])


def run(
    data, guard, model=None, fused=False, accumulate=1, clip=False, function=compute_loss, **scaling
):
    """Returns the model, the scale after each step, and how often the loss was computed."""
    model, calls, scales = model or incurable_net(), Calls(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler(DEVICE, **{"init_scale": 256.0, **scaling})

    def loss(model, batch):
        calls.append(1)
        with torch.autocast(DEVICE, torch.float16):
            return function(model, batch)

    if guard:
        loss, data = guard.loss(loss), guard.loader(data)
        guard.model(model)
    for index, batch in enumerate(data, 1):
        scaler.scale(loss(model, batch)).backward()
        if index % accumulate == 0:
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
    return model, scales, len(calls)


def every_fifth(count):
    return [incurable(n) if n % 5 == 4 else batch_of(n) for n in range(count)]


@FUSED
@pytest.mark.parametrize("sync", [True, False])
def test_overflow_at_the_start_and_after_growth_is_silent_and_reruns_nothing(
    make_guard, fused, sync
):
    guard = make_guard("strict") if sync else make_guard(sync=False)
    options = {"fused": fused, "init_scale": 2.0**24, "growth_interval": 3}
    expected, scales, _ = run([batch_of()] * 40, None, net(), **options)
    model, actual, calls = run([batch_of()] * 40, guard, net(), **options)
    assert scales[0] < 2**24 and any(a < b > c for a, b, c in zip(scales, scales[1:], scales[2:]))
    assert same(state(model), state(expected)) and actual == scales and calls == 40
    assert guard.summary().counts == {}


def test_unguarded_the_scale_falls_to_nothing():
    assert run(every_fifth(100), None)[1][-1] == 256 / 2**20


@FUSED
@pytest.mark.parametrize("clip", [False, True])
def test_an_incurable_row_is_named_and_does_not_lower_the_scale(guard, fused, clip):
    model, scales, _ = run([*every_fifth(50), batch_of()], guard, fused=fused, clip=clip)
    # A fused optimizer on an accelerator runs one step at the lower scale.
    late = fused and DEVICE != "cpu"
    assert scales[-1] == 256 and min(scales) == (128 if late else 256) and finite(model)
    assert [(i.code, i.action, i.step) for i in guard.incidents] == [
        ("non-finite-grad", "skipped", step) for step in range(5, 51, 5)
    ]
    first = guard.incidents[0]
    assert (first.module, first.ids) == ("middle", ("batch 5 row 2",))
    assert "non-finite at any loss scale" in first.message and guard.summary().lost == 40
    assert all(i.ids in ((), (f"batch {i.step} row 2",)) for i in guard.incidents)


def test_an_incurable_step_leaves_no_trace(guard):
    good = [batch_of(n) for n in range(10) if n % 5 != 4]
    assert same(state(run(every_fifth(10), guard)[0]), state(run(good, None)[0]))


@FUSED
def test_the_scale_still_grows_between_incurable_steps(guard, fused):
    assert max(run(every_fifth(20), guard, fused=fused, growth_interval=12)[1]) == 512


def test_the_micro_batch_at_fault_is_found(guard):
    data = [*batches(12), incurable(), *batches(2)]
    assert run(data, guard, accumulate=3)[1][-1] == 256
    assert seen(guard) == [("non-finite-grad", "skipped", "batch 13 row 2")]
    assert guard.summary().lost == 12


def test_a_recipe_that_starts_at_a_scale_of_one(guard):
    assert run([incurable(), batch_of()], guard, init_scale=1.0)[1] == [1, 1]
    assert seen(guard) == [("non-finite-grad", "skipped", "batch 1 row 2")]


def test_strict_mode_raises_and_log_mode_changes_nothing(make_guard):
    with pytest.raises(GuardError, match=r"step 5: .* any loss scale.*batch 5 row 2"):
        run(every_fifth(5), make_guard("strict"))
    guard = make_guard("log")
    actual, expected = run(every_fifth(10), guard), run(every_fifth(10), None)
    assert same(state(actual[0]), state(expected[0])) and actual[1] == expected[1]
    assert {row[:2] for row in seen(guard)} == {("non-finite-grad", "logged")}


@FUSED
@pytest.mark.parametrize("arguments", [{}, {"locate": False}, {"sync": False}])
def test_a_run_that_takes_no_step_meets_the_budget(make_guard, fused, arguments):
    guard = make_guard(**arguments)
    with pytest.raises(GuardError, match=r"25 (steps|batches) in a row") as caught:
        run([*batches(4), *[incurable()] * 40], guard, fused=fused)
    assert caught.value.incident.code == "budget"
    assert ("loss-scale" in guard.summary().counts) == bool(arguments)


class Steepens(torch.nn.Module):
    """Its gradient doubles with each batch, which only a lower and lower scale keeps in float16."""

    def forward(self, x):
        steep = x.float() * self.slope
        return x + (steep - steep.detach()).half()


@FUSED
def test_true_overflow_that_keeps_lowering_the_scale_is_logged_once(make_guard, fused):
    def loss(model, batch):
        model.middle.slope = 2.0 ** int(batch[0][0, 0, 0])
        return compute_loss(model, batch)

    data = batches(30)
    for number, batch in enumerate(data):
        batch[0][0, 0, 0] = number
    options = {"fused": fused, "function": loss}
    guard = make_guard("strict")
    model, scales, _ = run(data, guard, net(middle=Steepens()), **options)
    expected = run(data, None, net(middle=Steepens()), **options)
    assert scales == expected[1] and scales[-1] < 1 and same(state(model), state(expected[0]))
    (incident,) = guard.incidents
    # The layer below sums that gradient over all frames, and so is the first to overflow.
    assert (incident.code, incident.action, incident.module) == ("loss-scale", "logged", "embed")
    assert incident.details["scale"] == 16 and incident.ids == ()


def test_other_optimizers_and_a_closed_guard_get_torchs_own_scaler(guard):
    original = torch.amp.GradScaler.step
    guard.model(net())
    assert run(every_fifth(10), None)[1][-1] == 64 and guard.incidents == []
    guard.close()
    assert run(every_fifth(10), None)[1][-1] == 64 and torch.amp.GradScaler.step is original
