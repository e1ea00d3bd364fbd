"""cuDNN's CTC gives an unalignable row no reliable cost, and leaves its gradient unwritten."""

import pytest
import torch

from ..helpers import DEVICE, INF, NAN, VERSION, accelerated, same, seen

pytestmark = accelerated
# The second row has a frame for each token, as cuDNN demands, but none between its repeats.
TOKENS = [[1, 2, 3], [4, 4, 4, 4], [2, 2]]


def run(frames, wrap=lambda function: function, rows=(0, 1, 2), targets_on="cpu", **options):
    logits = torch.randn(3, 6, 5, generator=torch.Generator().manual_seed(0))[list(rows)]
    logits = logits.to(DEVICE).requires_grad_()
    counts, frames = [len(TOKENS[row]) for row in rows], [frames[row] for row in rows]
    flat = [token for row in rows for token in TOKENS[row]]
    names = []

    def compute():
        numbers = (torch.tensor(each, device=targets_on).int() for each in (flat, frames, counts))
        # torch 2.11 scrambles cuDNN's gradient unless these are contiguous.
        log_probs = logits.transpose(0, 1).contiguous().log_softmax(-1)
        losses = torch.nn.functional.ctc_loss(log_probs, *numbers, reduction="none", **options)
        nodes = [losses.grad_fn]
        for node in nodes:
            nodes += [each for each, _ in node.next_functions if each]
        names.extend(node.name() for node in nodes)
        return losses

    losses = wrap(compute)()
    losses.sum().backward()
    return losses.detach(), logits.grad, any("Cudnn" in name for name in names)


# Older versions of torch take cuDNN's way only with the targets on the host.
PLACE = pytest.mark.parametrize("targets_on", ["cpu", DEVICE] if VERSION >= (2, 14) else ["cpu"])


@pytest.fixture(params=[0.0, INF, NAN, 7.0] if DEVICE == "sim" else [None])
def cost(request, monkeypatch):
    if request.param is not None:
        monkeypatch.setattr("tests.simulated.kernels.cudnn.cost", request.param)


@PLACE
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("sync", [True, False])
def test_an_unalignable_row_is_found_by_counting(make_guard, cost, sync, zero_infinity, targets_on):
    guard, options = make_guard(sync=sync), {"targets_on": targets_on}
    guard.optimizer(torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1))
    losses, gradient, used_cudnn = run([6] * 3, guard.loss, zero_infinity=zero_infinity, **options)
    others, expected, _ = run([6] * 3, rows=(0, 2), **options)
    assert used_cudnn and losses[1] == 0 and not gradient[1].any()
    assert torch.allclose(losses[::2], others) and torch.allclose(gradient[::2], expected)
    guard.summary()
    assert seen(guard) == [("unalignable", "dropped")]
    assert guard.incidents[0].details["needed"] == [7]


@PLACE
def test_a_clean_batch_takes_the_same_kernel(make_guard, targets_on):
    options = {"rows": (0, 2), "targets_on": targets_on}
    expected = run([6] * 3, **options)
    assert expected[2] and same(run([6] * 3, make_guard("strict").loss, **options), expected)
