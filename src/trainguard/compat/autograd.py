"""What the autograd engine knows of the pass under way, and checkpointing's part in it."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .versions import TORCH_2, VERSION, private_torch

# torch's number for `reduction="mean"`.
_MEAN = 1
_LINEAR = frozenset(
    [
        *("Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Stack", "Cat", "Select", "Slice"),
        *("View", "Squeeze", "Unsqueeze", "Expand", "Clone", "ToCopy", "Alias", "CopySlices"),
    ]
)
_VIEWS = "ViewBackward", "UnsafeViewBackward", "ReshapeAliasBackward"


def is_ddp_sink(node: object) -> bool:
    return type(node).__name__ == "_DDPSinkBackward"


# From inside a backward pass: calls a callback when that ends, unless it raises.
after_backward: Callable[[Callable[[], None]], None]
after_backward = private_torch.autograd.Variable._execution_engine.queue_callback
# Tells one backward pass from another. torch 1.13 does not.
backward_id: Callable[[], int] = private_torch._C._current_graph_task_id if TORCH_2 else int


def in_backward() -> bool:
    if TORCH_2:
        return backward_id() != -1
    try:
        after_backward(lambda: None)
    except RuntimeError:
        return False
    return True


def free_saved_tensors(node: Any) -> None:
    """Let go of what one node of a graph has saved for a backward pass that will never come."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            # One that is freed already, or that has hooks of its own, refuses.
            with contextlib.suppress(RuntimeError):
                saved = getattr(node, name)
                for each in saved if isinstance(saved, (tuple, list)) else (saved,):
                    with contextlib.suppress(RuntimeError):
                        each.register_hooks(_nothing, _nothing)


def _nothing(value: object) -> None:
    return None


# Whether `torch.func.grad`, `vmap` or the like is running, whose tensors have no values to read.
in_function_transform: Callable[[], bool]
in_function_transform = getattr(torch._C, "_are_functorch_transforms_active", bool)


def in_autograd_function() -> bool:
    """Whether a `Function.forward` is running, as in reentrant checkpointing."""
    if hasattr(torch._C, "_is_fwd_grad_enabled"):
        # It turns forward-mode gradients off too, which `no_grad` does not.
        return not (private_torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    # torch 1.13 shows that nowhere but on the stack.
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == "forward" and code.co_varnames[:1] == ("ctx",) for code in codes)


_top_hooks = getattr(private_torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def may_be_checkpointed() -> bool:
    """Checkpointing runs its code with gradients off, or with hooks on the saved tensors."""
    return not torch.is_grad_enabled() or _top_hooks is None or _top_hooks(True) is not None


def unseen_by_checkpointing() -> Any:
    """Checkpointing counts the tensors that are saved, and must meet as many in its second run."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same)


def _same(tensor: Tensor) -> Tensor:
    return tensor


@contextlib.contextmanager
def gradient_hooks_set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    tables: list[Any] = [getattr(leaf, name, None) for leaf in leaves for name in names]
    saved = [(table, dict(table)) for table in tables if table]
    try:
        for table, _ in saved:
            table.clear()
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


def end_checkpoints(error: BaseException) -> None:
    """torch 2.4 leaves the hooks of a `checkpoint` that has raised on, while its frame lives."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            frame.clear()


def is_linear(node: Any) -> bool:
    """Whether this node of a graph passes a gradient on without a look at what it was given."""
    kind = type(node).__name__.partition("Backward")[0]
    if kind in ("Mul", "Div"):
        with_gradient = [each is not None for each, _ in node.next_functions]
        return sum(with_gradient) == 1 and (kind == "Mul" or with_gradient[0])
    return kind in _LINEAR or is_ddp_sink(node)


def is_mean_of_nothing(node: Any) -> bool:
    """Whether this node of a graph averages no values, or only ignored labels."""
    kind = type(node).__name__
    if kind.startswith("MeanBackward"):
        return 0 in getattr(node, "_saved_self_sym_sizes", getattr(node, "_saved_self_sizes", ()))
    if getattr(node, "_saved_reduction", None) != _MEAN:
        return False
    if kind.startswith("NllLoss"):
        return not node._saved_total_weight
    return hasattr(node, "_saved_self") and not node._saved_self.numel()


def shapes_of_view(node: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Those before and after, if this node of a graph is a reshape. torch 2.4 shows no after."""
    if not (type(node).__name__.startswith(_VIEWS) and hasattr(node, "_input_metadata")):
        return None
    return tuple(node._saved_self_sym_sizes), tuple(node._input_metadata[0].shape)


def size_before_slice(node: Any) -> int:
    """That of the first axis, if this node takes any part of it, or else zero."""
    is_slice = type(node).__name__.startswith("SliceBackward") and VERSION > (2, 4)
    return node._saved_self_sym_sizes[0] if is_slice and not node._saved_dim else 0


def cut_of_first_axis(node: Any) -> tuple[int, int, int] | None:
    """If this node takes the beginning of that axis: its size, the part's end, and the step."""
    kind = type(node).__name__
    is_cut = kind.startswith(("SplitBackward", "SliceBackward")) and VERSION > (2, 4)
    if not is_cut or node._saved_dim or getattr(node, "_saved_start", 0):
        return None
    is_split = kind.startswith("Split")
    end, step = (node._saved_split_size, 1) if is_split else (node._saved_end, node._saved_step)
    return node._saved_self_sym_sizes[0], end or 0, step
