"""The one place that says whether a batch, a call or a loss trains.

Only a backward pass makes it certain. Until then the user's own word counts first, then what
happened the last time in the same state, and last `model.training` and the gradient mode.
A loop may set the model's mode after it has fetched, so a pass starts by its loader's order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compat.autograd import in_autograd_function
from .batch_info import CallBatch, Source


class Expectation(NamedTuple):
    """What is known of a call before it runs."""

    training: bool
    # It trains if its loss needs a gradient. The function may switch gradients on by itself.
    may_train: bool
    has_model: bool


class Purpose(Enum):
    """What one loss within a call is for."""

    # Bad rows are left out.
    TRAINING = 1
    # Only rows whose data is at fault are left out, and if none is left the loss is infinite.
    VALIDATION = 2
    # The caller compares rows, so an infinite loss is the right answer and stays.
    SCORING = 3


def in_training(models: Sequence[nn.Module]) -> bool:
    """With no model, all is training. A frozen teacher does not make it evaluation."""
    for model in models:
        if model.training:
            return True
    return not models


def of_fetch(source: Source, models: Sequence[nn.Module]) -> tuple[bool, Source, tuple[bool, bool]]:
    """Whether a batch that is fetched now will train, with its source and the state it goes by."""
    state = in_training(models), torch.is_grad_enabled()
    if source.declared is not None:
        return source.declared, source, state
    guess = state[0] if source.presumed is None else source.presumed
    return source.trained.get(state, guess and state[1]), source, state


def by_order(source: Source, trained_on: Source | None, mode_misleads: bool) -> bool | None:
    """Whether a loader's order says that it trains. `trained_on` is the last one that did."""
    if source.shuffles:
        # A pretrained model comes in evaluation mode.
        return True if trained_on is None or mode_misleads else None
    return False if source.shuffles is False and trained_on and trained_on.shuffles else None


def of_forward(models: Sequence[nn.Module]) -> bool:
    """For a forward pass outside any guarded loss."""
    return torch.is_grad_enabled() and in_training(models)


def of_call(
    models: Sequence[nn.Module],
    batches: Sequence[CallBatch],
    declared: bool | None,
    has_trained_in_eval_mode: bool,
) -> Expectation:
    """`declared` is the function's `is_training` argument. `batches` are those found so far."""
    if declared is not None:
        return Expectation(declared, declared, bool(models))
    # A validation loop may forget `no_grad`, but hardly `eval`.
    mode, answers = in_training(models), []
    for batch in batches:
        source = batch.info.source
        if source is not None:
            by_mode = mode or source.trained.get((False, True), False)
            answers.append(by_mode if source.declared is None else source.declared)
    may_train = any(answers) if answers else mode or has_trained_in_eval_mode
    return Expectation(may_train and torch.is_grad_enabled(), may_train, bool(models))


def of_result(
    expected: Expectation,
    batches: Sequence[CallBatch],
    losses: Sequence[Tensor],
    ran_backward: bool,
) -> bool | None:
    """For a call that has returned. It is `None` if the result does not tell."""
    if ran_backward:
        return True
    for loss in losses:
        if loss.requires_grad and expected.may_train:
            return True
    # With no model in sight, a loader's word counts for more than a loss without a gradient.
    is_loaded = any(batch.info.source is not None for batch in batches)
    is_evident = expected.has_model or not expected.training or not is_loaded
    return False if losses and is_evident else None


def of_loss(
    expected: Expectation,
    batches: Sequence[CallBatch],
    losses: Tensor,
    reduction: Callable[[], str],
) -> Purpose:
    trains = losses.requires_grad or gets_gradient(losses)
    # The function may have set the mode itself, and then its batch's loader knows better.
    if not expected.training or not (trains or not batches or batches[0].info.training):
        return Purpose.SCORING if not trains and reduction() == "none" else Purpose.VALIDATION
    # With no model in sight, nothing says that scores without a gradient were detached.
    if trains or (torch.is_grad_enabled() and not expected.has_model):
        return Purpose.TRAINING
    return Purpose.SCORING


def gets_gradient(tensor: Tensor) -> bool:
    # Reentrant checkpointing computes a loss without gradients first, and with them in backward.
    return tensor.requires_grad or (not torch.is_grad_enabled() and in_autograd_function())
