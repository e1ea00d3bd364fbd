"""Lets the ranks agree on a step that all of them have skipped.

They use the process group's store. A collective would hang, or be matched with another one, if a
rank did not take part, as under `Join`. Here such a rank only costs a wait.
"""

from __future__ import annotations

import time
from collections import Counter

from ..compat.devices import world_size
from . import collectives

_UNDECIDED, _POLL_SECONDS = "?", 0.005
# How often each count of collectives has been used in a key. Only the latest is kept.
_uses: Counter[int] = Counter()


def on_any_rank(holds: bool, patience: float) -> bool:
    """Every rank that asks gets the same answer. It is no if nobody says yes within `patience`."""
    place = collectives.issued_by_all()
    times = _uses[place]
    _uses.clear()
    _uses[place] = times + 1
    store, key = collectives.default_store(), f"trainguard/{place}/{times}"
    if not holds and store.add(f"{key}/no", 1) < world_size():
        deadline = time.monotonic() + patience
        # This reads the key without waiting for it, and sets nothing.
        while store.compare_set(key, _UNDECIDED, _UNDECIDED).decode() == _UNDECIDED:
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
    # The first answer to be written stands.
    return bool(store.compare_set(key, "", "yes" if holds else "no") == b"yes")
