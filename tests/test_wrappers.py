"""What is wrapped or patched behaves as before."""

import inspect
import weakref
from unittest import mock

import pytest
import torch
from torch import ctc_loss as imported_early
from torch import nn
from torch.utils.data import DataLoader

from trainguard import Guard
from trainguard.compat.optimizers import grad_scaler_class

from .helpers import (
    batch_of,
    batches,
    compute_loss,
    finite,
    needs_torch_2,
    net,
    run_python,
    same,
    seed,
    seen,
    state,
    train,
    with_fault,
)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        inputs, *rest = batch_of(index)
        return inputs + torch.randn_like(inputs), *rest


@pytest.mark.parametrize("looks_first", [False, True])
def test_persistent_workers_serve_every_wrapper_of_their_loader(make_guard, looks_first):
    def epochs(guard):
        seed(0)
        loader = DataLoader(Augmented(), None, True, num_workers=1, persistent_workers=True)
        first = [next(iter(loader))] if looks_first else []
        return first + [list(guard.loader(loader)) for _ in range(3)], torch.rand(())

    assert same(epochs(make_guard()), epochs(make_guard("off")))


def test_a_loader_and_its_wrapper_share_their_persistent_workers(make_guard):
    def epochs(guard):
        seed(0)
        loader = DataLoader(Augmented(), None, True, num_workers=1, persistent_workers=True)
        passes = [list(each) for _ in range(2) for each in (guard.loader(loader), loader)]
        guard.close()
        return passes, list(loader), len(iter(loader)), torch.rand(())

    assert same(epochs(make_guard()), epochs(make_guard("off")))


@pytest.mark.on("cpu")
@pytest.mark.parametrize("kind", ["script", "trace"])
def test_a_torchscript_model_is_guarded(make_guard, kind):
    def scripted():
        seed(0)
        layers = nn.Linear(6, 8), nn.BatchNorm1d(24), nn.Linear(8, 8), nn.LogSoftmax(-1)
        model = nn.Sequential(*layers)
        return (
            torch.jit.script(model) if kind == "script" else torch.jit.trace(model, batch_of()[0])
        )

    guard = make_guard("strict")
    expected = state(*train(batches(110), model=scripted()))
    assert same(state(*train(batches(110), guard, scripted())), expected) and not guard.incidents
    guard, faults = make_guard(), ("nan-loss", "nan-grad", "exception")
    data = [batch_of(), *(with_fault(batch_of(), each) for each in faults)]
    assert finite(train(data, guard, scripted())[0])
    assert [each.action for each in guard.incidents] == ["dropped", "skipped", "dropped"]


def test_persistent_workers_end_with_their_loader(guard):
    loader = DataLoader(Augmented(), None, num_workers=1, persistent_workers=True)
    epoch = iter(guard.loader(loader))
    list(epoch)
    workers = weakref.ref(epoch.batches)
    del epoch
    assert workers() is not None
    del loader
    assert workers() is None


@pytest.mark.parametrize("mode", ["repair", "strict"])
def test_a_loaders_own_error_keeps_its_type(make_guard, mode):
    def stream():
        yield batch_of()
        raise ConnectionError("the shard went away")

    guard = make_guard(mode)
    with pytest.raises(ConnectionError, match="the shard went away"):
        list(guard.loader(stream()))
    assert seen(guard) == [("load-error", "raised")]


def test_a_loader_keeps_its_truth_value(guard):
    assert guard.loader(iter(batches())) and guard.loader(batches()) and not guard.loader([])


def test_an_iterator_has_the_length_and_the_attributes_of_the_loaders_own(guard):
    epoch = iter(guard.loader(DataLoader(Augmented(), None, num_workers=1)))
    assert len(epoch) == 3 and epoch._workers[0].is_alive()
    epoch._shutdown_workers()
    assert not epoch._workers[0].is_alive()


def test_patched_functions_keep_their_signatures(guard):
    train(batches(1), guard)
    scaler = grad_scaler_class()
    functions = {"tensors": torch.autograd.backward, "optimizer": scaler.step}
    for name, function in {**functions, "new_scale": scaler.update}.items():
        assert name in inspect.signature(function).parameters


def close_under_another_wrapper():
    original, guard = torch.autograd.backward, Guard()
    train(batches(1), guard)
    with mock.patch("torch.autograd.backward", wraps=torch.autograd.backward):
        guard.close()
    train(batches(1))
    assert torch.autograd.backward is original


def left_out_by_an_early_import():
    def loss(model, batch):
        inputs, lengths, targets, counts = batch
        return imported_early(model(inputs).transpose(0, 1), targets, lengths // 2, counts, 0, 2)

    original = imported_early
    with Guard() as guard:
        train([with_fault(batch_of(), "unalignable")], guard, loss=loss)
    assert seen(guard) == [("unalignable", "dropped", "batch 1 row 1")]
    assert imported_early is original


def test_patches_reach_early_imports_and_go_even_from_under_another_wrapper():
    # Patches are shared, and are found once in a process.
    code = "t.close_under_another_wrapper(); t.left_out_by_an_early_import()"
    done = run_python("-c", f"import tests.test_wrappers as t; {code}")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("fault", [None, "unalignable", "bad-token"])
def test_the_losses_of_the_rows_have_the_kernels_own_grad_fn(guard, make_guard, fault):
    def by_row(model, batch):
        losses = compute_loss(model, batch, reduction="none")
        assert losses.grad_fn(torch.ones_like(losses)).shape == (12, 4, 8)
        return losses.sum()

    data = [with_fault(batch_of(), fault) if fault else batch_of(), batch_of(1)]
    summed, _ = train(data, make_guard(), loss=lambda m, b: compute_loss(m, b, reduction="sum"))
    assert same(state(train(data, guard, loss=by_row)[0]), state(summed))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_lengths_may_have_a_small_integer_type(guard, dtype):
    def loss(model, batch):
        inputs, lengths, targets, counts = batch
        return compute_loss(model, (inputs, lengths.to(dtype), targets, counts.to(dtype)))

    assert same(state(*train(batches(2), guard, loss=loss)), state(*train(batches(2), loss=loss)))
    train([with_fault(batch_of(), "bad-token")], guard, loss=loss)
    assert [each[:2] for each in seen(guard)] == [("bad-token", "dropped")]


@needs_torch_2
def test_torch_func_takes_a_guarded_loss(guard):
    model = guard.model(net(norm=False)).eval()

    def loss(parameters, batch):
        return compute_loss(lambda x: torch.func.functional_call(model, parameters, x), batch)

    parameters = {name: each.detach() for name, each in model.named_parameters()}
    guarded, plain = (torch.func.grad(f)(parameters, batch_of()) for f in (guard.loss(loss), loss))
    assert same(guarded, plain)
