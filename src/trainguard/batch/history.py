"""What earlier batches from one source looked like."""

from __future__ import annotations

from ..incidents.record import Finding
from ..incidents.text import some
from .view import View


class History:
    def __init__(self) -> None:
        # For each kind of batch: the first sound shape, and which of its axes holds features.
        self._shapes: dict[str, tuple[tuple[int, ...], int | None]] = {}
        # The last batch with sound lengths was exactly as wide as its longest utterance.
        self.tight = False

    def knows(self, view: View) -> bool:
        return view.kind in self._shapes

    def learn(self, view: View) -> None:
        # A square batch cannot show which axis is which.
        if view.feature_axis is None or view.inputs.shape[view.feature_axis] != view.width:
            self._shapes.setdefault(view.kind, (tuple(view.inputs.shape), view.feature_axis))
        self.tight = max(view.lengths, default=0) == view.width

    def check(self, view: View) -> Finding | None:
        shape = tuple(view.inputs.shape)
        earlier, axis = self._shapes.get(view.kind, (shape, None))
        if len(shape) != len(earlier):
            problem = f"earlier batches had {len(earlier)} axes, such as {earlier}"
        elif axis is not None and shape[axis] != earlier[axis]:
            problem = f"earlier batches had {earlier[axis]} features on axis {axis}"
            other = view.time_axis if axis != view.time_axis else 3 - axis
            if shape[other] == earlier[axis]:
                problem += f", so axes {min(axis, other)} and {max(axis, other)} look swapped"
        elif view.malformed:
            problem = view.malformed
        else:
            return None
        ids = [origin.id for origin in view.origins if not origin.positional]
        held = f" The batch holds {some(ids)}." if ids else ""
        return Finding(
            "bad-shape",
            f"the inputs have shape {shape}, and {problem}.{held}",
            "skipped",
            details={"shape": list(shape), "batch": [origin.id for origin in view.origins]},
        )
