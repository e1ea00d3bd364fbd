"""`Layout`, and how a batch with one utterance in each row becomes a view."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, Union

from torch import Tensor

from .. import tree
from ..incidents.record import Origin, UsageError
from ..settings import KeywordOnly
from .view import Fields, View

Key = Union[str, int, tuple[Union[str, int], ...]]


@dataclass(frozen=True)
class Layout(KeywordOnly):
    """Where a custom batch keeps its fields: a key, index or attribute, or a tuple for a path.

    The batch axis is the first, or the second if `time_axis` is 0. Without `lengths`, rows are
    full width.
    """

    inputs: Key
    lengths: Key | None = None
    targets: Key | None = None
    target_lengths: Key | None = None
    ids: Key | None = None
    time_axis: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.time_axis, int):
            raise UsageError(f"Layout(time_axis={self.time_axis!r}): give the number of an axis.")


def read_declared(batch: Any, layout: Layout) -> View:
    """Raises `UsageError` if the batch is not as the layout says."""
    paths = {
        name: key if isinstance(key, tuple) else (key,)
        for name in ("inputs", "lengths", "targets", "target_lengths", "ids")
        if (key := getattr(layout, name)) is not None
    }
    values = {name: _field(batch, name, path) for name, path in paths.items()}
    inputs = values["inputs"]
    if not isinstance(inputs, Tensor):
        raise UsageError(f"Layout(inputs={layout.inputs!r}) must point at a tensor.")
    for name in ("lengths", "target_lengths"):
        if name in values and whole_numbers(values[name]) is None:
            raise UsageError(f"Layout({name}=...) must point at one whole number for each row.")
    paths.pop("ids", None)
    view = View("declared", Fields(**paths), inputs)  # type: ignore[arg-type]
    if inputs.dim() < 2 or not -inputs.dim() <= layout.time_axis < inputs.dim():
        view.malformed = f"the inputs have no axis {layout.time_axis} beside the batch axis"
        return view
    view.time_axis = layout.time_axis % inputs.dim()
    view.batch_axis = int(view.time_axis == 0)
    if inputs.dim() == 3:
        view.feature_axis = 3 - view.time_axis - view.batch_axis
    if "ids" in values:
        ids = values["ids"]
        view.origins = [Origin(str(i)) for i in (ids.tolist() if hasattr(ids, "tolist") else ids)]
    fill(view, values.get("lengths"), values.get("targets"), values.get("target_lengths"))
    return view


def fill(view: View, lengths: Any, targets: Any, target_lengths: Any) -> None:
    count = view.row_count
    view.rows = range(count)
    view.starts = [0] * count
    view.lengths = [view.width] * count if lengths is None else whole_numbers(lengths) or []
    sizes = {"input rows": count, "lengths": len(view.lengths)}
    if view.origins:
        sizes["ids"] = len(view.origins)
    if target_lengths is not None:
        view.token_counts = whole_numbers(target_lengths) or []
        sizes["target lengths"] = len(view.token_counts)
    if isinstance(targets, Tensor) and targets.dim() == 1 and target_lengths is not None:
        total = sum(view.token_counts)
        if total != len(targets) or min(view.token_counts, default=0) < 0:
            view.malformed = f"the target lengths do not add up to its {len(targets)} tokens"
    elif isinstance(targets, Tensor) and targets.dim() > 0:
        sizes["targets"] = targets.shape[0]
        view.token_width = targets.shape[1] if targets.dim() > 1 else None
    elif isinstance(targets, (list, tuple)):
        sizes["targets"] = len(targets)
        if all(target is None or isinstance(target, str) for target in targets):
            view.texts = targets
        elif target_lengths is None and all(isinstance(target, Sized) for target in targets):
            view.token_counts = [len(target) for target in targets]
    view.malformed = view.malformed or disagreement(sizes)


def disagreement(sizes: dict[str, int]) -> str | None:
    if len(set(sizes.values())) == 1:
        return None
    listed = ", ".join(f"{size} {name}" for name, size in sizes.items())
    return f"its fields disagree on the batch size: {listed}"


def whole_numbers(value: Any) -> list[int] | None:
    numbers = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(numbers, (list, tuple)) and all(type(number) is int for number in numbers):
        return list(numbers)
    return None


def _field(batch: Any, name: str, path: tree.Path) -> Any:
    try:
        return tree.get(batch, path)
    except (LookupError, AttributeError, TypeError) as error:
        keys = [key for key, _ in tree.children(batch, root=True) or ()]
        raise UsageError(
            f"Layout({name}=...) points at {'/'.join(map(str, path))}, which this "
            f"{type(batch).__name__} does not have. It has {keys}. Correct the Layout."
        ) from error
