"""CUDA's kernel asserts that it gets probabilities, and NaN is none."""

import pytest
import torch

from ..helpers import (
    DEVICE,
    MARKS,
    NAN,
    accelerated,
    batch_of,
    same,
    seen,
    state,
    train,
    with_fault,
)
from ..loops import steady_net

pytestmark = accelerated


def speech_or_not(reduction):
    def loss(model, batch):
        inputs = batch[0].masked_fill(batch[0] == MARKS["nan-loss"], NAN).flip(1)
        scores = model(inputs)[..., 0].exp()
        targets = (batch[0][:, ::2, 1] > 0).float().to(DEVICE)
        return torch.nn.BCELoss(reduction=reduction)(scores, targets).sum()

    return loss


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_row_of_nan_costs_only_itself(guard, reduction):
    def run(guard, second):
        data = [batch_of(0), second, batch_of(2)]
        return state(*train(data, guard, steady_net(), loss=speech_or_not(reduction)))

    rest = tuple(part[[0, 2, 3]] for part in batch_of(1))
    assert same(run(guard, with_fault(batch_of(1), "nan-loss")), run(None, rest))
    assert seen(guard) == [("non-finite-loss", "dropped", "batch 2 row 1")]
