"""What the simulated device does in its own way: cuDNN's CTC, and autocast."""

import types

import torch

aten = torch.ops.aten
# cuDNN leaves the gradient of an unalignable row unwritten, and versions differ in its cost.
cudnn = types.SimpleNamespace(calls=0, cost=0.0)
_MOST_CUDNN_TOKENS = 255


def register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("ctc_loss.Tensor", _ctc_loss, "AutogradPrivateUse1")
    library.impl("_cudnn_ctc_loss.Tensor", _cudnn_ctc_loss, "PrivateUse1")
    for op in (aten.linear, aten.conv1d, aten.matmul):
        library.impl(op.default, _autocast(op.default, None), "AutocastPrivateUse1")
    for op in (aten.log_softmax.int, aten.softmax.int, aten.ctc_loss.Tensor, aten.ctc_loss.IntList):
        library.impl(op, _autocast(op, torch.float32), "AutocastPrivateUse1")
    return library


def _ctc_loss(log_probs, targets, frames, counts, blank=0, reduction=1, zero_infinity=False):
    """torch considers cuDNN only on CUDA, so its conditions are repeated here."""
    takes_cudnn = (
        blank == 0
        and (log_probs.dim(), log_probs.dtype, targets.dim()) == (3, torch.float32, 1)
        and targets.dtype == frames.dtype == counts.dtype == torch.int32
        and all(
            n <= min(had, _MOST_CUDNN_TOKENS) for had, n in zip(frames.tolist(), counts.tolist())
        )
    )
    if not takes_cudnn:
        arguments = log_probs, targets, frames, counts, blank, reduction, zero_infinity
        return aten.ctc_loss.Tensor.decompose(*arguments)
    losses = aten._cudnn_ctc_loss.Tensor(
        log_probs, targets, frames, counts, blank, True, zero_infinity
    )[0]
    if zero_infinity:
        losses = losses.masked_fill(losses.isposinf(), 0)
    if reduction == 1:
        return (losses / counts.to(losses).clamp(min=1)).mean()
    return losses.sum() if reduction == 2 else losses


def _cudnn_ctc_loss(log_probs, targets, frames, counts, blank, deterministic, zero_infinity):
    cudnn.calls += 1
    given = log_probs, targets.to(log_probs.device), frames.tolist(), counts.tolist()
    costs, alpha = aten._ctc_loss.default(*given, blank)
    gradient = aten._ctc_loss_backward.default(torch.ones_like(costs), *given, costs, alpha, blank)
    unalignable = costs.isposinf()
    unwritten = gradient.masked_fill(unalignable[:, None], float("nan"))
    return costs.masked_fill(unalignable, cudnn.cost), unwritten


def _autocast(op, dtype):
    def cast(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype or torch.get_autocast_dtype("sim")) if is_float else value

    def run(*args, **kwargs):
        key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
        with torch._C._ExcludeDispatchKeyGuard(key):
            return op(*map(cast, args), **kwargs)

    return run
