"""`check_export`: learn at the start of training whether the model can be exported."""

from __future__ import annotations

import contextlib
import copy
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import tree
from ...compat.modules import Hooks, unwrap
from ...explain.model_state import ModelState
from ...incidents.findings import Finding, to_incident
from ...incidents.record import Incident, UsageError
from ...incidents.text import count, describe_error, describe_module
from ...randomness import RandomState
from ...settings import choose
from ...watch.model.attention import by_name, parameter_names
from .exporters import EXPORTERS, Example, require_exporter

_LIBRARIES = ("torch", "onnx", "onnxscript", "onnxruntime", "onnx_ir", "trainguard")
_SOURCE_LINE = re.compile(r'File "([^"]+)", line (\d+)')
_TOLERANCE = 1e-3


class _Problem(NamedTuple):
    found: str
    details: dict[str, Any]
    # Problems of one kind are taken to have one cause.
    kind: str


def check_export(
    model: nn.Module,
    args: Any,
    *,
    formats: Sequence[str] = ("script",),
    output_names: Sequence[str] | None = None,
    time_axis: int | None = 1,
) -> list[Incident]:
    """Export the model in evaluation mode, and compare the results with its own.

    Args:
        model: It is left unchanged.
        args: One tensor, or a tuple of the model's arguments.
        formats: Any of `script`, `trace`, `export` and `onnx`.
        output_names: The names that the export will give the outputs.
        time_axis: The axis to lengthen for a second comparison; `None` for a fixed length.

    Returns:
        One `export-failure` incident for each problem; empty if all is well.
    """
    names = [formats] if isinstance(formats, str) else formats
    chosen = [choose(name, EXPORTERS, "export format") for name in names]
    for name in chosen:
        require_exporter(name)
    first = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    findings = []
    with _expendable(unwrap(model)) as subject:
        try:
            outputs = len(tree.tensors(subject(*tree.clone(first))))
        except Exception as error:
            raise UsageError(
                f"check_export: the model does not run on these args: {describe_error(error)}. "
                "Give a tuple of the arguments of its forward."
            ) from error
        if output_names is not None and len(output_names) != outputs:
            found = f"{count(len(output_names), 'output name')} for {count(outputs, 'output')}."
            details = {"output_names": len(output_names), "outputs": outputs}
            fix = "Give one name for each tensor that forward returns."
            findings.append(Finding("export-failure", found, "logged", fix=fix, details=details))
        examples = [first, *_at_another_length(subject, first, time_axis)]
        for name in chosen:
            findings += _check_format(name, subject, examples)
    return [to_incident(finding, "check_export") for finding in findings]


@contextlib.contextmanager
def _expendable(model: nn.Module) -> Iterator[nn.Module]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(RandomState.capture().borrowed())
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        try:
            model = copy.deepcopy(model)
        except Exception:
            # Such as a model with weight_norm. This also brings back the training flags.
            stack.callback(ModelState([model]).restore)
        yield model.eval()


