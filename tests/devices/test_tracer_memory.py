"""The search for a NaN must fit wherever the model did."""

import pytest
import torch
from torch import nn

from ..helpers import DEVICE, INF, NAN, Apply, accelerated, batches, train
from .memory import measure_peak

pytestmark = accelerated
SHAPE = (4, 512, 256)
ACTIVATION = 4 * 512 * 256 * 2


class Spoil(torch.autograd.Function):
    """It works in place, so that the model itself needs one activation and one gradient."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.value = backward
        ctx.mark_dirty(x)
        x[2, 0, 0] = forward
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        gradient[2, 0, 0] = ctx.value
        return gradient, None, None


class Wide(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 1, 1))
        self.widen = Apply(lambda x: x.half().expand(SHAPE).contiguous())
        self.spoil = Apply(lambda x: Spoil.apply(x, *values))
        self.narrow = Apply(lambda x: x.mean((1, 2)).float())

    def forward(self):
        return self.narrow(self.spoil(self.widen(self.weight)))


@pytest.mark.parametrize("values", [(NAN, 0), (INF, 0), (-INF, 0), (1, NAN)])
def test_it_makes_no_copy_of_an_activation(make_guard, values):
    def peak(guard):
        model = Wide(*values).to(DEVICE)
        taken = measure_peak()
        train(batches(1), guard, model, loss=lambda model, batch: model().sum())
        return taken()

    guard = make_guard()
    plain, traced = peak(make_guard(locate=False)), peak(guard)
    assert (guard.incidents[0].module, guard.incidents[0].ids) == ("spoil", ("batch 1 row 2",))
    # The backward pass is traced with the module's one input still in hand.
    assert plain >= ACTIVATION and traced - plain < ACTIVATION * (0.2 + (values[0] == 1))
