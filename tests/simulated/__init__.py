"""A simulated accelerator, "sim". Importing this adds it to torch, for the life of the process.

Its tensors have real values, from the CPU's kernels. It behaves as CUDA does in these ways:

- An op refuses tensors of different devices, and new memory holds NaN.
- Backward runs on the device's own thread, and each device index has its own random state.
- A non-blocking copy to the host lands late, and each wait of the host is counted.
- An error in a kernel is raised at the next wait. An index or a probability out of range is one.
- Memory can be limited.
- CTC takes cuDNN's way under cuDNN's conditions, and autocast lowers linear layers.

It is no GPU: it has no real kernel, no second stream and no collective. It needs a C++ compiler.
"""

import contextlib
import os
import sysconfig
import types
from pathlib import Path

import torch
from torch.utils import cpp_extension

from . import kernels

_FOLDER = Path(__file__).parent
_BUILD = _FOLDER.parent.parent / "build" / f"simulated-{torch.__version__}"
_BUILD.mkdir(parents=True, exist_ok=True)
# pip puts ninja beside the interpreter, which is on the PATH only in an activated environment.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
torch.utils.rename_privateuse1_backend("sim")
cpp_extension.load(
    "simulated", [str(_FOLDER / "device.cpp")], build_directory=str(_BUILD), is_python_module=False
)
number, _set = torch.ops.sim.get, torch.ops.sim.set
DEVICES = 2
# So many queries of an event say that it is not done. It is about two training steps.
lateness = 6


class Event:
    def __init__(self):
        self._copies, self._queries = number("sent"), 0

    def query(self):
        self._queries += 1
        if self._queries > lateness and not number("broken"):
            torch.ops.sim.land(self._copies)
        if number("broken"):
            torch.ops.sim.wait()
        return number("landed") >= self._copies

    def synchronize(self):
        torch.ops.sim.wait()


def _generator(device="sim"):
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.ops.sim.generator(index or 0)


def _seed_all(seed):
    for index in range(DEVICES):
        _generator(index).manual_seed(seed + index + 1)


_module = types.ModuleType("torch.sim")
vars(_module).update(
    Event=Event,
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: DEVICES,
    current_device=lambda: 0,
    device=lambda device: contextlib.nullcontext(),
    current_stream=lambda device=None: types.SimpleNamespace(record_event=Event),
    synchronize=lambda device=None: torch.ops.sim.wait(),
    manual_seed_all=_seed_all,
    get_rng_state=lambda device="sim": _generator(device).get_state(),
    set_rng_state=lambda state, device="sim": _generator(device).set_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    memory_allocated=lambda device=None: number("bytes"),
    max_memory_allocated=lambda device=None: number("peak"),
    reset_peak_memory_stats=lambda device=None: _set("peak", number("bytes")),
)
torch._register_device_module("sim", _module)
torch.utils.generate_methods_for_privateuse1_backend()
_library = kernels.register()


@contextlib.contextmanager
def memory_limited(size):
    _set("limit", size)
    try:
        yield
    finally:
        _set("limit", 0)


def fail_kernel():
    """From now until `mend`, each wait raises, as after a failed assertion in a CUDA kernel."""
    _set("broken", 1)


def mend():
    _set("broken", 0)
