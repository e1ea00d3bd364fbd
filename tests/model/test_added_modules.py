import gc
import weakref

import pytest
from torch import nn

from ..helpers import DEVICE, batch_of, batches, compute_loss, finite, net, train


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
