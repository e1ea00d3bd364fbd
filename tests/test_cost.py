"""Counts only: timing is in benchmarks/."""

import weakref
from dataclasses import replace

import pytest
import torch

from benchmarks.counting import MemoryMeter, OpCounter, ReadCounter
from benchmarks.workload import Size, Variant, Workload
from trainguard import GuardError

from .helpers import (
    DEVICE,
    accelerated,
    batch_of,
    batches,
    finite,
    needs_torch_2,
    net,
    on_cpu,
    same,
    seen,
    state,
    train,
    with_fault,
)
from .loops import collector_off

TINY = Size(width=8, rows=2, frames=16, layers=2)
SYNC, ASYNC = "trainguard", "trainguard, sync=False"


def measure(name, workload, meter):
    variant = Variant(name, workload)
    with variant.switched_on():
        variant.step(), variant.step()
        with meter:
            variant.step()
    return meter


@accelerated
@pytest.mark.parametrize(
    ("name", "fused", "added"),
    [
        ("isfinite(loss)", False, 1),  # The control: the counter can see a read.
        (SYNC, False, 2),
        (SYNC, True, 1),
        (ASYNC, False, 0),
        (ASYNC, True, 0),
    ],
)
@pytest.mark.parametrize("scaled", [False, True])
def test_blocking_reads(name, fused, added, scaled):
    # They are counted against the unguarded step, because CTC waits for the device itself.
    workload = Workload(replace(TINY, scaled=scaled), DEVICE, fused, "sum")
    own = measure("unguarded", workload, ReadCounter(DEVICE)).reads
    assert measure(name, workload, ReadCounter(DEVICE)).reads - own == added


@accelerated
@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, bool])
def test_the_counter_sees_every_kind_of_read(read):
    one = torch.ones(1, device=DEVICE)
    with ReadCounter(DEVICE) as counter:
        read(one)
        one.to("cpu", non_blocking=True)
    assert counter.reads == 1


@needs_torch_2
@pytest.mark.parametrize("name", [SYNC, ASYNC])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@on_cpu
def test_added_ops_are_few_and_do_not_grow_with_depth(name, fused, scaled):
    def added(layers):
        workload = Workload(Size(8, 2, 16, layers, scaled), "cpu", fused)
        plain = measure("unguarded", workload, OpCounter()).total
        return measure(name, workload, OpCounter()).total - plain

    # GradScaler tells a fused optimizer of an overflow on the device, which costs ten more ops.
    most = 69 if name == ASYNC and fused and scaled else 60
    assert 0 < added(12) == added(48) <= most


@needs_torch_2
@pytest.mark.parametrize("transposed", [False, True])
@on_cpu
def test_checking_a_batch_copies_nothing(guard, transposed):
    inputs = torch.randn(8, 80, 500).transpose(1, 2) if transposed else torch.randn(8, 500, 80)
    batch = inputs, torch.full((8,), 500), torch.ones(8, 2).long(), torch.full((8,), 2)
    with MemoryMeter() as meter:
        assert next(iter(guard.loader([batch]))) is batch
    assert meter.peak < 100


@needs_torch_2
@pytest.mark.parametrize("name", [SYNC, ASYNC])
@pytest.mark.parametrize("width", [64, 144])
@on_cpu
def test_no_copy_of_the_gradients_is_made(name, width):
    workload = Workload(Size(width, 1, 16, 2), "cpu")
    weights = sum(parameter.numel() * 4 for parameter in workload.model.parameters())
    plain = measure("unguarded", workload, MemoryMeter()).peak
    assert plain > weights and measure(name, workload, MemoryMeter()).peak - plain < weights / 20


@pytest.mark.parametrize("sync", [True, False])
def test_one_batch_is_kept_and_no_activation(make_guard, sync):
    inputs, outputs = [], []

    def data():
        for number in range(6):
            batch = batch_of(number)
            inputs.append(weakref.ref(batch[0]))
            yield batch

    model = net(middle=lambda x: outputs.append(weakref.ref(x)) or x)
    with collector_off():
        train(data(), make_guard(sync=sync), model)
        assert [each() is not None for each in inputs] == [False] * 5 + [True]
        assert not any(each() is not None for each in outputs)


