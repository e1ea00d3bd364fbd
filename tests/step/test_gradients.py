import pytest
import torch
from torch import nn

from ..helpers import DEVICE, NAN, accelerated, on_cpu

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


def _resized(model):
    """The two changes cancel, so the model keeps its number of weights."""
    model[1].data, model[2].data = model[1].new_zeros(3, 4), model[2].new_zeros(5, 4)


def _reshaped(model):
    model[2].data = model[2].data.view(2, 8)


def _recast(dtype):
    def change(model):
        model[2].data = model[2].data.to(dtype)

    return change


def _moved(model):
    torch.utils.swap_tensors(model[2], nn.Parameter(model[2].detach().cpu()))


def _with_gaps(gradient):
    return gradient.repeat_interleave(2, 1)[:, ::2]


def _check_change(guard, change=None, gradient_of=torch.clone):
    """After a first step, the middle of the model changes. One of two more steps is bad."""
    model = guard.model(nn.ParameterList(nn.Parameter(torch.zeros(4, 4)) for _ in range(4)))
    model.to(DEVICE)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 1.0, foreach=False))
    for step, value in enumerate([0.0, NAN, 1.0]):
        optimizer.zero_grad(set_to_none=True)
        if step == 1 and change:
            change(model)
        for parameter in model:
            parameter.grad = torch.full_like(parameter, float(step > 0))
        gradient = model[2].grad
        gradient[0, 0] = gradient[-1, -1] = value
        model[2].grad = gradient_of(gradient) if step else gradient
        optimizer.step()
    guard.close()
    assert [list(incident.details["parameters"]) for incident in guard.incidents] == [["2"]]
    assert all((parameter == -1).all() for parameter in model)


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize(
    "change",
    [_resized, _reshaped, _recast(torch.bfloat16), _recast(torch.float64)],
    ids=["size", "shape", "bfloat16", "float64"],
)
def test_one_parameter_may_change_between_steps(make_guard, sync, change):
    _check_change(make_guard(sync=sync), change)


@accelerated
@pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="needs torch 2.3")
@pytest.mark.parametrize("sync", [True, False])
def test_one_parameter_may_move_to_the_host_between_steps(make_guard, sync):
    _check_change(make_guard(sync=sync), _moved)


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("gradient_of", [_with_gaps, lambda g: g.T], ids=["gaps", "transposed"])
def test_one_gradient_may_change_its_strides_between_steps(make_guard, sync, gradient_of):
    _check_change(make_guard(sync=sync), gradient_of=gradient_of)


@pytest.mark.parametrize("sync", [True, False])
@on_cpu
def test_one_gradient_may_turn_sparse_between_steps(make_guard, sync):
    _check_change(make_guard(sync=sync), gradient_of=torch.Tensor.to_sparse)
