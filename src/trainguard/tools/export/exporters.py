"""Each export format, as a function from a module and examples to something that can be called."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import tree
from ...compat.versions import ONNX_USES_DYNAMO
from ...incidents.record import UsageError

Example = tuple[Any, ...]


def require_exporter(name: str) -> None:
    if name == "export" and not hasattr(torch, "export"):
        raise UsageError(f'The format "export" needs torch 2.1, and this is {torch.__version__}.')
    needed = ["onnx", "onnxruntime", *(["onnxscript"] if ONNX_USES_DYNAMO else [])]
    if name == "onnx" and not all(map(importlib.util.find_spec, needed)):
        raise UsageError(f'The format "onnx" needs more: pip install {" ".join(needed)}')


def _script(module: nn.Module, examples: list[Example]) -> Any:
    return torch.jit.script(module)


def _trace(module: nn.Module, examples: list[Example]) -> Any:
    traced = torch.jit.trace(
        _OnTensors(module, examples[0]), _inputs(examples[0]), check_trace=False
    )
    return lambda *args: traced(*_inputs(args))


def _export(module: nn.Module, examples: list[Example]) -> Any:
    program = torch.export.export(
        _OnTensors(module, examples[0]).eval(),
        _inputs(examples[0]),
        dynamic_shapes=_dynamic(examples),
    ).module()
    return lambda *args: program(*_inputs(args))


def _onnx(module: nn.Module, examples: list[Example]) -> Any:
    import onnx
    import onnxruntime

    inputs = _inputs(examples[0])
    names = [f"input_{index}" for index in range(len(inputs))]
    options: dict[str, Any]
    if ONNX_USES_DYNAMO:
        options = {"dynamic_shapes": _dynamic(examples)}
    else:
        options = {"dynamic_axes": dict(zip(names, _varying_axes(examples)))}
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        subject = _OnTensors(module, examples[0]).eval()
        scripted = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
        if scripted and not ONNX_USES_DYNAMO:
            # The exporter's own tracer cannot call a scripted submodule, so recipes trace first.
            subject = torch.jit.trace(subject, inputs, check_trace=False)
        torch.onnx.export(subject, inputs, path, input_names=names, verbose=False, **options)
        onnx.checker.check_model(path)
        quiet = onnxruntime.SessionOptions()
        quiet.log_severity_level = 4
        session = onnxruntime.InferenceSession(path, quiet, providers=["CPUExecutionProvider"])
    used = {each.name for each in session.get_inputs()}

    def run(*args: Any) -> list[Tensor]:
        feed = {n: t.cpu().numpy() for n, t in zip(names, _inputs(args)) if n in used}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return run


EXPORTERS: dict[str, Callable[[nn.Module, list[Example]], Any]] = {
    "script": _script,
    "trace": _trace,
    "export": _export,
    "onnx": _onnx,
}


class _OnTensors(nn.Module):
    """Takes and returns only tensors, as exporters want. Other arguments become constants."""

    def __init__(self, module: nn.Module, example: Example) -> None:
        super().__init__()
        self.module = module
        self._arguments: Callable[[Any], Any] = lambda tensors: tree.map_tensors(
            example, lambda _: next(tensors)
        )

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tree.tensors(self.module(*self._arguments(iter(tensors)))))


def _inputs(example: Example) -> tuple[Tensor, ...]:
    return tuple(tree.tensors(tree.clone(example)))


def _varying_axes(examples: list[Example]) -> list[list[int]]:
    pairs = zip(tree.tensors(examples[0]), tree.tensors(examples[-1]))
    return [[i for i, (a, b) in enumerate(zip(x.shape, y.shape)) if a != b] for x, y in pairs]


def _dynamic(examples: list[Example]) -> Any:
    automatic = getattr(torch.export.Dim, "AUTO", None) or torch.export.Dim("length")
    return (tuple(dict.fromkeys(axes, automatic) for axes in _varying_axes(examples)),)