def test_closing_a_run_folder_holds_nothing_of_the_function_that_trained(make_guard, tmp_path):
    def trial():
        with make_guard(run_dir=tmp_path) as guard:
            model = train(batches(2), guard)[0]
        return weakref.ref(model)

    # torch's own imports, at the first optimizer, leave a cycle of frames.
    trial()
    with collector_off():
        assert trial()() is None


FAULTS = ["nan-loss", "nan-grad", "unalignable", "bad-token", "huge", "all-unalignable"]


@pytest.mark.parametrize("fault", FAULTS)
def test_late_verdicts_have_the_right_step_and_ids(make_guard, fault):
    def run(sync):
        heard = []
        guard = make_guard(sync=sync, locate=False, on_incident=heard.append)
        data = [batch_of(), with_fault(batch_of(), fault), *batches(2)]
        assert finite(train(data, guard, net(norm=fault == "huge"))[0])
        guard.close()
        return [(incident.step, incident.code, incident.action, incident.ids) for incident in heard]

    assert run(False) == run(True) and [step for step, *_ in run(False)] == [2]


@needs_torch_2
@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.skips
def test_fused_optimizers_skip_exactly(make_guard, sync, kind, fault):
    def run(guard, **options):
        model, bad = net(), with_fault(batch_of(), fault)
        options.update({"momentum": 0.9} if kind is torch.optim.SGD else {})
        optimizer = kind(model.parameters(), 0.01, fused=True, **options)
        train([bad, batch_of(), bad, batch_of(1)], guard, model, optimizer)
        guard.close()
        # Two runs that both missed the fault would be the same too.
        assert finite(model) and {incident.step for incident in guard.incidents} == {1, 3}
        return state(model, optimizer)

    # Strict overrides make the guard read every verdict at once, and never call `step`.
    assert same(run(make_guard(sync=sync)), run(make_guard(overrides={"crash": "strict"})))


def test_without_sync_other_optimizers_step_with_zero_gradients(make_guard):
    guard = make_guard(sync=False)
    actual = train([batch_of(), with_fault(batch_of(), "nan-grad")], guard)
    model, optimizer = train([batch_of()])
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert same(state(*actual), state(model, optimizer))
    assert seen(guard) == [("non-finite-grad", "skipped")]
    assert "Stepped with zero gradients" in guard.incidents[0].message


class Layers(torch.nn.Module):
    """Each layer attends to itself, and then to a memory of the same shape."""

    def __init__(self):
        super().__init__()
        layers = ([torch.nn.MultiheadAttention(4, 1) for _ in range(2)] for _ in range(3))
        self.layers = torch.nn.ModuleList(
            torch.nn.ModuleDict({"own": own, "cross": cross}) for own, cross in layers
        )

    def forward(self, x, memory, mask):
        for layer in self.layers:
            x = layer["cross"](layer["own"](x, x, x)[0], memory, memory, mask)[0]
        return x.sum(), [len(m._forward_pre_hooks) for m in self.modules() if hasattr(m, "kdim")]


@on_cpu
def test_only_the_first_of_equal_layers_keeps_its_check(guard):
    model, x = (
        guard.model(Layers(), shapes={"layers.2.own": "T B 4 -> T B 4"}),
        torch.randn(5, 2, 4),
    )
    loss = guard.loss(lambda memory, mask: model(x, memory, mask))
    hooks = [loss(x.clone(), torch.zeros(2, 5, dtype=torch.bool))[1] for _ in range(17)]
    assert all(hooks[15]) and list(map(bool, hooks[16])) == [True, True, False, False, True, False]
    with pytest.raises(GuardError, match=r"layers\.0\.cross.*key_padding_mask is \(3, 5\)"):
        loss(x.clone(), torch.zeros(3, 5, dtype=torch.bool))
