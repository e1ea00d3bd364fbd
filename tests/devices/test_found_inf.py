"""A fused optimizer is told on the device to skip its step."""

import pytest
import torch

from trainguard.watch.step import scaler

from ..helpers import batch_of, batches, needs_torch_2, same, state, train, with_fault
from ..loops import steady_net

pytestmark = needs_torch_2


class Fused(torch.optim.Adam):
    def __init__(self, model):
        super().__init__(model.parameters(), 0.01, fused=True)
        self.shapes = set()

    def step(self):
        if hasattr(self, "found_inf"):
            self.shapes.add(self.found_inf.shape)
        super().step()


class FusedOf200(Fused):
    """As torch 2.0.0 does, it looks at `found_inf` only beside `grad_scale`."""

    def step(self):
        if getattr(self, "grad_scale", None) is None:
            vars(self).pop("found_inf", None)
        super().step()


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("kind", [Fused, FusedOf200])
def test_a_bad_step_is_skipped_exactly(make_guard, monkeypatch, kind, sync):
    def run(data, guard=None):
        model = steady_net()
        return train(data, guard, model, kind(model))

    monkeypatch.setattr(scaler, "FOUND_INF_NEEDS_SCALE", kind is FusedOf200)
    data = [batch_of(0), with_fault(batch_of(), "nan-grad"), batch_of(1)]
    model, optimizer = run(data, make_guard(sync=sync))
    assert same(state(model, optimizer), state(*run(batches(2))))
    assert optimizer.shapes == {()} and not {"found_inf", "grad_scale"} & vars(optimizer).keys()
