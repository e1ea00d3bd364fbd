"""Counts and refuses collectives, so that one rank never issues one that the others do not."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from .. import tree
from ..compat.autograd import in_backward
from ..compat.devices import in_process_group, namespace_refused, world_size
from ..compat.versions import TORCH_2
from ..patching import Patch, SharedPatches

_COLLECTIVE = re.compile(r"broadcast|reduce|gather|scatter|all_?to_?all|barrier|^send|^recv")
_refusing: set[int] = set()


class CollectiveRefused(BaseException):
    """It is no `Exception`, so that the user's own error handling cannot carry on past it."""


def issued() -> int:
    """It grows with each collective of this rank, in any group."""
    if not in_process_group():
        return 0
    return sum(map(_sequence_number, list(_c10d()._pg_map)))


def issued_by_all() -> int:
    """Of the groups that hold every rank, so it is the same on ranks that are at the same place."""
    groups = list(_c10d()._pg_map) if in_process_group() else []
    return sum(_sequence_number(each) for each in groups if each.size() == world_size())


def default_store() -> Any:
    return _c10d()._get_default_store()


@contextmanager
def refused(also_native: bool = True) -> Iterator[None]:
    """Raise `CollectiveRefused` in place of any collective of this thread or of a backward pass.

    Without `also_native`, only those called from Python are refused, and so not DDP's own.
    """
    with ExitStack() as stack:
        if in_process_group():
            stack.enter_context(_methods.installed())
            stack.callback(_refusing.discard, threading.get_ident())
            _refusing.add(threading.get_ident())
            if also_native and TORCH_2:
                stack.enter_context(namespace_refused("c10d", CollectiveRefused))
        yield


def _c10d() -> Any:
    return dist.distributed_c10d


def _sequence_number(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        # Only gloo, NCCL and UCC count.
        return 0


def _refuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() in _refusing or in_backward():
        raise CollectiveRefused
    return original(*args, **kwargs)


@functools.cache
def _method_patches() -> list[Patch]:
    names = filter(_COLLECTIVE.search, vars(dist.ProcessGroup))
    return [Patch(dist.ProcessGroup, name, _refuse) for name in names]


_methods = SharedPatches(_method_patches)


def _note_gather(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for reference in list(gathers.users.values()):
        if (note := reference()) is not None:
            note(tree.tensors(args[2:3]))
    return original(*args, **kwargs)


@functools.cache
def _gather_patches() -> list[Patch]:
    names = (name for name in vars(dist.ProcessGroup) if re.search("all_?gather", name))
    return [Patch(dist.ProcessGroup, name, _note_gather) for name in names]


# Each user leaves a weak method here, which is given what this rank adds to each gather.
gathers = SharedPatches(_gather_patches)
