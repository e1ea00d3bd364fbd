"""`trainguard inspect`: the rows of a dumped batch."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from ... import tree
from ...incidents import dumps
from ..terminal import say, show_table


def frames_of(dump: dumps.Dump, index: int) -> Tensor | None:
    """One utterance, time first; its whole row if its span makes no sense."""
    if dump.inputs is None:
        return None
    inputs = tree.get(dump.batch, tuple(dump.inputs["path"]))
    inputs = inputs.movedim((dump.inputs["batch_axis"], dump.inputs["time_axis"]), (0, 1))
    utterance = dump.utterances[index]
    row, start, length = (utterance[key] for key in ("row", "start", "length"))
    if not 0 <= row < len(inputs) or not inputs.numel():
        return None
    span: Tensor = inputs[row, max(start, 0) : max(start + length, 0)]
    return (span if len(span) else inputs[row]).float()


def show_dump(path: Path) -> None:
    dump = dumps.load(path)
    for incident in dump.incidents:
        say(incident["message"])
    say("")
    if not dump.utterances:
        tensors = [(str(tuple(t.shape)), str(t.dtype), _range(t)) for t in tree.tensors(dump.batch)]
        show_table("Tensors (its rows cannot be told apart)", ("shape", "dtype", "values"), tensors)
        return
    rows = [
        (
            "BAD" * bool(dump.codes_of(index)),
            *(utterance[key] for key in ("row", "id", "start", "length")),
            _range(frames_of(dump, index)),
            ", ".join(dump.codes_of(index)),
            utterance["text"],
        )
        for index, utterance in enumerate(dump.utterances)
    ]
    show_table("Rows", ("", "row", "id", "start", "length", "values", "fault", "text"), rows)


def _range(tensor: Tensor | None) -> str:
    if tensor is None or not tensor.numel() or tensor.is_complex():
        return ""
    return f"{float(tensor.min()):.3g} to {float(tensor.max()):.3g}"
