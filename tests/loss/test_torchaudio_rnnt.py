import pytest
import torch
import torchaudio
from torch.nn.functional import pad
from torchaudio.functional import rnnt_loss

from trainguard import GuardError

from ..helpers import DEVICE, FEATURES, MARKS, NAN, batch_of, same, seen, with_fault


def run(batch, wrap=lambda f: f, module=False, reduction="none", frames=None, spoil=None):
    logits = torch.randn(4, 12, 6, 8, generator=torch.Generator().manual_seed(0))
    logits = logits.to(DEVICE).requires_grad_()

    def compute(batch):
        lengths = torch.tensor(frames or [12, 10, 8, 6], dtype=torch.int32)
        scores = (
            logits * 1
            if spoil is None
            else logits.index_fill(0, torch.tensor([spoil]).to(DEVICE), NAN)
        )
        arguments = scores, *(each.int().to(DEVICE) for each in (batch[2], lengths, batch[3]))
        if module:
            return torchaudio.transforms.RNNTLoss(blank=0, reduction=reduction)(*arguments)
        return rnnt_loss(*arguments, blank=0, reduction=reduction)

    loss = wrap(compute)(batch)
    loss.sum().backward()
    return loss.detach(), logits.grad


@pytest.mark.parametrize("module", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_clean_calls_are_bit_identical(make_guard, module, reduction):
    guard, options = make_guard("strict"), {"module": module, "reduction": reduction}
    assert same(run(batch_of(), guard.loss, **options), run(batch_of(), **options))


@pytest.mark.parametrize("module", [False, True])
@pytest.mark.parametrize("token", [-1, 8, 10**8])
def test_a_bad_token_is_left_out(guard, module, token):
    losses, gradient = run(batch_of(), reduction="none")
    losses[2] = gradient[2] = 0
    batch = batch_of()
    batch[2][2, 1] = token
    assert same(run(batch, guard.loss, module), (losses, gradient))
    assert seen(guard) == [("bad-token", "dropped", "batch 1 row 2")]
    assert run(batch, guard.loss, module, "mean")[0] == losses.mean()


def test_a_row_with_no_frames_is_left_out(guard):
    losses, gradient = run(batch_of(), guard.loss, frames=[12, 10, 8, 0])
    assert losses[3] == 0 and not gradient[3].any() and gradient.isfinite().all()
    assert seen(guard) == [("unalignable", "dropped", "batch 1 row 3")]


def test_nan_logits(guard):
    losses, gradient = run(batch_of(), guard.loss, spoil=1)
    assert not losses.any() and not gradient.any()
    assert seen(guard) == [("non-finite-loss", "skipped", "batch 1 row 1")]


@pytest.mark.parametrize(("longest", "named"), [(11, 4), (13, 1)])
def test_untrimmed_padding_is_explained(guard, longest, named):
    with pytest.raises(RuntimeError, match="mismatch"):
        run(batch_of(), frames=[longest, 10, 8, 6])
    with pytest.raises(GuardError, match=f"exactly trimmed padding.*are {longest} frames and 5"):
        run(batch_of(), guard.loss, frames=[longest, 10, 8, 6])
    assert (guard.incidents[0].code, len(guard.incidents[0].ids)) == ("bad-loss-input", named)


@pytest.mark.parametrize("fault", ["nan-input", "exception"])
def test_padding_that_a_dropped_row_has_left_is_trimmed(guard, fault):
    """Emformer has frames past the longest row, and the tokens that it is given are shifted."""

    def loss(model, batch):
        inputs, lengths, targets, counts, shifted = (each.to(DEVICE) for each in batch)
        if (inputs == MARKS["exception"]).any():
            raise KeyError("no such word")
        logits = model(inputs[:, :-4, None] * shifted[:, None, :, None])
        return rnnt_loss(logits, targets.int(), lengths.int(), counts.int(), 0, reduction="sum")

    def extended(inputs, lengths, targets, counts):
        return pad(inputs, (0, 0, 0, 4)), lengths, targets, counts, pad(targets, (1, 0))

    model = torch.nn.Linear(FEATURES, 8).to(DEVICE)
    inputs, lengths, targets, counts = batch_of()
    wanted = loss(model, extended(inputs[1:, :20], lengths[1:], targets[1:, :3], counts[1:]))
    (batch,) = guard.loader([extended(*with_fault(batch_of(), fault, 0))])
    torch.testing.assert_close(guard.loss(loss)(model, batch), wanted)
    assert [each[1:] for each in seen(guard)] == [("dropped", "batch 1 row 0")]
