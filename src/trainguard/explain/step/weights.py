"""Checks the weights and the optimizer's state: at first, after a resume, and with a new group."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ...device import read
from ...incidents.findings import Finding
from ...incidents.text import some
from ...parallel.fsdp import is_dtensor
from ...watch.batch_info import BatchInfo
from ...watch.model.models import ModelGuard

CODE = "non-finite-state"
# These keep their state in the dtype of the weights, and divide by its root plus `eps`.
_ADAPTIVE = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
_SQUARES = ("exp_avg_sq", "square_avg", "sum")
_RESUME = "Resume from an earlier checkpoint"


def check_state(models: ModelGuard, optimizer: Any, latest: BatchInfo) -> list[Finding]:
    names = parameter_names(models, optimizer)
    # A parameter that nothing uses may hold anything, as one that was never initialised does.
    used = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    loss_was_bad = latest.skipped_for == "non-finite-loss"
    frozen = [p for p in models.parameters() if loss_was_bad and not p.requires_grad]
    state = getattr(optimizer, "state", {})
    return _bad_values([*used, *frozen], state, names) or _lost_eps(optimizer, names)


def bad_rate(rate: Any) -> list[Finding]:
    fix = "Check the scheduler. A polynomial decay that runs past its last step does this."
    return [_finding(f"the learning rate is {rate}.", [], fix)]


def overflowing_moments(optimizer: Any) -> set[int]:
    """The `id` of each parameter whose running mean of squares this step would make infinite."""
    peaks = {}
    for group in optimizer.param_groups if _is_adaptive(optimizer) else ():
        decay = float(
            group["betas"][1] if "betas" in group else group.get("alpha", group.get("rho", 1))
        )
        for each in group["params"] if not isinstance(optimizer, torch.optim.Adamax) else ():
            if each.dtype == torch.float16 and each.grad is not None and each.numel():
                state = optimizer.state.get(each, {})
                old = next((state[name].float() for name in _SQUARES if name in state), 0.0)
                # Adagrad has no decay, and keeps the plain sum.
                new = decay * old + (1 - decay or 1) * each.grad.float().square()
                peaks[id(each)] = new.max().half()
    return {key for key, peak in zip(peaks, read(list(peaks.values()))) if peak == math.inf}


def parameter_names(models: ModelGuard, optimizer: Any) -> dict[int, str]:
    """By the `id` of the parameter."""
    names = {id(p): name for model in models for name, p in model.named_parameters()}
    for g, group in enumerate(optimizer.param_groups):
        for i, parameter in enumerate(group["params"]):
            names.setdefault(id(parameter), f"param_groups[{g}][{i}] {tuple(parameter.shape)}")
    return names


def _bad_values(
    parameters: Sequence[Tensor], state: Mapping[Any, Any], names: Mapping[int, str]
) -> list[Finding]:
    moments = [
        (owner, path, tensor)
        for owner, own in state.items()
        if isinstance(owner, Tensor)
        for path, tensor in tree.find_tensors(own)
    ]
    extremes = _extremes(
        [*parameters, *(owner for owner, _, _ in moments), *(t for *_, t in moments)]
    )
    # A parameter may hold -inf on purpose, and then so may a copy of it in the state.
    weights = [names[id(each)] for each in parameters if not extremes[id(each)][1] < math.inf]
    if weights:
        found = f"{some(weights)} holds NaN or inf before training has changed it."
        return [_finding(found, weights, f"{_RESUME}, or look at how it is initialised.")]

    def is_bad(owner: Tensor, moment: Tensor) -> bool:
        low, high = extremes[id(moment)]
        may_be_infinite = moment.shape != owner.shape or extremes[id(owner)][0] == -math.inf
        return math.isnan(high) if may_be_infinite else not -math.inf < low <= high < math.inf

    bad = [
        (names.get(id(owner), "?"), path) for owner, path, each in moments if is_bad(owner, each)
    ]
    if not bad:
        return []
    found = f"the optimizer's {some(f'{path[0]} of {name}' for name, path in bad)} is non-finite."
    fix = f"{_RESUME}, or load only the weights and start a new optimizer."
    return [_finding(found, [name for name, _ in bad], fix)]


def _extremes(tensors: Sequence[Tensor]) -> dict[int, tuple[float, float]]:
    """The lowest and the highest value of each, by its `id`, in one read."""
    local: dict[int, Any] = {id(each): each.detach() for each in tensors}
    local = {key: each.to_local() if is_dtensor(each) else each for key, each in local.items()}
    dense = {
        key: each
        for key, each in local.items()
        if each.is_floating_point()
        and each.element_size() > 1
        and each.numel()
        and not each.is_sparse
    }
    pairs = read([torch.stack([each.amin(), each.amax()]) for each in dense.values()])
    return dict.fromkeys(local, (0.0, 0.0)) | {key: (p[0], p[1]) for key, p in zip(dense, pairs)}


def _lost_eps(optimizer: Any, names: Mapping[int, str]) -> list[Finding]:
    # A fused step computes in float32.
    for group in optimizer.param_groups if _is_adaptive(optimizer) else ():
        halves = [
            names[id(p)] for p in group["params"] if p.dtype == torch.float16 and p.grad is not None
        ]
        if halves and not group.get("fused") and not torch.tensor(float(group["eps"])).half():
            found = (
                f"{type(optimizer).__name__} would divide by zero, since its eps={group['eps']} "
                f"rounds to zero in the float16 of {some(halves)}."
            )
            fix = "Keep the weights in float32 and use autocast, or pass an eps of 1e-4 or more."
            return [_finding(found, halves, fix)]
    return []


def _is_adaptive(optimizer: Any) -> bool:
    """A subclass with its own `step` may keep float32 copies."""
    return type(optimizer).step in [getattr(torch.optim, name).step for name in _ADAPTIVE]


def _finding(found: str, parameters: list[str], fix: str) -> Finding:
    details = {"parameters": list(dict.fromkeys(parameters))}
    return Finding(CODE, found, "raised", fix=fix, details=details)
