import pytest
import torch
from torch import nn

from ..helpers import DEVICE, NAN

# Small ones that can be joined, more kinds than are joined, and the odd ones.
SHAPES = [(3,), (5, 4), (2, 4), (7,), (), (0,), (90, 90), (5000,), (1, 4), (6, 1), (2, 1)]
SHAPES += [(2, 3, 2, 2), (4, 3, 2, 2), (3, 3, 2, 2), (2, 9), (3, 9), (2, 8), (3, 8), (4, 7)]


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("value", [NAN, 1e30])
def test_exactly_the_bad_parameter_is_named_whatever_its_shape(make_guard, sync, value):
    guard = make_guard(sync=sync)
    model = guard.model(nn.ParameterList(nn.Parameter(torch.zeros(shape)) for shape in SHAPES))
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 1.0))
    targets = [index for index, parameter in enumerate(model) if parameter.numel()]
    for target in [*targets, None]:
        for index, parameter in enumerate(model):
            parameter.grad = torch.ones_like(parameter)
            if index == target:
                parameter.grad[(-1,) * parameter.dim()] = value
        optimizer.step()
    guard.close()
    named = [list(incident.details["parameters"]) for incident in guard.incidents]
    assert named == [[str(target)] for target in targets]
    assert all((parameter == -1).all() for parameter in model)
