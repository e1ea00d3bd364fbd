"""Counts the tensor ops, blocking reads and memory of a training step. The tests use it too."""

import warnings
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

_DETACH, _DOUBLES_DETACH = "aten.detach.default", torch.__version__ < "2.10"


class OpCounter(TorchDispatchMode):
    """Every op that reaches a kernel, views included."""

    def __init__(self):
        super().__init__()
        self.ops, self._last = Counter(), ("", "")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # Older versions of torch show a mode each `detach` twice.
        name, self._last = str(op), (str(op), self._last[0])
        if self._last == (_DETACH, _DETACH) and _DOUBLES_DETACH:
            self._last = "", ""
        elif "profiler" not in name:
            self.ops[str(op)] += 1
        return op(*args, **(kwargs or {}))

    @property
    def total(self):
        return sum(self.ops.values())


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


class ReadCounter:
    """Counts the waits of the host: those that torch reports on CUDA, or the simulated device's."""

    def __init__(self, device):
        self._is_cuda = torch.device(device).type == "cuda"

    def __enter__(self):
        if self._is_cuda:
            self._recording = warnings.catch_warnings(record=True)
            self._caught = self._recording.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
        else:
            self._before = torch.ops.sim.get("waits")
        return self

    def __exit__(self, *error):
        if self._is_cuda:
            torch.cuda.set_sync_debug_mode("default")
            self._recording.__exit__(*error)
            self.reads = sum("synchronizing CUDA operation" in str(w.message) for w in self._caught)
        else:
            self.reads = torch.ops.sim.get("waits") - self._before
