"""Every private torch API and difference between versions, but for those in `parallel/`."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
import os
import sys
import traceback
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, get_worker_info

Function = TypeVar("Function", bound=Callable[..., Any])

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
TORCH_2 = VERSION >= (2, 0)
# The fused optimizers of this one release ignore `found_inf` unless `grad_scale` is set too.
FOUND_INF_NEEDS_SCALE = torch.__version__.startswith("2.0.0")
ONNX_USES_DYNAMO = VERSION >= (2, 9)
_DISTRIBUTED = dist.is_available()
# torch's stubs leave out much of what is private.
_torch: Any = torch


def _never() -> bool:
    return False


class KeywordOnly:
    """Stands in for `dataclass(kw_only=True)`, which needs Python 3.10."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if args:
            raise TypeError(f"{cls.__name__} takes keyword arguments only")
        return super().__new__(cls)


# Accelerators


@functools.cache
def _accelerator_type() -> str:
    """A build of torch serves one kind, and before 2.6 it does not say which."""
    device = _torch.accelerator.current_accelerator() if VERSION >= (2, 6) else None
    return "cuda" if device is None else str(device.type)


def accelerator_in_use() -> list[torch.device]:
    """The current accelerator, unless asking it anything would start it."""
    kind = _accelerator_type()
    started = getattr(getattr(torch, kind, None), "is_initialized", _never)()
    return [torch.device(kind)] if started else []


# Process groups


def in_process_group() -> bool:
    return _DISTRIBUTED and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if _DISTRIBUTED and dist.is_initialized() else 1


def rank(default: int) -> int:
    if in_process_group():
        return dist.get_rank()
    announced = os.environ.get("RANK", "")
    return int(announced) if announced.isdecimal() else default


def namespace_refused(namespace: str, error: type[BaseException]) -> Any:
    """A context in which each op of a library raises. Only on torch 2 do collectives pass here."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Refusal(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if namespace in op.namespace:
                raise error
            return op(*args, **(kwargs or {}))

    return Refusal()  # type: ignore[no-untyped-call]


# Compilation and autograd


is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", _never)


def _dynamo_is_imported() -> bool:
    return "torch._dynamo" in sys.modules


# Truthy while code that runs eagerly may have its callees compiled.
may_compile: Callable[[], object] = getattr(
    getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None),
    "get_eval_frame_callback",
    _dynamo_is_imported,
)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# There is one for all functions, since torch ties what it disables into a reference cycle.
_call_disabled = _torch._disable_dynamo(_call) if hasattr(torch, "_disable_dynamo") else None


def is_compiling_one_graph() -> bool:
    """The compiler runs this while it traces, and takes the answer for a constant."""
    of_thread = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    tracer = getattr(of_thread, "current_tx", None)
    is_one = bool(getattr(tracer, "one_graph", False))
    if is_one:
        warnings.warn(
            "trainguard: fullgraph=True around guard.loss leaves no room for its checks, so only "
            "the loader and the optimizer are guarded. Write guard.loss(torch.compile(...)).",
            stacklevel=1,
        )
    return is_one


vars(is_compiling_one_graph)["_dynamo_marked_constant"] = True


def uncompiled_call(function: Function) -> Function:
    """For a caller that has asked `is_compiling` and `may_compile` itself, and got a yes."""
    return function if _call_disabled is None else functools.partial(_call_disabled, function)  # type: ignore[return-value]


def eager(function: Function) -> Function:
    """Keep torch.compile out of `function`, without importing it for those who never use it."""
    if _call_disabled is None:
        return function

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or may_compile():
            return _call_disabled(function, *args, **kwargs)
        return function(*args, **kwargs)

    return run  # type: ignore[return-value]


def compilation_paused() -> contextlib.AbstractContextManager[Any]:
    if _dynamo_is_imported() and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def uncompiled(value: Any) -> Any:
    """Before torch 2.6 compilation cannot be paused, so a compiled model is taken apart."""
    is_compiled = isinstance(value, nn.Module) and any(
        hasattr(m, "_orig_mod") for m in (value, *value.children())
    )
    return unwrap(value) if is_compiled and VERSION < (2, 6) else value


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler or exporter, not training, is passing this tensor around."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") or _torch.jit.is_tracing()


def is_ddp_sink(node: object) -> bool:
    return type(node).__name__ == "_DDPSinkBackward"


def is_wrapper(kind: type) -> bool:
    wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel
    return issubclass(kind, wrappers) or kind.__name__ == "DeepSpeedEngine"


def unwrap(model: nn.Module) -> nn.Module:
    while True:
        if is_wrapper(type(model)):
            model = model._modules["module"]  # type: ignore[assignment]
        elif isinstance(compiled := model._modules.get("_orig_mod"), nn.Module):
            model = compiled
        else:
            return model


def script_as(function: Callable[..., Any], op: str) -> None:
    _torch.jit._builtins._register_builtin(function, op)


# From inside a backward pass: calls a callback when that ends, unless it raises.
after_backward: Callable[[Callable[[], None]], None]
after_backward = _torch.autograd.Variable._execution_engine.queue_callback
# Tells one backward pass from another. torch 1.13 does not.
backward_id: Callable[[], int] = _torch._C._current_graph_task_id if TORCH_2 else int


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
        return not (_torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    # torch 1.13 shows that nowhere but on the stack.
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == "forward" and code.co_varnames[:1] == ("ctx",) for code in codes)


_top_hooks = getattr(_torch._C._autograd, "_top_saved_tensors_default_hooks", None)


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


def write_count(tensor: Tensor) -> int:
    """Grows with each in-place change. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


