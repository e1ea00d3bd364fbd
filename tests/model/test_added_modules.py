import gc
import weakref

import pytest
import torch
from torch import nn

from ..helpers import (
    DEVICE,
    VERSION,
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    on_cpu,
    train,
    with_fault,
)


@pytest.mark.parametrize("guarded_again", [True, False])
def test_batchnorm_that_is_added_during_the_run_is_protected(guard, guarded_again):
    model, loss = guard.model(net(norm=False)), guard.loss(compute_loss)
    train(batches(3), model=model, loss=loss)
    model.norm = nn.BatchNorm1d(8).to(DEVICE)
    if guarded_again:
        guard.model(model)
    model.embed.register_forward_hook(lambda module, args, output: output / 0)
    loss(model, batch_of())
    assert finite(model) and model.norm.num_batches_tracked == 0
    assert [incident.code for incident in guard.incidents] == ["non-finite-loss"]


def test_a_model_whose_child_refers_to_it_is_freed(guard):
    model = net()
    vars(model.embed)["owner"] = model
    train(batches(2), guard, model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("is_added_later", [False, True])
@pytest.mark.skips
def test_lazy_batchnorm_is_protected_once_it_has_its_buffers(guard, is_added_later):
    model, loss = net(norm=False), guard.loss(compute_loss)
    if is_added_later:
        train(batches(2), model=guard.model(model), loss=loss)
    model.norm = nn.LazyBatchNorm1d(device=DEVICE)
    train(batches(2), model=model if is_added_later else guard.model(model), loss=loss)
    loss(model, with_fault(batch_of(), "nan-loss"))
    assert finite(model) and model.norm.num_batches_tracked == 2


@on_cpu
@pytest.mark.skipif(VERSION < (2, 3), reason="torch swaps tensors from 2.3")
def test_torch_can_swap_the_parameters_of_a_model_that_has_trained(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    model.unused = nn.Linear(2, 2)
    train(batches(2), model=model, loss=loss)
    loss(model, batch_of()).backward()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert model.output.weight.grad.dtype == torch.float64
