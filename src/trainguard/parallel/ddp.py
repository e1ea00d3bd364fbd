"""Lets one rank run a forward pass through DDP again. Every private name of DDP is here.

Before it calls its module, DDP issues collectives, which the other ranks match once. So a pass
that got that far is repeated without them, and a pass that is only a trial goes round DDP.
The same goes for the collective by which NeMo's encoders agree on the length of their positions.
"""

from __future__ import annotations

import functools
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import tree
from ..compat.compiling import eager
from ..compat.devices import in_process_group
from ..failures import methods_under_way
from ..patching import Patch, SharedPatches
from . import collectives

_NO_GRADIENT = re.compile(r"indices which did not receive grad for rank \d+: ([\d ]+)")
_NEMO_ENCODERS = (
    ("nemo.collections.asr.modules.conformer_encoder", "ConformerEncoder"),
    ("nemo.collections.asr.modules.transformer_encoder", "TransformerEncoder"),
)


@dataclass
class _Pass:
    ddp: Any
    returned: bool = False


class DdpPasses:
    """The forward passes through DDP of one loss call, over all attempts at that call."""

    def __init__(self, on_entry: Callable[[nn.Module], object] = id) -> None:
        """`on_entry` gets each module when DDP has first sent it rank 0's buffers."""
        self._on_entry = on_entry
        # Those that have issued their collectives, and how many of them this attempt has begun.
        self._passes: list[_Pass] = []
        self._begun = 0
        # The same for the times that NeMo's encoders have agreed on a length.
        self._agreed = self._asked = 0
        # The count of collectives when the user's code last took over, or `None` inside DDP's.
        self._mark: int | None = None
        self.why_not_again: str | None = None

    @property
    def models(self) -> list[Any]:
        return list(dict.fromkeys(each.ddp for each in self._passes))

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Around a trial that fails as the first attempt did, and so shows that one's passes."""
        _watching.shown = self
        try:
            yield
        finally:
            _watching.shown = None

    def learn(self, shown: _Pass | None) -> None:
        """`None` stands for an agreement on a length."""
        self._passes += [shown] if shown else []
        self._agreed += shown is None

    def start_attempt(self) -> None:
        if in_process_group():
            self._begun, self._asked, self._mark = 0, 0, collectives.issued()
            _watching.passes = self
            _stand_ins.acquire(self)

    def end_attempt(self) -> None:
        if _watching.passes is self:
            _watching.passes = None
            _stand_ins.release(self)
            if self._mark is None:
                self.why_not_again = "DDP was in the middle of its own collectives"
            self._leave_users_code()

    def is_behind(self) -> bool:
        """Whether the last attempt made fewer passes than the other ranks have matched."""
        return self._begun < len(self._passes) or self._asked < self._agreed

    @eager
    def begin(self, ddp: Any) -> ExitStack:
        """Returns what to close when the pass ends."""
        self._leave_users_code()
        self._begun += 1
        if self._begun > len(self._passes):
            return ExitStack()
        earlier = self._passes[self._begun - 1]
        if earlier.ddp is not ddp:
            raise collectives.CollectiveRefused
        return _muted(ddp, earlier.returned)

    @eager
    def enter_module(self, ddp: Any) -> None:
        self._mark = collectives.issued()
        if self._begun > len(self._passes):
            is_first = ddp not in self.models
            self._passes.append(_Pass(ddp))
            if is_first:
                self._on_entry(ddp.module)

    @eager
    def note_return(self) -> None:
        if self._begun <= len(self._passes):
            self._passes[self._begun - 1].returned = True

    def agree(self, with_others: Callable[[], Any], alone: Callable[[], Any]) -> Any:
        self._asked += 1
        if self._asked <= self._agreed:
            return alone()
        self._leave_users_code()
        result = with_others()
        self._agreed, self._mark = self._asked, collectives.issued()
        return result

    def _leave_users_code(self) -> None:
        if self._mark is not None and self._mark != collectives.issued():
            self.why_not_again = "it has issued a collective of its own, as SyncBatchNorm does"
        self._mark = None


class _Watching(threading.local):
    passes: DdpPasses | None = None
    bypass = False
    shown: DdpPasses | None = None


_watching = _Watching()


@contextmanager
def bypassed() -> Iterator[None]:
    """On this thread DDP only calls its module, and any collective raises `CollectiveRefused`."""
    if not in_process_group():
        yield
        return
    with _stand_ins.installed(), collectives.refused():
        _watching.bypass = True
        try:
            yield
        finally:
            _watching.bypass = False


def owes_first_reduction(ddp: Any) -> bool:
    """With `static_graph`, the first backward pass reduces all gradients only at its end."""
    if hasattr(ddp, "num_iterations"):
        return bool(ddp.static_graph and ddp.num_iterations == 1)
    return bool(ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued)