# As `write_count`, for a tensor that is known to be no inference tensor.
plain_write_count: Callable[[Tensor], int] = operator.attrgetter("_version")


# The tensor of which this one is a view, or `None`.
base_of: Callable[[Tensor], Any] = operator.attrgetter("_base")


def write_counts(tensors: Sequence[Tensor]) -> list[int]:
    """As `write_count` for each, with no Python call for each."""
    try:
        return list(map(plain_write_count, tensors))
    except RuntimeError:
        return list(map(write_count, tensors))


def autocast_state() -> list[tuple[str, torch.dtype]]:
    if VERSION >= (2, 4):
        kinds = list(filter(torch.is_autocast_enabled, ("cpu", _accelerator_type())))
        return list(zip(kinds, map(torch.get_autocast_dtype, kinds)))
    state = [("cpu", torch.get_autocast_cpu_dtype())] if torch.is_autocast_cpu_enabled() else []
    return state + (
        [("cuda", torch.get_autocast_gpu_dtype())] if torch.is_autocast_enabled() else []
    )


# Modules


def counts_batches(module: nn.Module) -> bool:
    """Whether it adds to `num_batches_tracked` each time that it updates its statistics."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def pre_hooks_of(module: nn.Module) -> object:
    return module._forward_pre_hooks


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


class Hooks:
    """Hooks that are cheap to attach again, and that copies of a module leave out."""

    _keys = itertools.count(-1, -1)

    def __init__(self) -> None:
        self._entries: list[tuple[dict[int, Any], int, Any]] = []

    def add(self, module: nn.Module, function: Callable[..., Any], after: bool = False) -> None:
        """`function` takes `(module, args, kwargs)`, and the output too if `after`.

        On torch 1.13 `kwargs` is always empty.
        """
        name = "_forward_hooks" if after else "_forward_pre_hooks"
        # A hook keeps its key for good, because torch.compile recompiles when the keys change.
        key, table = next(self._keys), getattr(module, name)
        entries: list[tuple[Any, Any]]
        if TORCH_2:
            entries = [(table, function), (getattr(module, name + "_with_kwargs"), True)]
        else:
            entries = [(table, lambda m, a, *out: function(m, a, {}, *out))]
        for table, value in entries:
            self._entries.append((table, key, value))
            # This override is never removed. Without the guard's hooks it changes nothing.
            if "__reduce_ex__" in vars(table):
                continue
            table.__reduce_ex__ = functools.partial(_reduce_without_guard, table)
            if TORCH_2:
                # TorchScript finds hooks by `values()` and a call by `items()`, so this hides the
                # guard's hooks from TorchScript alone.
                table.values = functools.partial(_values_without_guard, table)

    def discard(self, modules: Sequence[nn.Module]) -> None:
        """Forget the hooks that run before these modules. They must be detached."""
        names = "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"
        tables = {id(vars(module).get(name)) for module in modules for name in names}
        self._entries = [entry for entry in self._entries if id(entry[0]) not in tables]

    def attach(self) -> None:
        for table, key, value in self._entries:
            table[key] = value

    def detach(self) -> None:
        for table, key, _ in self._entries:
            if key in table:
                del table[key]


def add_load_hook(module: nn.Module, function: Callable[..., None]) -> None:
    """`function` is called after each `load_state_dict`. Only the module refers to it."""
    table: Any = module._load_state_dict_post_hooks
    table[next(Hooks._keys)] = function
    # A reference to itself would keep the table, and so the function, until the next collection.
    proxy: Any = weakref.proxy(table)
    table.__reduce_ex__ = functools.partial(_reduce_without_guard, proxy)


def remove_load_hook(module: nn.Module, function: object) -> None:
    table = module._load_state_dict_post_hooks
    for key in [key for key, value in table.items() if value is function]:
        del table[key]


def _is_guards(key: object) -> bool:
    # torch numbers its hooks from zero upwards.
    return isinstance(key, int) and key < 0


def _values_without_guard(table: dict[Any, Any]) -> list[Any]:
    return [value for key, value in table.items() if not _is_guards(key)]


def _reduce_without_guard(table: dict[Any, Any], protocol: int) -> Any:
    return OrderedDict, (), None, None, (item for item in table.items() if not _is_guards(item[0]))


# Many tensors at once


def norms_for(dtype: torch.dtype) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """A function that gives the norm of each tensor of this `dtype`, in at least float32."""
    if dtype not in (torch.float16, torch.bfloat16):
        return _torch._foreach_norm  # type: ignore[no-any-return]
    if VERSION >= (2, 4):
        return functools.partial(_torch._foreach_norm, ord=2, dtype=torch.float32)
    return lambda tensors: [torch.linalg.vector_norm(t, dtype=torch.float32) for t in tensors]


def sum_segments(values: Tensor, sizes: Tensor) -> Tensor:
    reduce = getattr(torch, "segment_reduce", None) or _torch._segment_reduce
    # Without `unsafe`, torch reads the sizes back from the device to check them.
    return reduce(values, "sum", lengths=sizes, unsafe=True, initial=0)  # type: ignore[no-any-return]


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        _torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


# Before torch 2.1 a tensor does not tell its bytes, and nothing is zeroed at once there.
size_of: Callable[[Tensor], int]
size_of = operator.attrgetter("nbytes") if VERSION >= (2, 1) else Tensor.numel


def can_zero_at_once(tensor: Tensor) -> bool:
    if VERSION < (2, 4) or not tensor.is_floating_point():
        return False
    key = _torch._C._dispatch_key_for_device(tensor.device.type)
    return bool(_torch._C._dispatch_has_computed_kernel_for_dispatch_key("aten::_fused_sgd_", key))


def zero_at_once(tensors: list[Tensor], zeros: list[Tensor], unless: Tensor) -> None:
    """Overwrite `tensors` with `zeros` of the same strides, unless the device says otherwise.

    No foreach op can clear a NaN on a condition. Fused SGD can: its first step copies the
    gradients into the momentum buffers, and `found_inf` makes it return at once.
    """
    _torch._fused_sgd_(
        zeros, zeros, tensors,
        weight_decay=0.0, momentum=0.5, lr=0.0, dampening=0.0, nesterov=False, maximize=False,
        is_first_step=True, grad_scale=None, found_inf=unless.float(),
    )  # fmt: skip


# Optimizers


def before_every_step(hook: Callable[..., Any]) -> Any:
    """Register a hook for all optimizers, and return its handle; `None` on torch 1.13."""
    if not TORCH_2:
        return None
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(hook)


def obeys_found_inf(optimizer: Any) -> bool:
    return (
        TORCH_2
        and isinstance(optimizer, torch.optim.Optimizer)
        and getattr(optimizer, "_step_supports_amp_scaling", False)
        and all(group.get("fused") for group in optimizer.param_groups)
    )


def note_skipped_step(optimizer: Any) -> None:
    """Keep LR schedulers from warning that `step` was never called."""
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        optimizer._opt_called = True
    if hasattr(optimizer.step, "_with_counter"):
        optimizer._step_count += 1


# GradScaler


def grad_scaler_class() -> Any:
    return getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def is_called_after_overflow(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def scaler_numbers(scaler: Any, optimizer: Any) -> list[Tensor]:
    """After `step`: the scale, the steps since it last changed, and each device's `found_inf`."""
    found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    return [scaler._scale, scaler._growth_tracker, *found.values()]


