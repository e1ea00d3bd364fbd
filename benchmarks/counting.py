"""Counts the tensor ops, blocking reads and memory of a training step. The tests use it too."""

import contextlib
import warnings
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

aten = torch.ops.aten


class OpCounter(TorchDispatchMode):
    """Every op that reaches a kernel, views included."""

    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "profiler" not in str(op):
            self.ops[str(op)] += 1
        return op(*args, **(kwargs or {}))

    @property
    def total(self):
        return sum(self.ops.values())


class ReadCounter(TorchDispatchMode):
    """Counts what would make the host wait for a GPU, with the `meta` device in the GPU's place.

    A meta tensor has no values, so each read is answered with zeros.
    """

    def __init__(self):
        super().__init__()
        self.reads = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        source = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if source is None or not (source.is_meta or op is aten.copy_.default):
            return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default:
            self.reads += 1
            return torch.zeros((), dtype=source.dtype).item()
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.reads += not kwargs.get("non_blocking")
            return torch.zeros(source.shape, dtype=kwargs.get("dtype") or source.dtype)
        if op is aten.copy_.default and args[1].is_meta and not source.is_meta:
            self.reads += not (args[2:] and args[2])
            return source.zero_()
        # These have no meta kernel.
        name = op.overloadpacket.__name__
        if name == "_ctc_loss":
            return source.new_empty(source.shape[1]), source.new_empty(source.shape[1], 1, 1)
        if name == "_ctc_loss_backward":
            return torch.empty_like(args[1])
        if name.startswith("_fused_"):
            return None
        return op(*args, **kwargs)


class MemoryMeter(TorchDispatchMode):
    """The most bytes that tensors made inside the block held at one time."""

    def __init__(self):
        super().__init__()
        self.peak = self._now = 0
        self._live = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {id(t.untyped_storage()) for t in _tensors((args, kwargs))}
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            if id(storage) not in self._live and id(storage) not in given:
                self._live.add(id(storage))
                self._now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._now)
        return result

    def _free(self, key, size):
        self._live.discard(key)
        self._now -= size


def _tensors(values):
    return [value for value in tree_flatten(values)[0] if isinstance(value, torch.Tensor)]


@contextlib.contextmanager
def fused_on_meta():
    """torch refuses `fused=True` where it has no such kernel. `ReadCounter` stands in for it."""
    from torch.optim import adam

    check = getattr(adam, "_device_dtype_check_for_fused", None)
    adam._device_dtype_check_for_fused = lambda *args, **kwargs: None
    try:
        yield
    finally:
        adam._device_dtype_check_for_fused = check


class CudaReadCounter:
    """Counts the waits that torch itself reports on a real GPU."""

    def __enter__(self):
        self._recording = warnings.catch_warnings(record=True)
        self._caught = self._recording.__enter__()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        return self

    def __exit__(self, *error):
        torch.cuda.set_sync_debug_mode("default")
        self._recording.__exit__(*error)
        self.reads = sum("synchronizing CUDA operation" in str(w.message) for w in self._caught)
