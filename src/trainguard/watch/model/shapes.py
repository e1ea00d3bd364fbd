"""Shapes that the user declares, such as `"B T 80, B -> B U _, B"`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor

from ... import tree
from ...incidents.record import UsageError

_AXIS = re.compile(r"[A-Za-z_]\w*|[0-9]+|\.\.\.")
Shape = tuple[str, ...]


class Declaration(NamedTuple):
    text: str
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]

    def check(self, arguments: Mapping[str, Any], *output: Any) -> str | None:
        """Checks the inputs, and then the output if one is given."""
        bound: dict[str, tuple[int, str]] = {}
        # None keeps its place, so that an optional mask does not shift what follows it.
        given = [(n, v) for n, v in arguments.items() if v is None or isinstance(v, Tensor)]
        pairs = list(zip(self.inputs, given))
        if output:
            results = [v for v in tree.leaves(output[0]) if v is None or isinstance(v, Tensor)]
            if len(results) < len(self.outputs):
                return f'"{self.text}" declares {len(self.outputs)} outputs, not {len(results)}'
            pairs += zip(self.outputs, ((f"output {i + 1}", v) for i, v in enumerate(results)))
        for shape, (name, tensor) in pairs:
            if tensor is not None and not tensor.is_nested:
                problem = _match(shape, tuple(tensor.shape), name, bound)
                if problem is not None:
                    return f'{name} is {tuple(tensor.shape)}, but {problem}, in "{self.text}"'
        return None


def declare(shapes: Mapping[str, str], names: Sequence[str]) -> dict[str, list[Declaration]]:
    """The declarations for each module name."""
    if not isinstance(shapes, Mapping):
        raise UsageError('shapes must map module names to shapes, as in {"encoder": "B T D -> B"}.')
    declared: dict[str, list[Declaration]] = {}
    for pattern, text in shapes.items():
        declaration = _parse(pattern, text)
        for name in _matching(pattern, names):
            declared.setdefault(name, []).append(declaration)
    return declared


def _parse(pattern: str, text: str) -> Declaration:
    def malformed(why: str) -> UsageError:
        return UsageError(
            f"The shapes {text!r} for {pattern!r} are malformed: {why}. Write them as "
            '"B T 80, B -> B U _, B": names, sizes, _ for any size and ... for any axes.'
        )

    if not isinstance(pattern, str) or not isinstance(text, str):
        raise malformed("both must be strings")
    if text.count("->") != 1:
        raise malformed("they need exactly one ->")
    inputs, outputs = (
        tuple(tuple(part.split()) for part in side.split(",")) if side.strip() else ()
        for side in text.split("->")
    )
    if not inputs and not outputs:
        raise malformed("they declare nothing")
    for shape in (*inputs, *outputs):
        if not shape or shape.count("...") > 1:
            raise malformed("each shape needs an axis, and may have ... only once")
        for axis in shape:
            if not _AXIS.fullmatch(axis):
                raise malformed(f"{axis!r} is not an axis")
    return Declaration(text, inputs, outputs)


def _matching(pattern: str, names: Sequence[str]) -> Iterable[str]:
    """A `*` stays within one part of the dotted name, so `layers.*` is not the layers' insides."""
    parts = pattern.split(".")
    found = [
        name
        for name in names
        if name == pattern
        or (
            (name and name.count(".") == len(parts) - 1)
            and all(map(fnmatchcase, name.split("."), parts))
        )
    ]
    if not found:
        close = difflib.get_close_matches(pattern, names, cutoff=0.3) or names[1:4]
        raise UsageError(
            f"The pattern {pattern!r} in shapes matches no module. Use names from "
            f"model.named_modules(), such as {', '.join(map(repr, close or ['']))}."
        )
    return found


def _match(
    shape: Shape, sizes: tuple[int, ...], name: str, bound: dict[str, tuple[int, str]]
) -> str | None:
    if "..." in shape and len(sizes) >= len(shape) - 1:
        at = shape.index("...")
        shape = shape[:at] + ("_",) * (len(sizes) - len(shape) + 1) + shape[at + 1 :]
    if len(shape) != len(sizes):
        return f"{' '.join(shape)} has {len(shape)} axes, not {len(sizes)}"
    for index, (axis, size) in enumerate(zip(shape, sizes)):
        if axis.isdecimal():
            if size != int(axis):
                return f"axis {index} should be {axis}, not {size}"
        elif axis != "_":
            expected, source = bound.setdefault(axis, (size, name))
            if size != expected:
                return f"{axis} is {size} here and {expected} in {source}"
    return None