def initial_scale(scaler: Any) -> float:
    """A loaded checkpoint sets it too."""
    return float(scaler._init_scale)


def undo_backoff(scaler: Any, steps_before: int) -> None:
    scaler._scale.div_(scaler.get_backoff_factor())
    # The scale grows only when the count meets the interval exactly.
    scaler._growth_tracker.add_(steps_before).clamp_(max=scaler.get_growth_interval() - 1)


# DataLoader


def is_plain_loader(loader: object) -> bool:
    """Whether a copy of it, with another dataset, would iterate the same way."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and type(loader)._get_iterator is DataLoader._get_iterator
        and not isinstance(
            loader.dataset, (torch.utils.data.IterDataPipe, torch.utils.data.MapDataPipe)
        )
    )


def is_loader_iterator(value: object) -> bool:
    return isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter)


def is_resumable_loader(loader: object) -> bool:
    """torchdata's and SpeechBrain's iterate as torch's does, and keep their iterator."""
    iterates = getattr(getattr(type(loader), "__iter__", None), "__qualname__", "")
    return iterates in ("StatefulDataLoader.__iter__", "SaveableDataLoader.__iter__")


def has_waiting_iterator(loader: object) -> bool:
    """torchdata starts an iterator to tell its state, and uses that one for the next pass."""
    return bool(vars(loader).get("_initial_iter_for_state_dict"))


