"""Names the modules whose running statistics are non-finite."""

from __future__ import annotations

import math

import torch

from ...device import read
from ...incidents.findings import Finding
from ...incidents.text import describe_module, some
from ...watch.model.statistics import Snapshot


def bad_statistics(snapshot: Snapshot) -> Finding:
    modules: dict[str, None] = {}
    for group, values in zip(snapshot, read(list(snapshot.values()))):
        parts = torch.from_numpy(values).split(group.sizes)
        bad = (place for place, part in zip(group.places, parts) if not (part < math.inf).all())
        modules.update(dict.fromkeys(module for module, _ in bad))
    return Finding(
        "non-finite-buffer",
        f"the running statistics of {some(map(describe_module, modules))} are non-finite.",
        "repaired",
        wording={"repaired": "Restored the statistics."},
        module=next(iter(modules), None),
        details={"modules": list(modules)},
    )
