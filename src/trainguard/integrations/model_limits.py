"""Checks a Hugging Face batch against the model's config, before the model can raise on it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from ..compat.modules import unwrap
from ..explain.batch.rules import Rules
from ..incidents.findings import Fault, Finding, group_faults
from ..incidents.reporter import Reporter
from ..internals import Internals
from ..layouts.huggingface import HUGGING_FACE, without_spare_labels
from ..layouts.view import BatchView
from ..losses.rows import bad_token
from ..monitors.protocol import Monitor
from ..watch.batch_info import BatchInfo

_FIXES = {
    "too-short": "Filter out such clips.",
    "too-long": "Split or filter out such utterances.",
}


class ModelLimits(Monitor):
    """There is one for each guard. It goes by the model of the trainer that ran last."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._model: Callable[[], Any] = lambda: None
        self._has_decoder = self._knows_labels = self._knows_classes = False

    @classmethod
    def of(cls, internals: Internals) -> ModelLimits:
        monitors = internals.monitors
        if not any(isinstance(each, cls) for each in monitors.all):
            monitors.add(cls(internals.reporter))
        return next(each for each in monitors.all if isinstance(each, cls))

    def follow(self, model: Any, has_stock_loss: bool, smooths: bool) -> None:
        self._model = weakref.ref(unwrap(model))
        # An encoder with a head of the user's own keeps the config of the whole model.
        names = [name for name, _ in model.named_modules()] if model is not None else []
        self._has_decoder = any(name.endswith("decoder") for name in names)
        # The config says nothing about labels that the user's own code takes.
        self._knows_labels = has_stock_loss and bool(names) and _has_stock_forward(unwrap(model))
        # The trainer's label smoothing takes a head of any width.
        self._knows_classes = self._knows_labels and not smooths

    def trim_labels(self, inputs: Any) -> None:
        """A rank's share of a batch is padded to the longest row of all, which may be dropped."""
        most = getattr(self._model(), "max_target_positions", None)
        if most and self._reporter.policy.mends("too-long"):
            for key, tensor in without_spare_labels(inputs, most).items():
                inputs[key] = tensor

    def on_batch(self, view: BatchView, info: BatchInfo, peak: float | None) -> list[Finding]:
        config = getattr(self._model(), "config", None)
        if view.kind != HUGGING_FACE or config is None:
            return []
        faults = list(self._faults(view, config))
        return [
            replace(finding, fix=_FIXES.get(finding.code), needs_model=True)
            for finding in group_faults(faults, dict(enumerate(view.utterances if faults else ())))
        ]

    def _faults(self, view: BatchView, config: Any) -> Iterator[Fault]:
        # What the user's own limits drop is on record already.
        rules = Rules(self._reporter.policy.limits, view.kind)
        is_seq2seq = self._has_decoder and getattr(config, "is_encoder_decoder", False)
        decoder = getattr(config, "decoder", config) if is_seq2seq else config
        # Other heads, such as one that classifies frames, have labels of their own.
        has_text_labels = is_seq2seq or hasattr(self._model(), "lm_head")
        has_vocabulary = has_text_labels and self._knows_classes
        vocabulary = getattr(decoder, "vocab_size", None) if has_vocabulary else None
        # Whisper keeps a copy of this limit and goes by that. Other decoders make more positions.
        most = getattr(self._model(), "max_target_positions", None) if is_seq2seq else None
        least = _fewest_samples(getattr(config, "encoder", config)) if view.inputs.dim() == 2 else 0
        lengths, transcripts, _, starts, _, _ = view.utterances.columns
        for row, length in enumerate(lengths):
            tokens = transcripts[row] if transcripts and self._knows_labels else ()
            start = starts[row] if starts else 0
            if tokens and vocabulary and max(tokens) >= vocabulary:
                yield bad_token(row, max(tokens), vocabulary)
            # A CTC model takes any negative label for padding.
            elif tokens and vocabulary and is_seq2seq and min(tokens) < 0:
                yield bad_token(row, min(tokens), vocabulary)
            if most and len(tokens) > most and rules.tokens(len(tokens)) is None:
                found = f"has {len(tokens)} labels, and the model takes {most}"
                yield Fault("too-long", "dropped", found, row)
            if length < least and rules.span(start, length, view.width) is None:
                found = f"has {length} samples, and the model's convolutions need {least}"
                yield Fault("too-short", "dropped", found, row)


def _has_stock_forward(model: Any) -> bool:
    """PEFT's wrappers pass the labels on to the first model inside them."""
    inner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), model)
    hooks = (hook for each in (model, inner) for hook in each._forward_pre_hooks.values())
    return all(map(is_of_library, (type(model).forward, type(inner).forward, *hooks)))


def is_of_library(function: Any) -> bool:
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    return package in ("transformers", "peft", "deepspeed", "trainguard")


def _fewest_samples(config: Any) -> int:
    layers = zip(getattr(config, "conv_kernel", ()), getattr(config, "conv_stride", ()))
    samples = 1
    for kernel, stride in reversed(list(layers)):
        samples = (samples - 1) * stride + kernel
    return samples
