"""Keeps lost rows out of a `Trainer`'s loss and metrics, and their places in its predictions."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor
from transformers import EvalPrediction

from .. import tree
from ..batch.gaps import more_gaps
from ..compat.devices import world_size
from ..explain.loss.scores import with_blanks
from ..watch.loss.outcome import LossGuard
from .huggingface_divisor import Divisor
from .huggingface_gathers import can_mark, gather_losses, gather_rows


class Evaluation:
    """Each method that has the name of one of the trainer's gets that one as `plain`."""

    def __init__(self, trainer: Any, losses: LossGuard, divisor: Divisor) -> None:
        self._divisor = divisor
        self._trainer, self._losses, self._reporter = trainer, losses, losses.reporter
        self._is_running = False
        # The gaps and the rows of each batch that has been loaded and not yet predicted.
        self._loaded: deque[tuple[tuple[int, ...], int | None]] = deque()
        self._gaps: tuple[int, ...] = ()
        self._rows, self._awaits_loss, self._awaits_rows = 0, False, False
        # For each batch since the metrics were last computed: which rows of all ranks are good.
        self._good: list[Any] = []
        # With `batch_eval_metrics`: a batch that waits, since it may be the last that has rows.
        self._waiting: list[Any] = []

    def gaps_taker(self) -> Callable[[tuple[int, ...], int | None], None] | None:
        """A loop of the user's own gets the batches as any loop does."""
        return (lambda *batch: self._loaded.append(batch)) if self._is_running else None

    def evaluation_loop(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if not self._reporter.policy.active:
            return plain(*args, **kwargs)
        gather, metrics = trainer.gather_function, trainer.compute_metrics
        trainer.gather_function = gathering = partial(self._gather, gather)
        trainer.compute_metrics = metrics and partial(self._compute_metrics, metrics)
        self._is_running, self._good = True, []
        self._loaded.clear()
        try:
            return plain(*args, **kwargs)
        except BaseException:
            # An evaluation that was broken off has no score to speak of.
            self._reporter.passes.close()
            raise
        finally:
            self._is_running, trainer.compute_metrics, self._waiting = False, metrics, []
            if trainer.gather_function is gathering:
                trainer.gather_function = gather
            self._reporter.tell_scored()

    def prediction_step(
        self, plain: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_running:
            return plain(model, inputs, *args, **kwargs)
        gaps, rows = self._loaded.popleft() if self._loaded else ((), None)
        self._gaps, self._rows = gaps, rows or 0
        # A gather of the step's own, such as of the number of tokens, is passed on as it is.
        self._is_running, self._losses.latest_gaps = False, ()
        self._divisor.forget()
        try:
            loss, *outputs = plain(model, inputs, *args, **kwargs)
        finally:
            self._is_running = True
        self._awaits_loss, self._awaits_rows = loss is not None, world_size() > 1
        if len(gaps) < self._rows:
            # The loss function may have dropped more rows, and has kept their places.
            self._gaps = more_gaps(gaps, self._losses.latest_gaps)
        self._good.append(~np.isin(np.arange(self._rows), self._gaps))
        if gaps and world_size() == 1:
            self._keep_last_whole()
        if 0 < len(gaps) < self._rows:
            outputs = [with_blanks(each, gaps, self._rows, is_filled=False) for each in outputs]
            # The trainer gathers the inputs too, if the metrics ask for them.
            inputs.update(with_blanks(dict(inputs), gaps, self._rows, is_filled=False))
        return loss, *outputs

    def _keep_last_whole(self) -> None:
        """A dispatcher cuts the results of its last batch to the rows that it has seen."""
        state = self._trainer.accelerator.gradient_state
        if state.end_of_dataloader and state.remainder > 0:
            state.active_dataloader.remainder = self._rows

    def _gather(self, plain: Callable[[Any], Any], value: Any) -> Any:
        if not self._is_running:
            return plain(value)
        if self._awaits_loss:
            self._awaits_loss = False
            are_shares = self._divisor.is_of_all_ranks
            gathered, good = gather_losses(plain, value, self._gaps, self._rows, are_shares)
        elif self._awaits_rows and can_mark(value, self._rows):
            # The trainer repeats a loss for a full batch, which may not be these rows.
            self._awaits_rows = False
            gathered, good = gather_rows(plain, value, self._gaps)
        else:
            # `preprocess_logits_for_metrics` may have turned a blank row into tokens.
            return plain(with_blanks(value, self._gaps, self._rows, True) if self._gaps else value)
        if world_size() > 1:
            self._good[-1] = good
        return gathered

    def _compute_metrics(self, plain: Callable[..., Any], given: Any, **kwargs: Any) -> Any:
        good, self._good = self._good, []
        given = given if all(each.all() for each in good) else self._without_lost(given, good)
        if "compute_result" not in kwargs:
            return plain(given, **kwargs)
        is_empty = not any(each.any() for each in good) and any(each.size for each in good)
        return self._for_one_batch(plain, given, is_empty, kwargs["compute_result"])

    def _for_one_batch(
        self, plain: Callable[..., Any], given: Any, is_empty: bool, is_last: bool
    ) -> Any:
        """A metric may take a mean of each batch, so it is not given one without rows."""
        if is_empty:
            last = self._waiting[0] if self._waiting else given
            return plain(last, compute_result=True) if is_last else None
        if self._waiting:
            plain(self._waiting.pop(), compute_result=False)
        # Accelerate has read the next batch. Ranks must call the metric in step, so none waits.
        gaps, rows = self._loaded[0] if self._loaded else ((), None)
        if len(gaps) == rows and world_size() == 1 and not is_last:
            self._waiting.append(given)
            return None
        return plain(given, compute_result=is_last)

    def _without_lost(self, given: Any, good: list[Any]) -> Any:
        is_joined = (
            self._trainer.args.eval_do_concat_batches or self._trainer.args.batch_eval_metrics
        )

        def rest(value: Any) -> Any:
            if is_joined or value is None:
                return _of_rows(value, np.concatenate(good))
            return [_of_rows(batch, own) for batch, own in zip(value, good) if own.any()]

        parts = {
            name: rest(getattr(given, name)) for name in ("predictions", "label_ids", "inputs")
        }
        return EvalPrediction(**parts, losses=given.losses)


def _of_rows(value: Any, good: Any) -> Any:
    if isinstance(value, (np.ndarray, Tensor)):
        return value[np.flatnonzero(good)] if value.shape[:1] == good.shape else value
    if type(value) is list and len(value) == len(good) and not _are_columns(value, len(good)):
        return list(compress(value, good))
    parts = tree.children(value)
    return tree.with_children(value, {k: _of_rows(v, good) for k, v in parts}) if parts else value


def _are_columns(values: list[Any], rows: int) -> bool:
    """A gather of objects gives a list of rows instead."""
    return all(getattr(each, "shape", ())[:1] == (rows,) for each in values)