def has_workers(loader: object) -> bool:
    return vars(loader).get("_iterator") is not None


def altered_loader(loader: DataLoader[Any], previous: Any, **changes: Any) -> DataLoader[Any]:
    """A copy with other attributes, which keeps the persistent workers of the `previous` copy."""
    altered = copy.copy(loader)
    vars(altered).update(changes, _iterator=getattr(previous, "_iterator", None))
    return altered


def unwrap_worker_dataset() -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)


def portable_error(error: Exception, keep_frames: bool) -> Any:
    """From an `except` block: the error in a form that can leave a worker.

    A real traceback keeps every calling frame alive, the training loop's too, so it is made text.
    """
    info = get_worker_info()
    if info is None and keep_frames:
        return error
    where = "in the dataset" if info is None else f"in DataLoader worker process {info.id}"
    return _torch._utils.ExceptionWrapper(where=where)


def reraise(error: Any) -> None:
    if isinstance(error, BaseException):
        raise error
    error.reraise()


is_module_table = frozenset(vars(nn.Module())).__contains__


def hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def hook_tables(modules: Iterable[nn.Module], parameters: Iterable[Tensor]) -> list[Any]:
    """That of a parameter is `None` until it has had a hook."""
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_post_accumulate_grad_hooks"
    return [getattr(each, name, None) for each in (*modules, *parameters) for name in names]


def functional_kernels() -> Any:
    """Where `torch.nn.functional` finds its losses."""
    return _torch._C._nn


def follow_sampler(iterator: Any, note: Callable[[int, Any], Any]) -> Callable[[], int]:
    """`note` is told the number and the index of each batch that a loader's iterator draws.

    The result gives the number of the batch that the iterator has answered for last.
    """
    drawn = itertools.count(getattr(iterator, "_send_idx", 0))
    # `iter` would send a lhotse sampler back to its start, so `map` is not given the sampler.
    sampler = iterator._sampler_iter
    iterator._sampler_iter = map(note, drawn, map(next, itertools.repeat(sampler)))
    alive = weakref.proxy(iterator)
    return lambda: alive._rcvd_idx - 1 if hasattr(alive, "_rcvd_idx") else -1


def parts_of_iterator(iterator: Any) -> tuple[Any, Any, bool] | None:
    """The dataset, the collate function and whether that batches, if the dataset has indexes."""
    kinds = ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter")
    if not is_loader_iterator(iterator) or type(iterator).__name__ not in kinds:
        return None
    if isinstance(iterator._dataset, torch.utils.data.IterableDataset):
        return None
    return iterator._dataset, iterator._collate_fn, iterator._auto_collation


# torch 1.13 has only the private name.
LRScheduler: Any = getattr(torch.optim.lr_scheduler, "LRScheduler", None) or (
    torch.optim.lr_scheduler._LRScheduler
)


def end_checkpoints(error: BaseException) -> None:
    """torch 2.4 leaves the hooks of a `checkpoint` that has raised on, while its frame lives."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            frame.clear()
