"""A batch that the user describes with a `Layout`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import tree
from ..batch.cuts.names import name_without_sampler
from ..batch.layout import Layout
from ..batch.utterances import Columns, from_columns
from ..incidents.findings import Utterance
from ..incidents.record import UsageError
from ..tree import is_cut
from .on_device import read_fields
from .rows import disagreement, read_targets, whole_numbers
from .view import BatchView, Fields, Kind

DECLARED = Kind("declared")


def read(batch: Any, layout: Layout) -> BatchView:
    """Raises `UsageError` if the batch is not as the layout says."""
    paths = {
        name: key if isinstance(key, tuple) else (key,)
        for name in ("inputs", "lengths", "targets", "target_lengths", "ids")
        if (key := getattr(layout, name)) is not None
    }
    values = {name: _field(batch, name, path) for name, path in paths.items()}
    inputs = values.pop("inputs")
    if not isinstance(inputs, Tensor):
        raise UsageError(f"Layout(inputs={layout.inputs!r}) must point at a tensor.")
    has_axes = inputs.dim() > 1 and -inputs.dim() <= layout.time_axis < inputs.dim()
    time_axis = layout.time_axis % inputs.dim() if has_axes else 0
    batch_axis, summary = int(time_axis == 0), None
    if has_axes:
        values, summary = read_fields(values, inputs, batch_axis, time_axis)
    for name in ("lengths", "target_lengths"):
        if name in values and whole_numbers(values[name]) is None:
            raise UsageError(f"Layout({name}=...) must point at one whole number for each row.")
    paths.pop("ids", None)
    fields = Fields(**paths)  # type: ignore[arg-type]
    if not has_axes:
        why = f"the inputs have no axis {layout.time_axis} beside the batch axis"
        return BatchView(DECLARED, fields, inputs, malformed=why)
    rows = inputs.shape[batch_axis]
    lengths = whole_numbers(values.get("lengths", [inputs.shape[time_axis]] * rows)) or []
    targets = read_targets(values.get("targets"), values.get("target_lengths"))
    ids = values.get("ids", ())
    names = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    labels = [each if type(each) is str else _label(each) for each in names]
    columns = Columns(lengths, targets.transcripts, targets.counts, labels=labels)
    # Any other object may hold a tensor, which the utterances must not keep alive.
    names = names if names and is_cut(names[0]) else labels
    sizes = {"input rows": rows, "lengths": len(lengths), **({"ids": len(names)} if names else {})}
    return BatchView(
        DECLARED,
        fields,
        inputs,
        from_columns(columns, (lambda: list(map(_name, names))) if names else None, names),
        has_texts=targets.are_texts,
        token_width=targets.width,
        batch_axis=batch_axis,
        time_axis=time_axis,
        feature_axis=3 - time_axis - batch_axis if inputs.dim() == 3 else None,
        axes_given=True,
        malformed=targets.malformed or disagreement({**sizes, **dict(targets.sizes)}),
        summary=summary,
    )


def _label(value: Any) -> str:
    """A cut, a supervision or a recording has an `id`, and a scalar tensor has its number."""
    return str(value.tolist() if hasattr(value, "tolist") else getattr(value, "id", value))


def _name(value: Any) -> Utterance:
    return name_without_sampler(value) if is_cut(value) else Utterance(_label(value))


def _field(batch: Any, name: str, path: tree.Path) -> Any:
    try:
        return tree.get(batch, path)
    except (LookupError, AttributeError, TypeError) as error:
        keys = [key for key, _ in tree.children(batch, root=True) or ()]
        raise UsageError(
            f"Layout({name}=...) points at {'/'.join(map(str, path))}, which this "
            f"{type(batch).__name__} does not have. It has {keys}. Correct the Layout."
        ) from error
