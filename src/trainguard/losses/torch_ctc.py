"""Stands in for `torch.ctc_loss`, which `F.ctc_loss` and `nn.CTCLoss` both end in."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..device import to_device_of
from ..patching import Patch
from ..watch.loss.running import current
from . import gain, normalisation
from .masking import is_kept_out, leave_out, mask_gradient
from .rows import (
    INFINITE_CODES,
    causes_of,
    ctc_frames_needed,
    explain_rows,
    rows_with_bad_tokens,
    shielded,
)
from .screened import Screened

_NONE, _MEAN, _SUM = 0, 1, 2


def patches() -> list[Patch]:
    places: list[tuple[Any, str]] = [(torch, "ctc_loss")]
    # `from torch import ctc_loss` leaves the function in another module, under any name.
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name.partition(".")[0] != "torch":
            own = list(vars(module).items())
            places += [(module, key) for key, value in own if value is torch.ctc_loss]
    # A script is in `sys.modules` twice, since multiprocessing adds it as `__mp_main__`.
    return [Patch(*place, _ctc_loss, op="aten::ctc_loss") for place in dict.fromkeys(places)]


def _ctc_loss(
    original: Callable[..., Tensor],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    call = current(log_probs)
    if call is None or not _is_well_formed(log_probs, targets, input_lengths, target_lengths):
        return original(
            log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity
        )
    if call.is_trial and not log_probs.is_cpu:
        # Under the mode that refuses collectives, torch takes no tensor of lengths from the host.
        input_lengths, target_lengths = map(_as_list, (input_lengths, target_lengths))
    batched = log_probs.dim() == 3
    alias = shielded(log_probs if batched else log_probs.unsqueeze(1))
    vocabulary = alias.shape[2]
    if targets.element_size() < 4:
        targets = targets.long()
    # The kernel checks no id, and torch 1.13 reads out of bounds for a row with no frames.
    safe = targets if _are_in_range(targets, vocabulary) else targets.clamp(0, vocabulary - 1)
    known = _on_host(input_lengths)
    has_frames = known is not None and min(known, default=1) > 0
    at_least_one = input_lengths if has_frames else _at_least_one(input_lengths)
    # Anomaly mode would raise at a bad row's NaN gradient before that is masked.
    zeroes = torch.is_anomaly_enabled() and (zero_infinity or is_kept_out(call, "unalignable"))
    # CUDA's kernel waits for the forward pass, so what is done before it costs the GPU no time.
    lengths = _as_vector(target_lengths, alias)
    bad_tokens = None if safe is targets else rows_with_bad_tokens(targets, safe, lengths)
    raw = kernel = original(alias, safe, at_least_one, target_lengths, blank, _NONE, zeroes)
    shows_kernel = reduction == _NONE and batched and kernel.requires_grad
    raw = kernel.clone() if shows_kernel else raw

    if call.plan.names.calls_examined < normalisation.FIRST_CALLS:
        call.probes.append((normalisation.probe(alias), normalisation.advise))
    frames = partial(_as_vector, input_lengths, lengths)

    def too_short() -> Tensor:
        return _too_short(safe, frames(), lengths)

    if not has_frames:
        raw = raw.masked_fill(frames() <= 0, 0)
    may_be_cudnn = not raw.is_cpu and (targets.dim(), targets.dtype) == (1, torch.int32)
    if zeroes or not has_frames or may_be_cudnn:
        # torch's own kernels give every such row inf, and cuDNN's may give it zero.
        raw = raw.masked_fill(too_short(), float("inf"))
    infinite = raw.isposinf()
    if call.is_measured and targets.numel():

        def loss_of(other: Tensor) -> Tensor:
            return original(alias, other, at_least_one, target_lengths, blank, _NONE, False)

        gain.measure(call, alias, gain.of_ctc, safe, frames(), lengths, blank, raw, loss_of)

    def reduce(losses: Tensor) -> Tensor:
        # These are the operations of torch's own reductions, so a clean batch gives the same bits.
        if reduction == _MEAN:
            return (losses / lengths.clamp(min=1)).mean()
        if reduction == _SUM:
            return losses.sum()
        return losses if batched else losses.squeeze(0)

    screened = Screened(
        raw,
        bad_tokens,
        infinite,
        INFINITE_CODES,
        lambda: causes_of(infinite, too_short()),
        [raw, targets, lengths, *([frames()] if known is None else [])],
        partial(explain_rows, vocabulary, blank, ctc_frames_needed, known_frames=known),
        reduction=lambda: {_NONE: "none", _MEAN: "mean", _SUM: "sum"}[reduction],
        zero_infinity=zero_infinity,
        reduce=reduce,
    )
    result = leave_out(call, screened, [(alias, 1)])
    if not shows_kernel:
        return result
    # ESPnet calls the `grad_fn` of each row's loss, so that must stay the kernel's own.
    before, after = kernel.detach(), result.detach()
    changed = (before != after) & ~after.isnan()
    mask = alias.register_hook(partial(mask_gradient, changed, 1))
    call.masks += [mask] if has_frames and not call.unwanted else []
    kernel.data.copy_(after)
    return kernel


def _are_in_range(targets: Tensor, vocabulary: int) -> bool:
    """The host can tell that of its own tensors, which saves the device five kernels."""
    if not targets.is_cpu or not targets.numel():
        return False
    low, high = torch.aminmax(targets)
    return low.item() >= 0 and high.item() < vocabulary


def _too_short(targets: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """The rows with fewer frames than tokens and repeated tokens, counted on the device."""
    frames = frames.clamp(min=0)
    if targets.shape[-1] < 2:
        return frames < lengths
    repeats = to_device_of(targets[..., 1:] == targets[..., :-1], lengths)
    if targets.dim() == 2:
        inside = torch.arange(1, targets.shape[1], device=lengths.device) < lengths[:, None]
        return frames < lengths + (repeats & inside).sum(1)
    # Flat targets follow one another, so a row's repeats are a difference of running totals.
    so_far, ends = torch.constant_pad_nd(repeats.cumsum(0), (1, 0)), lengths.cumsum(0)
    first, last = (each.clamp(0, len(repeats)) for each in (ends - lengths, ends - 1))
    return frames < lengths + (so_far[last] - so_far[first]).clamp(min=0)


def _on_host(lengths: Any) -> list[int] | None:
    """`None` for lengths on a device, since reading them would wait for it."""
    if not isinstance(lengths, Tensor):
        return list(map(int, lengths))
    return (
        (lengths if lengths.dim() == 1 else lengths.flatten()).tolist() if lengths.is_cpu else None
    )


def _as_list(lengths: Any) -> Any:
    return lengths.flatten().tolist() if isinstance(lengths, Tensor) else lengths


def _at_least_one(lengths: Any) -> Any:
    return lengths.clamp(min=1) if isinstance(lengths, Tensor) else [max(n, 1) for n in lengths]


def _as_vector(lengths: Any, losses: Tensor) -> Tensor:
    tensor = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    tensor = tensor if tensor.dim() == 1 else tensor.flatten()
    tensor = tensor.long() if tensor.element_size() < 4 else tensor
    return tensor if tensor.device == losses.device else to_device_of(tensor, losses)


def _is_well_formed(
    log_probs: Tensor, targets: Any, input_lengths: Any, target_lengths: Any
) -> bool:
    """For any other arguments, torch's own error is the clearest."""
    return (
        log_probs.dim() in (2, 3)
        and log_probs.numel() > 0
        and isinstance(targets, Tensor)
        and targets.dim() in (1, 2)
        and isinstance(input_lengths, (Tensor, list, tuple))
        and isinstance(target_lengths, (Tensor, list, tuple))
    )