def _at_another_length(model: nn.Module, args: Example, axis: int | None) -> list[Example]:
    """Longer if the model takes that, since a frozen slice shows only then."""
    timed = [
        t for t in tree.tensors(args) if axis is not None and t.dim() > max(axis, -axis - 1, 1)
    ]
    if not timed or axis is None:
        return []
    length = timed[0].shape[axis]

    def stretch(tensor: Tensor, to: int) -> Tensor:
        if tensor.dim() <= 1:
            holds_lengths = tensor.dtype in (torch.int32, torch.int64)
            return tensor.masked_fill(tensor >= min(to, length), to) if holds_lengths else tensor
        # A padding mask has its time last, wherever the input has it.
        own = axis if tensor.dim() > axis and tensor.shape[axis] == length else tensor.dim() - 1
        if tensor.shape[own] != length or (own != axis and tensor.dtype != torch.bool):
            return tensor
        return tensor.index_select(own, torch.arange(to, device=tensor.device) * length // to)

    for to in (length + length // 2 + 1, length - max(length // 4, 1), 2 * length):
        other = tree.map_tensors(args, lambda tensor, to=to: stretch(tensor, to))  # type: ignore[misc]
        with contextlib.suppress(Exception):
            model(*tree.clone(other))
            return [other]
    return []


def _check_format(name: str, model: nn.Module, examples: list[Example]) -> list[Finding]:
    problem = _problem(name, model, examples)
    if problem is None:
        return []
    inputs = _inputs_of_submodules(model, examples)
    path, module = "", model
    while (inner := _failing_child(name, path, module, problem, inputs)) is not None:
        path, module, problem = inner
    details = {"format": name, **problem.details}
    if "file" not in details and (code := getattr(module.forward, "__code__", None)):
        details.update(file=code.co_filename, line=code.co_firstlineno)
    source = f", at {details['file']}:{details['line']}" if "file" in details else ""
    place = f"{describe_module(path)} ({type(module).__name__}){source}"
    found = f"{name} fails in {place}: {problem.found}."
    fix = None if problem.kind.startswith("export") else _FROZEN
    return [Finding("export-failure", found, "logged", fix=fix, module=path, details=details)]


_FROZEN = "Look for a length or a branch that is computed in Python, which an export freezes."


def _failing_child(
    name: str, path: str, module: nn.Module, problem: _Problem, inputs: dict[str, list[Example]]
) -> tuple[str, nn.Module, _Problem] | None:
    for key, child in module.named_children():
        inner = f"{path}.{key}" if path else key
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            found = _failing_child(name, inner, child, problem, inputs)
            if found is not None:
                return found
        # Only scripting looks at modules that evaluation never calls.
        elif name == "script" or inner in inputs:
            own = _problem(name, child, inputs.get(inner, []))
            if own is not None and own.kind == problem.kind:
                return inner, child, own
    return None


def _inputs_of_submodules(model: nn.Module, examples: list[Example]) -> dict[str, list[Example]]:
    seen: dict[str, dict[int, Example]] = {}
    run = 0

    def recorder(path: str) -> Any:
        def record(module: nn.Module, args: Any, kwargs: Any) -> None:
            given = tuple(by_name(parameter_names(module), args, kwargs).values())
            seen.setdefault(path, {}).setdefault(run, tree.clone(given))

        return record

    hooks = Hooks()
    for path, module in model.named_modules():
        hooks.add(module, recorder(path))
    try:
        hooks.attach()
        for run in range(len(examples)):
            model(*tree.clone(examples[run]))
    finally:
        hooks.detach()
    return {path: list(runs.values()) for path, runs in seen.items()}


def _problem(name: str, module: nn.Module, examples: list[Example]) -> _Problem | None:
    try:
        expected = [tree.tensors(module(*tree.clone(example))) for example in examples]
    except Exception:
        # A submodule's arguments could not be put in order, so only scripting can be tried.
        if name != "script":
            return None
        expected = []
    try:
        exported = EXPORTERS[name](module, examples)
    except Exception as error:
        source = _source_of(error)
        cause = next(reversed(_chain(error)))
        kind = f"export {source or type(cause).__name__}"
        return _Problem(describe_error(cause), source, kind)
    for index, (example, wanted) in enumerate(zip(examples, expected)):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tree.tensors(example))
        at = f"at {'a second length' if index else 'the example input'}, {shapes}"
        try:
            got = tree.tensors(exported(*tree.clone(example)))
        except Exception as error:
            last = str(error).strip().splitlines()[-1:]
            return _Problem(f"{at}, the export raises {''.join(last):.300}", {}, f"run {index}")
        difference = _difference(wanted, got)
        if difference is not None:
            return _Problem(f"{at}, {difference[0]}", difference[1], f"run {index}")
    return None


def _difference(wanted: list[Tensor], got: list[Tensor]) -> tuple[str, dict[str, Any]] | None:
    if len(wanted) != len(got):
        return f"the export has {len(got)} outputs and the model {len(wanted)}", {}
    for index, (ours, theirs) in enumerate(zip(wanted, got)):
        if ours.shape != theirs.shape:
            shapes = f"{tuple(theirs.shape)}, and the model's {tuple(ours.shape)}"
            return f"output {index} of the export has shape {shapes}", {}
        tolerance = _TOLERANCE * (30 if ours.element_size() == 2 else 1)
        ours, theirs = ours.cpu().double(), theirs.cpu().double()
        close = torch.isclose(theirs, ours, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
        if not close.all():
            largest = float((ours - theirs)[~close].abs().max())
            found = (
                f"output {index} differs from the model's: the largest difference is {largest:.3g}"
            )
            return found, {
                "difference": str(largest)
                if largest != largest or largest == float("inf")
                else largest
            }
    return None


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *(_chain(error.__cause__) if error.__cause__ else ())]


def _source_of(error: BaseException) -> dict[str, Any]:
    """The innermost line of the user's own code. TorchScript gives it only in its message."""
    for each in reversed(_chain(error)):
        frames = [(f.filename, f.lineno) for f in traceback.extract_tb(each.__traceback__)]
        quoted = [(file, int(line)) for file, line in _SOURCE_LINE.findall(str(each))]
        for file, line in (*quoted, *reversed(frames)):
            if _is_users(file):
                return {"file": file, "line": line}
    return {}


def _is_users(file: str) -> bool:
    homes = [
        Path(sys.modules[name].__file__ or "").parent for name in _LIBRARIES if name in sys.modules
    ]
    standard = (
        Path(file).is_relative_to(Path(traceback.__file__).parent) and "site-packages" not in file
    )
    return not (file.startswith("<") or standard or any(map(Path(file).is_relative_to, homes)))