def do_first_reduction(ddp: Any) -> None:
    """For a first backward pass that raised, and so never ran DDP's callback."""
    ddp.reducer._delay_all_reduce()
    ddp._static_graph_delay_allreduce_enqueued = True


def forget_feedback(modules: Iterable[nn.Module]) -> None:
    """PowerSGD carries each step's error and factors into the next, and so would keep a NaN."""
    for part in (part for module in modules for part in module.modules()):
        for _, state in part._comm_hooks if hasattr(part, "_comm_hooks") else ():  # type: ignore[union-attr]
            for name in ("error_dict", "p_memory_dict", "q_memory_dict"):
                getattr(state, name, {}).clear()


def is_own_error(error: BaseException) -> bool:
    starts = ("Expected to have finished reduction", "Expected to mark a variable ready")
    return isinstance(error, RuntimeError) and str(error).startswith(starts)


def without_gradient(error: BaseException) -> list[str]:
    """The names of the parameters that DDP's error gives only as numbers."""
    match = _NO_GRADIENT.search(str(error))
    owners = (owner for owner, _ in methods_under_way(error))
    ddps: list[Any] = [each for each in owners if isinstance(each, DistributedDataParallel)]
    if match is None or not ddps:
        return []
    ddp = ddps[-1]
    named = ddp.module.named_parameters()
    reduced = [n for n, each in named if each.requires_grad and n not in ddp.parameters_to_ignore]
    return [reduced[int(index)].removeprefix("_orig_mod.") for index in match[1].split()]


class _MutedReducer:
    def __init__(self, reducer: Any, muted: set[str]) -> None:
        self._reducer, self._muted = reducer, muted

    def __getattr__(self, name: str) -> Any:
        return (lambda *args: False) if name in self._muted else getattr(self._reducer, name)


def _muted(ddp: Any, had_returned: bool) -> ExitStack:
    muted = {"prepare_for_forward", "_rebuild_buckets"}
    if ddp.static_graph and had_returned:
        # A static graph counts its iterations here.
        muted.add("prepare_for_backward")
    if hasattr(ddp, "num_iterations") and torch.is_grad_enabled():
        ddp.num_iterations -= ddp.require_backward_grad_sync
    stack = ExitStack()
    stack.callback(vars(ddp).update, reducer=ddp.reducer, _join_config=ddp._join_config)
    ddp.reducer = _MutedReducer(ddp.reducer, muted)
    ddp._join_config = ddp._join_config._replace(enable=False, is_first_joinable=False)
    # DDP sets this anew at the end of each pass.
    ddp.require_forward_param_sync = False
    return stack


def _forward(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    passes = _watching.passes
    if _watching.bypass:
        if ddp.device_ids:
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = tree.map_tensors((args, kwargs), lambda tensor: tensor.to(device))
        own = _Pass(ddp)
        if _watching.shown is not None:
            _watching.shown.learn(own)
        output, own.returned = ddp.module(*args, **kwargs), True
        return output
    if passes is None:
        return original(ddp, *args, **kwargs)
    with passes.begin(ddp):
        output = original(ddp, *args, **kwargs)
    passes.note_return()
    return output


def _run_module(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _watching.passes is not None:
        _watching.passes.enter_module(ddp)
    return original(ddp, *args, **kwargs)


def _update_length(original: Callable[..., Any], encoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    with_others = functools.partial(original, encoder, *args, **kwargs)

    def alone() -> Any:
        encoder.sync_max_audio_length = False
        try:
            return with_others()
        finally:
            encoder.sync_max_audio_length = True

    if not getattr(encoder, "sync_max_audio_length", False):
        return with_others()
    if _watching.bypass:
        if _watching.shown is not None:
            _watching.shown.learn(None)
        return alone()
    return _watching.passes.agree(with_others, alone) if _watching.passes else with_others()


def _patches() -> list[Patch]:
    kinds = (getattr(sys.modules.get(module), name, None) for module, name in _NEMO_ENCODERS)
    encoders = (kind for kind in kinds if hasattr(kind, "update_max_seq_length"))
    return [*_of_ddp(), *map(_of_encoder, encoders)]


@functools.cache
def _of_encoder(kind: type) -> Patch:
    return Patch(kind, "update_max_seq_length", _update_length)


@functools.cache
def _of_ddp() -> list[Patch]:
    stand_ins = {"forward": _forward, "_run_ddp_forward": _run_module}
    return [Patch(DistributedDataParallel, *each, runs_model=True) for each in stand_ins.items()]


_stand_ins = SharedPatches(_patches)
