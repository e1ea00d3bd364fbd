"""However a call ends, its graph is freed when the user lets go, with the collector off."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from trainguard import Guard, GuardError

from .helpers import (
    DEVICE,
    MARKS,
    NAN,
    batch_of,
    batches,
    compute_loss,
    finite,
    needs_torch_2,
    on_cpu,
    with_fault,
)
from .loops import Marked, collector_off, guarded, steady_net, step


def fail(error):
    raise error()


ENDINGS = {
    "a loss": lambda loss: loss,
    "out of memory": lambda loss: fail(MemoryError),
    "an error": lambda loss: fail(KeyError),
    "an interrupt": lambda loss: fail(KeyboardInterrupt),
    "a number": lambda loss: loss.item(),
}


@pytest.mark.parametrize(
    "arguments", [{}, {"sync": False}, {"mode": "strict"}, {"overrides": {"exception": "repair"}}]
)
@pytest.mark.parametrize("fault", [None, "nan-loss", "nan-grad", "unalignable"])
@pytest.mark.parametrize("ending", [*ENDINGS, "a loss that is not used", "an error in backward"])
def test_no_graph_outlives_its_call(make_guard, tmp_path, ending, fault, arguments):
    guard, marked = make_guard(run_dir=tmp_path, **arguments), Marked()
    model, optimizer = guarded(guard, steady_net(middle=marked))
    end = ENDINGS.get(ending, ENDINGS["a loss"])
    function = guard.loss(lambda model, batch: end(compute_loss(model, batch)))
    if ending == "an error in backward":
        model.output.weight.register_hook(lambda gradient: fail(KeyError))
    with collector_off():
        for batch in guard.loader([with_fault(batch_of(), fault) if fault else batch_of()] * 2):
            with contextlib.suppress(MemoryError, KeyError, KeyboardInterrupt, GuardError):
                loss = function(model, batch)
                if torch.is_tensor(loss) and ending != "a loss that is not used":
                    step(optimizer, loss)
            loss = None
            if ending == "an error in backward":
                # torch itself keeps the nodes of a failed backward pass until the next one.
                torch.ones((), requires_grad=True, device=DEVICE).exp().backward()
            assert marked.alive() == 0


@pytest.mark.parametrize("how", ["an argument", "the batch", "a closure"])
@pytest.mark.parametrize("factor", [1.0, NAN])
def test_outputs_that_are_passed_to_the_loss_are_not_kept(guard, how, factor):
    marked = Marked()
    model = guard.model(steady_net(middle=marked))

    def compute(outputs):
        if how == "a closure":
            return guard.loss(lambda: outputs.sum())()
        if how == "the batch":
            return guard.loss(lambda batch: batch["scores"].sum())({"scores": outputs})
        return guard.loss(lambda scores: scores.sum())(outputs)

    with collector_off():
        compute(model(batch_of()[0]) * factor)
        assert marked.alive() == 0


def test_a_load_error_does_not_keep_the_training_loops_variables(guard):
    class Data(list):
        def __getitem__(self, index):
            return fail(OSError) if index == 1 else super().__getitem__(index)

    marked = Marked()
    model, function = guard.model(steady_net(middle=marked)), guard.loss(compute_loss)

    def epoch():
        losses = []
        for batch in guard.loader(DataLoader(Data(batches(3)), batch_size=None)):
            losses.append(function(model, batch))

    with collector_off():
        epoch()
        assert marked.alive() == 0


@pytest.mark.parametrize("next_loss", ["guarded", "unguarded", "computed earlier"])
@pytest.mark.parametrize("where", ["attaching", "backward"])
@pytest.mark.skips
def test_an_interrupt_in_the_backward_of_a_bad_loss_freezes_nothing(guard, where, next_loss):
    model, _ = guarded(guard)
    function, original = guard.loss(compute_loss), torch.ctc_loss
    earlier = function(model, batch_of())
    bad = function(model, with_fault(batch_of(), "nan-loss"))
    if where == "attaching":
        model.output.bias.register_hook = lambda hook: fail(KeyboardInterrupt)
    else:
        handle = model.output.bias.register_hook(lambda gradient: fail(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        bad.backward()
    vars(model.output.bias).clear() if where == "attaching" else handle.remove()
    compute = {"guarded": function, "unguarded": compute_loss}.get(next_loss, lambda *_: earlier)
    compute(model, batch_of()).backward()
    assert model.embed.weight.grad.any() and torch.ctc_loss is original


def test_an_interrupt_in_the_function_leaves_the_guard_on(guard):
    model, optimizer = guarded(guard)
    with pytest.raises(KeyboardInterrupt):
        guard.loss(lambda: fail(KeyboardInterrupt))()
    bad = batch_of()
    bad[0][0, 1, 0] = MARKS["nan-loss"]
    step(optimizer, guard.loss(compute_loss)(model, bad))
    assert finite(model) and guard.incidents[-1].code == "non-finite-loss"


@needs_torch_2
def test_an_older_guard_may_be_collected_while_torch_runs_its_step_hooks():
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    model = steady_net()
    with collector_off(), register_optimizer_step_pre_hook(lambda *_: gc.collect() and None):
        for _ in range(3):
            Guard().model(steady_net())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step(optimizer, compute_loss(model, batch_of()))
    assert not torch.equal(model.embed.weight, steady_net().embed.weight)


@on_cpu
def test_a_stateful_loader_that_is_left_in_mid_epoch_is_freed(guard):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = stateful.StatefulDataLoader(batches(), batch_size=None)
    reference = weakref.ref(loader)
    next(iter(guard.loader(loader)))
    del loader
    gc.collect()
    assert reference() is None
